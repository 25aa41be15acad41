"""The bounded queue between the pipeline and its reader."""

import threading
from collections import deque

from berryscope.pipeline.events import Event, FrameResult

_MAX_FRAME_RESULTS = 2
_MAX_EVENTS = 1000


class EventQueue:
    """With `newest_only`, a slow reader misses frame results. Otherwise it applies backpressure."""

    def __init__(self, newest_only: bool) -> None:
        self._newest_only = newest_only
        self._events: deque[Event] = deque(maxlen=_MAX_EVENTS)
        self._condition = threading.Condition()
        self._closed = False

    def put(self, event: Event) -> None:
        with self._condition:
            if self._newest_only and isinstance(event, FrameResult):
                for stale in self._list_frame_results():
                    self._events.remove(stale)
            self._events.append(event)
            self._condition.notify_all()

    def wait_for_capacity(self, timeout: float) -> bool:
        with self._condition:
            return self._condition.wait_for(lambda: len(self._list_frame_results()) < _MAX_FRAME_RESULTS, timeout)

    def get(self) -> Event | None:
        """Block for the next event. Returns None once the queue is closed and empty."""
        with self._condition:
            self._condition.wait_for(lambda: self._events or self._closed)
            self._condition.notify_all()
            return self._events.popleft() if self._events else None

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._condition.notify_all()

    def _list_frame_results(self) -> list[Event]:
        return [event for event in self._events if isinstance(event, FrameResult)]
