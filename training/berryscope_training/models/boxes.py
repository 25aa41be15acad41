"""Batched box operations. The last axis is x0, y0, x1, y1, and the others broadcast."""

import torch
from torch import Tensor

_MAX_LOG_GROWTH = 4.0


def to_center_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes[..., :2], boxes[..., 2:]
    return (low + high) * 0.5, (high - low).clamp(min=1)


def to_corners(centers: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centers - sizes * 0.5, centers + sizes * 0.5], -1)


def encode_deltas(targets: Tensor, boxes: Tensor, delta_std: float) -> Tensor:
    """Return the center offset and log scale from `boxes` to `targets`, in units of `delta_std` and twice that."""
    (target_centers, target_sizes), (centers, sizes) = to_center_size(targets), to_center_size(boxes)
    return torch.cat([(target_centers - centers) / sizes, (target_sizes / sizes).log() / 2], -1) / delta_std


def decode_deltas(deltas: Tensor, boxes: Tensor, delta_std: float) -> Tensor:
    centers, sizes = to_center_size(boxes)
    scale = (deltas[..., 2:] * (2 * delta_std)).clamp(max=_MAX_LOG_GROWTH).exp()
    return to_corners(centers + deltas[..., :2] * delta_std * sizes, sizes * scale)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    intersection_sizes = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    intersection = _compute_area(intersection_sizes.clamp(min=0))
    union = (
        _compute_area(first[..., 2:] - first[..., :2]) + _compute_area(second[..., 2:] - second[..., :2]) - intersection
    )
    return intersection / union.clamp(min=1e-6)


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Select `rows` (B, ...) from each image's `values` (B, N, ...)."""
    first_rows = torch.arange(len(values), device=rows.device)[:, None] * values.shape[1]
    return values.flatten(0, 1).index_select(0, (rows.flatten(1) + first_rows).flatten()).unflatten(0, rows.shape)


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]
