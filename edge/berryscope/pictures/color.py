"""Color conversion to sRGB, on which the models were trained. Maturity is graded by color, so this affects counts."""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

_Curve = Callable[[np.ndarray], np.ndarray]
Primaries = tuple[tuple[float, float], tuple[float, float], tuple[float, float]]
"""CIE xy chromaticities of red, green and blue."""

_D65 = (0.3127, 0.3290)
_SRGB: Primaries = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_ADOBE: Primaries = ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06))
_P3: Primaries = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_BT2020: Primaries = ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046))
# Videos and HEIC specify their primaries and transfer function by ITU-T H.273 code points.
_WIDE_PRIMARIES = {9: _BT2020, 11: _P3, 12: _P3}
_SRGB_CURVE, _PQ, _HLG = 13, 16, 18
_UNSPECIFIED = 2
_VIDEO_GAMMA = 2.4
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # HDR reference white and peak, from ITU-R BT.2408
_KNEE = 0.8

_LEVELS = np.linspace(0, 1, 256)
_BAND_PIXELS = 1 << 15  # a band's floats stay in the CPU cache
_MAX_LINEAR_LIGHT = 2.0  # relative to reference white; anything brighter maps to white
_GRAY_TOLERANCE = 2


class SrgbTransform(NamedTuple):
    """A color space conversion. `convert_band` modifies a (rows, W, 3) uint8 BGR band in place."""

    convert_band: Callable[[np.ndarray], object]

    def to_srgb(self, bgr: np.ndarray) -> np.ndarray:
        """Convert `bgr` in place and return it, so that a large image is not held twice."""
        rows = max(1, _BAND_PIXELS // bgr.shape[1])
        for top in range(0, len(bgr), rows):
            self.convert_band(bgr[top : top + rows])
        return bgr


@lru_cache(maxsize=16)
def build_nclx_transform(primaries: int, transfer: int) -> SrgbTransform | None:
    """Build the transform for ITU-T H.273 code points, or return None if none is needed, as for SDR video."""
    if transfer in (_PQ, _HLG):
        light = _decode_pq(_LEVELS) if transfer == _PQ else _decode_hlg(_LEVELS)
        gamut = _BT2020 if primaries == _UNSPECIFIED else _WIDE_PRIMARIES.get(primaries, _SRGB)
        return _build_matrix_transform(light / _WHITE_NITS, _compute_rgb_to_xyz(gamut), _tone_map)
    if primaries not in _WIDE_PRIMARIES:
        return None
    to_xyz = _compute_rgb_to_xyz(_WIDE_PRIMARIES[primaries])
    if transfer in (_SRGB_CURVE, _UNSPECIFIED):
        return _build_matrix_transform(_decode_srgb(_LEVELS), to_xyz, _encode_srgb)
    return _build_matrix_transform(_LEVELS**_VIDEO_GAMMA, to_xyz, _encode_video_gamma)


def build_adobe_rgb_transform() -> SrgbTransform:
    return _build_matrix_transform(_LEVELS**2.2, _compute_rgb_to_xyz(_ADOBE), _encode_srgb)


@lru_cache(maxsize=16)
def build_icc_transform(profile: bytes) -> SrgbTransform | None:
    """Build the transform for an ICC `profile`, or return None if it is equivalent to sRGB or invalid."""
    from PIL import ImageCms

    try:
        source, srgb = ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, "RGB", "RGB")
    except ImageCms.PyCMSError:
        return None

    def convert_band(band: np.ndarray) -> None:
        image = Image.frombuffer("RGB", (band.shape[1], len(band)), band, "raw", "BGR", 0, 1)
        transform.apply_in_place(image)
        band[:] = np.frombuffer(image.tobytes("raw", "BGR"), np.uint8).reshape(band.shape)

    exact = SrgbTransform(convert_band)
    probe = np.random.default_rng(0).integers(32, 224, (16, 16, 3), np.uint8)
    expected = exact.to_srgb(probe.copy())
    if cv2.norm(expected, probe, cv2.NORM_INF) <= 1:
        return None
    if not source.profile.is_matrix_shaper:
        return exact
    # Cameras' profiles are one curve and a matrix, which OpenCV applies several times faster than Little CMS.
    grays = exact.to_srgb(np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3))[0, :, 1]
    to_xyz, srgb_to_xyz = _get_colorants(source.profile), _get_colorants(srgb)
    fast = _build_matrix_transform(_decode_srgb(grays / 255), to_xyz, _encode_srgb, srgb_to_xyz)
    return fast if cv2.norm(fast.to_srgb(probe), expected, cv2.NORM_L1) < 0.75 * probe.size else exact


