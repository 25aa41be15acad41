"""A shot in the capture queue, and its validation and conversion to a `Frame`."""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from berryscope.camera.frames import Frame, Intrinsics, PendingShot, Shot
from berryscope.errors import BerryscopeError
from berryscope.pictures import validate_image
from berryscope.pictures.quality import assess_quality

_MAX_DELAY_S = 10  # an older sensor timestamp is from another clock
_ASPECT_TOLERANCE = 0.02
_MAX_UNIX_S = 2.5e11  # about the year 9999; rejects timestamps in milliseconds


@dataclass(eq=False)
class BufferedShot:
    shot: Shot | PendingShot
    number: int
    after_gap: bool
    dropped: int = 0
    skipped: int = 0
    arrived_at: float = field(default_factory=time.time)
    arrived_monotonic: float = field(default_factory=time.monotonic)
    _flaws: tuple[str, ...] | None = None

    def convert_and_assess(self) -> tuple[Shot, tuple[str, ...]]:
        """Convert the shot and assess its quality, once, on whichever thread calls first. Returns (shot, flaws)."""
        if isinstance(self.shot, PendingShot):
            self.shot = self.shot.convert()
        if self._flaws is None:
            validate_image(self.shot.picture)
            self._flaws = assess_quality(self.shot.picture)
        return self.shot, self._flaws

    def to_frame(self, live: bool, fov_deg: float | None) -> Frame:
        """Build the `Frame`. `fov_deg` provides the intrinsics if the shot has none."""
        shot, flaws = self.convert_and_assess()
        height, width = shot.picture.shape[:2]
        captured_at = self.arrived_at if shot.captured_at is None else _validate_capture_time(shot.captured_at)
        delay = self.arrived_at - captured_at
        monotonic = self.arrived_monotonic - delay if live and 0 < delay < _MAX_DELAY_S else self.arrived_monotonic
        fov_intrinsics = Intrinsics.from_field_of_view(fov_deg, width, height) if fov_deg else None
        return Frame(
            picture=np.ascontiguousarray(shot.picture),
            number=self.number,
            seconds=monotonic if shot.seconds is None else shot.seconds,
            captured_at=captured_at,
            captured_monotonic=monotonic,
            dropped=self.dropped,
            after_gap=self.after_gap,
            flaws=flaws,
            path=shot.path,
            fingerprint=shot.fingerprint,
            depth=None if shot.depth is None else convert_depth(shot.depth, width, height),
            intrinsics=fov_intrinsics if shot.intrinsics is None else _validate_intrinsics(shot.intrinsics),
            skipped=self.skipped,
            stamp_ns=shot.stamp_ns,
            sensor_mode=shot.sensor_mode,
            distortion=shot.distortion,
            frame_id=shot.frame_id,
        )


def convert_depth(depth: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return `depth` as float32 meters with 0 in holes. Its aspect ratio must match `width` x `height`."""
    if depth.ndim != 2 or not depth.size or not (depth.dtype == np.uint16 or depth.dtype.kind == "f"):
        raise BerryscopeError(
            f"the depth is {depth.dtype} of shape {depth.shape}; expected H x W float metres or uint16 millimetres"
        )
    if abs(depth.shape[1] * height / (len(depth) * width) - 1) > _ASPECT_TOLERANCE:
        raise BerryscopeError(
            f"the depth is {depth.shape[1]} x {len(depth)} and the image {width} x {height}; align it to the image"
        )
    if depth.dtype == np.uint16:
        return np.multiply(depth, np.float32(0.001), dtype=np.float32)
    return np.where((depth > 0) & (depth < np.inf), depth, 0).astype(np.float32, copy=False)


def _validate_capture_time(captured_at: float) -> float:
    if not 0 <= captured_at < _MAX_UNIX_S:
        raise BerryscopeError(f"invalid captured_at: expected Unix seconds, as from time.time(), got {captured_at}")
    return float(captured_at)


def _validate_intrinsics(intrinsics: tuple[float, float, float, float]) -> Intrinsics:
    values = np.ravel(intrinsics).astype(float).tolist()
    if len(values) != 4 or not all(map(math.isfinite, values)) or min(values[:2]) <= 0:
        raise BerryscopeError(f"invalid intrinsics: expected finite fx, fy, cx and cy in pixels, got {values}")
    return Intrinsics(*values)
