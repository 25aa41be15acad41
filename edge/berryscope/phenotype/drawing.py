"""The overlay of masks and cluster rectangles."""

import cv2
import numpy as np

from berryscope.overlay import COLORS, draw_berries, draw_text
from berryscope.phenotype.traits import Phenotype

_WHITE = (255, 255, 255)
_MASK_ALPHA = 0.3
_MAX_CAPTIONS = 6
"""More captions would hide the berries, so above this the clusters are only numbered."""


def draw_phenotype(
    bgr: np.ndarray, phenotype: Phenotype, max_side: int | None = None, captions: bool = True
) -> np.ndarray:
    """Return an annotated copy of `bgr`, downscaled to `max_side`. `captions` adds counts and cluster numbers."""
    canvas = draw_berries(bgr, phenotype.berries, legend=captions, boxes=False, max_side=max_side)
    scale, line_scale = canvas.shape[1] / bgr.shape[1], max(1.0, max(canvas.shape) / 1280)
    contours = [
        [np.rint(polygon * scale).astype(np.int32) for polygon in mask.find_contours()] for mask in phenotype.masks
    ]
    colors = [COLORS[maturity] for maturity in phenotype.berries.maturity]
    filled = canvas.copy()
    for polygons, color in zip(contours, colors, strict=True):
        cv2.fillPoly(filled, polygons, color)
    cv2.addWeighted(filled, _MASK_ALPHA, canvas, 1 - _MASK_ALPHA, 0, canvas)
    for polygons, color in zip(contours, colors, strict=True):
        cv2.polylines(canvas, polygons, True, color, round(line_scale), cv2.LINE_AA)

    rectangles = [np.rint(cluster.rectangle * scale).astype(np.int32) for cluster in phenotype.clusters]
    cv2.polylines(canvas, rectangles, True, _WHITE, round(line_scale), cv2.LINE_AA)
    captioned = zip(phenotype.clusters, rectangles, strict=True) if captions else ()
    for number, (cluster, corners) in enumerate(captioned, 1):
        text, font_scale = str(number), 0.55 * line_scale
        if len(rectangles) <= _MAX_CAPTIONS:
            text = f"#{number} n={cluster.count} m={cluster.maturity:.2f} c={cluster.compactness:.2f}"
        max_origin = np.array(canvas.shape[1::-1]) - np.array([20 * len(text), 45]) * font_scale
        left, top = np.minimum(corners[corners[:, 1].argmax()], max_origin).clip(0).astype(int).tolist()
        draw_text(canvas, text, left, top, _WHITE, font_scale)
    return canvas
