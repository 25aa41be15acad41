"""Mask IoU, computed on crops and never on full-size masks."""

from collections.abc import Sequence

import numpy as np

from berryscope.inference.metrics.matching import IOU_THRESHOLDS, Overlaps, compute_box_overlaps

MaskCrop = tuple[int, int, np.ndarray]
"""The crop's left and top in image pixels, and its boolean mask."""


def rasterize_polygons(parts: Sequence[np.ndarray], width: int, height: int) -> MaskCrop:
    """Rasterize one berry's polygons as COCO does, within an image of `width` x `height`."""
    from pycocotools import mask

    points = np.concatenate([*parts, np.empty((0, 2))]).clip(0, (width, height))
    if not len(points):
        return 0, 0, np.zeros((0, 0), bool)
    corner = np.floor(points.min(0))
    columns, rows = np.maximum(np.ceil(points.max(0)) - corner, 1).astype(int).tolist()
    rle = mask.frPyObjects([(part - corner).ravel().tolist() for part in parts], rows, columns)
    return int(corner[0]), int(corner[1]), mask.decode(mask.merge(rle)).astype(bool)


def compute_mask_overlaps(masks: Sequence[MaskCrop], targets: Sequence[MaskCrop]) -> Overlaps:
    """Return the mask IoU of pairs whose crops overlap; 0 where their areas rule out an IoU of 0.5."""
    boxes, target_boxes = _get_crop_boxes(masks), _get_crop_boxes(targets)
    pairs = compute_box_overlaps(boxes, target_boxes, min_iou=1e-9)
    areas, target_areas = (np.array([np.count_nonzero(crop[2]) for crop in crops]) for crops in (masks, targets))
    iou = np.zeros(len(pairs.iou))
    for index, (i, j) in enumerate(zip(pairs.detection_indices, pairs.target_indices, strict=True)):
        smaller, larger = sorted((areas[i], target_areas[j]))
        if smaller >= max(IOU_THRESHOLDS[0] * larger, 1):
            window = (*np.maximum(boxes[i], target_boxes[j])[:2], *np.minimum(boxes[i], target_boxes[j])[2:])
            intersection = np.count_nonzero(_slice_crop(masks[i], *window) & _slice_crop(targets[j], *window))
            iou[index] = intersection / (smaller + larger - intersection)
    return pairs._replace(iou=iou)


def _get_crop_boxes(crops: Sequence[MaskCrop]) -> np.ndarray:
    return np.array([(x, y, x + pixels.shape[1], y + pixels.shape[0]) for x, y, pixels in crops], int).reshape(-1, 4)


def _slice_crop(crop: MaskCrop, left: int, top: int, right: int, bottom: int) -> np.ndarray:
    x, y, pixels = crop
    return pixels[top - y : bottom - y, left - x : right - x]
