"""Running cached engines, with the API that TensorRT 10.3 to 11 and TensorRT for RTX share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda.engine_cache import EngineCache, Platform
from berryscope.inference.cuda.gpu import open_gpu
from berryscope.inference.cuda.graph import CudaGraph
from berryscope.inference.cuda.network import DeviceArray, Launch

_MIN_VERSION = (10, 3)


def import_tensorrt() -> Any:
    """Import TensorRT, or TensorRT for RTX if only that is installed."""
    name = "tensorrt_rtx" if find_spec("tensorrt_rtx") and not find_spec("tensorrt") else "tensorrt"
    try:
        library = import_module(name)
    except ImportError as error:
        raise BerryscopeError(f"{name}: does not load ({error}); install TensorRT 10.3 or later") from error
    if name == "tensorrt" and tuple(map(int, library.__version__.split(".")[:2])) < _MIN_VERSION:
        raise BerryscopeError(f"TensorRT {library.__version__} is too old; install 10.3 or later (JetPack 6.1)")
    return library


@cache
def get_shared_logger(library: Any) -> Any:
    """Return the process's one logger, since TensorRT keeps the first that it receives."""
    return library.Logger(library.Logger.ERROR)


def get_current_platform() -> Platform:
    library, gpu = import_tensorrt(), open_gpu()
    return Platform(f"{library.__name__} {library.__version__}", f"{gpu.name} ({gpu.architecture})")


class Engine:
    """Create, use and release it inside `with gpu:`. Its launches share device memory, so they must share a stream."""

    def __init__(self, bundle: Bundle, role: str, precision: Precision | None) -> None:
        self._library, platform = import_tensorrt(), get_current_platform()
        engines = EngineCache(bundle, platform)
        self.precision = precision or engines.get_default_precision()
        self._error_context = f"{bundle.label}: its {self.precision} {role} engine for {platform}"
        self._runtime = self._library.Runtime(get_shared_logger(self._library))
        self._engine = self._runtime.deserialize_cuda_engine(engines.read(role, self.precision))
        if self._engine is None:
            raise BerryscopeError(f"{self._error_context} does not load; {engines.remedy} --precision {self.precision}")
        self._memory = open_gpu().driver.mem_alloc(max(self._engine.device_memory_size_v2, 1))
        self._context_options = self._library.ExecutionContextAllocationStrategy.USER_MANAGED
        if hasattr(self._library, "DynamicShapesKernelSpecializationStrategy"):
            self._enable_eager_compilation()
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self.dtypes = {name: np.dtype(self._library.nptype(self._engine.get_tensor_dtype(name))) for name in names}
        self.inputs = [name for name in names if self._engine.get_tensor_mode(name) == self._library.TensorIOMode.INPUT]

    def create_context(self, input_shapes: Mapping[str, tuple[int, ...]]) -> tuple[Any, dict[str, tuple[int, ...]]]:
        """Return an execution context and all tensor shapes, which must not change after a graph capture."""
        context = self._engine.create_execution_context(self._context_options)
        self._check_success(context is not None, "can't start; the GPU may be out of memory")
        context.set_device_memory(int(self._memory), self._engine.device_memory_size_v2)
        self._check_success(set(input_shapes) == set(self.inputs), f"takes {', '.join(self.inputs)}")
        for name, shape in input_shapes.items():
            self._check_success(context.set_input_shape(name, shape), f"does not take {name} of shape {shape}")
        return context, {name: tuple(context.get_tensor_shape(name)) for name in self.dtypes}

    def bind_buffers(self, context: Any, addresses: Mapping[str, int], stream: Any) -> Launch:
        for name, address in addresses.items():
            self._check_success(context.set_tensor_address(name, address), f"rejects the address of {name}")
        return lambda: self._check_success(context.execute_async_v3(stream.handle), "failed to run")

    def _enable_eager_compilation(self) -> None:
        """By default TensorRT for RTX recompiles kernels per context, and swaps them after graph capture."""
        options = self._engine.create_runtime_config()
        options.set_execution_context_allocation_strategy(self._context_options)
        strategies = self._library.DynamicShapesKernelSpecializationStrategy
        options.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        self._kernel_cache = options.create_runtime_cache()
        options.set_runtime_cache(self._kernel_cache)
        self._context_options = options

    def _check_success(self, succeeded: bool, failure: str) -> None:
        if not succeeded:
            raise BerryscopeError(f"{self._error_context} {failure}; run `berryscope doctor --self-test`")


