"""Backend registry and selection. A new backend is a runner module and an entry in `BACKENDS`."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from berryscope.errors import BerryscopeError

if TYPE_CHECKING:
    from berryscope.bundles.bundle import Bundle
    from berryscope.bundles.manifest import Precision
    from berryscope.inference.runners.base import Runner
    from berryscope.recipe import InferenceConfig, Pipeline

T = TypeVar("T")
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """Classes are `module:Class` strings relative to this package, so only the selected library is imported."""

    runner: str
    is_installed: Callable[[], object]
    requirements: str
    gpu_network: str | None = None
    """The `DeviceNetwork` class, with which the whole pipeline runs on the GPU if pycuda is installed."""


BACKENDS = {
    "tensorrt": Backend(
        "cuda.tensorrt:TensorRTRunner",
        lambda: find_spec("pycuda") and (find_spec("tensorrt") or find_spec("tensorrt_rtx")),
        'TensorRT and `pip install ".[cuda]"`',
        "cuda.tensorrt:TensorRTNetwork",
    ),
    "onnxruntime-cuda": Backend(
        "runners.onnxruntime:OnnxRuntimeCudaRunner",
        lambda: any(True for _ in distributions(name="onnxruntime-gpu")),
        "onnxruntime-gpu in place of onnxruntime",
        "cuda.onnxruntime:OnnxRuntimeNetwork",
    ),
    "openvino": Backend("runners.openvino:OpenVinoRunner", lambda: find_spec("openvino"), "openvino"),
    "onnxruntime": Backend("runners.onnxruntime:OnnxRuntimeRunner", lambda: find_spec("onnxruntime"), "onnxruntime"),
}
"""Fastest first."""
CPU_BACKENDS = tuple(name for name, backend in BACKENDS.items() if not backend.gpu_network)


def list_installed_backends() -> list[str]:
    """Return the names of the installed backends, fastest first, without importing their libraries."""
    return [name for name, backend in BACKENDS.items() if backend.is_installed()]


def open_runner(
    bundle: Bundle, role: str, backend: str | None = None, precision: Precision | None = None, cores: int | None = None
) -> Runner:
    """Open the graph `role` on `backend`, with no fallback. Defaults: the fastest usable backend, and all cores."""
    return _open_fastest(lambda name: _import_class(BACKENDS[name].runner)(bundle, role, precision, cores), backend)


def open_pipeline(
    bundle: Bundle, config: InferenceConfig, backend: str | None, precision: Precision | None = None
) -> Pipeline:
    """Open a detector pipeline for `config`, selecting the backend as `open_runner` does."""

    def open_backend(name: str) -> Pipeline:
        entry = BACKENDS[name]
        if entry.gpu_network and find_spec("pycuda"):
            network = _import_class(entry.gpu_network)(bundle, precision)
            return _import_class("cuda.pipeline:CudaPipeline")(network, config)
        runner = _import_class(entry.runner)(bundle, "detector", precision, None)
        return _import_class("cpu.pipeline:CpuPipeline")(runner, config)

    return _open_fastest(open_backend, backend)


def _import_class(name: str) -> Any:
    return resolve_name(f"{__package__}.{name}")


def _open_fastest(open_backend: Callable[[str], T], backend: str | None) -> T:
    """Return `open_backend(backend)`, or the first success in speed order if `backend` is None."""
    failures: dict[str, BerryscopeError] = {}
    for name in list_installed_backends() if backend is None else [_require_installed(backend.lower())]:
        try:
            opened = open_backend(name)
        except ImportError as error:
            failures[name] = BerryscopeError(f"{name}: does not load ({error}); install it again or choose another")
        except BerryscopeError as error:
            failures[name] = error
        else:
            for failed_name, cause in failures.items():
                _logger.warning("Running on %s, as %s is not usable: %s", name, failed_name, cause)
            return opened
    raise next(reversed(failures.values()), BerryscopeError("no back end is installed; run: pip install onnxruntime"))


def _require_installed(name: str) -> str:
    if name not in BACKENDS:
        raise BerryscopeError(f"{name}: is not a back end; choose one of {', '.join(BACKENDS)}")
    if name not in (installed := list_installed_backends()):
        raise BerryscopeError(
            f"{name}: is not installed; it needs {BACKENDS[name].requirements}, or choose one of {', '.join(installed)}"
        )
    return name
