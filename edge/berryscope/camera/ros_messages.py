"""Decoding of ROS sensor_msgs. ROS is not imported: rclpy and rosbags messages have the same attributes."""

import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np

from berryscope.camera.frames import Intrinsics, PendingShot, Shot
from berryscope.errors import BerryscopeError
from berryscope.lens import Distortion
from berryscope.pictures.jpeg import decode_frame

# Encoding -> (bytes per pixel, cvtColor code). OpenCV names a Bayer pattern by its second row, ROS by its first.
_COLOR_ENCODINGS = {
    **dict.fromkeys(("bgr8", "8uc3"), (3, None)),
    **dict.fromkeys(("bgra8", "8uc4"), (4, cv2.COLOR_BGRA2BGR)),
    **dict.fromkeys(("mono8", "8uc1"), (1, cv2.COLOR_GRAY2BGR)),
    **dict.fromkeys(("yuv422", "uyvy"), (2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), (2, cv2.COLOR_YUV2BGR_YUY2)),
    "rgb8": (3, cv2.COLOR_RGB2BGR),
    "rgba8": (4, cv2.COLOR_RGBA2BGR),
    "bayer_rggb8": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr8": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg8": (1, cv2.COLOR_BayerGB2BGR),
}
_DEPTH_ENCODINGS = {"16uc1": "u2", "mono16": "u2", "32fc1": "f4"}
_DEPTH_HEADER_BYTES = 12  # compressed_depth_image_transport's: a format number and two floats
_MIN_UNIX_S = 1e9  # a smaller stamp is simulation time, or time since boot
_MAX_OFFSET_NS = 20_000_000
_MAX_UNPAIRED = 8


def to_pending_shot(
    image: Any, depth: Any = None, info: Any = None, seconds: float | None = None, topic: str = ""
) -> PendingShot:
    """Wrap an Image or CompressedImage of `topic`, its aligned `depth` message and its CameraInfo for lazy decoding."""
    return PendingShot(partial(_decode_shot, image, depth, info, seconds, is_rectified(topic)))


def is_rectified(topic: str) -> bool:
    return bool(re.search(r"(?<![a-z])(rect|rectified|undistorted)(?![a-z])", topic.lower()))


def get_stamp_ns(message: Any) -> int:
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


class DepthSynchronizer:
    """Pairs image and depth messages by timestamp, in either arrival order. Not thread-safe.

    An image is held while its depth may still arrive, and is released without it if that message was lost.
    """

    def __init__(self, expects_depth: bool = False) -> None:
        self._images: deque[Any] = deque()
        self._depths: deque[Any] = deque(maxlen=_MAX_UNPAIRED)
        self._expects_depth = expects_depth

    def add_image(self, image: Any) -> list[tuple[Any, Any]]:
        """Return the (image, depth or None) pairs that are now ready, oldest first."""
        self._images.append(image)
        if len(self._images) > _MAX_UNPAIRED:
            self._expects_depth = False
        return list(self._pop_ready_pairs())

    def add_depth(self, depth: Any) -> list[tuple[Any, Any]]:
        self._depths.append(depth)
        self._expects_depth = True
        return list(self._pop_ready_pairs())

    def flush(self) -> list[tuple[Any, Any]]:
        self._expects_depth = False
        return list(self._pop_ready_pairs())

    def _pop_ready_pairs(self) -> Iterator[tuple[Any, Any]]:
        while self._images:
            stamp = get_stamp_ns(self._images[0])
            offsets = [get_stamp_ns(depth) - stamp for depth in self._depths]
            # Slightly older depth belongs to this image: some cameras stamp the two differently.
            if self._expects_depth and max(offsets, default=-np.inf) < -_MAX_OFFSET_NS / 4:
                return
            offset_ns, nearest = min(
                ((abs(offset), index) for index, offset in enumerate(offsets)), default=(np.inf, 0)
            )
            yield self._images.popleft(), self._depths[nearest] if offset_ns <= _MAX_OFFSET_NS else None


def is_depth(message: Any) -> bool:
    if hasattr(message, "format"):
        return "compresseddepth" in message.format.lower() or message.format.lower().startswith(tuple(_DEPTH_ENCODINGS))
    return message.encoding.lower() in _DEPTH_ENCODINGS


def is_color(message: Any) -> bool:
    encoding = message.format if hasattr(message, "format") else message.encoding
    return not is_depth(message) and not encoding.lower().startswith(("mono", "8uc1"))


