"""H.264 encoding for annotated videos and clips."""

from fractions import Fraction
from typing import Any

import av
import cv2
import numpy as np

TIME_BASE = Fraction(1, 90_000)
_BT601 = 6  # the matrix that OpenCV converts with. Untagged, players assume BT.709 for large images.


class H264Encoder:
    """Each frame keeps its own timestamp, so a video plays at true speed however many frames were dropped."""

    def __init__(self, codec: Any, image: np.ndarray, crf: int, **options: str) -> None:
        """Configure `codec`, an unopened libx264 context, for the size of `image`. A lower `crf` is better."""
        height, width = image.shape[:2]
        codec.width, codec.height = max(2, width - width % 2), max(2, height - height % 2)
        codec.pix_fmt, codec.colorspace, codec.time_base = "yuv420p", _BT601, TIME_BASE
        codec.options = {"preset": "ultrafast", "crf": str(crf), **options}
        self._codec = codec
        self._first_s: float | None = None
        self._last_pts = -1

    def convert_image(self, image: np.ndarray, seconds: float) -> av.VideoFrame:
        """Convert a BGR `image` captured at `seconds` to a YUV 4:2:0 frame with a rising timestamp."""
        if self._first_s is None:
            self._first_s = seconds
        width, height = self._codec.width, self._codec.height
        if image.shape[:2] != (height, width):  # an odd size, or the camera reconnected with another
            image = cv2.resize(image, (width, height))
        # OpenCV converts three times as fast as FFmpeg does.
        planes: np.ndarray = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        self._last_pts = max(self._last_pts + 1, round((seconds - self._first_s) / TIME_BASE))
        frame.pts, frame.time_base = self._last_pts, TIME_BASE
        return frame
