"""`berryscope enhance`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from berryscope.apps.cli.console import create_app
from berryscope.apps.cli.options import CameraOption, ModelOption

app = create_app()


@app.command()
def enhance(
    paths: Annotated[list[Path], typer.Argument(readable=False, help="Image files or directories.")],
    output_directory: Annotated[
        Path, typer.Option("--output", "--out", "-o", file_okay=False, help="Output directory.")
    ] = Path("enhanced"),
    file_format: Annotated[Literal["png", "jpg"], typer.Option("--format", help="PNG is lossless.")] = "png",
    camera: CameraOption = None,
    model: ModelOption = None,
) -> None:
    """Write preprocessed images: white-balanced if the camera is calibrated, then enhanced with I-MSRCR."""
    from berryscope.apps.cli.batch import open_image_batch
    from berryscope.bundles.bundle import Bundle
    from berryscope.pictures import write_picture
    from berryscope.preprocess.enhance import Enhancer
    from berryscope.profile import Profile
    from berryscope.recipe import NEUTRAL_GAINS, InferenceConfig

    spec = (Bundle.open(model) if model else Bundle.open_for_task()).manifest
    batch = open_image_batch(paths, output_directory)
    config = InferenceConfig(spec, spec.score_threshold, Profile.for_files(batch.paths, camera).gains or NEUTRAL_GAINS)
    enhancer = Enhancer(spec.enhance, config.white_balance_lut)
    for path, bgr in batch:
        output_path = batch.reserve_output_path(path, f".{file_format}", "enhanced")
        write_picture(output_path, enhancer(bgr))
        print(output_path)
    raise typer.Exit(batch.has_errors)
