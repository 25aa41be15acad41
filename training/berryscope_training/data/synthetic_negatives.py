"""Synthetic negatives: rendered piles of stones, caps, rings, knobs and print that resemble berries."""

import cv2
import numpy as np

from berryscope_training.data.augmentation.config import sample_log_uniform

_LETTERS = list("oO0QCDe8986@ABkx")


def render_synthetic_negative(image_size: int, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    palette = [_sample_color(random) for _ in range(random.integers(3, 9))]
    image = cv2.resize(np.array(palette)[random.integers(len(palette), size=(3, 3))], (image_size, image_size))
    # Groups of similar objects, such as gravel or keys, cause the most false positives.
    for _ in range(random.integers(2, 6)):
        size, kind = sample_log_uniform(random, 12, 120), int(random.integers(5))
        for _ in range(int(random.uniform(0.05, 0.7) * (image_size / size) ** 2) + 1):
            span = int(size * sample_log_uniform(random, 0.7, 1.4)) + 6
            x, y = random.integers(image_size - span, size=2)
            color = palette[random.integers(len(palette))] * random.uniform(0.7, 1.2)
            _paint_shape(image[y : y + span, x : x + span], _sample_shape_mask(span, kind, random), color, random)
    return cv2.GaussianBlur(image, (0, 0), random.uniform(0.4, 1.3)).clip(0, 255).astype(np.uint8)


def _sample_color(random: np.random.Generator) -> np.ndarray:
    """Return a BGR color, biased towards gray and blue."""
    hue = random.normal(220, 25) if random.random() < 0.3 else random.uniform(0, 360)
    hsv = np.array([[[hue % 360, random.random() ** 2, random.uniform(20, 255)]]], np.float32)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0, 0]


def _sample_shape_mask(span: int, kind: int, random: np.random.Generator) -> np.ndarray:
    mask, center, radius = np.zeros((span, span), np.uint8), span // 2, span // 2 - 3
    if kind == 0:
        angles = np.sort(random.uniform(0, 2 * np.pi, random.integers(5, 12)))
        corners = center + radius * random.uniform(0.7, 1, (len(angles), 1)) * np.c_[np.cos(angles), np.sin(angles)]
        cv2.fillPoly(mask, [corners.astype(np.int32)], (255,), cv2.LINE_AA)
    elif kind == 1:
        corners = cv2.boxPoints(
            ((center, center), (radius * random.uniform(0.9, 1.5, 2)).tolist(), random.uniform(0, 90))
        )
        cv2.fillPoly(mask, [corners.astype(np.int32)], (255,), cv2.LINE_AA)
    elif kind == 2:
        cv2.putText(mask, random.choice(_LETTERS), (2, span - 4), 0, span / 32, (255,), span // 9 + 1, cv2.LINE_AA)
    else:
        thickness = cv2.FILLED if kind == 3 else int(radius * random.uniform(0.1, 0.5)) + 1
        axes = (radius - thickness // 2, int((radius - thickness // 2) * random.uniform(0.4, 1)))
        cv2.ellipse(mask, (center, center), axes, random.uniform(0, 180), 0, 360, (255,), thickness, cv2.LINE_AA)
    return mask.astype(np.float32) / 255


def _paint_shape(patch: np.ndarray, shape: np.ndarray, color: np.ndarray, random: np.random.Generator) -> None:
    """Draw the mask `shape` into `patch`, with a shadow, a rounded edge lit from above, and a noisy texture."""
    span = len(shape)
    height = cv2.blur(shape, (int(span * random.uniform(0.05, 0.35)) + 2,) * 2)
    slope = np.gradient(height, axis=0)
    texture = cv2.resize(random.standard_normal((int(random.integers(3, span)),) * 2, np.float32), (span, span))
    light = 1 + random.uniform(0, 0.7) * slope / max(float(slope.max()), 1e-6) + random.uniform(0, 0.2) * texture
    patch *= 1 - random.uniform(0, 0.9) * height[..., None]
    patch += shape[..., None] * (light[..., None] * color - patch)