class TensorRTNetwork:
    """A detector's engine inside the CUDA pipeline."""

    backend = "tensorrt"

    def __init__(self, bundle: Bundle, precision: Precision | None = None) -> None:
        with open_gpu():
            self._engine = Engine(bundle, "detector", precision)
        self.precision, self._label = self._engine.precision, bundle.label

    def bind_buffers(self, stream: Any, image: DeviceArray, predictions: DeviceArray) -> Launch:
        context, shapes = self._engine.create_context({"image": image.shape})
        actual = {name: (dtype.name, shapes[name]) for name, dtype in self._engine.dtypes.items()}
        expected = {"image": ("uint8", image.shape), "predictions": ("float32", predictions.shape)}
        if actual != expected:
            raise BerryscopeError(f"{self._label}: its engine has {actual}, not {expected}; export it again")
        return self._engine.bind_buffers(context, {"image": image.address, "predictions": predictions.address}, stream)

    def capture_launch(self, stream: Any, launch: Launch) -> Launch:
        return CudaGraph(stream.handle, launch)

    def close(self) -> None:
        del self._engine


@dataclass
class _Buffers:
    input_shapes: dict[str, tuple[int, ...]]
    pinned: dict[str, np.ndarray]
    device: dict[str, Any]
    launch: Launch


class TensorRTRunner:
    """Runs any graph of a bundle on host arrays. Buffers are reallocated only when the input shapes change."""

    backend = "tensorrt"

    def __init__(self, bundle: Bundle, role: str, precision: Precision | None = None, cores: int | None = None) -> None:
        with open_gpu() as self._gpu:
            self._engine = Engine(bundle, role, precision)
            self._stream = self._gpu.create_stream()
        self.precision = self._engine.precision
        self._buffers: _Buffers | None = None

    def infer(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        shapes = {name: array.shape for name, array in inputs.items()}
        with self._gpu:
            if self._buffers is None or self._buffers.input_shapes != shapes:
                self._buffers = self._allocate_buffers(shapes)
            driver, pinned, device = self._gpu.driver, self._buffers.pinned, self._buffers.device
            for name, array in inputs.items():
                np.copyto(pinned[name], array)
                driver.memcpy_htod_async(int(device[name]), pinned[name], self._stream)
            self._buffers.launch()
            outputs = [name for name in pinned if name not in inputs]
            for name in outputs:
                driver.memcpy_dtoh_async(pinned[name], int(device[name]), self._stream)
            self._stream.synchronize()
            # Copies, as pinned memory can be freed only inside the context, and a caller may outlive it.
            return {name: pinned[name].copy() for name in outputs}

    def close(self) -> None:
        with self._gpu:
            self._buffers = None
            for name in ("_engine", "_stream"):
                vars(self).pop(name, None)

    def _allocate_buffers(self, input_shapes: dict[str, tuple[int, ...]]) -> _Buffers:
        driver = self._gpu.driver
        context, shapes = self._engine.create_context(input_shapes)
        pinned = {name: driver.pagelocked_empty(shapes[name], dtype) for name, dtype in self._engine.dtypes.items()}
        device = {name: driver.mem_alloc(array.nbytes) for name, array in pinned.items()}
        addresses = {name: int(memory) for name, memory in device.items()}
        return _Buffers(input_shapes, pinned, device, self._engine.bind_buffers(context, addresses, self._stream))
