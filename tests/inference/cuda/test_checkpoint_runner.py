import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.cuda_runner import open_in_cuda_pipeline
from benchmarks.cuda_runner.fusion import fuse_for_cudnn
from berryscope.errors import BerryscopeError
from berryscope.simulator import still
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.models.blbe.network import build_network
from berryscope_training.models.torch_runner import open_checkpoint
from tests.support.networks import SPEC


@pytest.fixture(scope="module")
def checkpoint():
    """Random weights, with statistics that keep every layer's values near 1, so that outputs depend on the input."""
    torch.manual_seed(0)
    network = build_network(SPEC)
    images = torch.from_numpy(np.stack([still(256, 256, 6, seed=seed).picture for seed in range(2)]))
    with torch.no_grad():
        for _ in range(120):
            network(images[:, ::2, ::2].permute(0, 3, 1, 2).float())
    return Checkpoint(SPEC, network.eval())


def test_fusion_preserves_predictions_and_reduces_node_count(checkpoint, monkeypatch):
    def conv_add_relu(features, weight, shortcut, factor, bias, *geometry):
        return (functional.conv2d(features, weight, bias, *geometry) + factor * shortcut).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", conv_add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: functional.conv2d(*arguments).relu())
    module = checkpoint.build_graphs()["detector"].module
    image = torch.from_numpy(still(96, 64, 1).picture[None])
    fused = fuse_for_cudnn(module)
    torch.testing.assert_close(fused(image), module(image), atol=1e-3, rtol=1e-3)
    assert len(fused.graph.nodes) < 0.5 * len(torch.fx.symbolic_trace(module).graph.nodes)


def test_segmenter_checkpoint_is_rejected(checkpoint):
    with pytest.raises(BerryscopeError, match="to segment with"):
        open_in_cuda_pipeline(Checkpoint(SPEC.model_copy(update={"task": "segment"}), checkpoint.network))


def test_graph_replay_and_overlap_match_cpu_reference(real_gpu, checkpoint):
    frames = [still(*size, seed=seed).picture for size in [(640, 640), (1500, 700)] for seed in range(3)]
    with open_checkpoint(checkpoint, min_score=0.006, device="cpu") as reference:
        expected = [reference.detect(frame) for frame in frames]
    with open_in_cuda_pipeline(checkpoint, min_score=0.006) as detector:
        assert detector.backend == "torch-cuda"
        sequential = [detector.detect(frame) for frame in frames]
        overlapped = list(detector.detect_all(frames * 2))
    for actual, first in zip(overlapped, sequential * 2, strict=True):
        np.testing.assert_array_equal(actual.boxes, first.boxes)
    for actual, reference_result in zip(sequential, expected, strict=True):
        assert len(actual) == pytest.approx(len(reference_result), rel=0.05)
        np.testing.assert_allclose(actual.scores[:20], reference_result.scores[:20], rtol=0.1)
