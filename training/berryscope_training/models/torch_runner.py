"""The runtime's inference pipelines around a checkpoint, with torch as the back end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from berryscope.bundles.manifest import Precision
from berryscope.inference.cpu.pipeline import CpuPipeline
from berryscope.inference.detector import Detector
from berryscope.recipe import InferenceConfig
from berryscope_training.checkpoint import Checkpoint, ExportableGraph

if TYPE_CHECKING:
    from berryscope.segment import Segmenter


class TorchRunner:
    backend = "torch"
    precision: Precision = "fp32"

    def __init__(self, graph: ExportableGraph, device: str) -> None:
        self._graph, self._device = graph, device
        graph.module.to(device).eval()

    def infer(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        tensors = [torch.from_numpy(inputs[name]).to(self._device) for name in self._graph.example]
        with torch.inference_mode():
            output = self._graph.module(*tensors)
        outputs = (output,) if isinstance(output, torch.Tensor) else output
        return {name: output.cpu().numpy() for name, output in zip(self._graph.outputs, outputs, strict=True)}

    def close(self) -> None:
        pass


def open_checkpoint(
    checkpoint: Checkpoint, min_score: float | None = None, device: str | None = None
) -> Detector | Segmenter:
    """Open `checkpoint` for inference. The defaults are its own threshold, and the first GPU if there is one."""
    spec = checkpoint.spec
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    runners = {role: TorchRunner(graph, device) for role, graph in checkpoint.build_graphs().items()}
    if spec.task == "segment":
        from berryscope.segment import Segmenter

        return Segmenter.from_runners(spec, runners, min_score)
    recipe = InferenceConfig(spec, spec.score_threshold if min_score is None else min_score)
    return Detector.from_pipeline(CpuPipeline(runners["detector"], recipe), spec.name)
