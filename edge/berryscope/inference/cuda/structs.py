"""Host-side packing of the structs in kernels/structs.cu."""

import struct
from collections.abc import Sequence

import numpy as np

from berryscope.preprocess.settings import LUMINANCE_BGR
from berryscope.preprocess.tiling import Tile

MAX_BATCH = 4
"""The maximum number of tiles per network run."""

_TILE = struct.Struct("4i7fI")
BATCH_BYTES = MAX_BATCH * _TILE.size
CANDIDATE = np.dtype([("box", "f4", 4), ("logit", "f4"), ("order", "u4"), ("label", "i4"), ("score", "f4")])
COUNTERS = ("candidates", "tickets", "detections")


def pack_batch(tiles: Sequence[Tile], first_anchor: int = 0, anchors_per_tile: int = 0) -> bytes:
    packed = (
        _TILE.pack(
            *(tile.x, tile.y, tile.width, tile.height),
            *(*tile.valid_region, *tile.size_range, tile.factor),
            first_anchor + index * anchors_per_tile,
        )
        for index, tile in enumerate(tiles)
    )
    return b"".join(packed).ljust(BATCH_BYTES, b"\0")


def pack_tables(white_balance_lut: np.ndarray) -> bytes:
    encoded = white_balance_lut / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return (linear * LUMINANCE_BGR).T.astype(np.float32).tobytes() + white_balance_lut.T.tobytes()
