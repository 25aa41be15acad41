"""Augmentation probabilities."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class AugmentationConfig:
    """The first three probabilities apply to each patch of a mosaic, the others to each crop."""

    downscale_probability: float = 0.4
    """Berries become as small as a wide-angle camera shows them."""
    upscale_probability: float = 0.1
    background_probability: float = 0.12
    copy_paste_probability: float = 0.2
    """The crop's berries are pasted onto a background image."""
    lighting_probability: float = 0.6
    """Over- or underexposure, and harsh, dappled or back light."""
    color_cast_probability: float = 0.45
    """A wrong white balance: warm, cool, green or magenta."""
    video_artifact_probability: float = 0.45
    """Blur, noise, sharpening and compression."""


DEFAULT_AUGMENTATION = AugmentationConfig()
CLOSE_UP_AUGMENTATION = AugmentationConfig(downscale_probability=0.3, upscale_probability=0.22)
"""For HPPEM, which mostly measures close-ups of clusters."""
ADAPTATION_AUGMENTATION = AugmentationConfig(
    downscale_probability=0.05,
    background_probability=0.25,
    copy_paste_probability=0.05,
    lighting_probability=0.2,
    color_cast_probability=0,
    video_artifact_probability=0.1,
)
"""For `adapt`, whose footage already shows the target camera and lighting."""


def sample_log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))
