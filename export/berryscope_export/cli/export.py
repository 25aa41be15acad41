"""`berryscope export`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, cast, get_args

import typer
from typer import Option

from berryscope.apps.cli.console import create_app, show_steps
from berryscope.errors import BerryscopeError
from berryscope_export.cli.parity_results import NEXT_STEPS, print_parity_results

if TYPE_CHECKING:
    from collections.abc import Iterator

    import numpy as np

    from berryscope.bundles.manifest import ModelSpec, Precision
    from berryscope.deploy.samples import LabeledImage
    from berryscope_calibration.int8 import ActivationRanges

app = create_app()


@app.command()
def export(
    model: Annotated[
        str,
        typer.Argument(help="A checkpoint or Ultralytics .pt or .onnx to bundle, or a bundle to build engines for."),
    ],
    out: Annotated[Path | None, Option(help="The new bundle's directory. Default: beside the checkpoint.")] = None,
    precision: Annotated[list[str] | None, Option(help="fp32, fp16 or int8; repeat for several. Default: all.")] = None,
    calibration: Annotated[
        Path | None, Option(help="For INT8: field images, or the file from `calibrate int8`. Default: the samples.")
    ] = None,
    samples: Annotated[
        Path | None, Option(help="Images for the parity check, copied into the bundle. Default: simulated frames.")
    ] = None,
    labels: Annotated[
        Path | None,
        Option(
            help="A labelled dataset (YOLO, COCO, VOC or LabelMe) in place of --samples, so that mAP50 is checked too. "
            "It also fits an Ultralytics model's threshold."
        ),
    ] = None,
    class_map: Annotated[list[str] | None, Option("--class", help="NAME=MATURITY, or NAME=ignore.")] = None,
    private: Annotated[
        bool, Option("--private", help="Check on your samples, but store simulated frames in the bundle.")
    ] = False,
    half_weights: Annotated[bool, Option("--half-weights", help="Store FP32 graphs' weights as FP16.")] = False,
    int8_weights: Annotated[bool, Option("--int8-weights", help="Likewise, but large weights as INT8.")] = False,
    with_checkpoint: Annotated[
        bool, Option("--with-checkpoint", help="Store the exact checkpoint, not only what the graphs lack of it.")
    ] = False,
    name: Annotated[
        str | None, Option(help="The model's name in records. Default: the checkpoint's, else that of --out.")
    ] = None,
    notes: Annotated[Path | None, Option(help="A Markdown file to include in the model card.")] = None,
    enhance: Annotated[
        bool, Option("--enhance", help="The Ultralytics model was trained on the output of `berryscope enhance`.")
    ] = False,
) -> None:
    """Export a checkpoint as a parity-checked bundle, or build a bundle's engines on this device."""
    from berryscope.bundles.bundle import Bundle, is_yolo_file
    from berryscope.bundles.checkpoint_paths import resolve_checkpoint_path

    precisions = _parse_precisions(precision or [])
    checkpoint, is_yolo = resolve_checkpoint_path(model), is_yolo_file(model)
    if enhance and not is_yolo:
        raise BerryscopeError(f"{model}: states its own I-MSRCR setting; remove --enhance")
    if not checkpoint and with_checkpoint:
        raise BerryscopeError(f"{model}: is not a Berryscope checkpoint; remove --with-checkpoint")
    if not (checkpoint or is_yolo or out):
        if calibration or samples or labels or private or half_weights or int8_weights or name or notes:
            raise BerryscopeError(f"{model}: these options create a new bundle; pass its directory as --out")
        _build_engines(model, precisions)
        return
    if samples and labels:
        raise BerryscopeError("--samples and --labels both set the parity check's images; pass only one")

    from berryscope.bundles.manifest import derive_model_name, validate_model_name
    from berryscope_export.bundling import ExportOptions, export_bundle
    from berryscope_export.source import ExportSource
    from berryscope_export.staging import require_replaceable
    from berryscope_training.datasets import parse_class_map

    output_directory = out or Path(checkpoint or model).with_suffix(".bundle")
    require_replaceable(output_directory.resolve())
    card_notes = notes.read_text(encoding="utf-8-sig", errors="replace") if notes else ""
    with show_steps("Reading the model") as report, TemporaryDirectory() as directory:
        if is_yolo:
            from berryscope_export.yolo.conversion import convert_yolo_model

            source = convert_yolo_model(Path(model), parse_class_map(class_map), labels, enhance, Path(directory))
            card_notes = f"{source.notes}\n\n{card_notes}"
        elif checkpoint:
            source = ExportSource.from_checkpoint(checkpoint, with_checkpoint)
        else:
            source = ExportSource.from_bundle(Bundle.open(model))
        name = name or (derive_model_name(out, source.spec.name) if out and not checkpoint else source.spec.name)
        source = replace(source, spec=source.spec.model_copy(update={"name": validate_model_name(name)}))
        options = ExportOptions(
            precisions,
            _load_calibration(calibration) if calibration else None,
            _read_labeled_samples(labels, class_map, source.spec) if labels else _read_unlabeled_samples(samples),
            private,
            "int8" if int8_weights else "fp16" if half_weights else None,
            card_notes,
        )
        bundle, results = export_bundle(source, output_directory, options, report)
    if is_yolo:
        print(f"{source.notes}\nLicence of the weights: {source.spec.licence}")
    print_parity_results(results)
    if not (samples or labels):
        print("These were simulated frames. To check on your own images, add --samples or --labels.")
    print(f"Wrote {bundle.label} to {output_directory}. {NEXT_STEPS}")
    if "int8" in precisions and not all(result.passed for result in results):
        raise typer.Exit(1)


def _parse_precisions(names: list[str]) -> list[Precision]:
    from berryscope.bundles.manifest import Precision

    precisions = [part.strip().lower() for name in names for part in name.split(",")]
    if unknown := set(precisions) - set(get_args(Precision)):
        raise BerryscopeError(f"{min(unknown)}: is not a precision; choose from {', '.join(get_args(Precision))}")
    return cast("list[Precision]", precisions)


def _build_engines(model: str, precisions: list[Precision]) -> None:
    from berryscope.bundles.bundle import Bundle
    from berryscope.deploy.device import prepare_bundle

    bundle = Bundle.open(model)
    bundle.verify_hashes()
    for precision in precisions or (None,):
        with show_steps("Reading the model") as report:
            results = prepare_bundle(bundle, precision, report=report)
        print_parity_results(results)
    if results[0].backend != "tensorrt":
        print('No engine was built: that needs TensorRT and pycuda (pip install ".[cuda]"). The bundle is unchanged.')


def _load_calibration(path: Path) -> ActivationRanges | Iterator[np.ndarray]:
    from berryscope_calibration.images import read_shuffled_images
    from berryscope_calibration.int8 import ActivationRanges

    return ActivationRanges.load(path) if path.suffix.lower() == ".json" else read_shuffled_images([path])


def _read_unlabeled_samples(directory: Path | None) -> Iterator[LabeledImage] | None:
    from berryscope_calibration.images import read_shuffled_images

    return ((image, None) for image in read_shuffled_images([directory])) if directory else None


def _read_labeled_samples(path: Path, class_map: list[str] | None, spec: ModelSpec) -> Iterator[LabeledImage]:
    from berryscope.pictures import read_picture
    from berryscope_calibration.images import shuffle_deterministically
    from berryscope_training.datasets import load_samples, parse_class_map

    samples = shuffle_deterministically(load_samples(path, parse_class_map(class_map)))
    return ((read_picture(sample.path), sample.remap_classes(spec.classes).to_detections()) for sample in samples)
