"""Anchor-free box decoding for one tile."""

from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.preprocess.tiling import Tile
from berryscope.recipe import InferenceConfig

_DISTANCE_SIGNS = np.array([-1, -1, 1, 1], np.float32)


class Candidates(NamedTuple):
    boxes: np.ndarray
    """(N, 4), in image pixels."""
    logits: np.ndarray
    """(N, classes), in the network's class order."""


def decode_boxes(predictions: np.ndarray, tile: Tile, config: InferenceConfig, width: int, height: int) -> Candidates:
    """Decode `predictions` (anchors, 4 + classes) of `tile` to boxes in an image of `width` x `height` pixels."""
    spec = config.spec
    anchors = _get_anchor_points(tile.input_width, tile.input_height, spec.strides)
    if predictions.shape != (len(anchors), 4 + len(spec.classes)):
        raise BerryscopeError(
            f"{spec.name}: the network's output has shape {predictions.shape}, and its manifest's strides and classes "
            f"imply {(len(anchors), 4 + len(spec.classes))}; export it again"
        )
    indices = np.flatnonzero(reduce(np.maximum, predictions.T[4:]) >= config.min_logit)
    predictions, anchors = predictions[indices], anchors[indices]
    centers, strides = anchors[:, :4], anchors[:, 4:]

    boxes = centers + predictions[:, :4] * strides * _DISTANCE_SIGNS
    sizes = np.maximum(*(boxes[:, 2:] - boxes[:, :2]).T)
    keep = (sizes >= tile.size_range[0]) & (sizes <= tile.size_range[1]) & ~tile.is_truncated(boxes, sizes)
    boxes += np.array([tile.x, tile.y] * 2, np.float32)
    boxes *= tile.factor
    boxes = np.minimum(np.maximum(boxes, 0), np.array([width, height] * 2, np.float32))

    in_region = (centers[:, :2] >= tile.valid_region[:2]) & (centers[:, :2] < tile.valid_region[2:])
    keep &= np.logical_and(*(in_region & (boxes[:, 2:] > boxes[:, :2])).T)
    return Candidates(boxes[keep], predictions[keep, 4:])


@lru_cache(maxsize=8)
def _get_anchor_points(width: int, height: int, strides: tuple[int, ...]) -> np.ndarray:
    """Return (anchors, 5): each anchor point twice (x, y, x, y), then its stride."""
    levels = []
    for stride in strides:
        y, x = (np.indices((height // stride, width // stride), np.float32).reshape(2, -1) + 0.5) * stride
        levels.append(np.column_stack([x, y, x, y, np.full_like(x, stride)]))
    return np.concatenate(levels)
