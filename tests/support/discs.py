"""Berries as flat discs, whose traits are known analytically."""

import numpy as np

from berryscope.detections import Detections
from berryscope.segment import Mask, Segmentation


def make_disc_mask(x, y, radius):
    left, top, size = int(x - radius) - 1, int(y - radius) - 1, int(2 * radius) + 4
    rows, columns = np.indices((size, size)) + 0.5
    return Mask.from_pixels(np.hypot(columns + left - x, rows + top - y) <= radius, left, top)


def make_disc_segmentation(discs, classes=None, diameters_mm=None):
    """Build a segmentation of (x, y, radius) `discs` from ideal 28 x 28 mask probabilities with soft edges."""
    boxes = np.array([(x - 1.1 * r, y - 1.1 * r, x + 1.1 * r, y + 1.1 * r) for x, y, r in discs], np.float32)
    signed_distances = np.hypot(*(np.indices((28, 28)) - 13.5)) - 14 / 1.1
    probabilities = [(1 / (1 + np.exp(1.3 * signed_distances))).astype(np.float32)] * len(discs)
    classes = np.array([0] * len(discs) if classes is None else classes, np.intp)
    detections = Detections(boxes.reshape(-1, 4), np.ones(len(discs)), classes, diameters_mm=diameters_mm)
    return Segmentation(detections, list(map(Mask.from_probabilities, probabilities, boxes)), probabilities)
