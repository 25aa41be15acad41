"""Builds every exported graph with a real TensorRT parser and builder. TensorRT for RTX needs no GPU for that."""

import subprocess
import sys

import pytest
import torch

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.shipped import DEFAULT_MODELS
from berryscope.deploy import engines
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda.engine_cache import Platform
from berryscope.inference.cuda.tensorrt import import_tensorrt
from berryscope.simulator import still
from berryscope.system import cache, paths
from berryscope_calibration.int8 import measure_activation_ranges
from berryscope_export.precisions.fp16 import to_fp16
from berryscope_export.precisions.int8 import to_int8
from berryscope_export.precisions.weight_storage import compress_weights
from berryscope_export.source import ExportSource
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.models.blbe.network import build_network
from tests.support.hppem import build_untrained_checkpoint
from tests.support.networks import SPEC
from tests.support.patches import VERSION_1_BUNDLE

pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
PLATFORM = Platform("tensorrt_rtx", "no GPU")


@pytest.fixture(autouse=True)
def library():
    return pytest.importorskip("tensorrt_rtx") and import_tensorrt()


def make_export_source(checkpoint, directory):
    checkpoint.save(directory / "model.safetensors")
    return ExportSource.from_checkpoint(directory / "model.safetensors")


def assert_engines_build(bundle):
    for role, precisions in bundle.manifest.graphs.items():
        for precision in precisions:
            assert len(engines.build_engine(bundle, role, precision, PLATFORM)) > 10_000


@pytest.mark.parametrize("architecture", ["blbe-n", "blbe-s"])
def test_detectors_build_at_every_precision(tmp_path, architecture):
    spec = SPEC.model_copy(update={"architecture": architecture})
    torch.manual_seed(0)
    graph = make_export_source(Checkpoint(spec, build_network(spec).eval()), tmp_path).graphs["detector"]
    ranges = measure_activation_ranges(graph, spec, [still(96, 96, 2, seed=seed).picture for seed in range(16)])
    graphs = {"fp32": graph, "fp16": to_fp16(graph), "int8": to_int8(graph, ranges, tensorrt=True)}
    assert_engines_build(Bundle.write(tmp_path / "bundle", spec, {"detector": graphs}))


@pytest.mark.parametrize("architecture", ["hppem-edge", "hppem"])
def test_segmenters_build_at_every_precision(tmp_path, architecture):
    source = make_export_source(build_untrained_checkpoint(architecture), tmp_path)
    graphs = {role: {"fp32": compress_weights(graph), "fp16": to_fp16(graph)} for role, graph in source.graphs.items()}
    assert_engines_build(Bundle.write(tmp_path / "bundle", source.spec, graphs))


@pytest.mark.parametrize("name", DEFAULT_MODELS.values())
def test_the_shipped_bundles_build(name):
    assert_engines_build(Bundle.open(name))


def test_unparsable_graph_raises(tmp_path):
    bundle = Bundle.write(tmp_path, SPEC, {"detector": {"fp16": b"not a graph"}})
    with pytest.raises(BerryscopeError, match=r"test@\w+: tensorrt_rtx can't build its fp16 detector graph"):
        engines.build_engine(bundle, "detector", "fp16", PLATFORM)


@pytest.mark.parametrize(
    "corrupt_file", [lambda path: path.write_bytes(b"{"), lambda path: cache.write_entry(path, b"foreign")]
)
def test_invalid_timing_cache_is_replaced(corrupt_file):
    bundle = Bundle.open(VERSION_1_BUNDLE)
    engines.build_engine(bundle, "detector", "int8", PLATFORM)
    [path] = paths.get_cache_directory().rglob("*.timings")
    corrupt_file(path)
    engines.build_engine(bundle, "detector", "int8", PLATFORM)
    assert cache.read_entry(path) not in (None, b"foreign")


def test_building_needs_neither_torch_nor_onnx_and_reports_progress():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx"]))
import berryscope.deploy.device
from berryscope.deploy.engines import Bundle, Platform, build_engine
build_engine(Bundle.open({str(VERSION_1_BUNDLE)!r}), "detector", "fp32", Platform("a", "b"), print)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Building the fp32 detector engine" in process.stdout
    assert "Exception" not in process.stderr
