"""GPU access through the primary CUDA context, which TensorRT, onnxruntime and torch share."""

from __future__ import annotations

import atexit
import threading
from functools import cache
from typing import Any

from berryscope.errors import BerryscopeError

_EXIT_TIMEOUT_S = 1.0


class Gpu:
    """Make every CUDA call, and release every CUDA object, inside `with gpu:`, which any thread may enter."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver
        device = driver.Device(0)
        self.name: str = device.name()
        self.architecture = "sm_{}{}".format(*device.compute_capability())
        self.multiprocessors: int = device.get_attribute(driver.device_attribute.MULTIPROCESSOR_COUNT)
        self._context = device.retain_primary_context()
        self._lock = threading.RLock()
        # pycuda aborts the process if Python ends a thread that is inside the context, so take the lock first.
        atexit.register(self._lock.acquire, timeout=_EXIT_TIMEOUT_S)

    def __enter__(self) -> Gpu:
        self._lock.acquire()
        try:
            self._context.push()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._context.pop()
        finally:
            self._lock.release()
        if isinstance(error, self.driver.Error):
            raise BerryscopeError(f"{self.name}: {error}; run `berryscope doctor --self-test`") from error

    def create_stream(self) -> Any:
        """Create a stream that does not synchronize with other libraries' work on the default stream."""
        return self.driver.Stream(1)  # CU_STREAM_NON_BLOCKING, for which pycuda has no name

    def create_event(self) -> Any:
        return self.driver.Event(self.driver.event_flags.DISABLE_TIMING)


@cache
def open_gpu() -> Gpu:
    """Open the first GPU in `CUDA_VISIBLE_DEVICES`."""
    try:
        from pycuda import driver
    except ModuleNotFoundError as error:
        raise BerryscopeError('pycuda is not installed; in the source directory, run: pip install ".[cuda]"') from error
    except ImportError as error:
        raise BerryscopeError(f"pycuda can't load NVIDIA's driver ({error}); install the driver") from error
    try:
        driver.init()
        return Gpu(driver)
    except driver.Error as error:
        raise BerryscopeError(
            f"no NVIDIA GPU can be used ({error}); check the driver, and that this user may open the GPU "
            "(on a Jetson: the groups video and render)"
        ) from error


def is_gpu_available() -> bool:
    try:
        open_gpu()
    except BerryscopeError:
        return False
    return True
