"""YOLO-BLBE: a Ghost backbone that ends in coordinate attention, a BiFPN neck and an anchor-free head."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from berryscope.bundles.manifest import ModelSpec
from berryscope.bundles.shipped import TEACHER
from berryscope_training.checkpoint import ExportableGraph
from berryscope_training.models.blbe.layers import Conv, CoordinateAttention, Fusion, Ghost, GhostBottleneck, Stem

_BERRY_PRIOR = 0.005


@dataclass(frozen=True)
class BlbeConfig:
    stem: int
    widths: tuple[int, int, int]
    depths: tuple[int, int, int]
    neck: int


BLBE_CONFIGS = {
    "blbe-n": BlbeConfig(stem=32, widths=(64, 128, 160), depths=(2, 3, 2), neck=64),
    "blbe-s": BlbeConfig(stem=64, widths=(128, 256, 512), depths=(2, 4, 2), neck=160),
}


class GhostBackbone(nn.Module):
    def __init__(self, config: BlbeConfig) -> None:
        super().__init__()
        self.stem = Stem(config.stem)
        self.stages = nn.ModuleList(
            nn.Sequential(Ghost(inputs, width, stride=2), *(GhostBottleneck(width) for _ in range(depth)))
            for inputs, width, depth in zip((config.stem, *config.widths), config.widths, config.depths, strict=False)
        )
        self.attention = CoordinateAttention(config.widths[-1])

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        fine = self.stages[0](self.stem(images))
        medium = self.stages[1](fine)
        return [fine, medium, self.attention(self.stages[2](medium))]


class BiFpn(nn.Module):
    def __init__(self, input_widths: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.width = width
        self.lateral = nn.ModuleList(
            Conv(inputs, width) if inputs != width else nn.Identity() for inputs in input_widths
        )
        self.top_down = Fusion(2, width)
        self.fine, self.middle, self.coarse = Fusion(2, width), Fusion(3, width), Fusion(2, width)

    def forward(self, levels: list[torch.Tensor]) -> list[torch.Tensor]:
        fine, medium, coarse = (lateral(level) for lateral, level in zip(self.lateral, levels, strict=True))
        top_down = self.top_down(medium, functional.interpolate(coarse, scale_factor=2.0))
        fine = self.fine(fine, functional.interpolate(top_down, scale_factor=2.0))
        medium = self.middle(medium, top_down, functional.max_pool2d(fine, 2))
        return [fine, medium, self.coarse(coarse, functional.max_pool2d(medium, 2))]


class Blbe(nn.Module):
    """Maps (B, 3, H, W) BGR images in 0..255 to (B, anchors, 4 edge distances + class logits)."""

    def __init__(self, backbone: nn.Module, widths: tuple[int, ...], neck: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = BiFpn(widths, neck)
        self.heads = nn.ModuleList(_build_head(neck, classes) for _ in widths)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.run_heads(self.extract_features(images))

    def extract_features(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.neck(self.backbone(images))

    def run_heads(self, levels: list[torch.Tensor]) -> torch.Tensor:
        maps = [head(level) for head, level in zip(self.heads, levels, strict=True)]
        return torch.cat([output.permute(0, 2, 3, 1).flatten(1, 2) for output in maps], 1).float()

    @torch.no_grad()
    def shift_logits(self, offsets: torch.Tensor) -> None:
        for head in self.heads:
            head.get_parameter("1.bias")[4:] += offsets


def _build_head(width: int, classes: int) -> nn.Module:
    last = nn.Conv2d(width, 4 + classes, 1)
    last.bias = nn.Parameter(torch.tensor([2.0] * 4 + [math.log(_BERRY_PRIOR)] * classes))
    return nn.Sequential(Conv(width, width), last)


def fuse_for_inference(network: Blbe) -> Blbe:
    """Return a frozen copy with batch norm, input scaling and fusion weights folded into constants."""
    network = copy.deepcopy(network).eval()
    for module in list(network.modules()):
        if isinstance(module, Conv):
            module.fuse_batch_norm()
        elif isinstance(module, Fusion):
            module.freeze_weights()
    return network.requires_grad_(False)


class _Uint8InputWrapper(nn.Module):
    """The exported network, whose input is (B, H, W, 3) uint8."""

    def __init__(self, network: Blbe) -> None:
        super().__init__()
        self.network = fuse_for_inference(network)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.network(image.to(next(self.parameters()).dtype).permute(0, 3, 1, 2))


def build_network(spec: ModelSpec) -> Blbe:
    if spec.architecture == TEACHER:
        from berryscope_training.models.blbe.teacher import TeacherBackbone

        return Blbe(TeacherBackbone(), TeacherBackbone.widths, 192, len(spec.classes))
    config = BLBE_CONFIGS[spec.architecture]
    return Blbe(GhostBackbone(config), config.widths, config.neck, len(spec.classes))


def build_graphs(network: Blbe, spec: ModelSpec) -> dict[str, ExportableGraph]:
    example = torch.zeros(1, spec.input_size, spec.input_size, 3, dtype=torch.uint8)
    axes = {"image": {0: "batch", 1: "height", 2: "width"}, "predictions": {0: "batch", 1: "anchors"}}
    return {"detector": ExportableGraph(_Uint8InputWrapper(network).eval(), {"image": example}, ("predictions",), axes)}
