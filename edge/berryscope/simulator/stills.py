"""Single images with a given number and size of berries."""

import cv2
import numpy as np

from berryscope.detections import Detections
from berryscope.simulator.backdrops import draw_foliage, get_render_size, render_landscape
from berryscope.simulator.canvas import Canvas, Scene
from berryscope.simulator.plants import ClusterPlanner, draw_cluster

_MAX_SHOOTS = 500  # bounds the render time of a large image with tiny berries


def still(
    width: int = 640,
    height: int = 640,
    berries: int = 30,
    berry_pixels: float = 44,
    seed: int = 0,
    outlines: bool = False,
) -> Scene:
    """Render a bush with exactly `berries` berries, or as many as fit, each about `berry_pixels` in diameter."""
    rng = np.random.default_rng([seed, 2])
    leaf_length = berry_pixels * rng.uniform(2.3, 3.2)
    canvas = Canvas(_render_background(rng, width, height, leaf_length), rng)
    coverage = min(rng.uniform(0.4, 1.1), _MAX_SHOOTS * leaf_length**2 / (width * height))
    draw_foliage(canvas, leaf_length, coverage, brightness=rng.uniform(0.85, 1.1))

    margin = complex(min(0.6 * berry_pixels, width / 2), min(0.6 * berry_pixels, height / 2))
    clusters = ClusterPlanner(rng, margin, complex(width, height) - margin, berry_pixels).place_clusters(berries)
    for cluster in sorted(clusters, key=lambda cluster: cluster[0].center.imag, reverse=True):
        draw_cluster(canvas, cluster, brightness=rng.uniform(0.85, 1.1))

    boxes, polygons = np.zeros((len(canvas.berries), 4), np.float32), []
    for index in range(len(boxes)):
        mask, corner = canvas.get_visible_mask(index)
        x, y, box_width, box_height = cv2.boundingRect(mask)
        boxes[index] = np.tile(corner, 2) + np.array([x, y, x + box_width, y + box_height])
        if outlines:
            polygons.append(_find_largest_contour(mask) + corner.astype(np.float32))
    classes = np.array([berry.maturity for berry in canvas.berries], np.intp)
    detections = Detections(boxes, np.ones(len(boxes), np.float32), classes)
    image = cv2.cvtColor(canvas.pixels, cv2.COLOR_BGRA2BGR)
    return Scene(image, detections, np.arange(len(boxes)), polygons if outlines else None)


def _render_background(rng: np.random.Generator, width: int, height: int, leaf_length: float) -> np.ndarray:
    """Return blurred BGRA ground and shaded inner foliage."""
    size = get_render_size(width // 2 + 1, height // 2 + 1)
    canvas = Canvas(render_landscape(rng, *size, horizon=rng.uniform(-1, 0.4)), rng)
    leaf_length = max(0.8 * leaf_length * size[0] / width, max(size) / 30)
    draw_foliage(canvas, leaf_length, coverage=rng.uniform(0.6, 2), brightness=rng.uniform(0.45, 0.75))
    return cv2.resize(cv2.GaussianBlur(canvas.pixels, (0, 0), min(8, leaf_length / 40)), (width, height))


def _find_largest_contour(mask: np.ndarray) -> np.ndarray:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return max(contours, key=cv2.contourArea).reshape(-1, 2).astype(np.float32) + 0.5
