"""Removal of the nested and image-spanning boxes that multi-scale inference produces.

A fine pyramid level can detect part of a large berry as a small one, and a coarse level a whole cluster as one berry.
NMS keeps both, since their IoU is low.
"""

import numpy as np

from berryscope.inference.decode.range_search import find_points_in_boxes
from berryscope.preprocess.tiling import LEVEL_OVERLAP_PIXELS

_CONFIDENT_SCORE = 0.5
# Adjacent berries have similar sizes, and extend beyond each other's boxes.
_MAX_INNER_SIZE_RATIO = 0.7
_MIN_INSIDE_FRACTION = 0.85
_SPANNING_FRACTION = 0.9


def is_image_spanning(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return a mask (N,) of the large boxes that span the image: usually a tarpaulin or a covered lens."""
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    spanning = (widths >= _SPANNING_FRACTION * width) | (heights >= _SPANNING_FRACTION * height)
    return spanning & (np.maximum(widths, heights) > LEVEL_OVERLAP_PIXELS[1])


def resolve_nested_boxes(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices of the `boxes` (N, 4) to keep.

    An outer box is dropped if it contains two confident boxes, or is unconfident and contains a higher-scoring one.
    Otherwise its inner boxes are dropped: a calyx can resemble a berry, but a berry has only one.
    """
    outer, inner = _find_nested_pairs(boxes)
    confident = scores >= _CONFIDENT_SCORE
    dropped = np.bincount(outer[confident[inner]], minlength=len(boxes)) >= 2
    dropped[outer[~confident[outer] & (scores[inner] > scores[outer])]] = True
    dropped[inner[~dropped[outer]]] = True
    return np.flatnonzero(~dropped)


def _find_nested_pairs(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = boxes.T[:2], boxes.T[2:]
    centers, sizes = (low + high) / 2, high - low
    longer_sides = np.maximum(*sizes)
    large = np.flatnonzero(longer_sides >= LEVEL_OVERLAP_PIXELS[0])
    if not len(large):
        return large, large
    outer, inner = find_points_in_boxes(centers, low[:, large], high[:, large])
    outer = large[outer]

    intersection = np.minimum(high[:, outer], high[:, inner]) - np.maximum(low[:, outer], low[:, inner])
    # A berry is round, so an object in a corner of its box is not part of it.
    in_ellipse = np.hypot(*((centers[:, inner] - centers[:, outer]) / sizes[:, outer])) <= 0.5
    nested = (
        in_ellipse
        & (longer_sides[inner] <= _MAX_INNER_SIZE_RATIO * longer_sides[outer])
        & (intersection.prod(axis=0) >= _MIN_INSIDE_FRACTION * sizes[:, inner].prod(axis=0))
    )
    return outer[nested], inner[nested]
