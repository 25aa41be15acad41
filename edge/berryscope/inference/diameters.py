"""Berry diameters from image edges, since labeled boxes are a few percent too wide.

Rays from the box center locate the strongest color gradient near the box border. A robust ellipse fit to those points
down-weights the outliers that leaves and adjacent berries cause.
"""

import cv2
import numpy as np

from berryscope.detections import Detections

_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False, dtype=np.float32)
_STEPS = np.linspace(0.6, 1.3, 29, dtype=np.float32)
"""Sample positions along a ray, where 1 is on the box's inscribed ellipse."""
_MIDPOINTS = (_STEPS[:-2] + _STEPS[2:]) / 2
_EDGE_PRIOR = np.exp(-0.5 * ((_MIDPOINTS - 0.95) / 0.2) ** 2)
# Fourier basis of a nearly circular, nearly centered ellipse: radius, offset and elongation.
_BASIS = np.column_stack([np.ones_like(_ANGLES), *(trig(n * _ANGLES) for n in (1, 2) for trig in (np.cos, np.sin))])
_REGULARIZER = np.diag([1e-6, 0.05, 0.05, 1, 1])
_TOLERANCES = (0.15, 0.08, 0.05, 0.04)
"""The residual scale of the robust weights, in radii, for each fitting iteration."""
_BATCH_SIZE = 1000


def measure_diameters(bgr: np.ndarray, detections: Detections, rays: np.ndarray | None = None) -> np.ndarray:
    """Return each berry's major-axis length in pixels, float32 (N,), as a grader's sieve measures it.

    `rays` (2, N) are the centers' x / z and y / z. Perspective stretches an off-axis sphere radially, so the major axis
    is divided by that factor, but is never less than the tangential width, which perspective leaves unchanged.
    """
    starts = range(0, len(detections), _BATCH_SIZE)
    fits = [_fit_ellipses(*_find_edges(bgr, detections.boxes[start : start + _BATCH_SIZE])) for start in starts]
    mean, cos_term, sin_term = np.concatenate([np.empty((0, 3)), *fits]).T
    diameters = mean + np.hypot(cos_term, sin_term)
    if rays is not None:
        angles = 2 * np.arctan2(rays[1], rays[0])
        tangential_widths = mean - cos_term * np.cos(angles) - sin_term * np.sin(angles)
        diameters = np.maximum(diameters / np.sqrt(1 + (rays * rays).sum(axis=0)), tangential_widths)
    return diameters.astype(np.float32)


def _find_edges(bgr: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edge's distance from the box center in pixels, and its strength, both (N, rays)."""
    centers, (rx, ry) = (boxes[:, :2] + boxes[:, 2:]) / 2 - 0.5, (boxes[:, 2:] - boxes[:, :2]).T[..., None] / 2
    radii = 1 / np.hypot(np.cos(_ANGLES) / rx, np.sin(_ANGLES) / ry)
    x, y = (
        (centers[:, axis, None, None] + (radii * trig(_ANGLES))[..., None] * _STEPS).reshape(-1, len(_STEPS))
        for axis, trig in enumerate((np.cos, np.sin))
    )
    colors = cv2.remap(bgr, x.astype(np.float32), y.astype(np.float32), cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    gradients = cv2.transform(cv2.absdiff(colors[:, 2:], colors[:, :-2]).astype(np.float32), np.ones((1, 3)))
    gradients = cv2.GaussianBlur(gradients, (5, 1), 0)
    # The centroid of the strongest gradient, with sub-step precision.
    peak = (gradients * _EDGE_PRIOR).argmax(axis=1)[:, None]
    window = (peak + np.arange(-3, 4)).clip(0, len(_MIDPOINTS) - 1)
    weights = np.take_along_axis(gradients, window, axis=1) ** 2 + 1e-6
    positions = (_MIDPOINTS[window] * weights).sum(axis=1) / weights.sum(axis=1)
    return positions.reshape(radii.shape) * radii, weights.max(axis=1).reshape(radii.shape) ** 0.25


def _fit_ellipses(distances: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Fit ellipses to edge `distances` (N, rays) by iteratively reweighted least squares.

    Returns (N, 3): a, b and c in pixels, where the diameter at angle t is a + b cos 2t + c sin 2t.
    """
    radius = np.median(distances, axis=1, keepdims=True)
    points, fitted, weights = distances / radius, 1, strengths / strengths.mean(axis=1, keepdims=True)
    for tolerance in _TOLERANCES:
        weighted = _BASIS.T * (weights / (1 + ((points - fitted) / tolerance) ** 2) ** 2)[:, None]
        coeffs = np.linalg.solve(weighted @ _BASIS + _REGULARIZER, weighted @ points[..., None])[..., 0]
        fitted = coeffs @ _BASIS.T
    return 2 * radius * coeffs[:, [0, 3, 4]]
