"""Greedy non-maximum suppression (NMS) by Alpha-EIoU: a box is dropped if `IoU - penalty ** alpha` with a kept,
higher-scoring box exceeds the threshold. With Cw x Ch the box that encloses both,

penalty = (distance of centers)^2 / (Cw^2 + Ch^2) + (difference of widths)^2 / Cw^2 + (difference of heights)^2 / Ch^2

The boxes are sorted by x0, so that each is compared only with a vertical strip of them, in `nms_kernel`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from berryscope.bundles.manifest import NmsConfig

if TYPE_CHECKING:
    from berryscope.preprocess.jit.compiler import NativeFunction

_PADDING_COLUMNS = 32  # the kernel's vector loads may read past the last box


def apply_nms(boxes: np.ndarray, config: NmsConfig) -> np.ndarray:
    """Return the indices to keep of `boxes` (N, 4), which are in descending score order."""
    return apply_nms_with_voting(boxes, np.ones(len(boxes), np.float32), config)[0]


def apply_nms_with_voting(boxes: np.ndarray, scores: np.ndarray, config: NmsConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return `apply_nms`'s indices and the kept boxes (K, 4), refined by score-weighted box voting if `config.vote`."""
    count = len(boxes)
    if not count:
        return np.empty(0, np.intp), boxes
    x_order = boxes[:, 0].argsort()
    table = np.zeros((6, count + _PADDING_COLUMNS), np.float32)
    table[:4, :count], table[4, :count], table[5, :count] = boxes[x_order].T, scores[x_order], x_order
    # The IoU of two boxes is at most that of their x intervals, which bounds the distance between their left edges.
    widths, strips = boxes[:, 2] - boxes[:, 0], np.empty((3, count), np.int64)
    strips[0, x_order] = np.arange(count)
    strips[1] = table[0, :count].searchsorted(boxes[:, 0] - widths * (1 / config.threshold - 1))
    strips[2] = table[0, :count].searchsorted(boxes[:, 0] + widths * (1 - config.threshold), "right")
    votes = np.zeros((count, 5), np.float32)
    _get_kernel(config)(table.ctypes.data, strips.ctypes.data, votes.ctypes.data, table.shape[1], count)
    keep = np.flatnonzero(table[5, strips[0]] >= 0)
    return keep, boxes[keep] + votes[keep, :4] / votes[keep, 4:] if config.vote else boxes[keep]


@lru_cache(maxsize=8)
def _get_kernel(config: NmsConfig) -> NativeFunction:
    from berryscope.preprocess.jit.compiler import NativeFunction

    return NativeFunction("berryscope.inference.decode.nms_kernel", (config.alpha, config.threshold), arguments=5)
