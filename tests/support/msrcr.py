"""A float64 reference implementation of I-MSRCR, against which every fast path is tested."""

import math

import numpy as np

from berryscope.preprocess.settings import EnhanceSettings


def compute_reference_msrcr(bgr, settings=None):
    """Return the enhanced BGR image as unrounded float64 (H, W, 3), in 0..255."""
    settings = settings or EnhanceSettings()
    image = bgr.astype(np.float64)
    lightness = 2.55 * _compute_cie_lightness(image / 255) + 1
    retinex = np.mean(
        [np.log(lightness) - np.log(_apply_gaussian(lightness, scale)) for scale in settings.scales], axis=0
    )
    color = settings.beta * (np.log(settings.alpha * (image + 1)) - np.log((image + 1).sum(axis=2, keepdims=True)))
    return np.clip(3 * np.array(settings.weights[::-1]) * (image + color * retinex[..., None]), 0, 255)


def _compute_cie_lightness(bgr):
    linear = np.where(bgr <= 0.04045, bgr / 12.92, ((bgr + 0.055) / 1.055) ** 2.4)
    luminance = linear @ [0.072169, 0.715160, 0.212671]
    return np.where(luminance > (6 / 29) ** 3, 116 * np.cbrt(luminance) - 16, (29 / 3) ** 3 * luminance)


def _apply_gaussian(plane, scale):
    radius = math.ceil(3 * scale)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / scale) ** 2)
    taps /= taps.sum()
    padded = np.pad(plane, radius, mode="reflect")
    height, width = plane.shape
    blurred_x = sum(tap * padded[:, offset : offset + width] for offset, tap in enumerate(taps))
    return sum(tap * blurred_x[offset : offset + height] for offset, tap in enumerate(taps))
