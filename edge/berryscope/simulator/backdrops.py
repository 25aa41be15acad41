"""Backgrounds without berries: sky, soil, grass and foliage."""

import cv2
import numpy as np

from berryscope.simulator.canvas import Canvas
from berryscope.simulator.plants import draw_shoot, make_arc
from berryscope.simulator.sprites import make_noise

_MAX_RENDER_SIZE = 1280  # larger backdrops are upscaled, which looks like defocus
_SKY_COLORS = ((238, 200, 150), (225, 170, 110), (238, 232, 226), (250, 225, 195))
_SOIL_COLORS = ((62, 82, 108), (48, 52, 62), (112, 142, 168), (66, 84, 132), (70, 128, 104))


def backdrop(width: int = 640, height: int = 640, seed: int = 0) -> np.ndarray:
    """Return a BGR image without berries. `seed` varies horizon, soil, weather, leaf size, focus and exposure."""
    rng = np.random.default_rng([seed, 1])
    size = get_render_size(width, height)
    canvas = Canvas(render_landscape(rng, *size, horizon=rng.uniform(-0.7, 1.3)), rng)
    leaf_length = max(size) * np.exp(rng.uniform(np.log(0.05), np.log(0.45)))
    for brightness in (0.55, 0.8, 1.05):
        canvas.pixels = cv2.GaussianBlur(canvas.pixels, (0, 0), rng.uniform(0.3, 2.5))
        draw_foliage(canvas, leaf_length, coverage=float(rng.choice([0.0, 0.15, 0.6, 1.2])), brightness=brightness)
    image = cv2.convertScaleAbs(cv2.cvtColor(canvas.pixels, cv2.COLOR_BGRA2BGR), alpha=rng.uniform(0.7, 1.25))
    return cv2.resize(image, (width, height))


def get_render_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, _MAX_RENDER_SIZE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def render_landscape(rng: np.random.Generator, width: int, height: int, horizon: float) -> np.ndarray:
    """Return sky above soil as BGRA. `horizon` is a fraction of `height`, and may be outside the image."""
    soil = np.array(_SOIL_COLORS[rng.integers(len(_SOIL_COLORS))])
    texture = np.sum([make_noise(rng, width, height, cells) for cells in (5, 24, width / 9, width / 3)], axis=0)
    pixels = cv2.merge([cv2.convertScaleAbs(texture, alpha=0.09 * level, beta=level) for level in soil])
    for _ in range(int(rng.uniform(0, 1) * width * height / 500)):  # bark chips and blades of grass
        start = rng.uniform(0, (width, height))
        is_grass = rng.random() < 0.35
        color = (np.array((70, 150, 110)) if is_grass else soil) * rng.uniform(0.45, 1.5)
        end = start + (rng.normal((0, -22), 9) if is_grass else rng.normal(0, 9, 2))
        thickness = 1 if is_grass else int(rng.integers(1, 5))
        cv2.line(pixels, start.astype(int).tolist(), end.astype(int).tolist(), color.tolist(), thickness, cv2.LINE_AA)
    if (rows := min(height, round(horizon * height))) > 0:
        clouds = sum(make_noise(rng, width, rows, cells) / cells for cells in (3, 7, 18, 45))
        haze = (clouds + np.linspace(0.25, 0.8, rows)[:, None]).clip(0, 1)[..., None]
        sky = np.array(_SKY_COLORS[rng.integers(len(_SKY_COLORS))])
        pixels[:rows] = sky + (250 - sky) * haze
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2BGRA)


def draw_foliage(
    canvas: Canvas, leaf_length: float, coverage: float, brightness: float, top: float = 0, bottom: float = 1
) -> None:
    """Scatter shoots between the height fractions `top` and `bottom`. `coverage` is about leaf area over band area."""
    rng = canvas.rng
    height, width = canvas.pixels.shape[:2]
    for _ in range(rng.poisson(coverage * width * height * (bottom - top) / (1.6 * leaf_length**2))):
        center = complex(rng.uniform(0, width), height * rng.uniform(top, bottom))
        span = leaf_length * rng.uniform(1.6, 3) * np.exp(1j * rng.normal(-np.pi / 2, 1.1))
        if rng.random() < 0.12:
            canvas.add_stem(make_arc(center - 2.5 * span, center, rng.normal(0, 0.08)), 0.11 * leaf_length, brightness)
        draw_shoot(canvas, center - span / 2, span, leaf_length, brightness * rng.uniform(0.8, 1.15))
