"""`berryscope detect`"""

from pathlib import Path
from typing import Annotated

import typer

from berryscope.apps.cli import options
from berryscope.apps.cli.console import create_app, print_json
from berryscope.apps.cli.licence import print_license_and_exit

app = create_app()


@app.command()
def detect(
    paths: Annotated[list[Path] | None, typer.Argument(readable=False, help="Image files or directories.")] = None,
    as_json: options.JsonOption = False,
    csv: Annotated[Path | None, typer.Option(dir_okay=False, help="Write one row per image to this file.")] = None,
    overlay: Annotated[Path | None, typer.Option(file_okay=False, help="Directory for annotated images.")] = None,
    score_threshold: options.MinScoreOption = None,
    camera: options.CameraOption = None,
    model: options.DetectorOption = None,
    backend: options.BackendOption = None,
    precision: options.PrecisionOption = None,
    license_only: options.LicenseOption = False,
) -> None:
    """Detect and count berries in images, by maturity class."""
    if license_only:
        print_license_and_exit(model)
    if not paths:
        raise typer.BadParameter("expected at least one image or directory", param_hint="PATHS")

    from berryscope.apps.cli.batch import open_image_batch
    from berryscope.apps.cli.count_table import CountTable
    from berryscope.inference.detector import Detector
    from berryscope.overlay import draw_berries
    from berryscope.pictures import write_picture
    from berryscope.profile import Profile

    batch = open_image_batch(paths, overlay)
    table = CountTable(csv)
    with Detector(model, backend, precision, score_threshold, Profile.for_files(batch.paths, camera)) as detector:
        try:
            for path, bgr, flags, detections in batch.detect_berries(detector):
                table.add_image(path, detections, flags)
                if as_json:
                    image_info = {"source": str(path), "width": bgr.shape[1], "height": bgr.shape[0], "flaws": flags}
                    print_json({**image_info, **detector.provenance, **detections.to_json()})
                if overlay:
                    write_picture(batch.reserve_output_path(path, ".jpg"), draw_berries(bgr, detections))
        finally:
            # Report partial results after an interruption too.
            if not as_json:
                table.print_counts()
            table.write_csv(detector.provenance)
    raise typer.Exit(batch.has_errors)
