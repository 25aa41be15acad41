"""The student's agreement with the teacher on held-out frames, before and after adaptation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from berryscope.detections import Detections
from berryscope.overlay import draw_berries, draw_legend
from berryscope.pictures import read_picture
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.datasets import Sample
from berryscope_training.engine.score_calibration import FALSE_POSITIVES_METRIC
from berryscope_training.evaluation import EVAL_SCORE_THRESHOLD, evaluate_predictions
from berryscope_training.models.torch_runner import open_checkpoint

_MIN_METRIC_CHANGE = 0.01
_MAX_COUNT_ERROR_INCREASE, _MAX_FALSE_POSITIVE_INCREASE = 0.05, 0.2
_OVERLAY_FRAME_COUNT, _OVERLAY_SIZE = 4, 800


@dataclass(frozen=True)
class TeacherAgreement:
    """Metrics against the pseudo-labels, and each frame's detections at the model's score threshold."""

    metrics: dict[str, float]
    detections: list[Detections]

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, val_samples: Sequence[Sample], negatives: Sequence[Sample], device: str
    ) -> TeacherAgreement:
        threshold = checkpoint.spec.score_threshold
        with open_checkpoint(checkpoint, EVAL_SCORE_THRESHOLD, device) as model:
            predictions = [model.detect(read_picture(sample.path)) for sample in val_samples]
            false_counts = [(model.detect(read_picture(sample.path)).scores >= threshold).sum() for sample in negatives]
        labels = [sample.remap_classes(checkpoint.spec.classes) for sample in val_samples]
        metrics = evaluate_predictions(labels, predictions, threshold).to_metrics()
        metrics[FALSE_POSITIVES_METRIC] = round(float(np.mean(false_counts)), 4)
        return cls(metrics, [detections[detections.scores >= threshold] for detections in predictions])


@dataclass(frozen=True)
class AdaptationComparison:
    before: TeacherAgreement
    recalibrated: TeacherAgreement
    """The original network, with its scores calibrated as the adapted one's are."""
    after: TeacherAgreement
    val_samples: Sequence[Sample]

    @property
    def rejection_reason(self) -> str | None:
        """Why the adapted model must not be exported, or None."""
        before, after = self.before.metrics, self.after.metrics
        gains = [after[name] - max(before[name], self.recalibrated.metrics[name]) for name in ("AP50_any_berry", "f1")]
        if max(gains) < _MIN_METRIC_CHANGE or min(gains) < -_MIN_METRIC_CHANGE:
            return "agrees with the teacher no better than the original network does"
        for name in ("count_bias", "count_error"):
            if abs(after[name]) > abs(before[name]) + _MAX_COUNT_ERROR_INCREASE:
                return f"counts worse: its {name.replace('_', ' ')} went from {before[name]:+.0%} to {after[name]:+.0%}"
        if after[FALSE_POSITIVES_METRIC] > before[FALSE_POSITIVES_METRIC] + _MAX_FALSE_POSITIVE_INCREASE:
            return "now finds berries in images that have none"
        return None

    def draw_overlay(self) -> np.ndarray:
        """Return a BGR grid with one row per sampled held-out frame: before, after and the teacher's pseudo-labels."""
        count, rows = len(self.val_samples), []
        for index in np.linspace(0, count - 1, min(count, _OVERLAY_FRAME_COUNT)).round().astype(int):
            image, labels = read_picture(self.val_samples[index].path), self.val_samples[index].to_detections()
            columns = self.before.detections[index], self.after.detections[index], labels
            panels = [draw_berries(image, detections, legend=False, max_side=_OVERLAY_SIZE) for detections in columns]
            for panel, title, detections in zip(panels, ("before", "after", "teacher"), columns, strict=True):
                draw_legend(panel, detections.counts, title)
            rows.append(np.hstack(panels))
        width = max(row.shape[1] for row in rows)
        return np.vstack([np.pad(row, ((0, 0), (0, width - row.shape[1]), (0, 0))) for row in rows])
