"""Compactness: the fraction of its minimum-area rotated rectangle that a cluster fills."""

from collections.abc import Sequence

import cv2
import numpy as np

from berryscope.segment.masks import Mask, Segmentation, compute_mask_boxes

_BLUR_SIGMA = 1.6
_PADDING = 6
_TARGET_BERRY_PIXELS, _MAX_UPSCALE = 180, 6


def compute_cluster_compactness(segmentation: Segmentation, members: np.ndarray) -> tuple[float, np.ndarray]:
    """`compute_compactness` for the berries at indices `members`. Small masks are upsampled, for 1% area accuracy."""
    boxes = segmentation.berries.boxes[members]
    scale = min(_TARGET_BERRY_PIXELS / float(np.median(boxes[:, 2:] - boxes[:, :2])), _MAX_UPSCALE)
    if scale <= 1:
        return compute_compactness([segmentation.masks[index] for index in members])
    probabilities = [segmentation.probabilities[index] for index in members]
    compactness, corners = compute_compactness(list(map(Mask.from_probabilities, probabilities, boxes * scale)))
    return compactness, corners / scale


def compute_compactness(masks: Sequence[Mask]) -> tuple[float, np.ndarray]:
    """Return the union area of `masks` over that of their minimum-area rectangle, and its (4, 2) corners."""
    rectangle = cv2.minAreaRect(np.concatenate([_find_subpixel_contour(mask) for mask in masks]))
    _, (width, height), _ = rectangle
    return min(1.0, _compute_union_area(masks) / (width * height)), cv2.boxPoints(rectangle)


def _compute_union_area(masks: Sequence[Mask]) -> int:
    """Count pixels mask by mask, subtracting overlaps, since one canvas for all could be larger than the image."""
    boxes, area = compute_mask_boxes(masks), 0
    for index, mask in enumerate(masks):
        uncovered = mask.pixels.copy()
        start, end = np.maximum(boxes[:index, :2], boxes[index, :2]), np.minimum(boxes[:index, 2:], boxes[index, 2:])
        for earlier in np.flatnonzero((start < end).all(axis=1)).tolist():
            covered = masks[earlier].pixels[_get_slices(masks[earlier], start[earlier], end[earlier])]
            uncovered[_get_slices(mask, start[earlier], end[earlier])] &= ~covered
        area += int(np.count_nonzero(uncovered))
    return area


def _get_slices(mask: Mask, start: np.ndarray, end: np.ndarray) -> tuple[slice, slice]:
    return slice(start[1] - mask.y, end[1] - mask.y), slice(start[0] - mask.x, end[0] - mask.x)


def _find_subpixel_contour(mask: Mask) -> np.ndarray:
    """Return (K, 2) image points on the 0.5 level set of the blurred `mask`.

    A rectangle fitted to whole pixels is off by up to a pixel, depending on its angle, which changes a small cluster's
    compactness by several percent when the camera rotates.
    """
    padded = np.pad(mask.pixels.astype(np.float32), _PADDING)
    level = cv2.GaussianBlur(padded, (0, 0), _BLUR_SIGMA) - 0.5
    height, width = mask.pixels.shape
    if level.max() < 0.4:  # too thin to keep an interior after blurring
        points = np.array([(0, 0), (width, 0), (width, height), (0, height)])
    else:
        points = np.concatenate([_find_zero_crossings(level), _find_zero_crossings(level.T)[:, ::-1]]) + 0.5 - _PADDING
    return (points + np.array([mask.x, mask.y])).astype(np.float32)


def _find_zero_crossings(level: np.ndarray) -> np.ndarray:
    """Return the (K, 2) x, y points at which the rows of `level` change sign."""
    y, x = np.nonzero(np.diff(level > 0, axis=1))
    return np.column_stack([x + level[y, x] / (level[y, x] - level[y, x + 1]), y])
