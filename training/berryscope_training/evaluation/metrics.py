"""The metrics that `evaluate` prints and model cards record."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from berryscope.detections import MATURE, MATURITIES, Detections
from berryscope.inference.metrics.accuracy import (
    compute_ap_per_class,
    compute_overlaps_per_image,
    count_per_class,
    find_true_positives,
    require_ground_truth,
)
from berryscope.inference.metrics.matching import compute_average_precision, match_detections
from berryscope_training.evaluation.masks import MaskCrop, compute_mask_overlaps, rasterize_polygons

if TYPE_CHECKING:
    from berryscope_training.datasets import Sample


@dataclass(frozen=True)
class EvaluationResult:
    box_ap: dict[str, np.ndarray]
    """For each maturity that has labels, its AP at each of `IOU_THRESHOLDS`."""
    mask_ap: dict[str, np.ndarray]
    any_berry_ap50: float
    target_counts: np.ndarray
    """Shape (images, maturities), like the next two, which count detections that reach the score threshold."""
    predicted_counts: np.ndarray
    true_positive_counts: np.ndarray

    def to_metrics(self) -> dict[str, float]:
        """Return the metrics by JSON key, rounded. Those that the labels leave undefined are absent."""
        metrics = {
            **_summarize_ap(self.box_ap, ""),
            "AP50_any_berry": self.any_berry_ap50,
            **_summarize_ap(self.mask_ap, "mask_"),
            **self._compute_precision_recall(slice(None), ""),
            **self._compute_count_metrics(),
        }
        for name in self.box_ap:
            metrics |= self._compute_precision_recall(MATURITIES.index(name), f"_{name}")
        return {name: round(float(value), 4) for name, value in metrics.items()}

    def _compute_precision_recall(self, columns: int | slice, suffix: str) -> dict[str, float]:
        true_positives = self.true_positive_counts[:, columns].sum()
        predicted, targets = self.predicted_counts[:, columns].sum(), self.target_counts[:, columns].sum()
        return {
            f"precision{suffix}": true_positives / max(predicted, 1),
            f"recall{suffix}": true_positives / targets,
            f"f1{suffix}": 2 * true_positives / (predicted + targets),
        }

    def _compute_count_metrics(self) -> dict[str, float]:
        targets, predicted = self.target_counts.sum(1), self.predicted_counts.sum(1)
        error = predicted - targets
        fractions = self.predicted_counts[:, MATURE] / predicted.clip(1)
        fraction_error = fractions - self.target_counts[:, MATURE] / targets.clip(1)
        return {
            "count_error": np.abs(error).sum() / targets.sum(),
            "count_bias": error.sum() / targets.sum(),
            "count_rmse": np.sqrt(np.mean(error**2)),
            **({"count_r2": 1 - np.mean(error**2) / targets.var()} if targets.var() else {}),
            "mature_share_rmse": np.sqrt(np.mean(fraction_error[targets > 0] ** 2)),
        }


def evaluate_predictions(
    samples: Sequence[Sample],
    predictions: Sequence[Detections],
    threshold: float,
    masks: Iterable[Sequence[MaskCrop]] | None = None,
) -> EvaluationResult:
    """Compute AP from all `predictions`, and the other metrics from those that reach `threshold`.

    `masks` has a crop for each detection. Mask AP covers the images whose labels have polygons.
    """
    require_ground_truth(samples)
    overlaps = compute_overlaps_per_image(samples, predictions)
    true_positives = find_true_positives(samples, predictions, overlaps)
    scores = [detections.scores for detections in predictions]
    localized = np.hstack([match_detections(*pair, [0.5]) >= 0 for pair in zip(overlaps, scores, strict=True)])
    target_counts = count_per_class(sample.classes for sample in samples)
    correct = [detections[matched[0]] for detections, matched in zip(predictions, true_positives, strict=True)]
    return EvaluationResult(
        compute_ap_per_class(samples, predictions, true_positives),
        {} if masks is None else _compute_mask_ap(samples, predictions, masks),
        compute_average_precision(localized, np.concatenate(scores), target_counts.sum())[0],
        target_counts,
        count_per_class(detections.classes[detections.scores >= threshold] for detections in predictions),
        count_per_class(detections.classes[detections.scores >= threshold] for detections in correct),
    )


def _compute_mask_ap(
    samples: Sequence[Sample], predictions: Sequence[Detections], masks: Iterable[Sequence[MaskCrop]]
) -> dict[str, np.ndarray]:
    rows = []
    for sample, detections, crops in zip(samples, predictions, masks, strict=True):
        if sample.polygons is not None:
            targets = [rasterize_polygons(parts, sample.width, sample.height) for parts in sample.polygons]
            rows.append((sample, detections, compute_mask_overlaps(crops, targets)))
    if not rows:
        return {}
    samples, predictions, overlaps = zip(*rows, strict=True)
    return compute_ap_per_class(samples, predictions, find_true_positives(samples, predictions, overlaps))


def _summarize_ap(by_class: dict[str, np.ndarray], prefix: str) -> dict[str, float]:
    if not by_class:
        return {}
    table = np.array(list(by_class.values()))
    return {
        f"{prefix}mAP50": table[:, 0].mean(),
        f"{prefix}mAP50_95": table.mean(),
        **{f"{prefix}AP50_{name}": ap[0] for name, ap in by_class.items()},
    }
