"""`berryscope calibrate threshold`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from berryscope.apps.cli.console import create_progress_bar, print_json, print_note, print_table, show_steps
from berryscope.apps.cli.options import BackendOption, JsonOption, ModelOption, PrecisionOption
from berryscope.errors import BerryscopeError
from berryscope_export.cli.parity_results import NEXT_STEPS, print_parity_results

if TYPE_CHECKING:
    from berryscope.bundles.bundle import Bundle
    from berryscope.bundles.manifest import Precision
    from berryscope.detections import Detections
    from berryscope_training.evaluation.threshold import CountedImage, ThresholdFit


def threshold(
    data: Annotated[list[Path], Argument(help="Labelled photos; with --counts, the images or their directories.")],
    counts: Annotated[
        Path | None, Option(help="A CSV or Excel file with the columns photo and count (visible berries).")
    ] = None,
    out: Annotated[Path | None, Option(help="Write a bundle with the new threshold here.")] = None,
    name: Annotated[str | None, Option(help="The new bundle's name in records. Default: that of --out.")] = None,
    model: ModelOption = None,
    class_map: Annotated[list[str] | None, Option("--class", help="NAME=MATURITY, or NAME=ignore.")] = None,
    backend: BackendOption = None,
    precision: PrecisionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the score threshold at which a model counts your images without bias. It trains nothing."""
    import numpy as np

    from berryscope.bundles.bundle import Bundle
    from berryscope.bundles.manifest import derive_model_name, validate_model_name
    from berryscope_export.retuning import replace_threshold, write_retuned_bundle
    from berryscope_export.staging import require_replaceable
    from berryscope_training.evaluation import threshold as fitting

    bundle = Bundle.open_for_task() if model is None else Bundle.open(model)
    if out:
        require_replaceable(out.resolve())
        name = validate_model_name(name or derive_model_name(out, bundle.manifest.name))
    elif name:
        raise BerryscopeError("--name names the new bundle; pass its directory as --out")
    images = _exclude_training_images(_read_counted_images(data, counts, class_map), bundle)
    fitting.require_enough_counts(images)
    old_threshold = bundle.manifest.score_threshold
    predictions = _detect_counted_images(bundle, images, backend, precision)
    old_counts = np.array([np.count_nonzero(detections.scores >= old_threshold) for detections in predictions])
    if bundle.manifest.size_shifts:  # the offsets depend on the threshold, so the scores change slightly with it
        candidate = replace_threshold(bundle, fitting.fit_usable_threshold(images, predictions))
        predictions = _detect_counted_images(candidate, images, backend, precision)
    fit = fitting.cross_validate_threshold(images, predictions, old_threshold, old_counts)

    berry_count = sum(image.berry_count for image in images)
    description = f"{len(images)} {'counted' if counts else 'labelled'} images with {berry_count} berries"
    if as_json:
        print_json({"model": bundle.label, "images": len(images), "berries": berry_count, **asdict(fit)})
    else:
        _print_threshold_fit(fit, f"{bundle.label} on {description}", has_output=out is not None)
    if out and not fit.is_better:
        raise BerryscopeError(f"{out}: is not written, as the model's own threshold is as good; keep it, or count more")
    if out:
        with show_steps("Writing the bundle") as report:
            retuned, results = write_retuned_bundle(
                bundle, fit.after.threshold, f"to fit {description}", out, report, name
            )
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            print_parity_results(results)
            print(f"Wrote {retuned.label} to {out}. {NEXT_STEPS}")


def _read_counted_images(data: list[Path], counts: Path | None, class_map: list[str] | None) -> list[CountedImage]:
    from berryscope_training.datasets import load_samples, parse_class_map
    from berryscope_training.evaluation.manual_counts import read_manual_counts
    from berryscope_training.evaluation.threshold import CountedImage

    if not counts:
        if tables := [path for path in data if path.suffix.lower() in (".csv", ".xlsx", ".xls", ".ods", ".tsv")]:
            raise BerryscopeError(f"{tables[0]}: is a spreadsheet; pass it as --counts, after the image directory")
        samples = load_samples(data, parse_class_map(class_map), "all")
        return [CountedImage(sample.path, len(sample.boxes), sample.source_photo) for sample in samples]
    images, notes = read_manual_counts(counts, data)
    for note in notes:
        print_note(note)
    return images


def _exclude_training_images(images: list[CountedImage], bundle: Bundle) -> list[CountedImage]:
    """Drop the model's training images: it scores them higher, which would raise the fitted threshold."""
    from berryscope_training.evaluation.inference import find_training_images

    training_paths = find_training_images([bundle.manifest], [image.path for image in images])
    if training_paths:
        print_note(f"{len(training_paths)} of the images were trained on, and are left out")
    return [image for image in images if image.path not in training_paths]


def _detect_counted_images(
    bundle: Bundle, images: list[CountedImage], backend: str | None, precision: Precision | None
) -> list[Detections]:
    from berryscope.segment.factory import open_uncalibrated_model
    from berryscope_training.evaluation import EVAL_SCORE_THRESHOLD
    from berryscope_training.evaluation.inference import detect_images

    model = open_uncalibrated_model(bundle, backend, precision, EVAL_SCORE_THRESHOLD)
    with model, create_progress_bar() as progress:
        return detect_images(model, progress.track([image.path for image in images], description="Images"))


def _print_threshold_fit(fit: ThresholdFit, heading: str, has_output: bool) -> None:
    print(heading)
    rows = [
        [name, f"{errors.threshold:g}", f"{errors.count_error:.1%}", f"{errors.count_bias:+.1%}"]
        for name, errors in (("now", fit.before), ("fitted", fit.after))
    ]
    print_table(["", "threshold", "count error", "count bias"], rows)
    print("The fitted row counts each photo at the threshold fitted on the others.")
    print(f"Over many such images, expect its total to be within {fit.margin:.0%}. More photos narrow that.")
    if not fit.is_better:
        print("These images give no reason to change the threshold.")
    elif not has_output:
        print(f"Try it with --min-score {fit.after.threshold:g}. To send it to the rigs, add --out BUNDLE.")
