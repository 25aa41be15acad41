"""Time-stamped coordinate frames, as in ROS tf2. ROS is not imported: rclpy and rosbags messages have equal fields."""

import math
import threading
from bisect import bisect_left, insort
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.pictures.bags import BagFile, is_bag_file, read_bag_index

_MAX_SAMPLES = 5000  # per frame: 5 s at 1 kHz
_MAX_INTERVAL_S = 0.5  # between two different samples that are interpolated
_TIME_TOLERANCE_S = 0.002
_CLOCK_RESET_S = 10.0


def validate_quaternion(xyzw: Sequence[float]) -> Sequence[float]:
    if len(xyzw) != 4 or not abs(math.hypot(*xyzw) - 1) < 0.02:
        raise ValueError("expected a unit quaternion as x, y, z, w")
    return xyzw


def build_matrix(translation_m: Sequence[float], quaternion_xyzw: Sequence[float]) -> np.ndarray:
    """Return the (4, 4) rigid transform. The quaternion need not be normalized."""
    axis, matrix = np.array(quaternion_xyzw[:3], float), np.eye(4)
    norm = math.hypot(*axis)
    matrix[:3, :3] = cv2.Rodrigues(axis * 2 * math.atan2(norm, quaternion_xyzw[3]) / (norm or 1))[0]
    matrix[:3, 3] = translation_m
    return matrix


def transform_points(matrix: np.ndarray, points_m: np.ndarray) -> np.ndarray:
    """Apply the (4, 4) `matrix` to (N, 3) `points_m`."""
    return points_m @ matrix[:3, :3].T + matrix[:3, 3]


class TransformBuffer:
    """A tree of frames with their recent poses. Thread-safe, so several streams may share one."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}
        self._samples: dict[str, list[tuple[float, np.ndarray]]] = {}  # a static pose has the time infinity
        self._changed = threading.Condition()

    def add_pose(
        self,
        parent: str,
        frame: str,
        time: float | None,
        translation_m: Sequence[float],
        quaternion_xyzw: Sequence[float],
    ) -> None:
        """Add the pose of `frame` in `parent` at `time`, in seconds on the images' clock, or None if it is static."""
        try:
            pose = np.array([*translation_m, *validate_quaternion(quaternion_xyzw)], float)
            if len(pose) != 7 or not math.isfinite(pose.sum() + (time or 0)):
                raise ValueError("expected a finite time, and translation_m as x, y, z")
        except ValueError as error:
            raise BerryscopeError(f"invalid pose of {frame}: {error}") from None
        parent, frame, time = parent.strip("/"), frame.strip("/"), math.inf if time is None else time
        with self._changed:
            samples = self._samples.setdefault(frame, [])
            if samples and (self._parents[frame] != parent or not samples[-1][0] - _CLOCK_RESET_S < time < math.inf):
                samples.clear()
            self._parents[frame] = parent
            insort(samples, (time, pose), key=itemgetter(0))
            del samples[:-_MAX_SAMPLES]
            self._changed.notify_all()

    def add_tf_message(self, message: Any, is_static: bool) -> float:
        """Add a TFMessage's valid transforms. Returns their earliest time in seconds, or 0 if `is_static`."""
        times = []
        for item in message.transforms:
            shift, rotation, stamp = item.transform.translation, item.transform.rotation, item.header.stamp
            times.append(0 if is_static else stamp.sec + stamp.nanosec / 1e9)
            pose = (shift.x, shift.y, shift.z), (rotation.x, rotation.y, rotation.z, rotation.w)
            with suppress(BerryscopeError):  # as in tf2; `get_transform` reports the missing pose if it matters
                self.add_pose(item.header.frame_id, item.child_frame_id, None if is_static else times[-1], *pose)
        return min(times, default=0)

    def get_transform(self, target: str, source: str, time: float, timeout_s: float = 0) -> np.ndarray:
        """Return the (4, 4) pose of `source` in `target` at `time`. Waits up to `timeout_s` for a pose that is due."""
        with self._changed:
            chains = self._list_ancestors(target.strip("/")), self._list_ancestors(source.strip("/"))
            if (root := next((frame for frame in chains[1] if frame in chains[0]), None)) is None:
                known = ", ".join(sorted({*self._parents, *self._parents.values()})[:20]) or "none"
                raise BerryscopeError(
                    f"no pose of {source} in {target} was received (known frames: {known}); "
                    "publish it, or correct robot_frame and mount_frame under [picking]"
                )
            poses = [np.eye(4), np.eye(4)]
            for index, chain in enumerate(chains):
                for frame in chain[: chain.index(root)]:
                    poses[index] = self._interpolate_pose(frame, time, timeout_s) @ poses[index]
        return np.linalg.inv(poses[0]) @ poses[1]

    def _list_ancestors(self, frame: str) -> list[str]:
        chain = [frame]
        while (parent := self._parents.get(chain[-1])) and parent not in chain:
            chain.append(parent)
        return chain

    def _interpolate_pose(self, frame: str, time: float, timeout_s: float) -> np.ndarray:
        samples = self._samples[frame]
        self._changed.wait_for(lambda: not _TIME_TOLERANCE_S < time - samples[-1][0] < _MAX_INTERVAL_S, timeout_s)
        index = bisect_left(samples, time, key=itemgetter(0))
        (start_s, start), (end_s, end) = samples[max(index - 1, 0)], samples[min(index, len(samples) - 1)]
        offset_s = min(start_s - time, end_s - time, key=abs)
        if start_s < time < end_s and (end_s - start_s <= _MAX_INTERVAL_S or np.allclose(start, end, atol=1e-3)):
            end = np.r_[end[:3], end[3:] * math.copysign(1, start[3:] @ end[3:])]  # q and -q are the same rotation
            pose = start + (end - start) * (time - start_s) / (end_s - start_s)
        elif abs(offset_s) <= _TIME_TOLERANCE_S or end_s == math.inf:
            pose = start if offset_s == start_s - time else end
        else:
            raise BerryscopeError(
                f"the nearest pose of {frame} is {offset_s:+.2f} s from the image's capture time; "
                "publish poses at 20 Hz or more, stamped by the camera's clock"
            )
        return build_matrix(pose[:3].tolist(), pose[3:].tolist())


def iter_bag_transforms(files: Sequence[Path]) -> Generator[tuple[Any, bool], None, None]:
    """Yield the TFMessages of the ROS bags among `files`, static ones first, each with whether it is static."""
    for is_static, file in product((True, False), filter(is_bag_file, files)):
        with suppress(BerryscopeError), BagFile(file) as bag:  # the image reader reports a corrupt file
            topics = [
                topic for topic, kind in read_bag_index(file).message_counts if kind.lower().endswith("tfmessage")
            ]
            if topics := [topic for topic in topics if topic.endswith("tf_static") == is_static]:
                yield from ((message, is_static) for _, _, message in bag.iter_messages(topics))
