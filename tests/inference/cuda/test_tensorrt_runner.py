from contextlib import closing

import numpy as np
import pytest

from berryscope import BerryscopeError, Detector
from berryscope.bundles.bundle import Bundle
from berryscope.deploy import device
from berryscope.deploy.device import prepare_bundle
from berryscope.inference.backends import open_runner
from berryscope.inference.cuda.engine_cache import EngineCache
from berryscope.inference.cuda.tensorrt import get_current_platform
from berryscope.system import paths
from tests.support import emulated_gpu as emulator
from tests.support import emulated_tensorrt as tensorrt
from tests.support.patches import SPEC, VERSION_1_BUNDLE, make_patch_graph, make_patch_image


@pytest.fixture
def bundle(emulated_tensorrt):
    return Bundle.open(VERSION_1_BUNDLE)


def test_prepared_engine_becomes_default_backend(bundle):
    [result] = prepare_bundle(bundle)
    assert (result.passed, result.backend, result.precision) == (True, "tensorrt", "fp32")
    images, labels = zip(*(make_patch_image(seed, uncertain_fraction=0) for seed in range(6)), strict=True)
    with Detector(bundle) as detector:
        assert detector.provenance["backend"] == "tensorrt"
        assert [actual.counts for actual in detector.detect_all(images)] == [expected.counts for expected in labels]
    assert "graph" in emulator.calls


def test_engines_are_built_once_and_the_last_prepared_precision_is_used(bundle, emulated_tensorrt):
    for precision in ("int8", "fp32", "int8"):
        prepare_bundle(bundle, precision)
        with Detector(bundle) as detector:
            assert detector.precision == precision
    assert emulated_tensorrt == [("detector", "int8"), ("detector", "fp32")]


def test_missing_engine_raises_if_requested_and_otherwise_falls_back(bundle, caplog):
    with pytest.raises(BerryscopeError, match=r"has not been built; build it with: berryscope export .*version-1"):
        Detector(bundle, "tensorrt")
    with Detector(bundle) as detector:
        assert detector.backend != "tensorrt"
    assert "has not been built" in caplog.text


def test_stale_engine_is_rejected_and_rebuilt(bundle, emulated_tensorrt, monkeypatch):
    prepare_bundle(bundle)
    monkeypatch.setattr(tensorrt, "__version__", "11.0.0")
    with pytest.raises(BerryscopeError, match=r"built for .* 10\.3\.0 on Emulated GPU \(sm_87\), and this is .* 11\.0"):
        Detector(bundle, "tensorrt")
    assert device.is_missing_engines(bundle)
    prepare_bundle(bundle)
    assert len(emulated_tensorrt) == 2
    assert not device.is_missing_engines(bundle)


@pytest.mark.parametrize("length", [0, 20, -1])
def test_truncated_engine_is_rejected_and_rebuilt(bundle, length):
    prepare_bundle(bundle)
    [path] = paths.get_cache_directory().rglob("*.engine")
    original = path.read_bytes()
    path.write_bytes(original[:length])
    with pytest.raises(BerryscopeError, match="truncated or corrupt"):
        Detector(bundle, "tensorrt")
    prepare_bundle(bundle)
    assert path.read_bytes() == original


def test_undeserializable_engine_is_rejected_and_rebuilt(bundle):
    with EngineCache(bundle, get_current_platform()).stage_engines({"detector": b"0.0 foreign"}, "fp32"):
        pass
    with pytest.raises(BerryscopeError, match="does not load; build it with"):
        Detector(bundle, "tensorrt")
    assert prepare_bundle(bundle)[0].passed


def test_engine_failing_parity_check_is_not_stored(bundle, monkeypatch):
    monkeypatch.setattr(
        device, "build_engine", lambda *_: tensorrt.serialize_engine(make_patch_graph(logit_offsets=(1, 1, 1)))
    )
    with pytest.raises(BerryscopeError, match="on tensorrt fails the parity check"):
        prepare_bundle(bundle)
    assert not list(paths.get_cache_directory().rglob("*.engine"))
    assert device.is_missing_engines(bundle)


def test_engine_with_wrong_output_shape_raises(emulated_tensorrt, tmp_path):
    bundle = Bundle.write(tmp_path, SPEC.model_copy(update={"classes": ("mature",)}), {"detector": {"fp32": b""}})
    with (
        EngineCache(bundle, get_current_platform()).stage_engines(
            {"detector": tensorrt.serialize_engine(make_patch_graph())}, "fp32"
        ),
        Detector(bundle, "tensorrt") as detector,
        pytest.raises(BerryscopeError, match="export it again"),
    ):
        detector.detect(make_patch_image(0)[0])


def test_the_host_runner_equals_onnxruntime_and_allocates_only_for_new_shapes(bundle):
    prepare_bundle(bundle)
    reference, random = open_runner(bundle, "detector", "onnxruntime", "fp32"), np.random.default_rng(0)
    with closing(open_runner(bundle, "detector", "tensorrt")) as runner:
        for width, is_new in [(64, True), (64, False), (96, True)]:
            inputs = {"image": random.integers(0, 256, (1, 32, width, 3), np.uint8)}
            emulator.calls.clear()
            np.testing.assert_allclose(runner.infer(inputs)["predictions"], reference.infer(inputs)["predictions"])
            assert ("allocate" in emulator.calls) == is_new
        with pytest.raises(BerryscopeError, match="does not take image of shape"):
            runner.infer({"image": np.zeros((1, 32, 4096, 3), np.uint8)})


def test_tensorrt_before_10_3_is_rejected(bundle, monkeypatch):
    monkeypatch.setattr(tensorrt, "__version__", "8.6.2")
    with pytest.raises(BerryscopeError, match=r"8\.6\.2 is too old"):
        prepare_bundle(bundle)
