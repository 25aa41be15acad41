"""CUDA graphs through the driver's stream capture, since pycuda has no graph API."""

import ctypes
import os
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from berryscope.errors import BerryscopeError

_CAPTURE_THREAD_LOCAL = 1


class CudaGraph:
    """Captures the work that `launch` enqueues on a stream, without running it. Calling the graph replays it."""

    def __init__(self, stream_handle: int, launch: Callable[[], None]) -> None:
        self._stream, self._replay = ctypes.c_void_p(stream_handle), ctypes.c_void_p()
        graph = ctypes.c_void_p()
        _call_driver("cuStreamBeginCapture_v2", self._stream, _CAPTURE_THREAD_LOCAL)
        try:
            launch()
        finally:
            _call_driver("cuStreamEndCapture", self._stream, ctypes.byref(graph))
        try:
            _call_driver("cuGraphInstantiateWithFlags", ctypes.byref(self._replay), graph, ctypes.c_ulonglong(0))
        finally:
            _call_driver("cuGraphDestroy", graph)
        weakref.finalize(self, _load_driver_library().cuGraphExecDestroy, self._replay).atexit = False

    def __call__(self) -> None:
        _call_driver("cuGraphLaunch", self._replay, self._stream)


@cache
def _load_driver_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call_driver(name: str, *arguments: object) -> None:
    if status := getattr(_load_driver_library(), name)(*arguments):
        raise BerryscopeError(f"{name} failed with CUDA error {status}; run `berryscope doctor --self-test`")
