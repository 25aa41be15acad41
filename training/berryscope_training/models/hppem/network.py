"""The cascade, and the two static graphs that it exports as."""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from berryscope.bundles.manifest import ModelSpec
from berryscope.segment.tile_predictor import MASK_BATCH
from berryscope_training.checkpoint import ExportableGraph
from berryscope_training.models.boxes import decode_deltas, gather_rows
from berryscope_training.models.hppem.config import HPPEM_CONFIGS, HppemConfig
from berryscope_training.models.hppem.heads import BOX_BINS, MASK_BINS, AnchorOutputs, BoxHead, MaskHead, ProposalHead
from berryscope_training.models.hppem.pyramid import ASPECT_RATIOS, PyramidLayout, flatten_levels

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_ANCHOR_DELTA_STD = 0.5


@dataclass(frozen=True)
class CascadeStage:
    iou_threshold: float
    """The IoU from which a box is a positive."""
    delta_std: float
    loss_weight: float


STAGES = (CascadeStage(0.5, 0.1, 1.0), CascadeStage(0.6, 0.05, 0.5), CascadeStage(0.7, 0.033, 0.25))


class Hppem(nn.Module):
    mean: Tensor
    std: Tensor
    backbone: Any  # timm gives no type
    mask_heads: Any  # torch's lists lose their items' type

    def __init__(self, config: HppemConfig, classes: int, input_size: int) -> None:
        super().__init__()
        self.config, self.classes, self.input_size = config, classes, input_size
        self.backbone = timm.create_model(config.backbone, features_only=True, drop_path_rate=0.1)
        widths = self.backbone.feature_info.channels()
        self.norms = nn.ModuleList(LayerNorm2d(width) for width in widths)
        self.neck = FeaturePyramidNetwork(widths, config.pyramid_width, LastLevelMaxPool())
        self.layout = PyramidLayout(config, input_size)
        self.proposal_head = ProposalHead(config.pyramid_width)
        self.box_heads = nn.ModuleList(BoxHead(config, classes) for _ in STAGES)
        self.mask_heads = nn.ModuleList(
            MaskHead(config, classes, is_first_stage=stage is STAGES[0]) for stage in STAGES
        )
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(_IMAGENET_STD)[:, None, None], persistent=False)

    def with_input_size(self, input_size: int) -> "Hppem":
        """Return a network for another `input_size` that shares these weights."""
        network = copy.copy(self)
        network.input_size, network._modules = (
            input_size,
            {**self._modules, "layout": PyramidLayout(self.config, input_size)},
        )
        return network

    def extract_features(self, images: Tensor) -> tuple[Tensor, AnchorOutputs]:
        """Return the flattened feature pyramid and anchor outputs for (B, 3, H, W) BGR `images` in 0..255."""
        blue, green, red = images.to(self.mean.dtype).split(1, 1)
        rgb = (torch.cat([red, green, blue], 1) - self.mean) / self.std
        stages = self.backbone(rgb.contiguous(memory_format=torch.channels_last))
        normalized = OrderedDict((str(level), norm(stages[level])) for level, norm in enumerate(self.norms))
        levels = list(self.neck(normalized).values())
        return flatten_levels(levels).to(self.mean.dtype), self.proposal_head(levels)

    def select_proposals(self, outputs: AnchorOutputs, count: int) -> tuple[Tensor, Tensor]:
        """Return each image's top `count` boxes by objectness, and their logits."""
        logits, cells = outputs.peaks.topk(min(count, outputs.peaks.shape[1]))
        shapes = gather_rows(outputs.logits.detach(), cells).argmax(-1)
        return self.decode_anchors(outputs, cells, shapes).detach().clamp(0, self.input_size), logits

    def decode_anchors(self, outputs: AnchorOutputs, cells: Tensor, shapes: Tensor) -> Tensor:
        deltas = gather_rows(outputs.deltas, cells * len(ASPECT_RATIOS) + shapes).to(self.mean.dtype)
        return decode_deltas(deltas, self.layout.get_anchors(cells, shapes), _ANCHOR_DELTA_STD)

    def refine_boxes(self, stage: int, table: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run cascade `stage` on `boxes` (B, R, 4). Return its logits, deltas and refined boxes."""
        outputs = self.box_heads[stage](self.layout.roi_align(table, boxes, BOX_BINS))
        logits, deltas = (output.unflatten(0, boxes.shape[:2]).to(boxes.dtype) for output in outputs)
        return logits, deltas, decode_deltas(deltas.detach(), boxes, STAGES[stage].delta_std).clamp(0, self.input_size)

    def extract_mask_features(self, table: Tensor, boxes: Tensor, stages: int) -> list[Tensor]:
        """Return the features of the first `stages` mask heads, each of which feeds the next."""
        regions = self.layout.roi_align(table, boxes, MASK_BINS).permute(0, 3, 1, 2)
        features: list[Tensor] = []
        for head in self.mask_heads[:stages]:
            features.append(head(regions, features[-1] if features else None))
        return features


class BoxGraph(nn.Module):
    def __init__(self, network: Hppem) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        network = self.network
        table, anchor_outputs = network.extract_features(image.to(network.mean.dtype).permute(0, 3, 1, 2))
        boxes, objectness = network.select_proposals(anchor_outputs, network.config.proposals)
        stage_outputs = []
        for stage in range(len(STAGES)):
            logits, _, boxes = network.refine_boxes(stage, table, boxes)
            stage_outputs.append(logits)
        probabilities = torch.stack(stage_outputs).mean(0).softmax(-1)[..., :-1]
        return boxes, probabilities, objectness.sigmoid(), table


class MaskGraph(nn.Module):
    def __init__(self, network: Hppem) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, regions: Tensor, classes: Tensor) -> tuple[Tensor]:
        heads = self.network.mask_heads
        stages = self.network.extract_mask_features(features, regions, len(STAGES))
        stage_outputs = [
            head.predict_logits(stage, classes.flatten()).sigmoid() for head, stage in zip(heads, stages, strict=True)
        ]
        return (torch.stack(stage_outputs).mean(0).unflatten(0, regions.shape[:2]),)


def build_network(spec: ModelSpec) -> Hppem:
    return Hppem(HPPEM_CONFIGS[spec.architecture], len(spec.classes), spec.input_size)


def build_graphs(network: Hppem, spec: ModelSpec) -> dict[str, ExportableGraph]:
    input_size, cells = spec.input_size, int(network.layout.grid_sizes.square().sum())
    mask_inputs = {
        "features": torch.zeros(1, cells, network.config.pyramid_width),
        "regions": torch.zeros(1, MASK_BATCH, 4),
        "classes": torch.zeros(1, MASK_BATCH, dtype=torch.int32),
    }
    return {
        "boxes": ExportableGraph(
            BoxGraph(network),
            {"image": torch.zeros(1, input_size, input_size, 3, dtype=torch.uint8)},
            ("boxes", "probabilities", "objectness", "features"),
        ),
        "masks": ExportableGraph(MaskGraph(network), mask_inputs, ("masks",)),
    }
