"""The input of an export: FP32 ONNX graphs, and the reference model that every precision must reproduce."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import CHECKPOINT_DELTA_FILE, CHECKPOINT_FILE
from berryscope.bundles.manifest import ModelSpec
from berryscope.inference.model import Model
from berryscope.segment.factory import open_uncalibrated_model
from berryscope_export.model_card import read_card_notes
from berryscope_training.checkpoint_delta import rebuild_state_dict

if TYPE_CHECKING:
    from berryscope_training.checkpoint import ExportableGraph

OPSET = 17
"""The first opset with LayerNormalization, whose decomposed form overflows in FP16."""


@dataclass(frozen=True)
class ExportSource:
    spec: ModelSpec
    graphs: dict[str, bytes]
    open: Callable[[float], Model]
    """Opens the reference model at the given score threshold."""
    notes: str = ""
    state_dict: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The trainable weights, of which the bundle stores the checkpoint delta."""
    checkpoint: bytes | None = None
    """A complete checkpoint file to store instead of the delta."""

    @classmethod
    def from_checkpoint(cls, path: Path, with_checkpoint: bool = False) -> ExportSource:
        from berryscope_training.checkpoint import Checkpoint
        from berryscope_training.models.torch_runner import open_checkpoint

        checkpoint = Checkpoint.load(path)
        graphs = {role: export_onnx(graph) for role, graph in checkpoint.build_graphs().items()}
        # On the CPU, since GPUs round FP32 convolutions to TF32.
        open_model = partial(open_checkpoint, checkpoint, device="cpu")
        if with_checkpoint:
            return cls(checkpoint.spec, graphs, open_model, checkpoint=checkpoint.to_bytes())
        state_dict = {name: tensor.numpy() for name, tensor in checkpoint.network.state_dict().items()}
        return cls(checkpoint.spec, graphs, open_model, state_dict=state_dict)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> ExportSource:
        graphs = {role: bundle.read_graph(role, "fp32") for role in bundle.manifest.graphs}
        return cls(
            bundle.manifest,
            graphs,
            partial(open_uncalibrated_model, bundle, "onnxruntime", "fp32"),
            read_card_notes(bundle),
            rebuild_state_dict(bundle) if CHECKPOINT_DELTA_FILE in bundle.manifest.files else {},
            bundle.read(CHECKPOINT_FILE) if CHECKPOINT_FILE in bundle.manifest.files else None,
        )


def export_onnx(graph: ExportableGraph) -> bytes:
    import torch

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parity check catches what the tracer warns of
        torch.onnx.export(
            graph.module.eval(),
            tuple(graph.example.values()),
            file,  # type: ignore[arg-type]
            input_names=list(graph.example),
            output_names=list(graph.outputs),
            dynamic_axes=graph.dynamic_axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return file.getvalue()
