"""Photometric augmentation of 8-bit images. Hue determines the label, so it changes only as white balance does."""

import cv2
import numpy as np

from berryscope_training.data.augmentation.config import AugmentationConfig, sample_log_uniform

_VALUES = np.arange(256)[:, None] / 255
_LINEAR = np.where(_VALUES <= 0.04045, _VALUES / 12.92, ((_VALUES + 0.055) / 1.055) ** 2.4)
_LUMA_BGR = np.array([0.114, 0.587, 0.299])
_WARM_CAST_BGR, _MAGENTA_CAST_BGR = np.array([-1, 0, 1]), np.array([1, -2, 1]) / 3
_MAX_CAST_STOPS = 0.55
_EXTREME_STOPS = (-1.8, 2.6)
_SATURATION_STD = 0.15


def apply_photometric_augmentation(
    pixels: np.ndarray, config: AugmentationConfig, random: np.random.Generator
) -> np.ndarray:
    """Return the square BGR uint8 image `pixels` under a random white balance, lighting and camera."""
    cast = random.normal(0, 0.03, 3)
    if random.random() < config.color_cast_probability:
        cast += random.uniform(-_MAX_CAST_STOPS, _MAX_CAST_STOPS, 2) @ [_WARM_CAST_BGR, _MAGENTA_CAST_BGR]
    if random.random() < config.lighting_probability:
        pixels = _randomize_lighting(pixels, cast, random)
    else:
        pixels = adjust_exposure(pixels, random.normal(0, 0.3) + cast)
    return _add_video_artifacts(pixels, random) if random.random() < config.video_artifact_probability else pixels


def adjust_exposure(pixels: np.ndarray, stops: float | np.ndarray) -> np.ndarray:
    """Multiply linear light by `2 ** stops` and clip, as a sensor does. `stops` is a scalar or (B, G, R)."""
    return _apply_curve(pixels, _compute_exposure_curve(stops))


def _compute_exposure_curve(stops: float | np.ndarray) -> np.ndarray:
    light = (_LINEAR * np.exp2(stops) * np.ones(3)).clip(0, 1)
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def _apply_curve(pixels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return cv2.LUT(pixels, np.rint(255 * values.clip(0, 1)).astype(np.uint8)[None])


def _randomize_lighting(pixels: np.ndarray, cast: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if random.random() < 0.4:
        pixels = _add_dappled_light(pixels, random)
    if random.random() < 0.4:
        pixels = _increase_local_contrast(pixels, random)
    stops = random.uniform(*_EXTREME_STOPS) if random.random() < 0.45 else random.normal(0, 0.45)
    values = _compute_exposure_curve(stops + cast)
    values **= np.exp(random.normal(0, 0.12))
    values += random.uniform(-0.3, 0.9) * (values * values * (3 - 2 * values) - values)
    if random.random() < 0.12:  # veiling glare under back light
        values += (0.8 - values) * random.uniform(0, 0.3)
    saturation = np.exp(random.normal(0, _SATURATION_STD))
    return cv2.transform(_apply_curve(pixels, values), saturation * np.eye(3) + (1 - saturation) * _LUMA_BGR)


def _add_dappled_light(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Multiply `pixels` by random patches of sun and shade, with soft or hard edges."""
    size = len(pixels)
    patches = max(2, round(size / sample_log_uniform(random, 14, 90)))
    noise = random.standard_normal((patches, patches), np.float32)
    sun = np.tanh(
        sample_log_uniform(random, 0.7, 5) * cv2.resize(noise, (size // 4,) * 2, interpolation=cv2.INTER_CUBIC)
    )
    gains = cv2.resize((128 * np.exp2(random.uniform(0.2, 0.7) * (sun - 0.2))).astype(np.uint8), (size, size))
    return cv2.multiply(pixels, cv2.cvtColor(gains, cv2.COLOR_GRAY2BGR), scale=1 / 128)


def _increase_local_contrast(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Imitate direct sun by amplifying each pixel's difference from its local mean."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    local_mean = cv2.blur(gray, (2 * int(random.integers(4, 24)) + 1,) * 2)
    strength = random.uniform(0.4, 1.6)
    gains = cv2.addWeighted(gray, strength, local_mean, -strength, 128)
    return cv2.multiply(pixels, cv2.cvtColor(gains.clip(min=40), cv2.COLOR_GRAY2BGR), scale=1 / 128)


def _add_video_artifacts(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    size = len(pixels)
    if random.random() < 0.4:
        pixels = cv2.GaussianBlur(pixels, (5, 5), random.uniform(0.4, 1.2))
    if random.random() < 0.2:
        pixels = _add_motion_blur(pixels, random)
    if random.random() < 0.3:
        noise = cv2.cvtColor(random.integers(0, 256, (size, size), np.uint8), cv2.COLOR_GRAY2BGR)
        strength = random.uniform(0, 0.08)
        pixels = cv2.addWeighted(pixels, 1, noise, strength, -127.5 * strength)
    if random.random() < 0.5:
        strength = random.uniform(0.3, 2)
        pixels = cv2.addWeighted(pixels, 1 + strength, cv2.GaussianBlur(pixels, (5, 5), 1.1), -strength, 0)
    if random.random() < 0.4:  # upsampled, as after digital zoom
        pixels = cv2.resize(pixels, np.rint(size * random.uniform(0.5, 1, 2)).astype(int).tolist())
    if random.random() < 0.8:
        _, jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(random.integers(35, 90))])
        pixels = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return cv2.resize(pixels, (size, size))


def _add_motion_blur(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    extent = random.integers(-3, 4, 2)
    kernel = cv2.line(np.zeros((7, 7), np.float32), (3 - extent).tolist(), (3 + extent).tolist(), (1,))
    return cv2.filter2D(pixels, -1, kernel / kernel.sum())
