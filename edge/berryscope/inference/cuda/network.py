"""The backend interface of the CUDA pipeline."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from berryscope.bundles.manifest import Precision

Launch = Callable[[], None]
"""Enqueues work on a stream, and may return before it completes."""


class DeviceArray(NamedTuple):
    address: int
    shape: tuple[int, ...]


class DeviceNetwork(Protocol):
    """A detector graph whose input and output stay on the GPU. Its methods are called inside `with gpu:`."""

    backend: str
    precision: Precision

    def bind_buffers(self, stream: Any, image: DeviceArray, predictions: DeviceArray) -> Launch:
        """Return the network's launch on a pycuda `stream`, from uint8 `image` to float32 `predictions`."""

    def capture_launch(self, stream: Any, launch: Launch) -> Launch:
        """Return the cheapest way to repeat `launch`, which has run once and includes launches from `bind_buffers`."""

    def close(self) -> None: ...
