"""I-MSRCR parameters, which a bundle stores so that training and inference agree."""

import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

MAX_SCALE = 10.0
LUMINANCE_BGR = (0.072169, 0.715160, 0.212671)


class EnhanceSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    scales: tuple[Annotated[float, Field(gt=0, le=MAX_SCALE)], ...] = Field(
        (3.0, 1.5, 0.75), min_length=1, max_length=4
    )
    """Standard deviations of the Gaussians, in pixels."""
    weights: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.35, 0.30, 0.35)
    """In RGB order."""
    alpha: PositiveFloat = 125.0
    beta: PositiveFloat = 46.0

    @property
    def max_radius(self) -> int:
        """The radius of the widest Gaussian, in pixels."""
        return math.ceil(3 * max(self.scales))

    def compute_gaussian_kernels(self) -> list[list[float]]:
        """Return each scale's normalized 1-D taps, out to three standard deviations."""
        kernels = []
        for scale in self.scales:
            radius = math.ceil(3 * scale)
            taps = [math.exp(-0.5 * (offset / scale) ** 2) for offset in range(-radius, radius + 1)]
            kernels.append([tap / sum(taps) for tap in taps])
        return kernels
