"""The feature pyramid as one table with a row for each cell of each level.

Anchors and RoIAlign are then index arithmetic and a gather. That runs on whole batches with static shapes, and
exports to standard operators, where torchvision's RoIAlign needs a TensorRT plug-in and a pass for each level.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from berryscope_training.models.boxes import gather_rows, to_center_size, to_corners
from berryscope_training.models.hppem.config import HppemConfig

STRIDES = (4, 8, 16, 32, 64)
ASPECT_RATIOS = (0.5, 1.0, 2.0)
ROI_LEVELS = 4


def flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Concatenate (B, C, H, W) `levels` into (B, cells, C)."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)


class PyramidLayout(nn.Module):
    strides: Tensor
    grid_sizes: Tensor
    first_rows: Tensor
    anchor_shapes: Tensor
    level_limits: Tensor

    def __init__(self, config: HppemConfig, input_size: int) -> None:
        super().__init__()
        self.bin_samples = config.bin_samples
        grid_sizes = torch.tensor([-(-input_size // stride) for stride in STRIDES])
        shapes = torch.tensor([[ratio**-0.5, ratio**0.5] for ratio in ASPECT_RATIOS])
        for name, values in {
            "strides": torch.tensor(STRIDES, dtype=torch.float32),
            "grid_sizes": grid_sizes,
            "first_rows": (grid_sizes**2).cumsum(0) - grid_sizes**2,
            "anchor_shapes": shapes * config.anchor_strides,
            "level_limits": config.finest_box * 2.0 ** torch.arange(1, ROI_LEVELS),
        }.items():
            self.register_buffer(name, values, persistent=False)

    def get_anchors(self, cells: Tensor, shapes: Tensor) -> Tensor:
        """Return the anchor boxes at table rows `cells` with aspect ratio indices `shapes`."""
        levels = (cells[..., None] >= self.first_rows[1:]).long().sum(-1)
        level_index, grid_size, stride = (
            cells - self.first_rows[levels],
            self.grid_sizes[levels],
            self.strides[levels][..., None],
        )
        y = torch.div(level_index, grid_size, rounding_mode="trunc")
        centers = torch.stack([level_index - y * grid_size, y], -1).to(stride.dtype) + 0.5
        return to_corners(centers * stride, self.anchor_shapes[shapes] * stride)

    def find_nearby_cells(self, points: Tensor) -> Tensor:
        """For ... x 2 points, the rows of the 3 x 3 cells around each on every level."""
        steps = torch.arange(-1, 2, device=points.device)
        near = (points[..., None, :] / self.strides[:, None]).long()[..., None] + steps
        x, y = torch.minimum(near.clamp(min=0), self.grid_sizes[:, None, None] - 1).unbind(-2)
        rows = self.first_rows[:, None] + y * self.grid_sizes[:, None]
        return (rows[..., :, None] + x[..., None, :]).flatten(-3)

    def roi_align(self, table: Tensor, boxes: Tensor, bins: int) -> Tensor:
        """RoIAlign of B x R boxes, each from the level that suits its size: (B * R) x bins x bins x C."""
        roots = to_center_size(boxes)[1].sqrt()  # an area would overflow half precision
        levels = (roots[..., :1] * roots[..., 1:] >= self.level_limits).long().sum(-1, keepdim=True)
        stride, grid_size = self.strides[levels], self.grid_sizes[levels]
        x, x_weights = self._compute_bilinear_taps(boxes[..., 0:1] / stride, boxes[..., 2:3] / stride, grid_size, bins)
        y, y_weights = self._compute_bilinear_taps(boxes[..., 1:2] / stride, boxes[..., 3:4] / stride, grid_size, bins)
        rows = self.first_rows[levels][:, None] + y * grid_size[:, None]
        # Taps come first, so that their sum adds whole blocks: images x taps x taps x boxes x bins x bins.
        batch_size, taps, channels = len(table), 2 * self.bin_samples, table.shape[2]
        down, across = (batch_size, taps, 1, -1, bins, 1), (batch_size, 1, taps, -1, 1, bins)
        cells = (rows.reshape(down) + x.reshape(across)).reshape(batch_size, -1)
        weights = (y_weights.reshape(down) * x_weights.reshape(across)).reshape(batch_size, taps * taps, -1, 1)
        features = gather_rows(table, cells).reshape(batch_size, taps * taps, -1, channels)
        blocks = map(torch.mul, features.unbind(1), weights.unbind(1))
        return reduce(torch.add, blocks).reshape(-1, bins, bins, channels)

    def _compute_bilinear_taps(self, start: Tensor, end: Tensor, grid_size: Tensor, bins: int) -> tuple[Tensor, Tensor]:
        """Along one axis, the cells on either side of each sampled point and their weights: B x taps x R x bins."""
        count = bins * self.bin_samples
        steps = ((torch.arange(count, device=start.device) + 0.5) / count).reshape(bins, -1).T[:, None]
        start, end, last = start[:, None], end[:, None], grid_size[:, None] - 1
        points = torch.minimum((start + (end - start) * steps - 0.5).clamp(min=0), last.to(start.dtype))
        floor = points.floor()
        lower, fraction = floor.long(), points - floor
        cells = torch.cat([lower, torch.minimum(lower + 1, last)], 1)
        return cells, torch.cat([1 - fraction, fraction], 1) / self.bin_samples
