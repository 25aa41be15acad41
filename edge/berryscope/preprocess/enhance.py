"""I-MSRCR on the CPU. With `I` in 0..255:

L = 2.55 L*(I) + 1, where L* is CIE lightness
MSR = mean over the scales s of log L - log(G_s * L), the Gaussians reflected at the border
C_i = beta (log(alpha (I_i + 1)) - log sum_j (I_j + 1))
out_i = clip(3 w_i (I_i + C_i MSR), 0, 255)

`enhance_kernel` does all of that in one pass. This module runs it on one band of rows per core.
"""

from __future__ import annotations

import threading
from functools import lru_cache
from itertools import pairwise

import cv2
import numpy as np

from berryscope.pictures import validate_image
from berryscope.preprocess.settings import EnhanceSettings
from berryscope.system.cores import get_thread_count, run_in_parallel

_MARGIN = 32
"""Padding floats on each side of a scratch row: more than the widest blur radius and than the vector width."""
_MIN_BAND_ROWS = 64
_CACHE_LINE_FLOATS = 16


class Enhancer:
    """Applies a white-balance table (256, 3), then I-MSRCR; either may be None. Thread-safe."""

    def __init__(
        self, settings: EnhanceSettings | None, lut: np.ndarray | None = None, cores: int | None = None
    ) -> None:
        self._threads = get_thread_count(cores)
        is_identity = lut is None or (lut == np.arange(256)[:, None]).all()
        self._lut = None if lut is None or is_identity else lut[None]
        self._kernel = None if settings is None else _EnhanceKernel.from_settings(settings)

    def __call__(self, bgr: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the enhanced uint8 (H, W, 3) image, in `out` if passed, which may be a view of a larger image."""
        validate_image(bgr)
        target = np.empty(bgr.shape, np.uint8) if out is None else out
        if (target.shape, target.dtype, target.flags.writeable) != (bgr.shape, np.uint8, True):
            raise ValueError(f"expected `out` to be writeable uint8 of shape {bgr.shape}")
        balanced = bgr if self._lut is None else cv2.LUT(bgr, self._lut)
        if self._kernel is None:
            target[...] = balanced
        elif bgr.shape[1] >= _MARGIN and _has_packed_rows(target) and not np.may_share_memory(balanced, target):
            self._kernel.run(balanced if _has_packed_rows(balanced) else balanced.copy(), target, self._threads)
        else:
            # Reflection padding makes the image wide enough, and leaves each pixel's neighborhood unchanged.
            padded = np.ascontiguousarray(np.pad(balanced, ((0, 0), (0, _MARGIN), (0, 0)), "reflect"))
            self._kernel.run(padded, result := np.empty_like(padded), self._threads)
            target[...] = result[:, : bgr.shape[1]]
        return target


def _has_packed_rows(image: np.ndarray) -> bool:
    return image.strides[1:] == (3, 1)


class _EnhanceKernel:
    def __init__(self, settings: EnhanceSettings) -> None:
        from berryscope.preprocess.jit.compiler import NativeFunction

        self._radius, self._ring_rows = settings.max_radius, 1 << (2 * settings.max_radius).bit_length()
        self._scratch_rows, self._scratch = self._ring_rows + len(settings.scales), threading.local()
        kernel_settings = (settings, settings.compute_gaussian_kernels(), self._ring_rows, _MARGIN)
        self._function = NativeFunction("berryscope.preprocess.enhance_kernel", kernel_settings, arguments=11)

    @staticmethod
    @lru_cache(maxsize=8)
    def from_settings(settings: EnhanceSettings) -> _EnhanceKernel:
        return _EnhanceKernel(settings)

    def run(self, image: np.ndarray, out: np.ndarray, threads: int) -> None:
        height, width = image.shape[:2]
        rows, columns = _get_reflected_indices(height, self._radius), _get_reflected_indices(width, self._radius)
        # An odd number of cache lines, or the rows of the ring would map to the same cache sets.
        pitch = ((width + 3 * _MARGIN) // _CACHE_LINE_FLOATS + 1 | 1) * _CACHE_LINE_FLOATS

        def enhance_band(band: tuple[int, int]) -> None:
            band_rows = rows[band[0] : band[1] + 2 * self._radius]
            addresses = (array.ctypes.data for array in (image, out, self._get_scratch(pitch), band_rows, columns))
            self._function(*addresses, image.strides[0], out.strides[0], pitch, width, band[0], len(band_rows))

        bands = max(1, min(threads, height // _MIN_BAND_ROWS))
        run_in_parallel(enhance_band, list(pairwise(height * edge // bands for edge in range(bands + 1))), threads)

    def _get_scratch(self, pitch: int) -> np.ndarray:
        """Return this thread's scratch buffer, aligned to a cache line."""
        if len(getattr(self._scratch, "floats", ())) < self._scratch_rows * pitch:
            floats = np.ones(self._scratch_rows * pitch + _CACHE_LINE_FLOATS, np.float32)
            self._scratch.floats = floats[-(floats.ctypes.data // floats.itemsize) % _CACHE_LINE_FLOATS :]
        return self._scratch.floats


@lru_cache(maxsize=32)
def _get_reflected_indices(length: int, radius: int) -> np.ndarray:
    """Return the reflected index for each position from `-radius` to `length + radius`."""
    return np.pad(np.arange(length, dtype=np.int64), radius, "reflect")
