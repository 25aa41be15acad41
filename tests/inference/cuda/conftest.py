import shutil
import sys
from types import SimpleNamespace

import pytest

from berryscope.inference.cuda import compiler, graph
from berryscope.inference.cuda.gpu import is_gpu_available, open_gpu
from tests.support import emulated_gpu as emulator
from tests.support import emulated_tensorrt as tensorrt


@pytest.fixture
def emulated_gpu(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    library = emulator.GraphLibrary()
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=emulator, __spec__=emulator.__spec__))
    monkeypatch.setattr(compiler, "_run_nvcc", lambda source, architecture: source.encode())
    monkeypatch.setattr(graph, "_load_driver_library", lambda: library)
    emulator.calls.clear()
    open_gpu.cache_clear()
    yield open_gpu()
    emulator.streams.clear()
    open_gpu.cache_clear()


@pytest.fixture
def real_gpu(monkeypatch, tmp_path_factory):
    if not is_gpu_available():
        pytest.skip("needs an NVIDIA GPU and pycuda")
    monkeypatch.setenv("BERRYSCOPE_HOME", str(tmp_path_factory.getbasetemp() / "compiled-once"))
    return open_gpu()


@pytest.fixture(params=["emulated", "real"])
def gpu(request):
    return request.getfixturevalue(f"{request.param}_gpu")


@pytest.fixture
def emulated_tensorrt(emulated_gpu, monkeypatch):
    """Return the list to which each engine build appends its (role, precision)."""
    built = []

    def build_engine(bundle, role, precision, platform, report):
        built.append((role, precision))
        return tensorrt.serialize_engine(bundle.read_graph(role, precision, tensorrt=True))

    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    monkeypatch.setattr("berryscope.deploy.device.build_engine", build_engine)
    return built
