"""Fits the unbiased score threshold: the one at which a model's total count equals the true total."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from berryscope.detections import MATURITIES, Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.metrics.accuracy import EVAL_SCORE_THRESHOLD, GroundTruth, require_ground_truth
from berryscope_training.evaluation.bootstrap import MIN_PHOTOS, compute_confidence_margin, draw_bootstrap_weights

THRESHOLDS = (1 / (1 + np.exp(-np.linspace(-4.59, 4.59, 460)))).round(4)
"""A grid from 0.01 to 0.99, for fitting many resamples at once. One step changes a count by about 0.5%."""
MIN_BERRY_COUNT = 50
USABLE_THRESHOLDS = (0.02, 0.98)
_MAX_ERROR_RATIO = 0.85


class CountedImage(NamedTuple):
    path: Path
    berry_count: int
    source_photo: str


@dataclass(frozen=True)
class CountErrors:
    threshold: float
    count_error: float
    count_bias: float


@dataclass(frozen=True)
class ThresholdFit:
    """Its field names, and those of `CountErrors`, are the keys of `calibrate threshold --json`."""

    before: CountErrors
    after: CountErrors
    """Leave-one-photo-out errors, which estimate those on new photos."""
    margin: float
    """The 95% bound on the new threshold's count bias over many more such images."""
    is_better: bool
    """Whether the error falls clearly, or the old bias is significant."""


def find_unbiased_index(counts: np.ndarray, targets: np.ndarray | int) -> np.ndarray:
    """Return the index of the threshold whose total in `counts` (..., thresholds) is nearest `targets` (...).

    Of several equally near thresholds it takes the middle one.
    """
    errors = np.abs(counts - np.expand_dims(targets, -1))
    return (errors.argmin(-1) + errors.shape[-1] - 1 - errors[..., ::-1].argmin(-1)) // 2


def fit_unbiased_threshold(samples: Sequence[GroundTruth], predictions: Sequence[Detections]) -> float:
    """Return the exact unbiased threshold. Its candidates are the midpoints between consecutive scores."""
    require_ground_truth(samples)
    scores = np.sort(np.concatenate([detections.scores for detections in predictions]))[::-1]
    candidates = np.append((scores[:-1] + scores[1:]) / 2, EVAL_SCORE_THRESHOLD)
    index = find_unbiased_index(np.arange(1, len(candidates) + 1), sum(len(sample.boxes) for sample in samples))
    return round(float(np.clip(candidates[index], EVAL_SCORE_THRESHOLD, 1 - EVAL_SCORE_THRESHOLD)), 4)


def count_at_thresholds(predictions: Iterable[Detections]) -> np.ndarray:
    """Return the number of detections that reach each of `THRESHOLDS`, shape (images, thresholds, maturities)."""
    counts = []
    for detections in predictions:
        bins = np.searchsorted(THRESHOLDS, detections.scores, "right") * len(MATURITIES) + detections.classes
        histogram = np.bincount(bins, minlength=(len(THRESHOLDS) + 1) * len(MATURITIES)).reshape(-1, len(MATURITIES))
        counts.append(histogram[:0:-1].cumsum(0)[::-1].astype(np.float32))
    return np.array(counts)


def require_enough_counts(images: Sequence[CountedImage]) -> None:
    photo_count, berry_count = len({image.source_photo for image in images}), sum(image.berry_count for image in images)
    if photo_count < MIN_PHOTOS or berry_count < MIN_BERRY_COUNT:
        raise BerryscopeError(
            f"{photo_count} photos with {berry_count} berries are too few to fit a threshold; "
            f"count at least {MIN_PHOTOS} photos (preferably 10 or more) with {MIN_BERRY_COUNT} berries in total"
        )


def fit_usable_threshold(images: Sequence[CountedImage], predictions: Sequence[Detections]) -> float:
    """Return the unbiased threshold among `THRESHOLDS`. Raises if it lies outside `USABLE_THRESHOLDS`."""
    target, totals = sum(image.berry_count for image in images), count_at_thresholds(predictions).sum((0, 2))
    lowest, highest = np.searchsorted(THRESHOLDS, USABLE_THRESHOLDS)
    if not totals[highest] <= target <= totals[lowest]:
        end = lowest if target > totals[lowest] else highest
        raise BerryscopeError(
            f"no threshold fits: even at {THRESHOLDS[end]:.2f} the model finds {totals[end]:.0f} berries "
            f"where {target} were counted; check that each count is of the berries visible in its image, "
            "or fine-tune the model with `berryscope adapt`"
        )
    return float(THRESHOLDS[np.clip(find_unbiased_index(totals, target), lowest, highest)])


def cross_validate_threshold(
    images: Sequence[CountedImage], predictions: Sequence[Detections], old_threshold: float, old_counts: np.ndarray
) -> ThresholdFit:
    """Fit a threshold, and compare it with `old_threshold`, at which the images have `old_counts`.

    `predictions` must reach down to `EVAL_SCORE_THRESHOLD`.
    """
    targets, counts = np.array([image.berry_count for image in images]), count_at_thresholds(predictions).sum(2)
    photos = [image.source_photo for image in images]
    names, photo_indices = np.unique(photos, return_inverse=True)
    folds = (np.arange(len(names))[:, None] != photo_indices).astype(np.float32)
    fold_counts = counts[np.arange(len(targets)), find_unbiased_index(folds @ counts, folds @ targets)[photo_indices]]
    old = _compute_count_errors(old_threshold, old_counts, targets)
    new = _compute_count_errors(fit_usable_threshold(images, predictions), fold_counts, targets)

    weights = draw_bootstrap_weights(photos)
    old_margin, new_margin = (
        compute_confidence_margin(weights @ (predicted - targets) / (weights @ targets).clip(1), photos) or 0.0
        for predicted in (old_counts, counts[:, np.searchsorted(THRESHOLDS, new.threshold)])
    )
    is_better = new.count_error < _MAX_ERROR_RATIO * old.count_error or abs(old.count_bias) > old_margin
    return ThresholdFit(old, new, new_margin, is_better)


def _compute_count_errors(threshold: float, counts: np.ndarray, targets: np.ndarray) -> CountErrors:
    total = targets.sum()
    return CountErrors(threshold, float(np.abs(counts - targets).sum() / total), float(counts.sum() / total - 1))
