"""COCO-style greedy matching and average precision, with no cap on detections per image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
COCO_RECALL_STEPS = 101
_CHUNK_SIZE = 256


class Overlaps(NamedTuple):
    """Sparse IoU matrix of detections and targets. Pairs that cannot match at any threshold may be omitted."""

    detection_indices: np.ndarray
    target_indices: np.ndarray
    iou: np.ndarray

    def select_pairs(self, selection: np.ndarray) -> "Overlaps":
        return Overlaps(self.detection_indices[selection], self.target_indices[selection], self.iou[selection])


def compute_box_overlaps(boxes: np.ndarray, targets: np.ndarray, min_iou: float = IOU_THRESHOLDS[0]) -> Overlaps:
    """Return the pairs of xyxy `boxes` (N, 4) and `targets` (M, 4) whose IoU is at least `min_iou`."""
    boxes, targets = boxes.astype(float), targets.astype(float)
    box_areas, target_areas = ((xyxy[:, 2:] - xyxy[:, :2]).prod(1) for xyxy in (boxes, targets))
    order = np.argsort(boxes[:, 0])
    pairs = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
    for start in range(0, len(order), _CHUNK_SIZE):  # vertical strips, each against the targets that overlap it
        rows = order[start : start + _CHUNK_SIZE]
        nearby = np.flatnonzero((targets[:, 2] >= boxes[rows, 0].min()) & (targets[:, 0] <= boxes[rows, 2].max()))
        a, b = boxes[rows, None], targets[nearby]
        intersection = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(2)
        iou = intersection / np.maximum(box_areas[rows, None] + target_areas[nearby] - intersection, 1e-12)
        row, column = np.nonzero(iou >= min_iou)
        pairs.append((rows[row], nearby[column], iou[row, column]))
    return Overlaps(*map(np.concatenate, zip(*pairs, strict=True)))


def match_detections(overlaps: Overlaps, scores: np.ndarray, min_ious: Sequence[float] | np.ndarray) -> np.ndarray:
    """Match greedily by descending score. Returns target indices (IoU thresholds, detections), -1 if unmatched."""
    detections, targets, iou = overlaps
    pairs = overlaps.select_pairs(np.lexsort((-targets, -iou, detections, -scores[detections])))
    matches = np.full((len(min_ious), len(scores)), -1)
    for row, min_iou in zip(matches, min_ious, strict=True):
        detections, targets, _ = pairs.select_pairs(pairs.iou >= min_iou)
        matched_targets, assignment = set(), {}
        for detection, target in zip(detections.tolist(), targets.tolist(), strict=True):
            if detection not in assignment and target not in matched_targets:
                assignment[detection] = target
                matched_targets.add(target)
        row[list(assignment)] = list(assignment.values())
    return matches


def compute_average_precision(
    true_positives: np.ndarray, scores: np.ndarray, target_count: int, recall_steps: int = COCO_RECALL_STEPS
) -> np.ndarray:
    """Return one interpolated AP per row of `true_positives`, a boolean array (IoU thresholds, detections)."""
    cumulative_counts = np.cumsum(true_positives[:, np.argsort(-scores, kind="stable")], axis=1)
    precision = np.pad(cumulative_counts / np.arange(1, len(scores) + 1), ((0, 0), (0, 1)))
    envelopes = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    indices = [np.searchsorted(count / target_count, np.linspace(0, 1, recall_steps)) for count in cumulative_counts]
    return np.take_along_axis(envelopes, np.array(indices), axis=1).mean(axis=1)
