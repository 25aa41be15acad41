"""The detection pipeline on the CPU, around any `Runner`."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from berryscope.detections import Detections
from berryscope.inference.decode.boxes import Candidates, decode_boxes
from berryscope.inference.decode.nms import apply_nms_with_voting
from berryscope.inference.runners.base import Runner
from berryscope.preprocess.enhance import Enhancer
from berryscope.preprocess.tiling import PADDING_GRAY, ImagePyramid, Tile
from berryscope.recipe import MAX_CANDIDATES, InferenceConfig

STAGES = ("preprocess", "network", "decode")


class CpuPipeline:
    def __init__(self, runner: Runner, config: InferenceConfig, cores: int | None = None) -> None:
        self.config, self.backend, self.precision = config, runner.backend, runner.precision
        self._runner = runner
        self._enhancer = Enhancer(config.spec.enhance, config.white_balance_lut, cores)
        self._maturities = config.maturity_indices
        self.timings = dict.fromkeys(STAGES, 0.0)
        """Seconds per stage for the last image."""
        self._stage_start = 0.0

    def submit(self, bgr: np.ndarray) -> Callable[[], Detections]:
        """Run synchronously, since the network alone saturates all cores."""
        self.timings, self._stage_start = dict.fromkeys(STAGES, 0.0), perf_counter()
        pyramid = ImagePyramid(bgr)
        tiles = self.config.get_tiles(*pyramid.size)
        detections = self._merge_candidates([self._predict_tile(pyramid, tile) for tile in tiles])
        return lambda: detections

    def _predict_tile(self, pyramid: ImagePyramid, tile: Tile) -> Candidates:
        image = np.empty((tile.input_height, tile.input_width, 3), np.uint8)
        image[tile.height :] = image[:, tile.width :] = PADDING_GRAY
        self._enhancer(pyramid.crop_tile(tile), image[: tile.height, : tile.width])
        self._record_time("preprocess")
        predictions = self._runner.infer({"image": image[None]})["predictions"][0]
        self._record_time("network")
        candidates = decode_boxes(predictions, tile, self.config, *pyramid.size)
        self._record_time("decode")
        return candidates

    def _merge_candidates(self, tile_candidates: Sequence[Candidates]) -> Detections:
        """Rank the candidates of all tiles by logit, and apply NMS."""
        boxes, class_logits = map(np.concatenate, zip(*tile_candidates, strict=True))
        classes = class_logits.argmax(axis=1)
        logits = class_logits[np.arange(len(classes)), classes]
        ranked = (-logits).argsort(kind="stable")[:MAX_CANDIDATES]
        scores, is_capped = 1 / (1 + np.exp(-logits[ranked])), len(boxes) > MAX_CANDIDATES
        keep, boxes = apply_nms_with_voting(boxes[ranked], scores, self.config.spec.suppression)
        self._record_time("decode")
        return Detections(boxes, scores[keep], self._maturities[classes[ranked[keep]]], capped=is_capped)

    def close(self) -> None:
        self._runner.close()

    def _record_time(self, stage: str) -> None:
        now = perf_counter()
        self.timings[stage] += now - self._stage_start
        self._stage_start = now
