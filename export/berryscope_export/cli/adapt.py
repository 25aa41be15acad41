"""`berryscope adapt`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from berryscope.apps.cli.console import create_app, print_table
from berryscope.bundles.shipped import TEACHER
from berryscope.errors import BerryscopeError
from berryscope_export.cli.parity_results import NEXT_STEPS, print_parity_results

if TYPE_CHECKING:
    from berryscope.bundles.bundle import Bundle
    from berryscope.deploy.parity import ParityResult
    from berryscope_training.adaptation.adaptation import AdaptationResult
    from berryscope_training.adaptation.comparison import AdaptationComparison

app = create_app()
_METRIC_FORMATS = {
    "AP50_any_berry": ("AP50, any berry", ".3f"),
    "mAP50": ("mAP50", ".3f"),
    "f1": ("F1", ".3f"),
    "count_error": ("Count error", ".0%"),
    "count_bias": ("Count bias", "+.0%"),
    "false_berries_per_picture": ("False berries in a berry-free image", ".2f"),
}


@app.command()
def adapt(
    footage: Annotated[list[Path], typer.Argument(help="Unlabelled videos, photos, directories or field logs.")],
    out: Annotated[Path, Option(help="The bundle's directory, whose name becomes the model's name.")],
    minutes: Annotated[float, Option(min=0.01, help="Time budget for pseudo-labelling and fine-tuning.")] = 5,
    model: Annotated[str, Option(help="The detector to adapt: a run, a checkpoint or a bundle.")] = "blbe-n",
    teacher: Annotated[str, Option(help="The model that labels the frames. Its licence carries over.")] = TEACHER,
    berry_free: Annotated[
        list[Path] | None, Option(help="Your images without any berry, such as soil, crates, nets and tools.")
    ] = None,
    device: Annotated[
        str | None, Option(help="Where to train: cpu, or GPU indices such as 0,1. Default: GPU 0, else cpu.")
    ] = None,
) -> None:
    """Fine-tune a detector on your unlabelled footage with a teacher's pseudo-labels, and export it as a bundle."""
    from tempfile import TemporaryDirectory

    from berryscope.bundles.checkpoint_paths import find_checkpoint
    from berryscope.bundles.manifest import derive_model_name
    from berryscope.pictures import write_picture
    from berryscope_export.staging import require_replaceable
    from berryscope_training.adaptation import adaptation
    from berryscope_training.checkpoint import Checkpoint
    from berryscope_training.evaluation.model_loading import open_model

    require_replaceable(out.resolve())
    student = Checkpoint.load(find_checkpoint(model))
    options = adaptation.AdaptOptions(footage, derive_model_name(out, "adapted"), minutes, berry_free or (), device)
    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with (
        open_model(teacher, None, None, adaptation.TEACHER_SCORE_THRESHOLD) as teacher_model,
        TemporaryDirectory(prefix=".adapting-", dir=out.resolve().parent) as directory,
    ):
        adapted = adaptation.adapt_model(student, teacher_model, options, Path(directory), _print_step)
        _print_comparison(adapted.comparison, teacher_model.spec.name)
        if reason := adapted.comparison.rejection_reason:
            raise BerryscopeError(
                f"the model {reason}, so nothing was written; keep {student.spec.name}, or try more footage, "
                "more --minutes or --berry-free images"
            )
        notes = _format_card_notes(adapted, student.spec.name, teacher_model.spec.name)
        bundle, results = _export_adapted(adapted, out, notes)
        overlay_path = out.resolve().with_name(f"{out.resolve().name}-comparison.overlay.jpg")
        write_picture(overlay_path, adapted.comparison.draw_overlay())
    print_parity_results(results)
    print(f"Wrote {bundle.label} to {out}. Licence of the weights: {bundle.manifest.licence}")
    print(f"Look at {overlay_path}, since the model has learnt the teacher's errors too.")
    print(NEXT_STEPS)


def _print_step(step: str) -> None:
    print(step, file=sys.stderr, flush=True)


def _print_comparison(comparison: AdaptationComparison, teacher_name: str) -> None:
    columns, frame_count = (comparison.before, comparison.recalibrated, comparison.after), len(comparison.val_samples)
    print(f"Agreement with {teacher_name} on {frame_count} held-out frames. This is not accuracy against labels.")
    rows = [[title, *(f"{c.metrics[key]:{spec}}" for c in columns)] for key, (title, spec) in _METRIC_FORMATS.items()]
    print_table(("", "before", "threshold refitted", "after"), rows)


def _format_card_notes(adapted: AdaptationResult, student: str, teacher: str) -> str:
    comparison, val_count = adapted.comparison, len(adapted.comparison.val_samples)
    before, after = (agreement.metrics["AP50_any_berry"] for agreement in (comparison.before, comparison.after))
    train_count = len(adapted.frames) - val_count
    return (
        f"## Training\n\n`berryscope adapt` made it from `{student}` and {train_count} frames of one "
        f"farm's footage, whose berries were model-labelled by `{teacher}`. The cards of those two models credit the "
        f"data that they learnt from.\n\nOn {val_count} held-out frames its AP50 against the teacher's berries went "
        f"from {before:.3f} to {after:.3f}: agreement, not accuracy. It may be worse than `{student}` on other farms."
    )


def _export_adapted(adapted: AdaptationResult, output_directory: Path, notes: str) -> tuple[Bundle, list[ParityResult]]:
    """Export with the farm's frames for the parity check and INT8 calibration, but store none of them."""
    from berryscope.pictures import read_picture
    from berryscope_export.bundling import ExportOptions, export_bundle
    from berryscope_export.source import ExportSource

    samples = ((read_picture(frame.file), None) for frame in adapted.frames)
    options = ExportOptions(samples=samples, private_samples=True, notes=notes)
    return export_bundle(ExportSource.from_checkpoint(adapted.checkpoint_file), output_directory, options, _print_step)
