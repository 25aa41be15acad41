"""Running a graph with OpenVINO on the CPU."""

import io
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import OPTIONAL_QDQ_SUFFIX, Precision
from berryscope.inference.runners.base import wrap_backend_errors
from berryscope.inference.runners.libraries import import_openvino
from berryscope.inference.runners.precisions import get_cpu_precisions, select_precision
from berryscope.system import cache, paths
from berryscope.system.cores import get_core_count, get_cpu_features
from berryscope.system.files import compute_sha256

_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    # By default OpenVINO drops floats to 16 bits where the CPU has them. Only the graph should set precision.
    "INFERENCE_PRECISION_HINT": "f32",
}
_USES_BEFORE_STATIC_SHAPE = 3
_MAX_STATIC_SHAPES = 6
_MAX_CACHED_FILES = 40
# OpenVINO's bindings deadlock when two threads create a process's first tensors concurrently.
_FIRST_RUN_LOCK = threading.Lock()

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
_DYNAMIC_SHAPE: Shapes = ()


class OpenVinoRunner:
    """A static-shape compilation runs a quarter faster with the same output, but costs about a hundred runs. So only a
    few recurring shapes get one, and compiled graphs are cached on disk.
    """

    backend = "openvino"

    def __init__(self, bundle: Bundle, role: str, precision: Precision | None = None, cores: int | None = None) -> None:
        # Unpinned, two inference threads often wake on one core after I-MSRCR, which halves the speed. But
        # runners that share the cores are not pinned, or they would select the same cores.
        self._settings = {**_SETTINGS, "INFERENCE_NUM_THREADS": cores or 0, "ENABLE_CPU_PINNING": cores is None}
        self.precision = precision or select_precision(bundle, role, get_cpu_precisions())
        self._graph = bundle.read_graph(role, self.precision)
        self._error_context = f"{bundle.directory}: its {self.precision} {role} graph does not run on {self.backend}"
        openvino = import_openvino()
        self._cache_key = f"{bundle.digest} {role} {self.precision} {openvino.__version__} {sorted(get_cpu_features())}"
        self._guard: AbstractContextManager[object] = _FIRST_RUN_LOCK
        self._use_counts = Counter[Shapes]()
        self._requests: dict[Shapes, Any] = {}
        with wrap_backend_errors(self._error_context):
            self._core = openvino.Core()
            # Compilation is deferred to the first image, but an unreadable graph must fail now.
            if not self._get_cache_path(_DYNAMIC_SHAPE).exists():
                self._core.read_model(self._graph)

    def infer(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._guard, wrap_backend_errors(self._error_context):
            request = self._get_request(tuple((name, array.shape) for name, array in inputs.items()))
            outputs = request.infer(dict(inputs), share_inputs=True, share_outputs=True)
        self._guard = nullcontext()
        return {name: array for port, array in outputs.items() for name in port.names}

    def close(self) -> None:
        self._requests.clear()

    def _get_request(self, shapes: Shapes) -> Any:
        if shapes in self._requests:
            return self._requests[shapes]
        if _DYNAMIC_SHAPE not in self._requests:
            self._requests[_DYNAMIC_SHAPE] = self._create_request(_DYNAMIC_SHAPE)
        dynamic = self._requests[_DYNAMIC_SHAPE]
        if not any(port.partial_shape.is_dynamic for port in dynamic.model_inputs):
            self._requests[shapes] = dynamic
        elif len(self._requests) <= _MAX_STATIC_SHAPES:
            self._use_counts[shapes] += 1
            if self._use_counts[shapes] == _USES_BEFORE_STATIC_SHAPE:
                dynamic.get_compiled_model().release_memory()
                self._requests[shapes] = self._create_request(shapes)
        return self._requests.get(shapes, dynamic)

    def _get_cache_path(self, shapes: Shapes) -> Path:
        key = compute_sha256(f"{self._cache_key} {get_core_count()} {self._settings} {shapes}".encode())
        return paths.get_cache_directory() / "openvino" / f"{key[:24]}.compiled"

    def _create_request(self, shapes: Shapes) -> Any:
        path = self._get_cache_path(shapes)
        if compiled := cache.read_entry(path):
            with suppress(RuntimeError):  # OpenVINO 2025.0 can't read back all that it writes.
                return self._core.import_model(compiled, "CPU", self._settings).create_infer_request()
        model = self._core.read_model(self._graph)
        if OPTIONAL_QDQ_SUFFIX.encode() in self._graph:  # without them, OpenVINO fuses each SiLU into its convolution
            ports = {name: port for op in model.get_ops() for port in op.outputs() for name in port.names}
            for name in (name for name in ports if name.endswith(OPTIONAL_QDQ_SUFFIX)):
                ports[name].replace(ports[name.removesuffix(OPTIONAL_QDQ_SUFFIX)])
        if shapes:
            model.reshape({name: list(shape) for name, shape in shapes})
        compiled_model = self._core.compile_model(model, "CPU", self._settings)
        compiled_model.export_model(exported := io.BytesIO())
        with suppress(OSError):  # On a full or read-only disk, the next start is merely slower.
            _evict_oldest_files(path.parent)
            cache.write_entry(path, exported.getvalue())
        return compiled_model.create_infer_request()


def _evict_oldest_files(directory: Path) -> None:
    newest_first = sorted(directory.glob("*.compiled"), key=lambda path: -path.stat().st_mtime)
    for path in newest_first[_MAX_CACHED_FILES - 1 :]:
        path.unlink()
