"""YUV to BGR conversion.

FFmpeg's fast path is off by one or two levels, enough to grade one immature berry in fifteen as semi-mature. Its exact
path is several times slower than OpenCV.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

import av
import cv2
import numpy as np

_PLANAR = re.compile(r"yuvj?4\d\dp(?:(\d+)le)?")
# Luma coefficients (Kr, Kb), by ITU-T H.273 matrix code.
_BT601, _BT2020 = (0.299, 0.114), (0.2627, 0.0593)
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: _BT2020, 10: _BT2020}
_UNSPECIFIED, _FULL_RANGE = 2, 2


class YuvEncoding(NamedTuple):
    weights: tuple[float, float]
    is_full_range: bool

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> YuvEncoding:
        """Use the matrix of `frame`, else that of its primaries, else BT.601, which FFmpeg and OpenCV write."""
        matrix = frame.colorspace
        if matrix == _UNSPECIFIED and frame.color_primaries in (1, 9):
            matrix = frame.color_primaries
        return cls(_LUMA_WEIGHTS.get(matrix, _BT601), frame.color_range == _FULL_RANGE or "yuvj" in frame.format.name)


def get_planes(frame: av.VideoFrame) -> list[np.ndarray] | None:
    """Return views of the Y, U and V planes of `frame`, or None if its format is not planar YUV."""
    if not (match := _PLANAR.fullmatch(frame.format.name)):
        return None
    dtype = np.dtype(np.uint16 if match[1] else np.uint8)
    return [
        np.ndarray((plane.height, plane.width), dtype, memoryview(plane), strides=(plane.line_size, dtype.itemsize))
        for plane in frame.planes
    ]


def to_bgr(planes: list[np.ndarray], encoding: YuvEncoding, bits: int) -> np.ndarray:
    luma, *chroma = planes
    height, width = luma.shape
    if bits == 8 and encoding == (_BT601, False) and chroma[0].shape == (height / 2, width / 2):
        packed = np.concatenate([plane.ravel() for plane in planes]).reshape(-1, width)
        return cv2.cvtColor(packed, cv2.COLOR_YUV2BGR_I420)  # the only encoding with a fast path in OpenCV
    full_size = [cv2.resize(plane, (width, height), interpolation=cv2.INTER_NEAREST) for plane in chroma]
    bgr = cv2.transform(cv2.merge([luma, *full_size]), _compute_matrix(encoding, bits))
    return bgr if bits == 8 else cv2.convertScaleAbs(bgr, alpha=255 / (2**bits - 1))


@lru_cache(maxsize=16)
def _compute_matrix(encoding: YuvEncoding, bits: int) -> np.ndarray:
    """Return the (3, 4) matrix from (Y, U, V, 1) to BGR, both of depth `bits`."""
    (red, blue), step, max_level = encoding.weights, 2 ** (bits - 8), 2**bits - 1
    to_blue, to_red = np.array([1, 2 - 2 * blue, 0]), np.array([1, 0, 2 - 2 * red])
    to_green = (np.array([1, 0, 0]) - red * to_red - blue * to_blue) / (1 - red - blue)
    black, spans = (0, np.full(3, max_level)) if encoding.is_full_range else (16, step * np.array([219, 224, 224]))
    scaled = np.array([to_blue, to_green, to_red]) * max_level / spans
    return np.column_stack([scaled, -scaled @ (step * np.array([black, 128, 128]))]).astype(np.float32)
