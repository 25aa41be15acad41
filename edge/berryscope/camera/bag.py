"""ROS 1 and ROS 2 bags, read with rosbags, which needs no ROS installation."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from berryscope.camera import ros_messages
from berryscope.camera.bag_splits import find_missing_split
from berryscope.camera.buffered import convert_depth
from berryscope.camera.frames import DamagedFile, PendingShot, ShotGenerator
from berryscope.errors import BerryscopeError
from berryscope.pictures.bags import BagFile, read_bag_index

_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_INFO_TYPE = "sensor_msgs/msg/CameraInfo"
_DEFAULT_FPS = 30


class BagReader:
    """Reads one camera's images with their aligned depth and CameraInfo. `topics` is "", "IMAGE" or "IMAGE,DEPTH"."""

    def __init__(self, files: Sequence[Path], topics: str = "") -> None:
        self.files, self._path = files, files[0]
        image_topic, _, depth_topic = (topic.strip() for topic in topics.partition(","))
        samples = _read_first_messages(files)
        images = {topic: message for topic, message in samples.items() if message.__msgtype__ in _IMAGE_TYPES}
        self._image_topic = self._select_image_topic(images, image_topic)
        self.channel = " ".join(_get_camera_key(self._image_topic, images))
        self._info_topic = _find_info_topic(self._image_topic, samples)
        aligned_topic = None if depth_topic else _find_aligned_depth_topic(self._image_topic, samples, self._path)
        self._depth_topic = self._find_topic(depth_topic, images) if depth_topic else aligned_topic
        self._first_info = samples.get(self._info_topic or "")
        indexes, key = list(map(read_bag_index, files)), (self._image_topic, images[self._image_topic].__msgtype__)
        self.frame_count = sum(index.message_counts[key] for index in indexes)
        interval_count = sum(max(0, index.message_counts[key] - 1) for index in indexes)
        elapsed_s = sum(index.end_ns - index.start_ns for index in indexes if index.message_counts[key]) / 1e9
        self.fps = interval_count / elapsed_s if interval_count and elapsed_s > 0.01 else _DEFAULT_FPS

    def iter_shots(self, stop: threading.Event) -> ShotGenerator:
        info, first_ns = self._first_info, None
        synchronizer = ros_messages.DepthSynchronizer(expects_depth=self._depth_topic is not None)

        def to_shots(pairs: list[tuple[Any, Any]]) -> Iterator[PendingShot]:
            for image, depth in pairs:
                elapsed_s = (ros_messages.get_stamp_ns(image) - (first_ns or 0)) / 1e9
                yield ros_messages.to_pending_shot(image, depth, info, elapsed_s, self._image_topic)

        errors = [missing] if (missing := find_missing_split(self.files)) else []
        for topic, recorded_ns, message in self._iter_messages(errors):
            if not ros_messages.get_stamp_ns(message):  # some drivers leave it empty
                message.header.stamp.sec, message.header.stamp.nanosec = divmod(recorded_ns, 10**9)
            if topic == self._info_topic:
                info = message
            elif topic == self._depth_topic:
                yield from to_shots(synchronizer.add_depth(message))
            else:
                first_ns = ros_messages.get_stamp_ns(message) if first_ns is None else first_ns
                yield from to_shots(synchronizer.add_image(message))
        yield from to_shots(synchronizer.flush())
        if errors:
            raise DamagedFile(errors[0])

    def _iter_messages(self, errors: list[str]) -> Iterator[tuple[str, int, Any]]:
        """Yield the readable messages of all files, and append an error to `errors` for each incomplete file."""
        for file in self.files:
            try:
                with BagFile(file) as bag:
                    yield from bag.iter_messages((self._image_topic, self._depth_topic, self._info_topic))
            except BerryscopeError as error:
                errors.append(str(error))

    def _select_image_topic(self, images: dict[str, Any], requested: str) -> str:
        if requested:
            return self._find_topic(requested, images)
        topics = [topic for topic, message in images.items() if ros_messages.is_color(message)]
        cameras = {_get_camera_key(topic, images) for topic in topics}
        if not topics:
            raise BerryscopeError(f"{self._path}: has no colour images; record a camera's image topic")
        if len(cameras) > 1:
            raise BerryscopeError(
                f"{self._path}: has several cameras ({', '.join(topics)}); "
                f"choose one, as in `berryscope run --source '{self._path}#{topics[0]}'`"
            )
        return min(topics, key=lambda topic: ("rect" not in topic, len(topic)))

    def _find_topic(self, requested: str, images: dict[str, Any]) -> str:
        for topic in images:
            if topic.strip("/") == requested.strip("/"):
                return topic
        raise BerryscopeError(f"{self._path}: has no images on {requested}; it has {', '.join(images) or 'none'}")


