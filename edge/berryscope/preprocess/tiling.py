"""Tiled, multi-scale inference: the tiles of an image pyramid, and the boxes that each tile may report.

The levels are full resolution, a quarter of it, and so on until the image fits the training size. Each level detects
its own range of berry sizes, and a large level is split into overlapping tiles.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import cv2
import numpy as np

TILE_ALIGNMENT = 32
"""Input sizes and tile origins are multiples of this, so that adjacent tiles share one anchor grid."""
PADDING_GRAY = 114
LEVEL_STEP = 4
MAX_TILE_SIZE = 1280
TILE_OVERLAP = 128
_STRIP_ROWS = 96
# Berry sizes in this range are detected on both adjacent levels, so that none is missed between levels.
LEVEL_OVERLAP_PIXELS = (128, 192)
# A larger box that extends this far into the tile overlap is part of a berry that a coarser level detects whole.
TRUNCATED_MIN_SIZE, TRUNCATED_MIN_OVERHANG = 140, TILE_OVERLAP // 2 - 4


@dataclass(frozen=True)
class Tile:
    """One network input. All lengths are in pixels of the tile's pyramid level."""

    factor: int
    """The level's downscale factor, a power of two."""
    x: int
    y: int
    width: int
    height: int
    input_width: int
    input_height: int
    """The padded input size, which all tiles of a level share. The pixels are in its top left corner."""
    valid_region: tuple[int, int, int, int]
    """Left, top, right, bottom, relative to the tile. Only anchor points inside it produce boxes."""
    size_range: tuple[float, float]
    """Only boxes whose longer side is in this closed range are kept."""

    def is_truncated(self, boxes: np.ndarray, longer_sides: np.ndarray) -> np.ndarray:
        """Return a mask (N,) of the large `boxes` (N, 4) that end at the tile's edge, and so would count twice."""
        truncated = (longer_sides > TRUNCATED_MIN_SIZE) & math.isfinite(self.size_range[1])
        if truncated.any():
            truncated &= ((boxes - self.valid_region) * (-1, -1, 1, 1)).max(axis=1) >= TRUNCATED_MIN_OVERHANG
        return truncated


@lru_cache(maxsize=16)
def plan_tiles(
    width: int, height: int, input_size: int, berry_pixels: tuple[float, float], max_tile_size: int = MAX_TILE_SIZE
) -> tuple[Tile, ...]:
    """Return the tiles of a `width` x `height` image, finest level first, in row-major order."""
    scale = min(1.0, berry_pixels[1] / LEVEL_OVERLAP_PIXELS[1])
    tiles: list[Tile] = []
    factor, min_size = 1, 0.0
    while True:
        is_last = max(width, height) <= input_size or min(width, height) < TILE_ALIGNMENT
        size_range = (min_size, math.inf if is_last else LEVEL_OVERLAP_PIXELS[1] * scale)
        for y, x in product(_split_axis(height, max_tile_size), _split_axis(width, max_tile_size)):
            valid = (x.valid[0], y.valid[0], x.valid[1], y.valid[1])
            tiles.append(Tile(factor, x.start, y.start, x.size, y.size, x.padded, y.padded, valid, size_range))
        if is_last:
            return tuple(tiles)
        width, height, factor = width // LEVEL_STEP, height // LEVEL_STEP, factor * LEVEL_STEP
        min_size = LEVEL_OVERLAP_PIXELS[0] * scale / LEVEL_STEP


def downscale_image(bgr: np.ndarray, factor: int) -> np.ndarray:
    """Downscale by `factor`, a power of two, by repeated halving: OpenCV's fast path, which a GPU can round alike.

    It works in strips, so that the intermediate images stay in the CPU cache.
    """
    downscaled = np.empty((bgr.shape[0] // factor, bgr.shape[1] // factor, 3), np.uint8)
    for top in range(0, len(downscaled), _STRIP_ROWS):
        target = downscaled[top : top + _STRIP_ROWS]
        strip = bgr[top * factor : (top + len(target)) * factor, : target.shape[1] * factor]
        while len(strip) > len(target):
            strip = cv2.resize(strip, (strip.shape[1] // 2, len(strip) // 2), interpolation=cv2.INTER_AREA)
        target[...] = strip
    return downscaled


class ImagePyramid:
    """An image and its downscaled levels, each computed on first use."""

    def __init__(self, bgr: np.ndarray) -> None:
        self.size = bgr.shape[1], bgr.shape[0]
        self._by_factor = {1: bgr}

    def crop_tile(self, tile: Tile) -> np.ndarray:
        return self._get_level(tile.factor)[tile.y : tile.y + tile.height, tile.x : tile.x + tile.width]

    def _get_level(self, factor: int) -> np.ndarray:
        if factor not in self._by_factor:
            self._by_factor[factor] = downscale_image(self._get_level(factor // LEVEL_STEP), LEVEL_STEP)
        return self._by_factor[factor]


@dataclass(frozen=True)
class _Span:
    start: int
    size: int
    padded: int
    valid: tuple[int, int]


def _split_axis(length: int, max_tile_size: int) -> list[_Span]:
    """Return the fewest equal spans that cover `length`. Each is valid up to the center of its overlaps."""
    count = max(1, math.ceil((length - TILE_OVERLAP) / (max_tile_size - TILE_OVERLAP)))
    padded = math.ceil((length + (count - 1) * TILE_OVERLAP) / count / TILE_ALIGNMENT) * TILE_ALIGNMENT
    spans = []
    for index in range(count):
        start = index * (padded - TILE_OVERLAP)
        valid = (TILE_OVERLAP // 2 if index else 0, padded - TILE_OVERLAP // 2 if index < count - 1 else padded)
        spans.append(_Span(start, min(padded, length - start), padded, valid))
    return spans
