"""The detection loss: Alpha-EIoU on boxes and cross-entropy on classes, against labels and a teacher."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import complete_box_iou_loss

from berryscope.bundles.manifest import ModelSpec
from berryscope_training.data.augmentation.mosaic import LABELED, UNKNOWN
from berryscope_training.data.training_dataset import COVERAGE_STRIDE, Batch
from berryscope_training.models.boxes import compute_iou, gather_rows

_BOX_LOSS_WEIGHT = 5.0
_TEACHER_WEIGHT = 0.55
_BACKGROUND_WEIGHT = 1.5
_IGNORE_SCORE = 0.5
"""Without a teacher, an unlabeled anchor with a higher score is ignored as a probably missed label."""
_TOP_K, _CANDIDATE_WINDOW, _MIN_RADIUS = 10, 5, 6
_FULL_SCORE_SIZE = 28
"""Pixels. Smaller berries get lower target scores, since on other farms small boxes are most often wrong."""
_EPSILON = 1e-7


def compute_alpha_eiou_loss(boxes: Tensor, targets: Tensor, alpha: float) -> Tensor:
    """1 - IoU + (centre distance + width gap + height gap) ** alpha, each squared and relative to the enclosing box."""
    (low, high), (target_low, target_high) = boxes.chunk(2, -1), targets.chunk(2, -1)
    enclosing = (torch.maximum(high, target_high) - torch.minimum(low, target_low)).square() + _EPSILON
    distance = ((low + high - target_low - target_high) / 2).square().sum(-1) / enclosing.sum(-1)
    shape = ((high - low - target_high + target_low).square() / enclosing).sum(-1)
    return 1 - compute_iou(boxes, targets) + (distance + shape).clamp(max=3) ** alpha


class DetectionLoss:
    def __init__(self, spec: ModelSpec, box_loss: str) -> None:
        self._spec, self._ciou = spec, box_loss == "ciou"

    def __call__(self, predictions: Tensor, batch: Batch, teacher_predictions: Tensor | None = None) -> Tensor:
        """Return (box loss, class loss) for `predictions` (B, anchors, 4 + classes), shaped as the teacher's are."""
        grid = _get_anchor_grid(batch.images.shape[1], self._spec.strides, predictions.device)
        boxes, logits = grid.decode_boxes(predictions), predictions[..., 4:]
        scores = logits.detach().sigmoid()
        target_boxes, target_scores = _assign_targets(scores, boxes.detach(), grid, batch)
        coverage = batch.label_coverage.flatten(1)[:, grid.coverage_indices, None]
        assigned = target_scores.sum(-1, keepdim=True) > 0
        unknown, complete = (coverage == UNKNOWN) & ~assigned, coverage > LABELED

        if teacher_predictions is None:
            box_loss = self._compute_box_loss(boxes, target_boxes, target_scores.sum(-1))
            weights = torch.where(unknown & (scores.amax(-1, keepdim=True) > _IGNORE_SCORE), 0.0, 1.0)
        else:
            # Unlabeled regions follow the teacher alone. It is ignored where labels are complete, since it may have
            # false positives on berry-free images, or miss berries pasted onto them.
            teacher_weight = torch.where(unknown, 1.0, _TEACHER_WEIGHT * ~complete)
            target_scores, teacher_scores = (
                (1 - teacher_weight) * target_scores,
                teacher_weight * teacher_predictions[..., 4:].sigmoid(),
            )
            box_loss = self._compute_box_loss(boxes, target_boxes, target_scores.sum(-1))
            box_loss = box_loss + self._compute_box_loss(
                boxes, grid.decode_boxes(teacher_predictions), teacher_scores.sum(-1)
            )
            target_scores, weights = target_scores + teacher_scores, torch.ones_like(teacher_weight)
        weights = torch.where(complete & ~assigned, _BACKGROUND_WEIGHT, weights)
        class_loss = functional.binary_cross_entropy_with_logits(logits, target_scores, weights, reduction="sum")
        return torch.stack([_BOX_LOSS_WEIGHT * box_loss, class_loss]) / target_scores.sum().clamp(min=1)

    def _compute_box_loss(self, boxes: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        anchors = (weights > 0.02).nonzero(as_tuple=True)
        if self._ciou:
            losses = complete_box_iou_loss(boxes[anchors], targets[anchors])
        else:
            losses = compute_alpha_eiou_loss(boxes[anchors], targets[anchors], self._spec.suppression.alpha)
        return (losses * weights[anchors]).sum()


class _AnchorGrid:
    """The anchor points of all levels of a square image, in the order of the network's outputs."""

    def __init__(self, image_size: int, strides: tuple[int, ...], device: torch.device) -> None:
        self._levels = [(stride, image_size // stride) for stride in strides]
        anchors = [
            ((x + 0.5) * stride, (y + 0.5) * stride, stride)
            for stride, grid_size in self._levels
            for y in range(grid_size)
            for x in range(grid_size)
        ]
        self.centers, self.strides = torch.tensor(anchors, device=device).split([2, 1], 1)
        x, y = (self.centers // COVERAGE_STRIDE).long().unbind(1)
        self.coverage_indices = y * (image_size // COVERAGE_STRIDE) + x

    def decode_boxes(self, raw: Tensor) -> Tensor:
        return torch.cat([self.centers - raw[..., :2] * self.strides, self.centers + raw[..., 2:4] * self.strides], -1)

    def find_nearby_anchors(self, points: Tensor) -> Tensor:
        """Return the indices of a window of anchors on every level around each of `points` (..., 2)."""
        offset, blocks = 0, []
        for stride, grid_size in self._levels:
            steps = torch.arange(min(_CANDIDATE_WINDOW, grid_size), device=points.device)
            corner = ((points / stride).long() - len(steps) // 2).clamp(0, grid_size - len(steps))
            x, y = (corner[..., None] + steps).unbind(-2)
            blocks.append((offset + y[..., None] * grid_size + x[..., None, :]).flatten(-2))
            offset += grid_size**2
        return torch.cat(blocks, -1)


_get_anchor_grid = lru_cache(maxsize=4)(_AnchorGrid)


def _assign_targets(scores: Tensor, boxes: Tensor, grid: _AnchorGrid, batch: Batch) -> tuple[Tensor, Tensor]:
    """Task-aligned assignment. Return each anchor's target box (B, A, 4) and class scores (B, A, C).

    A label takes the anchors that predict it best. The best one's target is sqrt(IoU), since with plain IoU loose
    labels would lower all scores.
    """
    gt_boxes = batch.boxes[:, :, None]
    centers, radii = (gt_boxes[..., :2] + gt_boxes[..., 2:]) / 2, (gt_boxes[..., 2:] - gt_boxes[..., :2]) / 2
    anchors = grid.find_nearby_anchors(centers[:, :, 0])
    inside = ((grid.centers[anchors] - centers).abs() < radii.clamp(min=_MIN_RADIUS)).all(-1)
    iou = (compute_iou(gather_rows(boxes, anchors), gt_boxes) + 0.01) * inside * (batch.confidences[..., None] > 0)
    class_scores = gather_rows(scores.flatten(1), anchors * scores.shape[2] + batch.classes[..., None])
    alignment, best = (class_scores.sqrt() * iou**6).topk(_TOP_K)
    anchors, iou = anchors.gather(2, best), iou.gather(2, best)

    # An anchor that several labels select goes to the one with the highest IoU, and among equals to the last.
    def scatter_max(values: Tensor) -> Tensor:
        empty = values.new_zeros(scores.shape[:2])
        return empty.scatter_reduce(1, anchors.flatten(1), values.flatten(1), "amax")

    priorities, rows = (
        iou * batch.confidences[..., None],
        torch.arange(anchors.shape[1], device=anchors.device)[:, None],
    )
    owners = scatter_max(rows * (priorities >= gather_rows(scatter_max(priorities), anchors)))
    owned = gather_rows(owners, anchors) == rows
    size_weight = (2 * radii.amax(-1) / _FULL_SCORE_SIZE).clamp(max=1)
    peak = (iou * owned).amax(-1, keepdim=True).clamp(max=1).sqrt() * size_weight * batch.confidences[..., None]
    alignment = alignment * owned
    anchor_scores = scatter_max(peak * alignment / alignment.amax(-1, keepdim=True).clamp(min=1e-20))
    classes = batch.classes.gather(1, owners)[..., None] == torch.arange(scores.shape[2], device=scores.device)
    return gather_rows(batch.boxes, owners), classes * anchor_scores[..., None]
