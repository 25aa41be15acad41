"""A camera for frames that arrive in callbacks, as from ROS and many vendor SDKs."""

import threading
import time
from collections import deque

from berryscope.camera.frames import CameraSettings, PendingShot, Shot, ShotGenerator
from berryscope.camera.stream import Camera

_POLL_S = 0.1
_MAX_QUEUED = 8


class PushedCamera(Camera):
    """A live camera fed by `push` from any thread. No shot for `settings.timeout_s` is a gap."""

    def __init__(self, name: str, settings: CameraSettings | None = None) -> None:
        settings = settings or CameraSettings()
        self._queue: deque[Shot | PendingShot] = deque(maxlen=_MAX_QUEUED)
        self._queue_changed = threading.Condition()
        super().__init__(name, self._iter_shots, live=True, fps=settings.fps, settings=settings)

    def push(self, shot: Shot | PendingShot) -> None:
        """Enqueue `shot` without blocking. Its arrays must not be modified afterwards."""
        with self._queue_changed:
            self._queue.append(shot)
            self._queue_changed.notify()

    def _iter_shots(self, stop: threading.Event) -> ShotGenerator:
        last_shot_time, timeout_s = time.monotonic(), self.settings.timeout_s
        while not stop.is_set():
            with self._queue_changed:
                item = self._queue.popleft() if self._queue_changed.wait_for(lambda: self._queue, _POLL_S) else None
            if item is not None:
                last_shot_time = time.monotonic()
                yield item
            elif time.monotonic() - last_shot_time > timeout_s:
                yield f"no frame for {timeout_s:g} s; check that the camera's driver is running"
