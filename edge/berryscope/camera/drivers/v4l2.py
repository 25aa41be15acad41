"""USB cameras, through OpenCV's V4L2 back end."""

import os
from collections.abc import Iterator
from pathlib import Path

import cv2

from berryscope.camera.drivers.raw import FrameLayout, RawFrame, monotonic_to_unix
from berryscope.camera.frames import CameraSettings
from berryscope.errors import BerryscopeError

_MOTION_JPEG = cv2.VideoWriter.fourcc(*"MJPG")


def capture_frames(device: str, settings: CameraSettings) -> Iterator[RawFrame]:
    """Keep OpenCV's four buffers: they never fill up here, and with one the camera would miss every other frame."""
    if not Path(device).exists():
        raise BerryscopeError("no such device; plug the camera in, or look for its name in /dev/v4l/by-id")
    if not os.access(device, os.R_OK | os.W_OK):
        raise BerryscopeError("permission denied; add this user to the group `video`")
    capture = cv2.VideoCapture(device, cv2.CAP_V4L2)
    if not capture.isOpened():
        raise BerryscopeError("not a camera, or in use by another program; try its other names in /dev/v4l/by-id")
    # OpenCV prefers uncompressed formats, but USB 2 carries HD at full rate only as Motion JPEG. The format comes
    # first, since it decides which sizes and rates there are. A camera without it keeps its own.
    capture.set(cv2.CAP_PROP_FOURCC, _MOTION_JPEG)
    capture.set(cv2.CAP_PROP_FRAME_WIDTH, settings.width)
    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, settings.height)
    capture.set(cv2.CAP_PROP_FPS, max(1, settings.fps))
    # OpenCV would decode every frame, read or not, and return those that USB has corrupted.
    is_jpeg = capture.get(cv2.CAP_PROP_FOURCC) == _MOTION_JPEG and capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
    while capture.grab():
        if (data := capture.retrieve()[1]) is not None:
            layout = FrameLayout("jpeg") if is_jpeg else FrameLayout("bgr24", data.shape[1], len(data))
            yield RawFrame(
                layout._replace(captured_at=monotonic_to_unix(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)), [data]
            )
    raise BerryscopeError("it stopped sending; check its cable, and that it does not share a USB port with another")