def _read_first_messages(files: Sequence[Path]) -> dict[str, Any]:
    """Return the first message of each image and CameraInfo topic, as a sample of its encoding and frame_id."""
    samples: dict[str, Any] = {}
    if not any(read_bag_index(file).message_counts for file in files):
        files[0].open("rb").close()  # an OSError names its cause
        raise BerryscopeError(f"{files[0]}: is corrupt, empty or not a ROS bag: no message is readable; copy it again")
    for file in files:
        topics = {topic for topic, kind in read_bag_index(file).message_counts if kind in (*_IMAGE_TYPES, _INFO_TYPE)}
        if new_topics := topics - samples.keys():
            with BagFile(file) as bag:
                for topic in new_topics:
                    with suppress(BerryscopeError, StopIteration):
                        samples[topic] = next(bag.iter_messages([topic]))[2]
    return dict(sorted(samples.items()))


def _get_frame_id(message: Any) -> str:
    return message.header.frame_id.strip("/")


def _get_camera_key(topic: str, samples: dict[str, Any]) -> tuple[str, str]:
    """Return (frame_id, namespace), which is the same for the raw, rectified and compressed topics of one camera."""
    return _get_frame_id(samples[topic]), topic.removesuffix("/compressed").rpartition("/")[0]


def _find_info_topic(topic: str, samples: dict[str, Any]) -> str | None:
    candidates = [name for name, message in samples.items() if message.__msgtype__ == _INFO_TYPE]
    return _find_closest_topic(topic, candidates, samples)


def _find_aligned_depth_topic(image_topic: str, samples: dict[str, Any], path: Path) -> str | None:
    """Return a decodable depth topic with the intrinsics of `image_topic`. Unaligned depth would misplace berries."""

    def get_intrinsics(topic: str) -> tuple[float, ...]:
        info = _find_info_topic(topic, samples)
        return (info and ros_messages.extract_intrinsics(samples[info], 1, 1)) or (0, 0, 0, 0)

    depths = [
        topic
        for topic, message in samples.items()
        if message.__msgtype__ in _IMAGE_TYPES and ros_messages.is_depth(message) and topic != image_topic
    ]
    aligned = [topic for topic in depths if np.allclose(get_intrinsics(topic), get_intrinsics(image_topic), rtol=0.01)]
    while topic := _find_closest_topic(image_topic, aligned, samples):
        try:
            height, width = ros_messages.decode_image(samples[image_topic]).shape[:2]
            convert_depth(ros_messages.decode_depth(samples[topic]), width, height)
            return topic
        except BerryscopeError as error:
            _warn_once(f"{path}: the depth on {topic} is not used: {error}")
            aligned.remove(topic)
    return None


@cache
def _warn_once(message: str) -> None:
    """An import opens each bag several times."""
    logging.getLogger(__name__).warning("%s", message)


def _find_closest_topic(topic: str, candidates: list[str], samples: dict[str, Any]) -> str | None:
    """Return the candidate with the frame_id of `topic` that shares the longest namespace prefix with it."""

    def score_prefix(candidate: str) -> tuple[int, int]:
        parts = zip(topic.split("/"), candidate.split("/"), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], parts))), -len(candidate)

    in_frame = [name for name in candidates if _get_frame_id(samples[name]) == _get_frame_id(samples[topic])]
    return max(in_frame, key=score_prefix, default=None)
