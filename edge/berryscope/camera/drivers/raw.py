"""Raw frames as a device delivers them, and their lazy conversion to BGR."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from berryscope.camera.frames import PendingShot, Shot
from berryscope.pictures.jpeg import decode_frame
from berryscope.profile import SensorMode

YUV_420 = ("yuv420p", "yuvj420p", "nv12")
_MAX_DELAY_S = 5


class FrameLayout(NamedTuple):
    """Describes a frame's bytes. Rows have no padding, and the depth, if any, follows the image."""

    format: str
    """As FFmpeg names it: "jpeg", "bgr24", "bgr0" or one of `YUV_420`."""
    width: int = 0
    height: int = 0
    color_tags: dict[str, int] | None = None
    """Attributes for PyAV's VideoFrame."""
    captured_at: float | None = None
    sensor_mode: SensorMode | None = None
    intrinsics: tuple[float, float, float, float] | None = None
    depth_unit_m: float | None = None
    pixel_aspect: float = 1

    @property
    def image_bytes(self) -> int:
        return int(self.width * self.height * {"bgr24": 3, "bgr0": 4}.get(self.format, 1.5))


class RawFrame(NamedTuple):
    layout: FrameLayout
    planes: list[np.ndarray]
    """Valid only until the driver's next frame is requested."""


class RawFrameDecoder:
    """Converts the frames of one connection."""

    def __init__(self) -> None:
        self._convert_yuv: Callable[[Any], np.ndarray] | None = None

    def to_pending_shot(self, layout: FrameLayout, data: np.ndarray) -> PendingShot:
        luma = None
        if layout.format in YUV_420:
            luma = data[: layout.width * layout.height].reshape(layout.height, layout.width)
        elif layout.format != "jpeg":
            luma = data[: layout.image_bytes].reshape(layout.height, layout.width, -1)[..., :3]
        return PendingShot(partial(self._decode_shot, layout, data), luma)

    def _decode_shot(self, layout: FrameLayout, data: np.ndarray) -> Shot:
        """Return a shot that shares no memory with `data`, which may be reused."""
        depth = None
        if layout.depth_unit_m:
            units = data[layout.image_bytes :].view(np.uint16).reshape(layout.height, layout.width)
            depth = np.multiply(units, np.float32(layout.depth_unit_m), dtype=np.float32)
        bgr = decode_frame(data) if layout.format == "jpeg" else self._decode_image(layout, data[: layout.image_bytes])
        if layout.pixel_aspect != 1:
            bgr = cv2.resize(bgr, None, fx=layout.pixel_aspect, fy=1, interpolation=cv2.INTER_LANCZOS4)
        return Shot(
            bgr,
            depth=depth,
            intrinsics=layout.intrinsics,
            captured_at=layout.captured_at,
            sensor_mode=layout.sensor_mode,
        )

    def _decode_image(self, layout: FrameLayout, data: np.ndarray) -> np.ndarray:
        if layout.format not in YUV_420:
            pixels = data.reshape(layout.height, layout.width, -1)
            return pixels.copy() if layout.format == "bgr24" else cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR)
        import av

        from berryscope.camera.conversion import FrameConverter

        frame = av.VideoFrame.from_numpy_buffer(data.reshape(-1, layout.width), layout.format)
        for name, value in (layout.color_tags or {}).items():
            setattr(frame, name, value)
        self._convert_yuv = self._convert_yuv or FrameConverter()
        return self._convert_yuv(frame)


def monotonic_to_unix(monotonic_s: float) -> float | None:
    """Convert a kernel frame timestamp to Unix seconds. Returns None if it is unset or from another clock."""
    age_s = time.monotonic() - monotonic_s
    return time.time() - age_s if 0 <= age_s < _MAX_DELAY_S else None
