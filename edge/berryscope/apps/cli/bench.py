"""`berryscope bench`"""

from __future__ import annotations

import re
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berryscope.apps.cli.console import create_app, print_json, print_table
from berryscope.apps.cli.licence import print_license_and_exit
from berryscope.apps.cli.options import BackendOption, DetectorOption, JsonOption, LicenseOption, PrecisionOption

if TYPE_CHECKING:
    import numpy as np

app = create_app()

_DEFAULT_SIZES = ("640x640", "1280x720", "1920x1080")


@app.command()
def bench(
    paths: Annotated[list[Path] | None, typer.Argument(help="Input images. Default: simulated ones.")] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="WxH", help=f"Simulated image size; repeatable. Default: {', '.join(_DEFAULT_SIZES)}."),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs per image, after warm-up.")] = 50,
    as_json: JsonOption = False,
    model: DetectorOption = None,
    backend: BackendOption = None,
    precision: PrecisionOption = None,
    license_only: LicenseOption = False,
) -> None:
    """Measure the latency of each inference stage, from an image in memory to its detections."""
    if license_only:
        print_license_and_exit(model)
    sizes = [_parse_size(text) for text in size or (() if paths else _DEFAULT_SIZES)]

    from berryscope.inference.detector import Detector
    from berryscope.inference.timing import time_stages
    from berryscope.pictures import find_pictures, read_picture

    images = chain(
        ((str(path), read_picture(path)) for path in find_pictures(paths or [])),
        (("simulated", _render_simulated_image(width, height)) for width, height in sizes),
    )
    rows = []
    with Detector(model, backend, precision) as detector:
        for source, bgr in images:
            height, width = bgr.shape[:2]
            stages = time_stages(detector, bgr, runs)
            if as_json:
                image_info = {"source": source, "width": width, "height": height}
                print_json({**image_info, **detector.provenance, "stages": stages})
            for stage, latencies in stages.items():
                cells = [f"{latency_ms:.2f}" for latency_ms in latencies.values()]
                rows.append([source, f"{width}x{height}", stage.replace("_", " "), *cells])
    if not as_json:
        title = f"{detector.spec.name} on {detector.backend}, {detector.precision}"
        print_table(["picture", "size", "stage", "p50 ms", "p95 ms"], rows, title)


def _parse_size(text: str) -> tuple[int, int]:
    from berryscope.pictures import validate_image_size

    if not (match := re.fullmatch(r"([1-9]\d*)(?:\s*x\s*([1-9]\d*))?", text.strip().lower())):
        raise typer.BadParameter(f"expected a size such as 1280x720, got {text!r}", param_hint="--size")
    width, height = int(match[1]), int(match[2] or match[1])
    validate_image_size(f"--size {text}", width, height)
    return width, height


def _render_simulated_image(width: int, height: int) -> np.ndarray:
    """Return a BGR image of shape (height, width, 3), tiled from one simulated frame."""
    import numpy as np

    from berryscope.simulator import still

    frame = still().picture
    repeats = (height // frame.shape[0] + 1, width // frame.shape[1] + 1, 1)
    return np.tile(frame, repeats)[:height, :width].copy()
