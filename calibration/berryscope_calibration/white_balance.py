"""White balance from an image of a gray card."""

import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.profile import MAX_GAIN

Region = tuple[int, int, int, int]

_MIN_LEVEL, _MAX_LEVEL = 40, 245
_GRID = 6
_MAX_TINT_SPREAD, _MAX_BRIGHTNESS_SPREAD = 0.04, 0.25
_MAX_GREEN_CAST = 1.3
"""Illuminants are bluish or yellowish, so a region greener than this is a leaf."""


def measure_gains(bgr: np.ndarray, region: Region | None = None) -> tuple[float, float, float]:
    """Return the BGR gains that make `region` (xyxy, in pixels) of `bgr` gray. The default is the central fifth."""
    height, width = bgr.shape[:2]
    left, top, right, bottom = region or (2 * width // 5, 2 * height // 5, 3 * width // 5, 3 * height // 5)
    if not (0 <= left <= right - _GRID <= width - _GRID and 0 <= top <= bottom - _GRID <= height - _GRID):
        raise BerryscopeError(
            f"the region {left} {top} {right} {bottom} is too small or not within the image ({width} x {height}); "
            "pass the card's left, top, right and bottom in pixels"
        )
    card = bgr[top:bottom, left:right]
    # Block means, so that sensor noise does not count as non-uniformity.
    blocks = np.array(
        [block.mean(axis=(0, 1)) for row in np.array_split(card, _GRID) for block in np.array_split(row, _GRID, 1)]
    )
    color, brightness = np.median(blocks, axis=0), blocks.mean(axis=1, keepdims=True).clip(1)
    if color.max() > _MAX_LEVEL or color.mean() < _MIN_LEVEL:
        cause, remedy = ("overexposed", "lower") if color.max() > _MAX_LEVEL else ("underexposed", "raise")
        raise BerryscopeError(f"the card is {cause}, which hides its colour; {remedy} the exposure")
    tints = blocks / brightness
    if tints.std(axis=0).max() > _MAX_TINT_SPREAD or brightness.std() / brightness.mean() > _MAX_BRIGHTNESS_SPREAD:
        raise BerryscopeError(
            "the region is not uniform; fill the image centre with the card, without shadows, or pass --region"
        )
    gains = color.mean() / color.clip(1)
    if max(gains.max(), 1 / gains.min()) > MAX_GAIN or color[1] > _MAX_GREEN_CAST * color[::2].mean():
        raise BerryscopeError(
            f"the region is too saturated for a grey card (red, green, blue: {color[::-1].round().astype(int)}); "
            "aim at the card, or set the camera's own white balance closer first"
        )
    blue, green, red = gains.round(4).tolist()
    return blue, green, red
