"""Muon for convolutions trained from scratch, and AdamW for all other parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_WEIGHT_DECAY = 0.05
_MOMENTUM = 0.9
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
_ADAM_STEP_SIZE = 0.2
_MIN_MATRIX_SIZE = 16


def build_optimizers(
    module: nn.Module, get_lr_multiplier: Callable[[str], float], use_muon: bool, autocast_dtype: torch.dtype | None
) -> list[torch.optim.Optimizer]:
    """Return the optimizers for `module`. A group's "share" is its learning rate multiplier; saved runs store it."""
    groups: dict[tuple[bool, float, float], list[Tensor]] = {}
    for name, weight in module.named_parameters():
        if weight.requires_grad:
            is_matrix = weight.ndim == 4 and min(len(weight), weight[0].numel()) >= _MIN_MATRIX_SIZE
            key = (use_muon and is_matrix, get_lr_multiplier(name), _WEIGHT_DECAY if weight.ndim > 1 else 0.0)
            groups.setdefault(key, []).append(weight)
    settings: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    for (by_muon, multiplier, decay), weights in groups.items():
        settings[by_muon].append({"params": weights, "share": multiplier, "weight_decay": decay})
    adam = torch.optim.AdamW(settings[False], betas=(0.9, 0.99), fused=True)
    return [adam, _Muon(settings[True], autocast_dtype or torch.float32)] if settings[True] else [adam]


class _Muon(torch.optim.Optimizer):
    """Orthogonalized momentum, scaled to AdamW's learning rates. torch's Muon rejects 4-D parameters."""

    def __init__(self, groups: Iterable[dict[str, Any]], precision: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._precision = precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for weight in group["params"]:
                by_shape.setdefault(weight.shape, []).append(weight)
            for weights in by_shape.values():
                gradients = torch.stack([weight.grad for weight in weights])  # type: ignore[misc]
                momentum = self.state[weights[0]].setdefault("momentum", torch.zeros_like(gradients))
                momentum.lerp_(gradients, 1 - _MOMENTUM)
                steps = _orthogonalize_matrices(gradients.lerp(momentum, _MOMENTUM).flatten(2), self._precision)
                size = _ADAM_STEP_SIZE * max(steps.shape[1:]) ** 0.5
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, steps.reshape(gradients.shape).unbind(), alpha=-group["lr"] * size)


def _orthogonalize_matrices(matrices: Tensor, precision: torch.dtype) -> Tensor:
    """Move all singular values of (B, M, N) `matrices` towards 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT, precision).mT
    first, second, third = _NEWTON_SCHULZ
    matrices = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(precision)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(
            matrices, torch.baddbmm(gram, gram, gram, beta=second, alpha=third), matrices, beta=first
        )
    return matrices.float()
