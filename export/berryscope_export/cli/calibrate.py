"""`berryscope calibrate`: the calibration package's commands, and those that also read checkpoints or labels."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from berryscope.apps.cli.console import create_app, create_progress_bar
from berryscope.errors import BerryscopeError
from berryscope_calibration.cli import app as device_commands
from berryscope_export.cli.threshold import threshold

if TYPE_CHECKING:
    from berryscope.bundles.manifest import ModelSpec

app = create_app()
app.add_typer(device_commands, callback=None)


@app.callback(no_args_is_help=True)
def calibrate() -> None:
    """Calibrate a model's threshold and INT8 ranges, and a device's white balance, scale and counts."""


app.command()(threshold)


@app.command()
def int8(
    pictures: Annotated[list[Path], Argument(help="Field images with berries, covering all lighting conditions.")],
    model: Annotated[
        str | None, Option(help="A checkpoint, a bundle or a shipped model's name. Default: the detector in use.")
    ] = None,
    out: Path = Path("int8-ranges.json"),
) -> None:
    """Measure the activation range of each layer of a detector, for `berryscope export --calibration`."""
    from berryscope.profile import Profile
    from berryscope_calibration.images import read_shuffled_images
    from berryscope_calibration.int8 import measure_activation_ranges

    if out.suffix.lower() != ".json":
        raise BerryscopeError(f"{out}: the ranges are JSON; --out must have the extension .json")
    graph, spec = _load_fp32_detector(model)
    with create_progress_bar() as progress:
        images = progress.track(read_shuffled_images(pictures), description="Measuring")
        ranges = measure_activation_ranges(graph, spec, images, Profile.load().gains)
    ranges.save(out)
    print(f"Measured {len(ranges.tensors)} layers on {ranges.pictures} images.")
    print(f"Wrote {out}. Next: berryscope export {model or spec.name} --calibration {out} --out BUNDLE")


def _load_fp32_detector(model: str | None) -> tuple[bytes, ModelSpec]:
    from berryscope.bundles.bundle import Bundle
    from berryscope.bundles.checkpoint_paths import resolve_checkpoint_path
    from berryscope_export.source import ExportSource

    if model is None or not (checkpoint := resolve_checkpoint_path(model)):
        bundle = Bundle.open_for_task(model, "detect")
        return bundle.read_graph("detector", "fp32"), bundle.manifest
    source = ExportSource.from_checkpoint(checkpoint)
    if source.spec.task != "detect":
        raise BerryscopeError(f"{model}: only detectors have INT8; export this model without calibrating it")
    return source.graphs["detector"], source.spec
