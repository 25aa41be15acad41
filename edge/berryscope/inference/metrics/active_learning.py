"""Active learning: select frames on which the model is uncertain and that differ from each other."""

from collections.abc import Sequence

import cv2
import numpy as np

from berryscope.detections import Detections

_GRID_SIZE = 12
_SAMPLES_PER_CELL = 8
_UNRELATED_SCENE_DISTANCE = 40.0
"""RMS distance per grid cell between two unrelated scenes, in Lab levels."""
_UNCERTAIN_LOGIT_MARGIN = 0.7
_HALF_UNCERTAINTY_COUNT = 10
_MIN_ACQUISITION_SCORE = 0.1
"""A model that detects nothing in a scene has no uncertainty there, but a new scene is still informative."""


def compute_color_descriptor(bgr: np.ndarray) -> np.ndarray:
    """Return the image's Lab colors on a 12 x 12 grid, shape (432,). Takes under a millisecond at any size."""
    size = _GRID_SIZE * _SAMPLES_PER_CELL
    sampled = cv2.resize(bgr, (size, size), interpolation=cv2.INTER_LINEAR)
    cells = cv2.resize(sampled, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(cells, cv2.COLOR_BGR2Lab).astype(np.float32).ravel()


def compute_descriptor_distances(descriptor: np.ndarray, references: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    """Return the distance from `descriptor` to each of `references`: 0 if identical, 0.6 to 1 for another scene."""
    differences = np.asarray(references, np.float32).reshape(-1, len(descriptor)) - descriptor
    distance = np.sqrt(np.einsum("ij,ij->i", differences, differences) / _GRID_SIZE**2)
    return 1 - np.exp(-distance / _UNRELATED_SCENE_DISTANCE)


def compute_uncertainty(detections: Detections, score_threshold: float) -> float:
    """Return a value in [0, 1) that grows with the number of scores near `score_threshold`, on either side."""
    margins = (to_logits(detections.scores) - to_logits(score_threshold)) / _UNCERTAIN_LOGIT_MARGIN
    uncertain_count = float(np.exp(-(margins**2)).sum())
    return uncertain_count / (uncertain_count + _HALF_UNCERTAINTY_COUNT)


def select_informative_frames(
    descriptors: np.ndarray | Sequence[np.ndarray],
    count: int,
    acquisition_scores: np.ndarray | Sequence[float] | None = None,
    existing_descriptors: Sequence[np.ndarray] = (),
) -> list[int]:
    """Return the indices of up to `count` frames, best first, by greedy farthest-point sampling.

    Each step maximizes the acquisition score (0 to 1) times the distance to the nearest selected or existing frame.
    """
    candidates = np.asarray(descriptors, np.float32)
    weights = 1.0 if acquisition_scores is None else np.asarray(acquisition_scores, float) + _MIN_ACQUISITION_SCORE
    novelty = np.ones(len(candidates))
    for descriptor in existing_descriptors:
        novelty = np.minimum(novelty, compute_descriptor_distances(descriptor, candidates))
    selected: list[int] = []
    for _ in range(min(count, len(candidates))):
        selected.append(int((weights * novelty).argmax()))
        novelty = np.minimum(novelty, compute_descriptor_distances(candidates[selected[-1]], candidates))
        novelty[selected[-1]] = -1
    return selected


def to_logits(scores: np.ndarray | float) -> np.ndarray:
    clipped = np.clip(np.asarray(scores, float), 1e-9, 1 - 1e-9)
    return np.log(clipped / (1 - clipped))