def decode_image(image: Any) -> np.ndarray:
    if hasattr(image, "format"):
        # image_transport compresses OpenCV's BGR as OpenCV does, so the file has true colors regardless of `format`.
        bgr = decode_frame(np.frombuffer(image.data, np.uint8))
        encoding = image.format.lower().partition(";")[0].strip().replace("16", "8")
        # A Bayer mosaic is compressed as a grayscale image.
        if encoding.startswith("bayer") and encoding in _COLOR_ENCODINGS and np.array_equal(bgr[..., 0], bgr[..., 2]):
            return cv2.cvtColor(bgr[..., 0], _COLOR_ENCODINGS[encoding][1] or 0)
        return bgr
    if image.encoding.lower() not in _COLOR_ENCODINGS:
        raise BerryscopeError(f"its images are encoded as {image.encoding!r}; choose a topic in rgb8 or bgr8")
    channels, conversion = _COLOR_ENCODINGS[image.encoding.lower()]
    pixels = _get_row_bytes(image, channels).reshape(image.height, image.width, channels)
    return pixels.copy() if conversion is None else cv2.cvtColor(pixels, conversion)


def decode_depth(image: Any) -> np.ndarray:
    """Decode a depth message to (H, W) uint16 millimeters or float32 meters, as in ROS REP 118."""
    if hasattr(image, "format"):
        return _decompress_depth(np.frombuffer(image.data, np.uint8), image.format.lower())
    if image.encoding.lower() not in _DEPTH_ENCODINGS:
        raise BerryscopeError(f"its depth is encoded as {image.encoding!r}; choose a topic in 16UC1 or 32FC1")
    native = np.dtype(_DEPTH_ENCODINGS[image.encoding.lower()])
    stored = native.newbyteorder(">" if image.is_bigendian else "<")
    return np.ascontiguousarray(_get_row_bytes(image, native.itemsize)).view(stored).astype(native, copy=False)


def extract_intrinsics(info: Any, width: int, height: int, rectified: bool = False) -> Intrinsics | None:
    """Scale CameraInfo `info` to a `width` x `height` image. Returns None for an uncalibrated camera (zeros)."""
    fx, _, cx, _, fy, cy, *_ = map(float, info.k if hasattr(info, "k") else info.K)  # K in ROS 1
    if rectified and (projection := info.p if hasattr(info, "p") else info.P)[0] > 0:  # K describes the raw image
        fx, _, cx, _, _, fy, cy, *_ = map(float, projection)
    if not (fx > 0 and fy > 0):
        return None
    roi = info.roi
    x_scale, y_scale = width / (roi.width or info.width or width), height / (roi.height or info.height or height)
    return Intrinsics(fx * x_scale, fy * y_scale, (cx - roi.x_offset) * x_scale, (cy - roi.y_offset) * y_scale)


def _decode_shot(image: Any, depth: Any, info: Any, seconds: float | None, rectified: bool) -> Shot:
    bgr, stamp_s, distortion = decode_image(image), get_stamp_ns(image) / 1e9, None
    intrinsics = None if info is None else extract_intrinsics(info, bgr.shape[1], len(bgr), rectified)
    if intrinsics and not rectified:
        distortion = Distortion.from_model_name(info.distortion_model, info.d if hasattr(info, "d") else info.D)
    return Shot(
        bgr,
        seconds,
        depth=None if depth is None else decode_depth(depth),
        intrinsics=intrinsics,
        distortion=distortion if distortion and (distortion.fisheye or any(distortion.coefficients)) else None,
        captured_at=stamp_s if stamp_s > _MIN_UNIX_S else None,
        stamp_ns=get_stamp_ns(image),
        frame_id=image.header.frame_id,
    )


def _get_row_bytes(image: Any, pixel_bytes: int) -> np.ndarray:
    """Return the (H, W * `pixel_bytes`) bytes of `image`, without the row padding up to `step`."""
    data, row_bytes = np.frombuffer(image.data, np.uint8), image.width * pixel_bytes
    if not (0 < row_bytes <= image.step and 0 < image.height * image.step <= len(data)):
        raise BerryscopeError(
            f"an image of {image.width} x {image.height} in {image.encoding} has {len(data)} bytes in rows of "
            f"{image.step}; check the node that publishes it"
        )
    return data[: image.height * image.step].reshape(image.height, image.step)[:, :row_bytes]


def _decompress_depth(data: np.ndarray, file_format: str) -> np.ndarray:
    header_bytes = _DEPTH_HEADER_BYTES if "compresseddepth" in file_format else 0
    depth = cv2.imdecode(data[header_bytes:], cv2.IMREAD_UNCHANGED) if len(data) > header_bytes else None
    if depth is None or depth.dtype != np.uint16:
        raise BerryscopeError(f"its depth ({file_format}) is not a 16-bit PNG; compress it as PNG, or not at all")
    if not file_format.startswith("32fc1"):
        return depth
    # 32FC1 is stored as quantized inverse depth.
    scale, offset = np.frombuffer(data[4:_DEPTH_HEADER_BYTES].tobytes(), "<f4")
    return np.divide(scale, depth - offset, out=np.zeros(depth.shape, np.float32), where=depth > 0)
