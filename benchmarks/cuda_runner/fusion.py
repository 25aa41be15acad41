"""Operator fusion. On a GPU, a network this small is bound by kernel launch overhead."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional


def fuse_for_cudnn(module: nn.Module) -> fx.GraphModule:
    """Fuse each convolution with its bias, shortcut and ReLU, and each addition with its scalar multiplier."""
    traced = fx.symbolic_trace(module)
    for node in list(traced.graph.nodes):
        if isinstance(_get_module(traced, node), nn.Identity):
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    for node in list(traced.graph.nodes):
        if node.target is torch.cat:
            _fuse_ghost(traced, node)
    traced.graph.eliminate_dead_code()
    for node in list(traced.graph.nodes):
        if node.target is functional.relu:
            _fuse_convolution(traced, node)
        elif node.target is operator.add:
            _fuse_factor(node)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


class _ConvRelu(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, features: torch.Tensor, shortcut: torch.Tensor | None = None) -> torch.Tensor:
        conv = self.conv
        geometry: Any = (conv.stride, conv.padding, conv.dilation, conv.groups)
        if shortcut is None:
            return torch.cudnn_convolution_relu(features, conv.weight, conv.bias, *geometry)
        return torch.cudnn_convolution_add_relu(features, conv.weight, shortcut, 1, conv.bias, *geometry)


def _fuse_ghost(traced: fx.GraphModule, concat: Any) -> None:
    """Replace `cat(x, relu(depthwise(x)))` by one dense convolution and a ReLU, which preserves x, a ReLU output."""
    parts = concat.args[0]
    if concat.args[1:] != (1,) or [part.target for part in parts] != [functional.relu] * 2:
        return
    primary, depthwise = parts[0], _get_module(traced, parts[1].args[0])
    if not isinstance(depthwise, nn.Conv2d) or parts[1].args[0].args != (primary,) or depthwise.bias is None:
        return
    half, taps = depthwise.in_channels, depthwise.weight
    if (taps.shape, depthwise.stride, depthwise.padding) != ((half, 1, 3, 3), (1, 1), (1, 1)):
        return
    diagonal = torch.eye(half).to(taps)[:, :, None, None]
    weight = torch.cat([functional.pad(diagonal, [1] * 4), diagonal * taps])
    dense = nn.Conv2d(half, 2 * half, 3, padding=1)
    dense.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), requires_grad=False)
    dense.bias = nn.Parameter(functional.pad(depthwise.bias, [half, 0]), requires_grad=False)
    traced.add_submodule(f"dense_{concat.name}", dense)
    with traced.graph.inserting_before(concat):
        convolved = traced.graph.call_module(f"dense_{concat.name}", (primary,))
        concat.replace_all_uses_with(traced.graph.call_function(functional.relu, (convolved,)))


def _fuse_convolution(traced: fx.GraphModule, relu: fx.Node) -> None:
    source: Any = relu.args[0]
    shortcut = []
    if source.target is operator.add and len(source.users) == 1:
        *shortcut, source = source.args
    conv = _get_module(traced, source)
    if isinstance(conv, nn.Conv2d) and len(source.users) == 1 and _is_fusable(conv):
        traced.add_submodule(f"fused_{relu.name}", _ConvRelu(conv))
        with traced.graph.inserting_before(relu):
            relu.replace_all_uses_with(traced.graph.call_module(f"fused_{relu.name}", (source.args[0], *shortcut)))


def _is_fusable(conv: nn.Conv2d) -> bool:
    return conv.groups == 1 and conv.in_channels % 8 == 0  # cuDNN's fused kernels are no faster for the others


def _fuse_factor(addition: fx.Node) -> None:
    first, second = addition.args
    if isinstance(second, fx.Node) and second.target is operator.mul and isinstance(second.args[1], float):
        addition.target, addition.args, addition.kwargs = torch.add, (first, second.args[0]), {"alpha": second.args[1]}


def _get_module(traced: fx.GraphModule, node: Any) -> nn.Module | None:
    return traced.get_submodule(node.target) if getattr(node, "op", None) == "call_module" else None
