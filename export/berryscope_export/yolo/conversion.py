"""Builds the spec and the graph of an Ultralytics detector, verifies them against it, and fits the threshold."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import ModelSpec, derive_model_name
from berryscope.deploy.parity import MAX_UNMATCHED_FRACTION
from berryscope.detections import MATURITIES
from berryscope.errors import BerryscopeError
from berryscope.inference.backends import CPU_BACKENDS, list_installed_backends
from berryscope.inference.decode.boxes import decode_boxes
from berryscope.inference.runners.libraries import import_onnxruntime
from berryscope.preprocess.settings import EnhanceSettings
from berryscope.preprocess.tiling import plan_tiles
from berryscope.recipe import InferenceConfig
from berryscope.segment.factory import open_uncalibrated_model
from berryscope_calibration.images import shuffle_deterministically
from berryscope_export.sampling import generate_simulated_images
from berryscope_export.source import ExportSource
from berryscope_export.yolo.graph import rewrite_yolo_graph
from berryscope_export.yolo.loading import YoloModel, load_yolo_model
from berryscope_training.datasets import Sample, load_samples
from berryscope_training.datasets.class_names import ClassNameResolver
from berryscope_training.evaluation import EVAL_SCORE_THRESHOLD, evaluate_predictions, fit_unbiased_threshold
from berryscope_training.evaluation.inference import detect_images, find_training_images
from berryscope_training.evaluation.threshold import CountedImage, fit_usable_threshold, require_enough_counts
from berryscope_training.models.lineage import attach_lineage

_VERIFIED_IMAGE_COUNT, _VERIFIED_PREDICTION_COUNT = 3, 50
_BOX_TOLERANCE_PIXELS, _SCORE_TOLERANCE = 1.5, 0.01
"""These allow for an FP16 export's rounding."""
_MAX_CALIBRATION_IMAGES = 500
_MAX_BERRY_PIXELS_CANDIDATES = (256, 96, 40)
_logger = logging.getLogger(__name__)


def convert_yolo_model(
    path: Path, class_map: Mapping[str, str], labels: Path | None, enhance: bool, directory: Path
) -> ExportSource:
    """Convert the model at `path`, writing temporary files to `directory`.

    The threshold is fitted on `labels`, else on the val split that the checkpoint names, if this machine has it.
    """
    model = load_yolo_model(path)
    groups = _group_classes(path, model.class_names, class_map)
    ignored = groups.pop(None, [])
    try:
        if model.task not in ("detect", "segment"):
            raise ValueError(f"its task is {model.task}")
        graph, strides = rewrite_yolo_graph(model.graph, list(groups.values()), ignored)
        spec = ModelSpec.model_validate(
            {"name": derive_model_name(path.with_suffix(""), "yolo"), "task": "detect", "classes": list(groups)}
            | {"architecture": model.architecture, "input_size": max(model.image_size), "strides": strides}
            | {"enhance": EnhanceSettings() if enhance else None, "licence": model.license}
        )
        notes = [f"Converted from the Ultralytics model `{path.name}`.", _verify_graph(model, graph, spec, groups)]
    except Exception as error:  # onnx and onnxruntime share no exception type
        cause = str(error).partition("\n")[0][:200]
        raise BerryscopeError(
            f"{path}: can't be converted, as {cause}; pass a YOLOv8, YOLO11 or YOLO26 detection checkpoint"
        ) from error

    bundle = Bundle.write(directory, spec, {"detector": {"fp32": graph}})
    if model.dataset_path.is_absolute() and model.dataset_path.is_file():
        try:
            training_paths = [sample.path for sample in load_samples(model.dataset_path, class_map, "train")]
            spec = attach_lineage(spec, [spec], training_paths)
            spec = spec if labels else _calibrate_spec(spec, bundle, load_samples(model.dataset_path, class_map, "val"))
        except BerryscopeError as error:
            _logger.warning("note: the checkpoint's training data is not used: %s", error)
    if labels:
        spec = _calibrate_spec(spec, bundle, load_samples(labels, class_map))
    if spec.accuracy:
        notes.append(f"Its threshold, {spec.score_threshold:g}, counts {spec.accuracy['measured_on']} without bias.")
    else:
        notes.append(f"Its threshold is Ultralytics' default, {spec.score_threshold:g}, and is not calibrated.")
        _logger.warning("warning: counts are biased until you add --labels, or run `berryscope calibrate threshold`")
    return replace(ExportSource.from_bundle(_replace_spec(bundle, spec)), notes="\n".join(notes))


