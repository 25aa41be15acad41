"""The teacher's pretrained backbone. It is too slow for a device, and is used for distillation."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from berryscope_training.models.blbe.layers import CoordinateAttention, Ghost
from berryscope_training.models.pretrained import load_pretrained_backbone

_PRETRAINED = "convnext_tiny.fb_in22k_ft_in1k"
_IMAGENET_MEAN, _IMAGENET_STD = 114.5, 57.6


class TeacherBackbone(nn.Module):
    widths = (192, 384, 384)

    def __init__(self) -> None:
        super().__init__()
        # ConvNeXt's last stage holds over half of its weights, and few berries are large enough to need it.
        convnext: Any = timm.create_model(_PRETRAINED, drop_path_rate=0.2)
        self.pretrained = nn.ModuleDict({"stem": convnext.stem, "stages": convnext.stages[:3]})
        self.coarse = nn.Sequential(Ghost(384, 384, stride=2), Ghost(384, 384), CoordinateAttention(384))

    def load_pretrained(self, file: Path | None) -> None:
        weights = load_pretrained_backbone(_PRETRAINED, file).state_dict()
        self.pretrained.load_state_dict({name: weights[name] for name in self.pretrained.state_dict()})

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        rgb = ((images.flip(1) - _IMAGENET_MEAN) / _IMAGENET_STD).contiguous(memory_format=torch.channels_last)
        first, second, third = self.pretrained["stages"].children()
        fine = second(first(self.pretrained["stem"](rgb)))
        medium = third(fine)
        return [fine, medium, self.coarse(medium)]
