"""The proposal head, and the box and mask heads of one cascade stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from berryscope_training.models.hppem.config import HppemConfig
from berryscope_training.models.hppem.pyramid import ASPECT_RATIOS, flatten_levels

BOX_BINS = 7
MASK_BINS = 14
_NON_PEAK_PENALTY = 50.0
_PRIOR_LOGIT = -math.log(99)


@dataclass(frozen=True)
class AnchorOutputs:
    logits: Tensor
    """B x cells x aspect ratios."""
    deltas: Tensor
    """B x (cells * aspect ratios) x 4."""
    peaks: Tensor
    """(B, cells): each cell's best logit, minus a large penalty unless it is a local maximum."""


class ProposalHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = _initialize_layer(nn.Conv2d(width, width, 3, padding=1))
        self.objectness = _initialize_layer(nn.Conv2d(width, len(ASPECT_RATIOS), 1), std=0.01, bias=_PRIOR_LOGIT)
        self.deltas = _initialize_layer(nn.Conv2d(width, 4 * len(ASPECT_RATIOS), 1), std=0.001)

    def forward(self, levels: Sequence[Tensor]) -> AnchorOutputs:
        hidden = [self.convolution(level).relu() for level in levels]
        logits = [self.objectness(level) for level in hidden]
        deltas = flatten_levels([self.deltas(level) for level in hidden])
        # Local maxima replace NMS, whose output has no static shape.
        best = [level.detach().amax(1, keepdim=True) for level in logits]
        peaks = [
            torch.where(level >= functional.max_pool2d(level, 3, 1, 1), level, level - _NON_PEAK_PENALTY)
            for level in best
        ]
        return AnchorOutputs(flatten_levels(logits), deltas.reshape(len(deltas), -1, 4), flatten_levels(peaks)[..., 0])


class BoxHead(nn.Module):
    """Class logits, with the background last, and one refinement for all classes."""

    def __init__(self, config: HppemConfig, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Linear(config.pyramid_width * BOX_BINS**2, config.box_width),
            nn.ReLU(),
            nn.Linear(config.box_width, config.box_width),
            nn.ReLU(),
        )
        self.logits = _initialize_layer(nn.Linear(config.box_width, classes + 1), std=0.01)
        self.deltas = _initialize_layer(nn.Linear(config.box_width, 4), std=0.001)

    def forward(self, regions: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(regions.flatten(1))
        return self.logits(hidden), self.deltas(hidden)


class MaskHead(nn.Module):
    def __init__(self, config: HppemConfig, classes: int, is_first_stage: bool) -> None:
        super().__init__()
        widths = [config.pyramid_width] + [config.mask_width] * config.mask_convolutions
        self.inflow = (
            None if is_first_stage else _initialize_layer(nn.Conv2d(config.mask_width, config.pyramid_width, 1))
        )
        self.convolutions = nn.ModuleList(
            _initialize_layer(nn.Conv2d(width, config.mask_width, 3, padding=1)) for width in widths[:-1]
        )
        self.upsample = _initialize_layer(nn.ConvTranspose2d(config.mask_width, config.mask_width, 2, stride=2))
        self.logits = _initialize_layer(nn.Conv2d(config.mask_width, classes, 1), std=0.01)

    def forward(self, regions: Tensor, previous_features: Tensor | None) -> Tensor:
        """Return this stage's mask features for `regions`, given those of the previous stage."""
        features = regions if self.inflow is None else regions + self.inflow(previous_features).relu()
        for convolution in self.convolutions:
            features = convolution(features).relu()
        return features

    def predict_logits(self, features: Tensor, classes: Tensor) -> Tensor:
        """Return each region's mask logits for its class, at twice the resolution of `features`."""
        logits = self.logits(self.upsample(features).relu())
        one_hot = classes[:, None] == torch.arange(logits.shape[1], device=classes.device)
        return (logits * one_hot[:, :, None, None].to(logits.dtype)).sum(1)


def _initialize_layer(
    layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear, std: float | None = None, bias: float = 0.0
) -> nn.Module:
    if std is None:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    else:
        nn.init.normal_(layer.weight, std=std)
    assert layer.bias is not None
    nn.init.constant_(layer.bias, bias)
    return layer
