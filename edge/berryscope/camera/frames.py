"""The data types of the camera interface."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from berryscope.errors import BerryscopeError
from berryscope.lens import Distortion
from berryscope.profile import CameraName, SensorMode


class CameraSettings(BaseModel):
    """Size and frame rate are requested from attached cameras. Streams and files ignore them."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    width: int = Field(default=1280, ge=64, le=16384)
    height: int = Field(default=720, ge=64, le=16384)
    fps: float = Field(default=30, gt=0, le=240)
    timeout_s: float = Field(default=5, gt=0, le=600)
    """A live camera that delivers no frame for this long is considered hung."""
    name: CameraName | None = None
    """Identifies the camera in records, topics and calibration."""
    fov_deg: float | None = Field(default=None, ge=5, le=170)
    """Horizontal field of view, for a camera that reports no intrinsics."""
    max_exposure_ms: float = Field(default=4, ge=0.1, le=1000)
    """A Pi or Jetson camera raises its gain instead of exposing for longer, to limit motion blur."""


class Intrinsics(NamedTuple):
    """Pinhole focal lengths and principal point, in image pixels."""

    fx: float
    fy: float
    cx: float
    cy: float

    @classmethod
    def from_field_of_view(cls, degrees: float, width: int, height: int) -> Intrinsics:
        focal = width / 2 / math.tan(math.radians(degrees) / 2)
        return cls(focal, focal, width / 2, height / 2)


@dataclass(frozen=True, eq=False)
class Shot:
    """A driver's output: a (H, W, 3) uint8 BGR image and its metadata. The fields are as in `Frame`."""

    picture: np.ndarray
    seconds: float | None = None
    path: Path | None = None
    fingerprint: str | None = None
    depth: np.ndarray | None = None
    """Aligned to the image: float meters or uint16 millimeters. 0 and NaN are holes."""
    intrinsics: tuple[float, float, float, float] | None = None
    captured_at: float | None = None
    stamp_ns: int | None = None
    sensor_mode: SensorMode | None = None
    distortion: Distortion | None = None
    frame_id: str | None = None


@dataclass(frozen=True, eq=False)
class PendingShot:
    """A shot that is converted to BGR only when read, so that dropped and skipped frames cost almost nothing."""

    convert: Callable[[], Shot]
    """Raises BerryscopeError if the frame is unusable."""
    luma: np.ndarray | None = None
    """The luma plane or BGR pixels, if available without conversion, for detecting black frames."""


ShotGenerator = Generator[Shot | PendingShot | str, None, None]
"""What a driver returns. A yielded string is the reason for a gap that needs no reconnection."""


@dataclass(frozen=True, eq=False)
class Frame:
    picture: np.ndarray
    """(H, W, 3) uint8 BGR. The camera never reuses the array."""
    number: int
    """Frame index. It includes dropped and skipped frames, and those expected during a gap."""
    seconds: float
    """Time in the video, or on the monotonic clock for a live source."""
    captured_at: float
    """Unix seconds: the sensor's or the file's time if there is one, else the time of arrival."""
    captured_monotonic: float
    dropped: int = 0
    """Frames replaced by newer ones since the last frame that was read."""
    after_gap: bool = False
    flaws: tuple[str, ...] = ()
    path: Path | None = None
    fingerprint: str | None = None
    """Identifies this version of a watched file, for `open_camera(skip=...)` after a restart."""
    depth: np.ndarray | None = None
    """float32 meters along the optical axis, 0 in holes. Aligned to the image, possibly at a lower resolution."""
    intrinsics: Intrinsics | None = None
    skipped: int = 0
    """Frames of a file that `Camera.read(skip=...)` skipped before this one."""
    stamp_ns: int | None = None
    """The exact header stamp of a ROS message."""
    sensor_mode: SensorMode | None = None
    distortion: Distortion | None = None
    """Of the lens, relative to `intrinsics`. The image and its boxes stay distorted."""
    frame_id: str | None = None
    """The name of the camera's optical frame in a ROS message."""


@dataclass(frozen=True)
class Gap:
    """A camera outage, from `started_at` (Unix seconds) until the next frame."""

    reason: str
    started_at: float


class DamagedFile(BerryscopeError):
    """Raised after the decodable frames of a recording that is corrupt, truncated or missing a chapter."""
