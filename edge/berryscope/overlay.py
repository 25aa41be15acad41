"""Drawing detections on an image."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from berryscope.detections import MATURITIES, Detections

COLORS = {"immature": (66, 228, 240), "semi_mature": (147, 60, 255), "mature": (255, 190, 40)}
"""BGR yellow, pink and sky blue, which contrast with leaves and also differ in lightness."""
OVERLAY_MAX_SIZE = 1280
"""The longer side, in pixels, of the overlays that a field log stores."""
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)


def draw_berries(
    bgr: np.ndarray,
    detections: Detections,
    labels: Sequence[object] | None = None,
    legend: bool = True,
    max_side: int | None = None,
    boxes: bool = True,
) -> np.ndarray:
    """Return a copy of `bgr`, downscaled to `max_side` pixels, with a box and an optional label per detection."""
    height, width = bgr.shape[:2]
    scale = min(1.0, max_side / max(height, width)) if max_side else 1.0
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    canvas = _resize_image(bgr, size)
    drawing_scale = _get_drawing_scale(canvas)

    corners = np.rint(detections.boxes * scale).astype(int).tolist()
    for index, ((x0, y0, x1, y1), maturity) in enumerate(zip(corners, detections.maturity, strict=True)):
        if boxes:
            cv2.rectangle(canvas, (x0, y0), (x1, y1), COLORS[maturity], max(2, round(drawing_scale)))
        if labels is not None:
            _draw_label(canvas, str(labels[index]), x0, y0, COLORS[maturity], 0.4 * drawing_scale)
    if legend:
        draw_legend(canvas, detections.counts)
    return canvas


def draw_legend(
    canvas: np.ndarray, counts: Mapping[str, int], title: str | None = None, warning: str | None = None
) -> None:
    """Draw `counts` by maturity in the top left corner of `canvas`, in place."""
    lines = [(f"{maturity.replace('_', '-')} {counts[maturity]}", COLORS[maturity]) for maturity in MATURITIES]
    top = 0
    for text, color in ((title, _WHITE), *lines, (warning, _WHITE)):
        if text:
            top += draw_text(canvas, text, 0, top, color, 0.6 * _get_drawing_scale(canvas))


def draw_text(canvas: np.ndarray, text: str, left: int, top: int, color: tuple[int, int, int], scale: float) -> int:
    """Draw `text` on a black rectangle, and return the rectangle's height in pixels."""
    thickness, margin = max(1, round(1.5 * scale)), round(8 * scale)
    (width, height), _ = cv2.getTextSize(text, _FONT, scale, thickness)
    cv2.rectangle(canvas, (left, top), (left + width + 2 * margin, top + height + 2 * margin), _BLACK, cv2.FILLED)
    cv2.putText(canvas, text, (left + margin, top + margin + height), _FONT, scale, color, thickness, cv2.LINE_AA)
    return height + 2 * margin


def _draw_label(canvas: np.ndarray, text: str, left: int, top: int, color: tuple[int, int, int], scale: float) -> None:
    """Draw `text` above a box with no background, so that it hides no berry."""
    thickness = max(1, round(1.5 * scale))
    (_, height), _ = cv2.getTextSize(text, _FONT, scale, thickness)
    bottom = max(height, top - 3 * thickness)
    for offset in (-thickness, thickness):
        cv2.putText(canvas, text, (left + offset, bottom + offset), _FONT, scale, _BLACK, thickness, cv2.LINE_AA)
    cv2.putText(canvas, text, (left, bottom), _FONT, scale, color, thickness, cv2.LINE_AA)


def _get_drawing_scale(canvas: np.ndarray) -> float:
    """Return the factor (>= 1) on line widths and font sizes that keeps them legible on a large `canvas`."""
    return max(1.0, max(canvas.shape[:2]) / OVERLAY_MAX_SIZE)


def _resize_image(bgr: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize to `size` (width, height). OpenCV's INTER_AREA is fast only for halving, so halve, then interpolate."""
    while bgr.shape[1] >= 2 * size[0] and bgr.shape[0] >= 2 * size[1]:
        height, width = bgr.shape[0] // 2, bgr.shape[1] // 2
        bgr = cv2.resize(bgr[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    return cv2.resize(bgr, size, interpolation=cv2.INTER_LINEAR)
