"""Fits the score threshold and `ModelSpec.size_shifts`, so that counts do not depend on the camera's resolution."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import Detections
from berryscope.inference.decode.sizes import MIN_COUNTABLE_PIXELS, apply_size_logit_offsets
from berryscope.pictures import read_picture
from berryscope_training.datasets import Sample
from berryscope_training.evaluation import fit_unbiased_threshold

_JPEG_QUALITY = 60
_ZERO_OFFSET_SIZE_RATIO = 0.8
"""Relative to the median berry size, so that most images like the training set's keep their scores."""
_HALF_RESOLUTION_RECALL = 0.95
"""The target count at half resolution, relative to the labels. Reaching 1 would add many false positives."""
_MAX_OFFSET = 1.5
_ALTERNATION_COUNT, _BISECTION_STEPS = 3, 8


def fit_threshold_and_size_offsets(
    spec: ModelSpec, samples: Sequence[Sample], detect: Callable[[np.ndarray], Detections]
) -> tuple[ModelSpec, list[Detections]]:
    """Return the spec that counts `samples` without bias at full and half resolution, and its detections.

    `detect` is the model without size offsets, at `EVAL_SCORE_THRESHOLD`.
    """
    sizes = np.concatenate([sample.box_sizes for sample in samples])
    median_size = float(np.median(sizes)) if len(sizes) else 0.0
    can_halve = median_size / 2 >= 0.75 * MIN_COUNTABLE_PIXELS
    predictions, halved = [], []
    for sample in samples:
        image = read_picture(sample.path)
        predictions.append(detect(image))
        halved += [detect(simulate_low_resolution(image, 0.5))] if can_halve else []
    spec = spec.model_copy(update={"size_shifts": (), "score_threshold": fit_unbiased_threshold(samples, predictions)})
    if not can_halve:
        return spec, predictions

    # The offset also changes full-resolution counts slightly, so it and the threshold are fitted alternately.
    for _ in range(_ALTERNATION_COUNT):
        spec = _fit_offset_to_count(_HALF_RESOLUTION_RECALL * len(sizes), spec, median_size, halved)
        adjusted = [apply_size_logit_offsets(detections, spec) for detections in predictions]
        spec = spec.model_copy(update={"score_threshold": fit_unbiased_threshold(samples, adjusted)})
    return spec, [apply_size_logit_offsets(detections, spec) for detections in predictions]


def simulate_low_resolution(image: np.ndarray, scale: float) -> np.ndarray:
    size = [max(1, round(length * scale)) for length in image.shape[1::-1]]
    small = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    decoded = cv2.imdecode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1], cv2.IMREAD_COLOR)
    return np.asarray(decoded)


def _fit_offset_to_count(
    target_count: float, spec: ModelSpec, median_size: float, halved: Sequence[Detections]
) -> ModelSpec:
    """Return `spec` with the offset at which `target_count` of the `halved` detections reach the threshold.

    The offset is constant below half of `median_size`, where a larger one would mostly add false positives.
    """
    low, high = -_MAX_OFFSET, _MAX_OFFSET
    for _ in range(_BISECTION_STEPS):
        offset = round((low + high) / 2, 2)
        offsets = ((round(median_size / 2, 1), offset), (round(median_size * _ZERO_OFFSET_SIZE_RATIO, 1), 0.0))
        spec = spec.model_copy(update={"size_shifts": offsets})
        count = sum(
            np.count_nonzero(apply_size_logit_offsets(detections, spec).scores >= spec.score_threshold)
            for detections in halved
        )
        low, high = (offset, high) if count < target_count else (low, offset)
    return spec
