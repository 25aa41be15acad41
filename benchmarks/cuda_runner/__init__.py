"""A benchmark aid, not an API: runs a detector checkpoint in the CUDA pipeline, to time it without TensorRT."""

from __future__ import annotations

from benchmarks.cuda_runner.network import TorchNetwork
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda.pipeline import CudaPipeline
from berryscope.inference.detector import Detector
from berryscope.recipe import InferenceConfig
from berryscope_training.checkpoint import Checkpoint


def open_in_cuda_pipeline(checkpoint: Checkpoint, min_score: float | None = None) -> Detector:
    """Return a `Detector` that runs `checkpoint` in FP16 through torch. Requires pycuda."""
    spec = checkpoint.spec
    if spec.task != "detect":
        raise BerryscopeError(f"{spec.name}: is a model to {spec.task} with; choose one to detect with")
    config = InferenceConfig(spec, spec.score_threshold if min_score is None else min_score)
    network = TorchNetwork(checkpoint.build_graphs()["detector"].module)
    return Detector.from_pipeline(CudaPipeline(network, config), spec.name)
