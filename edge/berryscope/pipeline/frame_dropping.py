"""Minimizes latency when the model is slightly slower than the camera.

Such a model finishes just before the next frame arrives, when the newest frame is almost one frame period old. Waiting
for the next frame costs a few percent of throughput, and cuts the worst latency by a quarter.
"""

import time
from dataclasses import replace

from berryscope.camera import Camera, Frame, Gap

_MAX_FRAME_AGE = 0.5  # in inference times. A frame of this age still yields a latency under two inference times
_JITTER = 0.25  # in frame periods: how much earlier or later than expected a frame may arrive


class FrameDropPolicy:
    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._previous: Frame | None = None
        self._pending_outage: Gap | None = None
        """An outage that was read while waiting for a newer frame. The next `read_frame` returns it."""

    def read_frame(self, timeout: float, inference_s: float) -> Frame | Gap | None:
        """Read for up to `timeout` seconds, and drop a stale frame if the next is about to arrive."""
        frame, self._pending_outage = self._pending_outage or self._camera.read(timeout), None
        if not isinstance(frame, Frame) or self._camera.stills:
            return frame
        previous, self._previous = self._previous, frame
        if previous is None:
            return frame
        period = (frame.captured_monotonic - previous.captured_monotonic) / (frame.number - previous.number)
        age = time.monotonic() - frame.captured_monotonic
        is_model_faster = inference_s < (1 - _JITTER) * period
        if is_model_faster or age < _MAX_FRAME_AGE * inference_s:
            return frame
        next_frame_due_s = (1 + _JITTER) * period - age
        return self.replace_with_newer(frame, min(timeout, max(0, next_frame_due_s)))

    def replace_with_newer(self, frame: Frame, timeout: float) -> Frame:
        """Return the camera's next frame if it arrives within `timeout` seconds, else `frame`."""
        newer = self._pending_outage or self._camera.read(timeout)
        if isinstance(newer, Frame):
            return replace(newer, dropped=frame.dropped + 1 + newer.dropped, after_gap=frame.after_gap)
        self._pending_outage = newer
        return frame
