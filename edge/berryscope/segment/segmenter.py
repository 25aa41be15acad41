"""Instance segmentation of images of any size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from berryscope.bundles.manifest import ModelSpec, Precision
from berryscope.detections import Detections
from berryscope.inference.backends import open_runner
from berryscope.inference.model import Model
from berryscope.inference.runners.base import Runner
from berryscope.pictures import validate_image
from berryscope.preprocess.tiling import LEVEL_STEP, ImagePyramid, Tile, plan_tiles
from berryscope.recipe import InferenceConfig
from berryscope.segment.masks import Mask, Segmentation
from berryscope.segment.tile_predictor import TilePrediction, TilePredictor, select_nms_indices
from berryscope.segment.tile_selection import select_tiles


class Segmenter(Model):
    task = "segment"

    @classmethod
    def from_runners(cls, spec: ModelSpec, runners: Mapping[str, Runner], min_score: float | None = None) -> Segmenter:
        """Create a segmenter without a bundle, from a runner for each of `ROLES`."""
        config = InferenceConfig(spec, spec.score_threshold if min_score is None else min_score)
        segmenter = cls._create_without_bundle(config, spec.name)
        segmenter._set_runners(runners)
        return segmenter

    def _open_networks(self, backend: str | None, precision: Precision | None) -> None:
        boxes = open_runner(self.bundle, "boxes", backend, precision)
        self._set_runners({"boxes": boxes, "masks": open_runner(self.bundle, "masks", boxes.backend, boxes.precision)})

    def _set_runners(self, runners: Mapping[str, Runner]) -> None:
        self.backend, self.precision = runners["boxes"].backend, runners["boxes"].precision
        self._runners, self._predictor = runners, TilePredictor(runners, self._config)

    def segment(self, bgr: np.ndarray) -> Segmentation:
        detections, mask_probs = self._predict_image(bgr, with_masks=True)
        masks = list(map(Mask.from_probabilities, mask_probs, detections.boxes))
        return Segmentation(self._add_diameters(detections, bgr), masks, mask_probs)

    def detect(self, bgr: np.ndarray) -> Detections:
        """Return the same detections as `segment`, faster, without masks."""
        detections, _ = self._predict_image(bgr, with_masks=False)
        return self._add_diameters(detections, bgr)

    def _close_networks(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def _predict_image(self, bgr: np.ndarray, with_masks: bool) -> tuple[Detections, list[np.ndarray]]:
        validate_image(bgr)
        (height, width), tile_size = bgr.shape[:2], self.spec.input_size
        tiles = plan_tiles(width, height, tile_size, self.spec.berry_pixels, max_tile_size=tile_size)
        with self._lock:
            self._require_open()
            parts = list(self._predict_tiles(bgr, tiles, with_masks))
        fields = [(part.detections.boxes, part.detections.scores, part.detections.classes) for part in parts]
        boxes, scores, classes = map(np.concatenate, zip(*fields, strict=True))
        merged = Detections(boxes, scores, classes, capped=any(part.detections.capped for part in parts))
        keep = select_nms_indices(boxes, scores, self.spec.suppression, np.ones(len(boxes), bool))
        detections, indices = self._filter_detections(merged[keep], width, height)
        mask_probs = [probs for part in parts for probs in part.masks]
        return detections, [mask_probs[index] for index in keep[indices]] if with_masks else []

    def _predict_tiles(self, bgr: np.ndarray, tiles: Sequence[Tile], with_masks: bool) -> Iterator[TilePrediction]:
        """Run the downscaled levels first, since their candidates can eliminate most full-resolution tiles."""
        pyramid, candidates = ImagePyramid(bgr), [np.empty((0, 5))]
        for tile in (tile for tile in tiles if tile.factor > 1):
            for prediction in self._predictor(pyramid, tile, with_masks):
                candidates += [prediction.candidates] if tile.factor == LEVEL_STEP else []
                yield prediction
        finest = [tile for tile in tiles if tile.factor == 1]
        for tile in select_tiles(finest, np.concatenate(candidates), self.spec.score_threshold):
            yield from self._predictor(pyramid, tile, with_masks)
