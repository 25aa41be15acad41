"""Paired bootstrap comparison of two models on the same images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURE, Detections
from berryscope.inference.decode.sizes import apply_size_logit_offsets
from berryscope.inference.metrics.accuracy import compute_overlaps_per_image, count_per_class, find_true_positives
from berryscope.inference.metrics.matching import IOU_THRESHOLDS, match_detections
from berryscope_training.datasets import Sample
from berryscope_training.evaluation import EVAL_SCORE_THRESHOLD
from berryscope_training.evaluation.bootstrap import compute_confidence_margin, draw_bootstrap_weights
from berryscope_training.evaluation.metrics import evaluate_predictions
from berryscope_training.evaluation.threshold import THRESHOLDS, count_at_thresholds, find_unbiased_index

_MIN_DIFFERENCE = 0.005
"""Rounding alone causes smaller ones, and does so consistently enough to be statistically significant."""


class ModelPredictions(NamedTuple):
    """Labels remapped to a model's classes, its detections without size offsets, and its spec.

    The offsets are a threshold per berry size, and depend on the threshold. So only `count_error` includes them.
    """

    samples: Sequence[Sample]
    predictions: Sequence[Detections]
    spec: ModelSpec


@dataclass(frozen=True)
class MetricDifference:
    first: float
    second: float
    margin: float | None
    """Half-width of the 95% confidence interval of first minus second. None if there are too few photos."""
    lower_is_better: bool

    @property
    def winner(self) -> int | None:
        """0 or 1; None if the difference is not significant."""
        if self.margin is None or abs(self.first - self.second) <= max(self.margin, _MIN_DIFFERENCE):
            return None
        return int((self.first > self.second) == self.lower_is_better)


def compare_models(
    first: ModelPredictions, second: ModelPredictions
) -> tuple[dict[str, MetricDifference], list[float]]:
    """Return the differences by metric, and each model's unbiased threshold on these images.

    That threshold is refitted in every resample, so the intervals account for its uncertainty.
    """
    photos = [sample.source_photo for sample in first.samples]
    weights = draw_bootstrap_weights(photos)
    first_metrics, first_threshold = _bootstrap_metrics(first, weights)
    second_metrics, second_threshold = _bootstrap_metrics(second, weights)
    differences = {}
    for name, values in first_metrics.items():
        margin = compute_confidence_margin(values - second_metrics[name], photos)
        differences[name] = MetricDifference(float(values[0]), float(second_metrics[name][0]), margin, "AP" not in name)
    return differences, [first_threshold, second_threshold]


def _bootstrap_metrics(result: ModelPredictions, weights: np.ndarray) -> tuple[dict[str, np.ndarray], float]:
    """Return each metric per resample of `weights` (resamples, images), and the unbiased threshold."""
    samples, predictions, spec = result
    adjusted = [apply_size_logit_offsets(item, spec) for item in predictions] if spec.size_shifts else predictions
    own_totals = np.array([np.count_nonzero(detections.scores >= spec.score_threshold) for detections in adjusted])
    predictions = [detections[detections.scores >= EVAL_SCORE_THRESHOLD] for detections in predictions]
    targets = count_per_class(sample.classes for sample in samples).astype(np.float32)
    counts = count_at_thresholds(predictions)
    totals, target_totals = counts.sum(2), targets.sum(1)
    berry_counts = (weights @ target_totals).clip(1)
    best = find_unbiased_index(weights @ totals, weights @ target_totals)
    resamples, has_berries = np.arange(len(weights)), target_totals > 0
    fraction_errors = counts[..., MATURE] / totals.clip(1) - (targets[:, MATURE] / target_totals.clip(1))[:, None]

    overlaps = compute_overlaps_per_image(samples, predictions)
    matched = find_true_positives(samples, predictions, overlaps, IOU_THRESHOLDS[:1])
    correct = count_at_thresholds(detections[mask[0]] for detections, mask in zip(predictions, matched, strict=True))
    localized = count_at_thresholds(
        detections[match_detections(pairs, detections.scores, [0.5])[0] >= 0]
        for detections, pairs in zip(predictions, overlaps, strict=True)
    )
    classes = np.flatnonzero(targets.sum(0))
    mean_ap = np.mean([_bootstrap_ap(weights, correct[..., i], counts[..., i], targets[:, i]) for i in classes], axis=0)
    any_ap = _bootstrap_ap(weights, localized.sum(2), totals, target_totals)
    # The resamples' AP is coarser than COCO's, which `evaluate` prints, and serves only for the interval.
    coco = evaluate_predictions(samples, predictions, spec.score_threshold).to_metrics()
    mean_ap[0], any_ap[0] = coco["mAP50"], coco["AP50_any_berry"]
    return {
        "count_error": weights @ np.abs(own_totals - target_totals) / berry_counts,
        "count_error_at_best": (weights @ np.abs(totals - target_totals[:, None]))[resamples, best] / berry_counts,
        "mature_share_rmse_at_best": np.sqrt(
            ((weights * has_berries) @ fraction_errors**2)[resamples, best] / (weights @ has_berries).clip(1)
        ),
        "mAP50": mean_ap,
        "AP50_any_berry": any_ap,
    }, float(THRESHOLDS[best[0]])


def _bootstrap_ap(weights: np.ndarray, correct: np.ndarray, counts: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return AP per resample. `correct` (true positives) and `counts` have shape (images, rising thresholds)."""
    correct, counts = weights @ correct, weights @ counts
    precision = np.maximum.accumulate(correct / counts.clip(1), axis=1)
    return (precision * -np.diff(correct, axis=1, append=0)).sum(1) / (weights @ targets).clip(1)
