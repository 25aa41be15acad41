from importlib.metadata import distributions

import pytest

from berryscope import BerryscopeError, Detector
from berryscope.bundles.bundle import Bundle
from berryscope.inference.cuda import onnxruntime as network
from berryscope.inference.cuda.pipeline import CudaPipeline
from berryscope.inference.runners.libraries import import_onnxruntime
from berryscope.inference.runners.onnxruntime import OnnxRuntimeRunner
from berryscope.recipe import InferenceConfig
from tests.support.patches import SPEC, VERSION_1_BUNDLE, make_patch_image

HAS_CUDA_PROVIDER = any(distributions(name="onnxruntime-gpu"))


@pytest.fixture
def provider(gpu, monkeypatch):
    """The emulated GPU's memory is the host's, so onnxruntime's CPU provider can be bound to it."""
    if gpu.name != "Emulated GPU":
        if not HAS_CUDA_PROVIDER:
            pytest.skip("onnxruntime-gpu is not installed")
        return
    binding = import_onnxruntime().IOBinding

    def redirect_to_cpu(bind):
        return lambda self, name, device, *rest: bind(self, name, {"cuda": "cpu"}[device], *rest)

    monkeypatch.setattr(binding, "bind_input", redirect_to_cpu(binding.bind_input))
    monkeypatch.setattr(binding, "bind_output", redirect_to_cpu(binding.bind_output))
    monkeypatch.setattr(network, "OnnxRuntimeCudaRunner", OnnxRuntimeRunner)


def open_detector():
    pipeline = CudaPipeline(
        network.OnnxRuntimeNetwork(Bundle.open(VERSION_1_BUNDLE), "fp32"), InferenceConfig(SPEC, 0.5)
    )
    return Detector.from_pipeline(pipeline, "patches")


def test_onnxruntime_binds_pipeline_buffers(provider):
    images, labels = zip(*(make_patch_image(seed, uncertain_fraction=0) for seed in range(5)), strict=True)
    with open_detector() as detector:
        assert [actual.counts for actual in detector.detect_all(images)] == [expected.counts for expected in labels]


@pytest.mark.skipif(HAS_CUDA_PROVIDER, reason="onnxruntime-gpu is installed")
def test_missing_cuda_provider_raises_without_cpu_fallback(emulated_gpu):
    with pytest.raises(BerryscopeError, match="has no CUDA"):
        open_detector()
