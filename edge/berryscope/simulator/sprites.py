"""Shaded berry and leaf sprites: square BGRA images with premultiplied alpha and a soft shadow."""

from functools import lru_cache

import cv2
import numpy as np

VARIANT_COUNT = 24
SPRITE_SPAN = 1.4
"""A sprite's size relative to the berry diameter or leaf length. The margin contains the shadow."""

_LIGHT_DIRECTION = np.array([-0.35, -0.62, 0.70], np.float32)
_BERRY_COLORS = (  # by maturity: BGR of the skin, of the blush around the calyx, and of the calyx
    (
        ((160, 208, 190), (170, 205, 205), (70, 110, 125)),
        ((185, 218, 212), (185, 195, 228), (85, 95, 160)),
        ((135, 195, 165), (160, 205, 190), (70, 115, 115)),
    ),
    (
        ((170, 125, 200), (130, 80, 185), (60, 35, 105)),
        ((160, 105, 160), (125, 70, 140), (55, 30, 75)),
        ((150, 105, 190), (150, 95, 150), (55, 35, 100)),
    ),
    (
        ((190, 138, 108), (170, 118, 92), (52, 34, 34)),
        ((160, 112, 84), (140, 96, 76), (44, 30, 28)),
        ((205, 155, 128), (175, 125, 108), (60, 40, 44)),
    ),
)
_LEAF_COLORS = ((62, 128, 78), (84, 140, 92), (58, 150, 112), (112, 156, 116), (48, 104, 58), (96, 168, 132))


def make_noise(rng: np.random.Generator, width: int, height: int, cells: float) -> np.ndarray:
    """Return smooth (height, width) noise with a standard deviation of about 1, and `cells` grid cells across."""
    coarse = rng.standard_normal((int(cells * height / width) + 2, int(cells) + 2), np.float32)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def _make_grid(size: int) -> tuple[np.ndarray, np.ndarray]:
    steps = np.linspace(-SPRITE_SPAN, SPRITE_SPAN, size, dtype=np.float32)
    x, y = np.meshgrid(steps, steps)
    return x, y


def _blend_colors(base: np.ndarray, color: np.ndarray | tuple[int, int, int], alpha: np.ndarray) -> np.ndarray:
    return base + (np.asarray(color, np.float32) - base) * alpha.clip(0, 1)[..., None]


def _add_shadow(color: np.ndarray, coverage: np.ndarray, softness: float) -> np.ndarray:
    size = len(coverage)
    coverage = coverage.clip(0, 1).astype(np.float32)
    kernel = max(1, round(softness * size))
    shadow = 0.5 * cv2.blur(cv2.blur(np.roll(coverage, kernel // 3, axis=0), (kernel, kernel)), (kernel, kernel))
    alpha = coverage + shadow * (1 - coverage)
    return np.dstack([color.clip(0, 255) * coverage[..., None], 255 * alpha]).round().astype(np.uint8)


@lru_cache(maxsize=160)
def render_berry_sprite(maturity: int, variant: int, size: int) -> np.ndarray:
    rng = np.random.default_rng([maturity, variant])
    skin, blush, calyx = _BERRY_COLORS[maturity][variant % len(_BERRY_COLORS[maturity])]
    x, y = _make_grid(size)
    radius = np.hypot(x, y)
    normal = np.dstack([x, y, np.sqrt((1 - radius**2).clip(0, 1))])

    # The calyx is a five-lobed crown around the berry's axis, which points towards the camera or downwards.
    tilt, azimuth = rng.uniform(0.15, 1.35), rng.normal(np.pi / 2, 1.3)
    axis = np.array([np.sin(tilt) * np.cos(azimuth), np.sin(tilt) * np.sin(azimuth), np.cos(tilt)], np.float32)
    across = np.array([-np.sin(azimuth), np.cos(azimuth), 0], np.float32)
    from_axis = np.arccos((normal @ axis).clip(-1, 1))
    lobes = np.cos(5 * np.arctan2(normal @ across, normal @ np.cross(axis, across)) + rng.uniform(0, 6))
    crown = from_axis / (rng.uniform(0.27, 0.36) * (1 + 0.11 * lobes + 0.05 * make_noise(rng, size, size, 16)))

    color = _blend_colors(np.array(skin, np.float32), blush, 1.25 - from_axis + 0.15 * make_noise(rng, size, size, 4))
    rubbed = make_noise(rng, size, size, 7) + 0.6 * make_noise(rng, size, size, 22) - 1.3
    color = _blend_colors(color, calyx, rubbed.clip(0, 1) * (0.08, 0.2, 0.45)[maturity])
    color = _blend_colors(color, (232, 220, 214), 0.2 * radius**4 + 0.05 + 0.02 * make_noise(rng, size, size, 40))
    color = _blend_colors(color, calyx, 0.9 * ((1 - crown) * 7).clip(0, 1) * (0.55 + 0.6 * crown))
    lip = np.exp(-(((crown - 1.12) / 0.13) ** 2)) - 0.7 * np.exp(-(((crown - 1.42) / 0.18) ** 2))
    diffuse = (normal @ _LIGHT_DIRECTION).clip(0, 1)
    color *= (0.52 + 0.56 * diffuse + 0.14 * lip)[..., None]
    color += rng.uniform(8, 34) * (diffuse**14)[..., None]
    return _add_shadow(color, (1 - radius) * size / (2 * SPRITE_SPAN) + 0.5, softness=0.11)


@lru_cache(maxsize=160)
def render_leaf_sprite(variant: int, size: int) -> np.ndarray:
    """Return a (size, size, 4) leaf with its stalk on the left and its tip on the right."""
    rng = np.random.default_rng(variant)
    x, y = _make_grid(size)
    y = y - rng.uniform(-0.2, 0.2) * (1 - x**2)
    half_width = rng.uniform(0.3, 0.56) * (1 - x**2).clip(0, 1) ** 0.8 * (1 - 0.18 * x)
    outwards = (y / (half_width + 1e-3)).clip(-1, 1)
    fold = rng.uniform(-0.16, 0.16) * np.tanh(y * 30) + rng.uniform(-0.2, 0.2) * outwards
    brightness = 0.95 + fold + rng.uniform(-0.16, 0.16) * x + 0.05 * make_noise(rng, size, size, 6)
    ribs = np.sin(17 * (x - 1.1 * np.abs(y) - 0.8 * y**2) + 1.5 * np.sign(y) + 0.5 * make_noise(rng, size, size, 8))
    brightness += 0.025 * ribs + 0.018 * make_noise(rng, size, size, 50)
    color = np.array(_LEAF_COLORS[variant % len(_LEAF_COLORS)], np.float32) * brightness[..., None]
    veins = 0.6 * np.exp(-((y / 0.016) ** 2)) + 0.16 * ribs.clip(0, 1) ** 12 + 0.3 * outwards**16
    color = _blend_colors(color, (135, 195, 170), veins)
    sheen = np.exp(-(((outwards - rng.uniform(-0.7, 0.7)) / 0.45) ** 2) - (x - rng.uniform(-0.5, 0.5)) ** 2 * 3)
    color = _blend_colors(color, (205, 215, 195), rng.uniform(0, 0.42) * sheen)
    return _add_shadow(color, (half_width - np.abs(y)) * size / (2 * SPRITE_SPAN), softness=0.09)
