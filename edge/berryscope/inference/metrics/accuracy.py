"""Average precision of predictions against ground truth, over a set of images."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from berryscope.detections import MATURITIES, Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.metrics import matching
from berryscope.inference.metrics.matching import COCO_RECALL_STEPS, IOU_THRESHOLDS, Overlaps

EVAL_SCORE_THRESHOLD = 0.01
"""The score threshold to detect at when computing average precision or fitting a threshold."""


class GroundTruth(Protocol):
    @property
    def boxes(self) -> np.ndarray: ...

    @property
    def classes(self) -> np.ndarray: ...


def compute_map50(targets: Sequence[GroundTruth], predictions: Sequence[Detections]) -> float:
    """Return mAP at IoU 0.5 over 10,001 recall steps. COCO's 101 steps cause jumps of up to 0.01 between runs."""
    require_ground_truth(targets)
    overlaps = compute_overlaps_per_image(targets, predictions)
    true_positives = find_true_positives(targets, predictions, overlaps, IOU_THRESHOLDS[:1])
    ap = compute_ap_per_class(targets, predictions, true_positives, steps=10_001)
    return float(np.mean(list(ap.values())))


def require_ground_truth(targets: Sequence[GroundTruth]) -> None:
    if not any(len(target.boxes) for target in targets):
        raise BerryscopeError(f"none of the {len(targets)} evaluation images has a labelled berry; add some that do")


def count_per_class(classes: Iterable[np.ndarray]) -> np.ndarray:
    """Return counts of shape (images, maturities) from each image's class indices."""
    return np.array([np.bincount(image_classes, minlength=len(MATURITIES)) for image_classes in classes])


def compute_overlaps_per_image(targets: Sequence[GroundTruth], predictions: Sequence[Detections]) -> list[Overlaps]:
    pairs = zip(predictions, targets, strict=True)
    return [matching.compute_box_overlaps(detections.boxes, target.boxes) for detections, target in pairs]


def find_true_positives(
    targets: Sequence[GroundTruth],
    predictions: Sequence[Detections],
    overlaps: Sequence[Overlaps],
    iou_thresholds: np.ndarray = IOU_THRESHOLDS,
) -> list[np.ndarray]:
    """Return, per image, a boolean array (IoU thresholds, detections) of matches to a target of the same class."""
    matched = []
    for target, detections, pairs in zip(targets, predictions, overlaps, strict=True):
        is_same_class = detections.classes[pairs.detection_indices] == target.classes[pairs.target_indices]
        matched.append(matching.match_detections(pairs.select_pairs(is_same_class), detections.scores, iou_thresholds))
    return [indices >= 0 for indices in matched]


def compute_ap_per_class(
    targets: Sequence[GroundTruth],
    predictions: Sequence[Detections],
    true_positives: Sequence[np.ndarray],
    steps: int = COCO_RECALL_STEPS,
) -> dict[str, np.ndarray]:
    """Return AP over `steps` recall steps at each IoU threshold, for each maturity that has ground truth."""
    matched = np.hstack(true_positives)
    scores = np.concatenate([detections.scores for detections in predictions])
    classes = np.concatenate([detections.classes for detections in predictions])
    return {
        MATURITIES[i]: matching.compute_average_precision(matched[:, classes == i], scores[classes == i], count, steps)
        for i, count in enumerate(count_per_class(target.classes for target in targets).sum(0))
        if count
    }
