import subprocess
import sys

import numpy as np
import pytest

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import ModelSpec
from berryscope.errors import BerryscopeError
from berryscope.inference import backends
from berryscope.inference.backends import list_installed_backends, open_runner
from berryscope.inference.runners import precisions
from berryscope.system import paths

SPEC = ModelSpec(name="test", task="segment", architecture="test", classes=("mature",))
CPU_BACKENDS = [backend for backend in list_installed_backends() if backend in ("openvino", "onnxruntime")]
needs_openvino = pytest.mark.skipif("openvino" not in CPU_BACKENDS, reason="needs OpenVINO")


@pytest.fixture
def bundle(tmp_path):
    """A bundle whose graph has several inputs and outputs of dynamic length."""
    parser = pytest.importorskip("onnx.parser")
    graph = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        pick (float[N] values, int32[K] rows) => (float[K] picked, float[N] doubled) {
            picked = Gather(values, rows)
            doubled = Add(values, values)
        }
    """).SerializeToString()
    return Bundle.write(tmp_path, SPEC, {"pick": {"fp32": graph, "int8": graph}, "broken": {"fp32": b"not a graph"}})


def assert_outputs_correct(runner, length):
    values = np.arange(length, dtype=np.float32) + 1 / 3
    outputs = runner.infer({"values": values, "rows": np.array([1, 0], np.int32)})
    assert (outputs["picked"] == values[[1, 0]]).all() and (outputs["doubled"] == 2 * values).all()


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_runner_handles_repeated_dynamic_shapes(bundle, backend):
    runner = open_runner(bundle, "pick", backend, "fp32")
    for length in [*range(2, 12)] * 4:
        assert_outputs_correct(runner, length)


@pytest.mark.parametrize("backend", [None, *CPU_BACKENDS])
def test_invalid_graph_raises_one_line_error(bundle, backend, capfd):
    with pytest.raises(BerryscopeError, match="broken graph does not run on") as caught:
        open_runner(bundle, "broken", backend)
    assert "\n" not in str(caught.value) and capfd.readouterr() == ("", "")


def test_missing_precision_is_rejected(bundle):
    with pytest.raises(BerryscopeError, match="no fp16 graph"):
        open_runner(bundle, "pick", precision="fp16")


def test_unknown_backend_is_rejected(bundle):
    with pytest.raises(BerryscopeError, match="choose one of"):
        open_runner(bundle, "pick", "onnx")


@pytest.mark.skipif("onnxruntime-cuda" in list_installed_backends(), reason="needs a machine without onnxruntime-gpu")
def test_fallback_occurs_only_without_explicit_backend(bundle, monkeypatch, caplog):
    with pytest.raises(BerryscopeError, match="not installed"):
        open_runner(bundle, "pick", "onnxruntime-cuda")
    monkeypatch.setattr(backends, "list_installed_backends", lambda: ["onnxruntime-cuda", "onnxruntime"])
    with pytest.raises(BerryscopeError, match="no CUDA"):
        open_runner(bundle, "pick", "onnxruntime-cuda")
    assert open_runner(bundle, "pick").backend == "onnxruntime"
    assert "onnxruntime-cuda is not usable" in caplog.text


@pytest.mark.parametrize(
    ("machine", "features", "precision"),
    [("x86_64", {"avx2"}, "fp32"), ("x86_64", {"avx2", "avx_vnni"}, "int8"), ("aarch64", {"asimd"}, "int8")],
)
def test_int8_is_default_only_without_saturation(bundle, monkeypatch, machine, features, precision):
    monkeypatch.setattr(precisions.platform, "machine", lambda: machine)
    monkeypatch.setattr(precisions, "get_cpu_features", lambda: features)
    assert open_runner(bundle, "pick", "onnxruntime").precision == precision


@needs_openvino
def test_openvino_cache_is_reused_and_rebuilt_if_corrupt(bundle):
    runner = open_runner(bundle, "pick", "openvino")
    assert not list(paths.get_cache_directory().rglob("*.compiled"))
    assert_outputs_correct(runner, 5)
    [cached] = paths.get_cache_directory().rglob("*.compiled")
    first = cached.stat()
    assert_outputs_correct(open_runner(bundle, "pick", "openvino"), 5)
    assert cached.stat().st_ino == first.st_ino
    cached.write_bytes(cached.read_bytes()[:-100])
    assert_outputs_correct(open_runner(bundle, "pick", "openvino"), 5)
    assert cached.stat().st_size > first.st_size - 100


@needs_openvino
def test_load_succeeds_with_unwritable_cache(bundle):
    paths.get_cache_directory().write_text("not a directory")
    assert_outputs_correct(open_runner(bundle, "pick", "openvino"), 5)


@needs_openvino
def test_static_shape_output_matches_dynamic():
    runner = open_runner(Bundle.open_for_task(), "detector", "openvino")
    inputs = {"image": np.random.default_rng(0).integers(0, 256, (1, 96, 128, 3), np.uint8)}
    outputs = [runner.infer(inputs)["predictions"].copy() for _ in range(4)]
    assert len(list(paths.get_cache_directory().rglob("*.compiled"))) == 2
    assert np.allclose(outputs[0], outputs[-1], atol=1e-3)


CONCURRENT_FIRST_RUNS = """
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
import numpy as np
from berryscope.bundles.bundle import Bundle
from berryscope.inference.backends import open_runner

def run(runner):
    barrier.wait()
    return len(runner.infer({"image": np.zeros((1, 32, 32, 3), np.uint8)})["predictions"][0])

barrier = Barrier(2)
runners = [open_runner(Bundle.open_for_task(), "detector", "openvino", cores=1) for _ in "ab"]
print(*ThreadPoolExecutor(2).map(run, runners))
"""


@needs_openvino
def test_concurrent_first_runs_do_not_deadlock():
    for _ in range(8):  # the race can occur only once per process
        assert (
            subprocess.check_output([sys.executable, "-c", CONCURRENT_FIRST_RUNS], text=True, timeout=60) == "21 21\n"
        )
