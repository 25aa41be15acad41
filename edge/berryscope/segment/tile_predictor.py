"""The HPPEM cascade on one tile.

The `boxes` graph proposes and refines a fixed number of boxes, and passes its features to the `masks` graph, which
predicts `MASK_BATCH` masks per run.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from berryscope.bundles.manifest import NmsConfig
from berryscope.detections import Detections
from berryscope.inference.decode.nms import apply_nms
from berryscope.inference.runners.base import Runner
from berryscope.preprocess.enhance import Enhancer
from berryscope.preprocess.tiling import PADDING_GRAY, ImagePyramid, Tile
from berryscope.recipe import InferenceConfig

ROLES = ("boxes", "masks")
MASK_BATCH = 16
_CROWDED_OBJECTNESS = 0.25
_MIN_CANDIDATE_SCORE = 0.05
_MIN_SPLIT_SIZE = 96
_SPLIT_MARGIN = 48
# Two tiles predict slightly different centers for a berry. Near a seam both report it, and NMS keeps one.
_SEAM_MARGIN = 8


class TilePrediction(NamedTuple):
    detections: Detections
    masks: list[np.ndarray]
    """Mask probabilities (M, M) per detection; empty unless requested."""
    candidates: np.ndarray
    """(N, 5): box and score of every possible berry, of any size."""


class TilePredictor:
    def __init__(self, runners: Mapping[str, Runner], config: InferenceConfig) -> None:
        self._runners, self._config = runners, config
        self._enhancer = Enhancer(config.spec.enhance, config.white_balance_lut)

    def __call__(self, pyramid: ImagePyramid, tile: Tile, with_masks: bool) -> Iterator[TilePrediction]:
        """Yield the prediction for `tile`, or for its subtiles if even its weakest proposal has high objectness."""
        size = self._config.spec.input_size
        image = np.full((1, size, size, 3), PADDING_GRAY, np.uint8)
        self._enhancer(pyramid.crop_tile(tile), image[0, : tile.height, : tile.width])
        outputs = self._runners["boxes"].infer({"image": image})
        crowded = bool(outputs["objectness"].min() > _CROWDED_OBJECTNESS)
        if crowded and len(subtiles := _split_tile(tile)) > 1:
            for subtile in subtiles:
                yield from self(pyramid, subtile, with_masks)
            return

        boxes = np.minimum(outputs["boxes"][0], np.array([tile.width, tile.height] * 2, np.float32))
        image_boxes = (boxes + np.array([tile.x, tile.y] * 2, np.float32)) * tile.factor
        probabilities = outputs["probabilities"][0]
        # Geometric mean of the top class and of all classes, so that a berry between two maturities is kept.
        scores, classes = np.sqrt(probabilities.max(1) * probabilities.sum(1)), probabilities.argmax(1)
        centers, wh = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        in_region = (centers + _SEAM_MARGIN >= tile.valid_region[:2]) & (centers - _SEAM_MARGIN < tile.valid_region[2:])
        valid = (in_region & (wh >= 1)).all(1)
        in_range = (wh.max(1) >= tile.size_range[0]) & (wh.max(1) <= tile.size_range[1])

        nms = self._config.spec.suppression
        keep = select_nms_indices(boxes, scores, nms, valid & in_range & (scores >= self._config.min_raw_score))
        masks = list(self._predict_masks(outputs["features"], boxes[keep], classes[keep])) if with_masks else []
        detections = Detections(image_boxes[keep], scores[keep], self._config.maturity_indices[classes[keep]], crowded)
        candidates = select_nms_indices(boxes, scores, nms, valid & (scores >= _MIN_CANDIDATE_SCORE))
        yield TilePrediction(detections, masks, np.column_stack([image_boxes[candidates], scores[candidates]]))

    def _predict_masks(self, features: np.ndarray, boxes: np.ndarray, classes: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(boxes), MASK_BATCH):
            rows = np.arange(start, start + MASK_BATCH).clip(max=len(boxes) - 1)[None]
            inputs = {"features": features, "regions": boxes[rows], "classes": classes[rows].astype(np.int32)}
            yield from self._runners["masks"].infer(inputs)["masks"][0, : len(boxes) - start].astype(np.float32)


def select_nms_indices(boxes: np.ndarray, scores: np.ndarray, nms: NmsConfig, mask: np.ndarray) -> np.ndarray:
    """Return the indices of the `boxes` (N, 4) in `mask` (N,) that NMS keeps, in descending score order."""
    keep = np.flatnonzero(mask)
    keep = keep[np.argsort(-scores[keep], kind="stable")]
    return keep[apply_nms(boxes[keep], nms)]


def _split_tile(tile: Tile) -> list[Tile]:
    """Split the valid region of `tile` in half along each axis that is long enough, with a margin of context."""
    splits = []
    for start, end, length in zip(tile.valid_region[:2], tile.valid_region[2:], (tile.width, tile.height), strict=True):
        end = min(end, length)
        edges = (start, (start + end) // 2, end) if end - start > _MIN_SPLIT_SIZE else (start, end)
        splits.append([(max(a - _SPLIT_MARGIN, 0), a, b, min(b + _SPLIT_MARGIN, length)) for a, b in pairwise(edges)])
    return [
        replace(
            tile,
            x=tile.x + left,
            y=tile.y + top,
            width=right - left,
            height=bottom - top,
            valid_region=(x0 - left, y0 - top, x1 - left, y1 - top),
        )
        for (left, x0, x1, right), (top, y0, y1, bottom) in product(*splits)
    ]
