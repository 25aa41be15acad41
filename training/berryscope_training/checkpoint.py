"""Trained weights with their `ModelSpec`, in one safetensors file: what `train` writes and `export` reads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import nn

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import CHECKPOINT_DELTA_FILE
from berryscope.bundles.manifest import ModelSpec
from berryscope.errors import BerryscopeError
from berryscope.system.files import write_atomically

_NETWORK_MODULES = {
    "detect": "berryscope_training.models.blbe.network",
    "segment": "berryscope_training.models.hppem.network",
}


@dataclass(frozen=True)
class ExportableGraph:
    """One part of a network, wrapped to take and return only tensors. `example` holds its inputs by name."""

    module: nn.Module
    example: dict[str, torch.Tensor]
    outputs: tuple[str, ...]
    dynamic_axes: dict[str, dict[int, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    network: nn.Module

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        """Load a safetensors checkpoint, or rebuild one from a bundle's checkpoint delta. See `find_checkpoint`."""
        spec = read_spec(path)
        with _translate_read_errors(path):
            network = import_module(_NETWORK_MODULES[spec.task]).build_network(spec)
            network.load_state_dict(_read_state_dict(path))
        return cls(spec, network.eval())

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in self.network.state_dict().items()}
        return safetensors.torch.save(weights, {"spec": self.spec.model_dump_json()})

    def build_graphs(self) -> dict[str, ExportableGraph]:
        """Return the parts of the network that a bundle stores as ONNX graphs, by role."""
        return import_module(_NETWORK_MODULES[self.spec.task]).build_graphs(self.network, self.spec)


def read_spec(path: Path) -> ModelSpec:
    if path.name == CHECKPOINT_DELTA_FILE:
        return ModelSpec(**Bundle.open(path.parent).manifest.model_dump(include=set(ModelSpec.model_fields)))
    with _translate_read_errors(path), safe_open(path, "pt") as file:
        return ModelSpec.model_validate_json((file.metadata() or {})["spec"])


def _read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    if path.name != CHECKPOINT_DELTA_FILE:
        return safetensors.torch.load_file(path)
    from berryscope_training.checkpoint_delta import rebuild_state_dict

    return {name: torch.from_numpy(array) for name, array in rebuild_state_dict(Bundle.open(path.parent)).items()}


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, KeyError, ValidationError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise BerryscopeError(
            f"{path}: is not a readable checkpoint ({cause}); expected the file that `berryscope train` wrote"
        ) from error
