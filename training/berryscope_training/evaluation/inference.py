"""Runs a model over labeled images for evaluation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import Detections
from berryscope.inference.detector import Detector
from berryscope.inference.model import Model
from berryscope.pictures import read_picture
from berryscope.segment import Segmenter
from berryscope_training.data.digests import compute_image_digest
from berryscope_training.datasets import Sample
from berryscope_training.evaluation.coco_results import CocoResults
from berryscope_training.evaluation.metrics import EvaluationResult, evaluate_predictions

Evaluated = Model | CocoResults


def evaluate_model(
    model: Evaluated,
    samples: Sequence[Sample],
    threshold: float,
    track_progress: Callable[[Sequence[Sample]], Iterable[Sample]] = iter,
) -> EvaluationResult:
    """Evaluate `model` at `threshold`. Masks are scored if it predicts them and the labels have polygons."""
    samples = [sample.remap_classes(model.spec.classes) for sample in samples]
    paths = (sample.path for sample in track_progress(samples))
    if isinstance(model, Segmenter) and any(sample.polygons for sample in samples):
        results = list(map(model.segment, _prefetch_images(paths)))
        predictions, masks = [result.berries for result in results], [result.masks for result in results]
        return evaluate_predictions(samples, predictions, threshold, masks)
    return evaluate_predictions(samples, detect_images(model, paths), threshold)


def detect_images(model: Evaluated, paths: Iterable[Path]) -> list[Detections]:
    if isinstance(model, CocoResults):
        return [model.detections[path] for path in paths]
    images = _prefetch_images(paths)
    return list(model.detect_all(images) if isinstance(model, Detector) else map(model.detect, images))


def find_training_images(specs: Iterable[ModelSpec], paths: Iterable[Path]) -> set[Path]:
    """Return the `paths` whose content any of `specs` was trained on, regardless of file name."""
    digests = {digest for spec in specs for digest in spec.trained_on}
    return {path for path in paths if compute_image_digest(path) in digests} if digests else set()


def _prefetch_images(paths: Iterable[Path]) -> Iterator[np.ndarray]:
    """Yield each image while a thread reads the next."""
    with ThreadPoolExecutor(1, "read") as reader:
        futures = (reader.submit(read_picture, path) for path in paths)
        yield from (future.result() for future, _ in pairwise(chain(futures, [None])) if future)