def convert_cmyk_to_srgb(cmyk: Image.Image, profile: bytes | None) -> Image.Image:
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(cmyk, io.BytesIO(profile or b""), srgb, outputMode="RGB") or cmyk
    except ImageCms.PyCMSError:
        return cmyk


def is_grayscale(bgr: np.ndarray) -> bool:
    """Return whether the three channels of `bgr` are nearly equal. A uniform image does not count as grayscale."""
    rows = max(1, _BAND_PIXELS // bgr.shape[1])
    for top in range(0, len(bgr), rows):
        blue, green, red = cv2.split(bgr[top : top + rows])
        if max(cv2.norm(blue, green, cv2.NORM_INF), cv2.norm(red, green, cv2.NORM_INF)) > _GRAY_TOLERANCE:
            return False
    return bool(bgr.max() - bgr.min() > _GRAY_TOLERANCE)


def _build_matrix_transform(
    linear: np.ndarray, to_xyz: np.ndarray, encode: _Curve, srgb_to_xyz: np.ndarray | None = None
) -> SrgbTransform:
    """Build a LUT, 3 x 3 matrix, LUT transform.

    `linear` (256,) is the linear light of each level, and `encode` maps linear sRGB to [0, 1]. The output LUT is
    indexed by the square root of the light, which spaces 256 entries evenly enough.
    """
    peak = np.clip(linear.max(), 1, _MAX_LINEAR_LIGHT)
    input_lut = (linear / peak).astype(np.float32)
    output_lut = np.rint(255 * encode(peak * _LEVELS**2).clip(0, 1)).astype(np.uint8)
    srgb_to_xyz = _compute_rgb_to_xyz(_SRGB) if srgb_to_xyz is None else srgb_to_xyz
    matrix = np.linalg.solve(srgb_to_xyz, to_xyz)[::-1, ::-1].astype(np.float32)

    def convert_band(band: np.ndarray) -> None:
        linear_rgb = cv2.transform(cv2.LUT(band, input_lut), matrix)
        cv2.threshold(linear_rgb, 0, 0, cv2.THRESH_TOZERO, linear_rgb)
        cv2.LUT(cv2.convertScaleAbs(cv2.sqrt(linear_rgb, linear_rgb), alpha=255), output_lut, band)

    return SrgbTransform(convert_band)


def _get_colorants(profile: Any) -> np.ndarray:
    return np.column_stack([profile.red_colorant[0], profile.green_colorant[0], profile.blue_colorant[0]])


def _compute_rgb_to_xyz(primaries: Primaries) -> np.ndarray:
    *columns, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, _D65))
    unscaled = np.column_stack(columns)
    return unscaled * np.linalg.solve(unscaled, white)


def _decode_srgb(levels: np.ndarray) -> np.ndarray:
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


def _encode_srgb(light: np.ndarray) -> np.ndarray:
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _encode_video_gamma(light: np.ndarray) -> np.ndarray:
    return light ** (1 / _VIDEO_GAMMA)


def _decode_pq(levels: np.ndarray) -> np.ndarray:
    """Map `levels` in [0, 1] to nits by the PQ curve of ITU-R BT.2100."""
    root = levels ** (1 / 78.84375)
    return 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _decode_hlg(levels: np.ndarray) -> np.ndarray:
    """Map `levels` in [0, 1] to nits by BT.2100 HLG, with the system gamma of 1.2 per channel as in SDR cameras."""
    scene = np.where(levels <= 0.5, levels**2 / 3, (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return _HLG_PEAK_NITS * scene**1.2


def _tone_map(light: np.ndarray) -> np.ndarray:
    """Map linear HDR `light` to SDR levels with a soft knee. Clipping would desaturate sunlit berries."""
    compressed = _KNEE + (1 - _KNEE) * np.tanh((light - _KNEE) / (1 - _KNEE))
    return _encode_video_gamma(np.where(light < _KNEE, light, compressed))
