"""The building blocks of YOLO-BLBE. All activations are ReLU, which every INT8 engine fuses into its convolution."""

import torch
from torch import nn
from torch.nn import functional


class Conv(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1, groups: int = 1, relu: bool = True
    ) -> None:
        super().__init__()
        padding = (kernel - stride + 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, groups=groups, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.relu = relu

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = self.norm(self.conv(features))
        return functional.relu(features) if self.relu else features

    def fuse_batch_norm(self) -> None:
        assert isinstance(self.norm, nn.BatchNorm2d)
        self.conv, self.norm = nn.utils.fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class Stem(Conv):
    """A stride-4 patch convolution on raw pixel values. Layers at stride 2 would be the slowest of the network."""

    def __init__(self, out_channels: int) -> None:
        super().__init__(3, out_channels, 4, stride=4)
        self.folded = False

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images if self.folded else images / 255)

    def fuse_batch_norm(self) -> None:
        super().fuse_batch_norm()
        self.conv.weight.data /= 255
        self.folded = True


class Ghost(nn.Module):
    """A full convolution yields half of the channels, and a depthwise convolution of those the other half."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, relu: bool = True) -> None:
        super().__init__()
        half = out_channels // 2
        self.primary = Conv(in_channels, half, 3, stride, relu=relu)
        self.cheap = Conv(half, half, 3, groups=half, relu=relu)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        primary = self.primary(features)
        return torch.cat([primary, self.cheap(primary)], 1)


class GhostBottleneck(nn.Module):
    """A Ghost module and a projection, added to the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.ghost = Ghost(width, width)
        self.project = Conv(width, width, relu=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.relu(features + self.project(self.ghost(features)))


class CoordinateAttention(nn.Module):
    """Scales each channel by a weight for its row and one for its column."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shared = Conv(width, width // 8)
        self.rows = nn.Conv2d(width // 8, width, 1)
        self.columns = nn.Conv2d(width // 8, width, 1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        row_means, column_means = features.mean(3, keepdim=True), features.mean(2, keepdim=True)
        if self.training:  # both directions must share one batch's statistics, as they share the running ones
            joined = self.shared(torch.cat([row_means, column_means.transpose(2, 3)], 2))
            by_row, by_column = joined.split(list(features.shape[2:]), 2)
            by_column = by_column.transpose(2, 3)
        else:
            by_row, by_column = self.shared(row_means), self.shared(column_means)
        return features * self.rows(by_row).sigmoid() * self.columns(by_column).sigmoid()


class Fusion(nn.Module):
    """A BiFPN node: fast normalized fusion of its inputs, then a Ghost module."""

    def __init__(self, input_count: int, width: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(input_count))
        self.frozen_weights: list[float] | None = None
        self.ghost = Ghost(width, width)

    def forward(self, first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        weights = self.frozen_weights or self._normalize_weights().to(first.dtype)
        fused = first * weights[0]
        for index, features in enumerate(others, 1):
            fused = fused + features * weights[index]
        return self.ghost(fused)

    def freeze_weights(self) -> None:
        self.frozen_weights = self._normalize_weights().tolist()

    def _normalize_weights(self) -> torch.Tensor:
        weights = functional.relu(self.weights)
        return weights / (weights.sum() + 1e-4)
