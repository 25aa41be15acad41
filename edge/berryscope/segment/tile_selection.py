"""Selecting the tiles of a close-up that need inference at full resolution.

Most of an image of one cluster is background. If the berries are large on the next coarser level, that level detects
all at a similar distance, and only the tiles where it has a candidate are run at full resolution.
"""

from collections.abc import Sequence

import numpy as np

from berryscope.preprocess.tiling import Tile

_MIN_BERRIES = 3
_LARGE_PIXELS = 80
_SIZE_QUANTILE = 0.2


def select_tiles(tiles: Sequence[Tile], candidates: np.ndarray, threshold: float) -> list[Tile]:
    """Return the full-resolution `tiles` to run, given the coarser level's `candidates` (N, 5): box and score."""
    boxes, confident = candidates[:, :4], candidates[:, 4] >= threshold
    sizes = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    if confident.sum() < _MIN_BERRIES or np.quantile(sizes[confident], _SIZE_QUANTILE) < _LARGE_PIXELS:
        return list(tiles)
    # Larger boxes are left to the coarser level.
    small = boxes[sizes <= 1.25 * tiles[0].size_range[1]]
    regions = np.array([np.add(tile.valid_region, (tile.x, tile.y) * 2) for tile in tiles])[:, None]
    intersects = ((small[:, 2:] > regions[..., :2]) & (small[:, :2] < regions[..., 2:])).all(axis=2).any(axis=1)
    return [tile for tile, is_selected in zip(tiles, intersects, strict=True) if is_selected]
