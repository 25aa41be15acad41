"""HPPEM's losses. Shapes are static and nothing synchronizes with the GPU: unused rows have weight zero."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from berryscope_training.data.augmentation.mosaic import UNKNOWN
from berryscope_training.data.training_dataset import COVERAGE_STRIDE, Batch
from berryscope_training.models.boxes import compute_iou, encode_deltas, gather_rows, to_center_size
from berryscope_training.models.hppem.heads import MASK_BINS, AnchorOutputs
from berryscope_training.models.hppem.network import STAGES, Hppem
from berryscope_training.models.hppem.pyramid import ASPECT_RATIOS

_LOSS_NAMES = ("objectness", "proposal", "class", "box", "mask")
_IGNORE_SCORE = 0.8
_ANCHORS_PER_BERRY = 9
_CENTER_STD = 0.2
"""The Gaussian falloff of an anchor's target with its distance from the box center, in box sizes."""


class CascadeLoss(nn.Module):
    def __init__(self, network: Hppem, crop_size: int) -> None:
        """Proposal and mask counts scale with the area of `crop_size` relative to the network's input."""
        super().__init__()
        self.network = network.with_input_size(crop_size)
        area = (crop_size / network.input_size) ** 2
        self._proposal_count = math.ceil(network.config.training_proposals * area)
        self._mask_count = math.ceil(network.config.training_masks * area)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        table, anchor_outputs = self.network.extract_features(batch.images.permute(0, 3, 1, 2))
        proposal_losses, boxes = self._compute_proposal_losses(anchor_outputs, batch)
        stage_losses = []
        ious, gt_indices = _match_boxes(boxes, batch)
        for index, stage in enumerate(STAGES):
            logits, deltas, refined = self.network.refine_boxes(index, table, boxes)
            is_positive = ious >= stage.iou_threshold
            classes = torch.where(is_positive, batch.classes.gather(1, gt_indices), self.network.classes)
            losses = functional.cross_entropy(logits.transpose(1, 2), classes, reduction="none")
            class_loss = (losses * ~_find_ignored_boxes(logits.detach(), boxes, ious, batch)).mean()
            target_deltas = encode_deltas(gather_rows(batch.boxes, gt_indices), boxes, stage.delta_std)
            box_loss = (functional.smooth_l1_loss(deltas, target_deltas, reduction="none").sum(-1) * is_positive).mean()
            # Interleaved: a stage's mask head learns on the boxes that its box head has just refined.
            boxes = refined
            ious, gt_indices = _match_boxes(boxes, batch)
            mask_loss = self._compute_mask_loss(index, table, boxes, ious >= stage.iou_threshold, gt_indices, batch)
            stage_losses.append(stage.loss_weight * torch.stack([class_loss, box_loss, mask_loss]))
        return dict(zip(_LOSS_NAMES, [*proposal_losses, *torch.stack(stage_losses).sum(0)], strict=True))

    def _compute_proposal_losses(self, outputs: AnchorOutputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the objectness and regression losses (2,), and the proposals (B, R, 4) for the cascade."""
        cells, shapes, quality = self._assign_anchors(batch)
        logits = outputs.logits.flatten(1).float()
        targets = torch.zeros_like(logits).scatter_reduce(1, cells * len(ASPECT_RATIOS) + shapes, quality, "amax")
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        objectness_loss = (cross_entropy * (logits.sigmoid() - targets).square()).sum()
        boxes = self.network.decode_anchors(outputs, cells, shapes)
        iou_losses = 1 - compute_iou(boxes, batch.boxes.repeat_interleave(_ANCHORS_PER_BERRY, 1))
        losses = torch.stack([objectness_loss, 2 * (iou_losses * quality).sum()]) / quality.sum().clamp(min=1)

        # Positive anchors replace the weakest proposals, so that the cascade has positives from the first step.
        proposals, _ = self.network.select_proposals(outputs, self._proposal_count)
        count = min(proposals.shape[1] // 4, quality.shape[1])
        priorities, rows = (torch.rand_like(quality) * (quality > 0)).topk(count)
        positives = gather_rows(boxes.detach(), rows).clamp(0, self.network.input_size)
        last = torch.where(priorities[..., None] > 0, positives, proposals[:, -count:])
        return losses, torch.cat([proposals[:, :-count], last], 1)

    def _assign_anchors(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cells, aspect ratios and targets of each label's anchors. The best target is 1."""
        layout, ratios = self.network.layout, len(ASPECT_RATIOS)
        centers, sizes = to_center_size(batch.boxes)
        cells = layout.find_nearby_cells(centers).repeat_interleave(ratios, -1)
        shapes = (torch.arange(cells.shape[-1], device=cells.device) % ratios).expand_as(cells)
        anchors = layout.get_anchors(cells, shapes)
        offsets = (to_center_size(anchors)[0] - centers[:, :, None]) / (_CENTER_STD * sizes[:, :, None])
        alignment = compute_iou(anchors, batch.boxes[:, :, None]) * (-0.5 * offsets.square().sum(-1)).exp()
        alignment, best = alignment.topk(_ANCHORS_PER_BERRY)
        quality = (alignment / alignment[..., :1].clamp(min=1e-9)).square()
        return cells.gather(2, best).flatten(1), shapes.gather(2, best).flatten(1), quality.flatten(1)

    def _compute_mask_loss(
        self, stage: int, table: Tensor, boxes: Tensor, is_positive: Tensor, gt_indices: Tensor, batch: Batch
    ) -> Tensor:
        has_mask = is_positive & (batch.mask_boxes[..., 2] > batch.mask_boxes[..., 0]).gather(1, gt_indices)
        count = min(self._mask_count, boxes.shape[1])
        priorities, rows = (torch.rand(is_positive.shape, device=is_positive.device) * has_mask).topk(count)
        boxes, gt_indices, used = gather_rows(boxes, rows), gt_indices.gather(1, rows), (priorities > 0).flatten()
        features = self.network.extract_mask_features(table, boxes, stage + 1)[-1]
        logits = self.network.mask_heads[stage].predict_logits(features, batch.classes.gather(1, gt_indices).flatten())
        targets = crop_mask_targets(
            gather_rows(batch.masks, gt_indices), gather_rows(batch.mask_boxes, gt_indices), boxes
        )
        losses = functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none")
        return (losses.mean((1, 2)) * used).sum() / used.sum().clamp(min=1)


def crop_mask_targets(masks: Tensor, mask_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Resample each of `masks`, which covers its `mask_boxes` row, onto the corresponding row of `boxes`."""
    size = 2 * MASK_BINS
    steps = ((torch.arange(size, device=boxes.device) + 0.5) / size)[:, None]
    boxes, mask_boxes = boxes.reshape(-1, 1, 4), mask_boxes.reshape(-1, 1, 4)
    centers, sizes = to_center_size(mask_boxes)
    x, y = ((boxes[..., :2] + steps * (boxes[..., 2:] - boxes[..., :2]) - centers) * 2 / sizes).unbind(-1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
    return functional.grid_sample(masks.flatten(0, 1)[:, None] / 255, grid, align_corners=False)[:, 0]


def _find_ignored_boxes(logits: Tensor, boxes: Tensor, ious: Tensor, batch: Batch) -> Tensor:
    """Return a mask of confident `boxes` that match no label in regions where labels may be missing."""
    grid_size = batch.label_coverage.shape[2]
    x, y = (to_center_size(boxes)[0] / COVERAGE_STRIDE).long().clamp(0, grid_size - 1).unbind(-1)
    unknown = batch.label_coverage.flatten(1).gather(1, y * grid_size + x) == UNKNOWN
    return unknown & (ious < 0.1) & (logits.softmax(-1)[..., -1] < 1 - _IGNORE_SCORE)


def _match_boxes(boxes: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each box's highest IoU with a label, and that label's index."""
    ious, gt_indices = compute_iou(boxes[:, :, None], batch.boxes[:, None]).max(-1)
    return ious, gt_indices