def _group_classes(path: Path, names: Sequence[str], class_map: Mapping[str, str]) -> dict[str | None, list[int]]:
    """Return the model's class indices by maturity, in the model's order. Ignored classes are under None."""
    resolver, groups = ClassNameResolver(class_map), defaultdict(list)
    resolver.require_known(dict.fromkeys(names, path))
    for index, name in enumerate(names):
        maturity_index = resolver.get_class_index(name)
        groups[None if maturity_index is None else MATURITIES[maturity_index]].append(index)
    if not any(groups):
        raise BerryscopeError(f"{path}: all of its classes are ignored; map one to a maturity with --class")
    if missing := [name for name in ("immature", "mature") if name not in groups]:
        cause = f"{path}: has no {missing[0]} class, so its ripe share is meaningless"
        if not class_map:
            raise BerryscopeError(f"{cause}; to export it anyway, name a class, as in --class {names[0]}=MATURITY")
        _logger.warning("warning: %s; use only its counts", cause)
    return dict(groups)


def _verify_graph(model: YoloModel, graph: bytes, spec: ModelSpec, groups: Mapping[str | None, list[int]]) -> str:
    """Raise `ValueError` unless `graph` reproduces the model's top predictions. Returns a summary for the card."""
    session = import_onnxruntime().InferenceSession(graph, providers=["CPUExecutionProvider"])
    session.run(None, {"image": np.zeros((2, 96, 160, 3), np.uint8)})  # tiles have any size
    columns = {index: column for column, indices in enumerate(groups.values()) for index in indices}
    height, width = model.image_size
    (tile,) = plan_tiles(width, height, spec.input_size, spec.berry_pixels, max_tile_size=2 * spec.input_size + 256)
    matches = []
    for image, _ in islice(generate_simulated_images(640), _VERIFIED_IMAGE_COUNT):
        image = cv2.resize(image, (width, height))
        predictions = session.run(None, {"image": image[None]})[0][0]
        boxes, logits = decode_boxes(predictions, tile, InferenceConfig(spec, 0), width, height)
        rows = model.predict(image)
        rows[:, :4] = rows[:, :4].clip(0, (width, height) * 2)
        rows = rows[(rows[:, 2:4] > rows[:, :2]).all(1)]
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        rows = rows[np.sort(np.unique(rows[:, :4], axis=0, return_index=True)[1])]  # each cell's top class only
        for *box, score, index in rows[np.isin(rows[:, 5], list(columns))][:_VERIFIED_PREDICTION_COUNT]:
            nearby = logits[np.abs(boxes - box).max(1) <= _BOX_TOLERANCE_PIXELS, columns[int(index)]]
            matches.append((np.abs(1 / (1 + np.exp(-nearby.clip(-30))) - score) <= _SCORE_TOLERANCE).any())
    summary = f"reproduces {sum(matches)} of Ultralytics' {len(matches)} top predictions on simulated frames"
    if sum(matches) <= (1 - MAX_UNMATCHED_FRACTION) * len(matches):
        raise ValueError(f"the result {summary}")
    return f"Its FP32 graph {summary}."


def _replace_spec(bundle: Bundle, spec: ModelSpec) -> Bundle:
    return replace(bundle, manifest=bundle.manifest.model_copy(update=dict(spec)))


def _calibrate_spec(spec: ModelSpec, bundle: Bundle, samples: Sequence[Sample]) -> ModelSpec:
    """Return `spec` with the berry size range, the unbiased threshold and the metrics for `samples`.

    Ultralytics shrinks large photos for training, so a model may know only small berries. Its checkpoint doesn't say.
    """
    training_paths = find_training_images([spec], [sample.path for sample in samples])
    samples = [sample.remap_classes(spec.classes) for sample in samples if sample.path not in training_paths]
    samples = shuffle_deterministically(samples)[:_MAX_CALIBRATION_IMAGES]
    images = [CountedImage(sample.path, len(sample.boxes), sample.source_photo) for sample in samples]
    require_enough_counts(images)
    is_tiled = any(max(sample.width, sample.height) > spec.input_size for sample in samples)
    backend, trials = next(name for name in list_installed_backends() if name in CPU_BACKENDS), []
    for max_size in _MAX_BERRY_PIXELS_CANDIDATES[: None if is_tiled else 1]:
        trial = spec.model_copy(update={"berry_pixels": (spec.berry_pixels[0], max_size)})
        with open_uncalibrated_model(_replace_spec(bundle, trial), backend, "fp32", EVAL_SCORE_THRESHOLD) as model:
            trials.append((trial, detect_images(model, [sample.path for sample in samples])))
    spec, predictions = max(trials, key=lambda trial: evaluate_predictions(samples, trial[1], 1).any_berry_ap50)
    fit_usable_threshold(images, predictions)  # raises if no threshold fits, but is coarser than the exact fit
    threshold = fit_unbiased_threshold(samples, predictions)
    metrics = evaluate_predictions(samples, predictions, threshold).to_metrics()
    accuracy = {"measured_on": f"{len(samples)} labelled images", **metrics}
    return spec.model_copy(update={"score_threshold": threshold, "accuracy": accuracy})
