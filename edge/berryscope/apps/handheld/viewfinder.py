"""The latest frame result, for the live view and for still capture."""

import threading
import time
from collections.abc import Callable

from berryscope.errors import BerryscopeError
from berryscope.overlay import draw_berries
from berryscope.pictures import encode_jpeg
from berryscope.pipeline import CameraGap, FrameResult

_LIVE_MAX_SIZE, _LIVE_JPEG_QUALITY = 640, 75
_FRAME_TIMEOUT_S = 1.0
_BLUR_GRACE_S = 1.0
_CAPTURE_TIMEOUT_S = 20.0


class Viewfinder:
    def __init__(self) -> None:
        self.latest_result: FrameResult | None = None
        """None while the camera is down."""
        self._outage: CameraGap | None = None
        self._changed = threading.Condition()

    def handle_event(self, event: FrameResult | CameraGap) -> None:
        with self._changed:
            self.latest_result, self._outage = (None, event) if isinstance(event, CameraGap) else (event, None)
            self._changed.notify_all()

    def render_live_image(self, after: int) -> tuple[int, bytes] | None:
        """Return (frame number, overlay JPEG) of a frame other than `after`, or None on timeout. Drawn on demand."""
        result = self._wait_for_result(lambda new: new is not None and new.frame.number != after, _FRAME_TIMEOUT_S)
        if result is None:
            return None
        overlay = draw_berries(result.frame.picture, result.berries, legend=False, max_side=_LIVE_MAX_SIZE)
        return result.frame.number, encode_jpeg(overlay, _LIVE_JPEG_QUALITY)

    def capture_frame(self) -> FrameResult:
        """Return a frame captured after this call. A button press shakes the rig, so wait briefly for a sharp one."""
        request_time = time.monotonic()

        def is_acceptable(result: FrameResult | None) -> bool:
            if result is None:
                return True
            delay_s = _BLUR_GRACE_S if "blurred" in result.frame.flaws else 0
            return result.frame.captured_monotonic >= request_time + delay_s

        if not (result := self._wait_for_result(is_acceptable, _CAPTURE_TIMEOUT_S)):
            cause = f": {self._outage.reason}" if self._outage else ". Check its cable."
            raise BerryscopeError(f"The camera gives no picture, so nothing was saved{cause}")
        return result

    def _wait_for_result(self, predicate: Callable[[FrameResult | None], bool], timeout_s: float) -> FrameResult | None:
        with self._changed:
            is_met = self._changed.wait_for(lambda: predicate(self.latest_result), timeout_s)
            return self.latest_result if is_met else None
