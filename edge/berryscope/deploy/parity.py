"""The parity check: whether a bundle, on one backend and at one precision, counts like its FP32 source.

It needs neither torch nor onnx, so a device can run it on its own engine.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.deploy.samples import ParitySamples, predict_sample, require_min_berries
from berryscope.detections import MATURE, MATURITIES, Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.metrics.accuracy import EVAL_SCORE_THRESHOLD, compute_map50
from berryscope.inference.metrics.active_learning import to_logits
from berryscope.inference.metrics.matching import compute_box_overlaps, match_detections
from berryscope.inference.model import Model
from berryscope.segment.factory import open_uncalibrated_model

MAX_COUNT_CHANGE = 0.02
MAX_MATURE_FRACTION_CHANGE = 0.01
MAX_MAP50_CHANGE = 0.01
MAX_UNMATCHED_FRACTION = 0.05
MAX_MASK_CHANGE = 0.03
INT8_REMEDY = "export it with a directory of varied field images as --calibration"
_MATCH_IOU = 0.7
_THRESHOLD_BAND = 0.3
"""Counts are averaged over thresholds within this many logits of the model's threshold.

Rounding noise moves scores across any single threshold at random, enough to change a count of a few hundred by 2%.
Averaging removes most of that noise, while a systematic score drift changes it as much as a plain count.
"""


class ParityError(BerryscopeError):
    """The model ran, and its counts differ from its source's. A retry would not help."""


@dataclass(frozen=True)
class ParityResult:
    model_name: str
    backend: str
    precision: str
    berry_count: int
    """The source's count in the samples."""
    count_change: float
    mature_fraction_change: float
    unmatched_fraction: float
    """The fraction of the source's boxes with no match at `_MATCH_IOU`."""
    map50_change: float | None
    mask_change: float | None
    """The mean absolute relative change in mask area."""

    @property
    def violations(self) -> list[str]:
        return [f"{text} (limit {limit})" for text, limit, ratio in self._evaluate_metrics() if not ratio <= 1]

    @property
    def passed(self) -> bool:
        return not self.violations

    @property
    def summary(self) -> str:
        metrics = ", ".join(text for text, _, _ in self._evaluate_metrics())
        return f"{self.precision} on {self.backend}, {self.berry_count} berries: {metrics}"

    @property
    def max_limit_ratio(self) -> float:
        """The largest ratio of a metric to its limit; above 1 fails."""
        return max(ratio for _, _, ratio in self._evaluate_metrics())

    @property
    def rejection_reason(self) -> str:
        violations = ", ".join(self.violations)
        return f"{self.precision} on {self.backend} fails the parity check on {self.berry_count} berries: {violations}"

    def require_passed(self) -> None:
        if self.violations:
            remedy = INT8_REMEDY if self.precision.startswith("int8") else "choose another precision or back end"
            raise ParityError(f"{self.model_name}: {self.rejection_reason}; {remedy}")

    def _evaluate_metrics(self) -> list[tuple[str, str, float]]:
        metrics = [
            ("count {:+.1%}", self.count_change, MAX_COUNT_CHANGE, "{:.0%}"),
            ("ripe share {:+.2f} points", self.mature_fraction_change * 100, MAX_MATURE_FRACTION_CHANGE * 100, "{:g}"),
            ("mAP50 {:+.3f}", self.map50_change, MAX_MAP50_CHANGE, "{:g}"),
            ("misplaced {:.1%}", self.unmatched_fraction, MAX_UNMATCHED_FRACTION, "{:.0%}"),
            ("mask areas {:.1%}", self.mask_change, MAX_MASK_CHANGE, "{:.0%}"),
        ]
        return [
            (text.format(value), limit_text.format(limit), abs(value) / limit)
            for text, value, limit, limit_text in metrics
            if value is not None
        ]


def check_bundle_parity(
    bundle: Bundle, backend: str | None = None, precision: Precision | None = None, samples: ParitySamples | None = None
) -> ParityResult:
    """Run the parity check. Defaults: the bundle's samples, and the runtime's choice of backend and precision."""
    samples = samples or ParitySamples.from_bundle(bundle)
    min_score = get_parity_min_score(bundle.manifest.score_threshold)
    with open_uncalibrated_model(bundle, backend, precision, min_score) as model:
        return check_model_parity(model, samples)


def check_model_parity(model: Model, samples: ParitySamples) -> ParityResult:
    """Compare `model`, opened with `get_parity_min_score`, to the references in `samples`."""
    threshold, references = model.spec.score_threshold, samples.references
    expected = [reference.found.to_detections() for reference in references.pictures]
    berry_count = sum(len(source[source.scores >= round(threshold, 4)]) for source in expected)
    require_min_berries(berry_count, references.origin)

    predictions, unmatched, mask_changes = [], 0, []
    for reference, source in zip(references.pictures, expected, strict=True):
        actual, areas = predict_sample(model, samples.jpegs[reference.file], reference.mask_areas is not None)
        predictions.append(actual)
        matches = match_detections(compute_box_overlaps(source.boxes, actual.boxes), source.scores, [_MATCH_IOU])[0]
        counted = source.scores >= threshold
        unmatched += int(np.count_nonzero(counted & (matches < 0)))
        if areas is not None:
            paired = counted & (matches >= 0)
            mask_changes += list(np.abs(areas[matches[paired]] / np.array(reference.mask_areas)[paired].clip(1) - 1))

    expected_counts, counts = _compute_soft_counts(expected, threshold), _compute_soft_counts(predictions, threshold)
    labels = [reference.labels.to_detections() for reference in references.pictures if reference.labels]
    return ParityResult(
        model_name=model.spec.name,
        backend=model.backend,
        precision=model.precision,
        berry_count=berry_count,
        count_change=counts.sum() / expected_counts.sum() - 1,
        mature_fraction_change=counts[MATURE] / (counts.sum() or 1) - expected_counts[MATURE] / expected_counts.sum(),
        unmatched_fraction=unmatched / berry_count,
        map50_change=None if references.map50 is None else compute_map50(labels, predictions) - references.map50,
        mask_change=float(np.mean(mask_changes)) if mask_changes else None,
    )


def get_parity_min_score(threshold: float) -> float:
    return min(EVAL_SCORE_THRESHOLD, threshold / 2)


def _compute_soft_counts(predictions: Sequence[Detections], threshold: float) -> np.ndarray:
    """Return the counts by maturity (3,), averaged over `_THRESHOLD_BAND` around `threshold`."""
    margins = to_logits(np.concatenate([detections.scores for detections in predictions])) - to_logits(threshold)
    weights = (0.5 + margins / (2 * _THRESHOLD_BAND)).clip(0, 1)
    return np.bincount(np.concatenate([detections.classes for detections in predictions]), weights, len(MATURITIES))
