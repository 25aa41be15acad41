"""Image quality flags, estimated from a sparse sample of pixels. A flagged image's counts are unreliable."""

from collections.abc import Sequence

import cv2
import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.reasons import REASONS

FLAWS = {
    code: f"{REASONS[code].live_description}; {REASONS[code].remedy}"
    for code in ("covered", "frozen", "dark", "grey", "blurred", "blown_out", "flat")
}
"""Quality flag -> message for the operator, most severe first, as in `Frame.flaws`."""

_SAMPLE_SIZE = (96, 72)
_DARK_LEVEL = 40  # 90% of a dark frame is below this gray level
_CLIPPED_LEVEL, _MAX_CLIPPED_FRACTION = 250, 0.35
_REFERENCE_SIZE = 1280
_LINE_COUNT = 32
_NEAR, _FAR = 2, 12
_MIN_SHARPNESS = 0.26
_MIN_DETAIL = 3  # gray levels between a patch and its neighbors
_NOISE_MARGIN = 2.5
_TIMESTAMP_FRACTION = 0.04  # allows for the timestamp that a network camera overlays
_WEAK_CHROMA, _STRONG_CHROMA = 3, 14  # levels between green and red or blue
_MIN_LEVELS_FOR_TINT = 48
_FLAT_QUANTILES = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
_LOG_MIN_BLACK, _LOG_MIN_MEDIAN, _LOG_MAX_WHITE = 22, 85, 160  # S-Log3 maps black to 24, 18% gray to 105, white to 152
_FLAT_MAX_SATURATION = 40


def assess_quality(image: np.ndarray) -> tuple[str, ...]:
    """Return the keys of `FLAWS` that apply to a (H, W, 3) BGR `image`. "frozen" needs several frames."""
    colors = subsample_image(image)
    gray = cv2.cvtColor(colors, cv2.COLOR_BGR2GRAY)
    is_dark = np.count_nonzero(gray < _DARK_LEVEL) > 0.9 * gray.size
    if _is_featureless(image, gray, _TIMESTAMP_FRACTION if is_dark else 0):
        return ("covered", "dark") if is_dark else ("covered",)
    if is_dark:
        return ("dark",)  # too little signal to assess color or focus
    flaws = {
        "grey": _is_monochrome(colors, gray),
        "blurred": measure_sharpness(image) < _MIN_SHARPNESS,
        "blown_out": np.count_nonzero(gray >= _CLIPPED_LEVEL) > _MAX_CLIPPED_FRACTION * gray.size,
        "flat": _is_flat(colors, gray),
    }
    return tuple(flaw for flaw, is_present in flaws.items() if is_present)


def require_usable(flaws: Sequence[str]) -> Sequence[str]:
    """Return `flaws`, or raise BerryscopeError if they include "covered" or "grey", which make counting impossible."""
    for flaw in flaws:
        if flaw in ("covered", "grey"):
            raise BerryscopeError(FLAWS[flaw])
    return flaws


def subsample_image(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)


def measure_sharpness(image: np.ndarray) -> float:
    """Return about 1 for step edges and 1/6 for ramps, at any contrast, along the more blurred axis of `image`."""
    height, width = image.shape[:2]
    step = max(1, round(max(height, width) / _REFERENCE_SIZE))
    rows = cv2.resize(image, (max(1, width // step), _LINE_COUNT), interpolation=cv2.INTER_NEAREST)
    columns = cv2.resize(image, (_LINE_COUNT, max(1, height // step)), interpolation=cv2.INTER_NEAREST)
    return min(_measure_edge_steepness(rows[..., 1].T), _measure_edge_steepness(columns[..., 1]))


def _is_featureless(image: np.ndarray, gray: np.ndarray, max_fraction: float) -> bool:
    """Detect a covered lens: at most `max_fraction` of the 3 x 3 patches of `gray` have detail above the noise."""
    patches = cv2.resize(gray.astype(np.float32), None, fx=1 / 3, fy=1 / 3, interpolation=cv2.INTER_AREA)
    detail = np.abs(patches - cv2.blur(patches, (3, 3)))[1:-1, 1:-1]
    # Noise is estimated from the differences between adjacent pixels.
    rows = image[:: len(image) // 8 + 1, :, 1]
    noise = cv2.norm(rows[:, 1:], rows[:, :-1], cv2.NORM_L1) / rows.size if rows.shape[1] > 1 else 0
    min_detail = _MIN_DETAIL + _NOISE_MARGIN * min(noise, 6) / 2
    return bool(np.count_nonzero(detail > min_detail) <= max_fraction * detail.size)


def _is_monochrome(colors: np.ndarray, gray: np.ndarray) -> bool:
    """Detect gray or uniformly tinted images, as under infrared light: each gray level has only one color."""
    pixels, levels = colors.reshape(-1, 3), gray.ravel()
    histogram = np.bincount(levels, minlength=256)
    is_tinted = np.count_nonzero(histogram) >= _MIN_LEVELS_FOR_TINT  # a few flat colors would fit any tint
    for channel in (0, 2):
        tint = pixels[:, channel].astype(np.int16) - pixels[:, 1]
        mean_tint = (np.bincount(levels, tint, 256) / histogram.clip(1))[levels] if is_tinted else 0
        deviation = np.abs(tint - mean_tint)  # compression adds faint color, but a single berry far exceeds it
        if np.mean(deviation > _WEAK_CHROMA) > 0.05 or np.mean(deviation > _STRONG_CHROMA) > 0.0005:
            return False
    return True


def _is_flat(colors: np.ndarray, gray: np.ndarray) -> bool:
    """Detect an ungraded log profile: a compressed tonal range, or raised shadows with low saturation."""
    cumulative = np.bincount(gray.ravel()).cumsum()
    black, shadow, median, highlight, white = cumulative.searchsorted(_FLAT_QUANTILES * gray.size).tolist()
    if min(median - shadow, highlight - median) < 0.06 * white or white >= _CLIPPED_LEVEL:
        return False  # a plain backdrop, or overexposure
    if black > _LOG_MIN_BLACK and median > _LOG_MIN_MEDIAN and white < _LOG_MAX_WHITE:
        return True
    return 2 * shadow > white and np.median(cv2.cvtColor(colors, cv2.COLOR_BGR2HSV)[..., 1]) < _FLAT_MAX_SATURATION


def _measure_edge_steepness(lines: np.ndarray) -> float:
    """Return the ratio of short- to long-range squared differences, per pixel of distance, along axis 0."""
    if len(lines) <= _FAR:
        return 1.0
    lines = np.ascontiguousarray(lines)
    near, far = (cv2.norm(lines[distance:], lines[:-distance], cv2.NORM_L2SQR) / distance for distance in (_NEAR, _FAR))
    return near / max(far, 1.0)
