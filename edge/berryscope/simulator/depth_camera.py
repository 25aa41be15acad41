"""The error model of a stereo depth camera."""

import cv2
import numpy as np

from berryscope.simulator.sprites import make_noise

_NOISE_STD_AT_1_M = 0.008  # quadratic in distance: 2 mm at 0.5 m
_NOISE_GRAIN_PIXELS, _HOLE_GRAIN_PIXELS = 4, 14
_HOLE_THRESHOLD = 1.2  # in standard deviations of the noise: holes cover about 10% of the image
_MIN_DISCONTINUITY_M = 0.03


def simulate_depth_sensor(true_m: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add to (H, W) `true_m` foreground dilation, occlusion shadows on the left of edges, noise and holes (0)."""
    height, width = true_m.shape
    depth = cv2.erode(true_m, np.ones((3, 3), np.uint8))
    min_depth_on_right = cv2.erode(depth, np.ones((1, max(2, width // 200)), np.uint8), anchor=(0, 0))
    holes = depth - min_depth_on_right > _MIN_DISCONTINUITY_M
    holes |= make_noise(rng, width, height, width / _HOLE_GRAIN_PIXELS) > _HOLE_THRESHOLD
    depth += _NOISE_STD_AT_1_M * depth * depth * make_noise(rng, width, height, width / _NOISE_GRAIN_PIXELS)
    depth[holes] = 0
    return depth
