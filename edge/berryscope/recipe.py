"""The specification of detection, which the CPU and CUDA pipelines both implement.

1. Downscale. A pyramid level is the image halved once for each power of two in its factor. A halving drops an odd
   last row or column and computes `(a + b + c + d + 2) // 4` for each 2 x 2 block.
2. Crop the tiles that `InferenceConfig.get_tiles` returns.
3. White-balance each value with `InferenceConfig.white_balance_lut`.
4. Enhance each tile as an independent image, rounding to 8 bits, and pad it with `PADDING_GRAY`.
5. Run the network.
6. Decode, in float32. An anchor point yields a box if it is in the tile's `valid_region`, its largest logit is at least
   `InferenceConfig.min_logit`, the box's longer side is in the tile's `size_range`, and `Tile.is_truncated` is false.
   The box is mapped to image pixels and clipped, and is dropped if that leaves no area. Boxes beyond `MAX_CANDIDATES`
   are dropped, which sets `Detections.capped`.
7. Apply NMS across all tiles and classes, as `berryscope.inference.decode.nms` defines. Boxes rank by logit, then by
   tile index, then by anchor index.
8. Apply box voting if `NmsConfig.vote` is set.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from berryscope.bundles.manifest import ModelSpec, Precision
from berryscope.detections import MATURITIES, Detections
from berryscope.errors import BerryscopeError
from berryscope.preprocess.tiling import Tile, plan_tiles

MAX_CANDIDATES = 131_072
NEUTRAL_GAINS = (1.0, 1.0, 1.0)


def score_to_logit(score: float) -> float:
    score = min(max(score, 1e-12), 1 - 1e-12)
    return math.log(score / (1 - score))


@dataclass(frozen=True)
class InferenceConfig:
    spec: ModelSpec
    score_threshold: float
    gains: tuple[float, float, float] = NEUTRAL_GAINS
    """White-balance gains, in BGR order."""

    def __post_init__(self) -> None:
        if not 0 <= self.score_threshold <= 1:
            raise BerryscopeError(f"the minimum score is {self.score_threshold}; expected a number from 0 to 1")

    def get_tiles(self, width: int, height: int) -> tuple[Tile, ...]:
        return plan_tiles(width, height, self.spec.input_size, self.spec.berry_pixels)

    @property
    def min_logit(self) -> np.float32:
        """The lowest logit that can reach `score_threshold` after a size offset, or that affects the offset."""
        if not self.spec.size_shifts:
            return np.float32(score_to_logit(self.score_threshold))
        max_offset = max(offset for _, offset in self.spec.size_shifts)
        return np.float32(score_to_logit(min(self.score_threshold, self.spec.score_threshold)) - max_offset)

    @property
    def min_raw_score(self) -> float:
        """`min_logit` as a score."""
        return 1 / (1 + math.exp(-self.min_logit))

    @property
    def maturity_indices(self) -> np.ndarray:
        """The index in `MATURITIES` of each network class."""
        return np.array([MATURITIES.index(name) for name in self.spec.classes], np.intp)

    @property
    def white_balance_lut(self) -> np.ndarray:
        """The uint8 (256, 3) lookup table that applies `gains`."""
        return np.rint(np.arange(256)[:, None] * self.gains).clip(0, 255).astype(np.uint8)


class Pipeline(Protocol):
    """Runs an `InferenceConfig` on one backend. One thread uses it at a time, not always the one that created it."""

    config: InferenceConfig
    backend: str
    precision: Precision

    def submit(self, bgr: np.ndarray) -> Callable[[], Detections]:
        """Start inference on `bgr`, and return a function that blocks for its detections, in descending score order.

        `bgr` is C-contiguous uint8 (H, W, 3), and reusable once this returns. At most two images are in flight, and
        each returned function is called at most once, in submission order.
        """

    def close(self) -> None: ...
