"""One storage file of a ROS bag. metadata.yaml is not needed: a killed recorder writes none."""

import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from berryscope.errors import BerryscopeError
from berryscope.pictures.bag_scanning import SerializedMessage, has_write_ahead_log, scan_messages

BAG_NAME = re.compile(r"(?P<series>.+?)(_(?P<number>\d{1,5}))?\.(?P<format>bag|mcap|db3)(\.active|\.zstd)?", re.I)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class BagIndex(NamedTuple):
    message_counts: Counter[tuple[str, str]]
    """Keyed by (topic, message type). Empty if nothing is readable."""
    start_ns: int = 0
    end_ns: int = 0


def is_bag_file(path: Path) -> bool:
    return BAG_NAME.fullmatch(path.name) is not None


def is_bag_copy(path: Path) -> bool:
    """Return whether `path` is the backup of `rosbag reindex`, or a compressed copy, beside the bag itself."""
    name = path.name.removesuffix(".zstd").removesuffix(".active").replace(".orig.bag", ".bag")
    return name != path.name and path.with_name(name).is_file()


def read_bag_index(path: Path) -> BagIndex:
    """Read through a cache, since a file without an index must be scanned to its end."""
    with suppress(OSError, ModuleNotFoundError):  # reported when the bag is opened for counting
        return _read_index_for_version(path.absolute(), (path.stat().st_size, path.stat().st_mtime_ns))
    return BagIndex(Counter())


@lru_cache(maxsize=4096)
def _read_index_for_version(path: Path, _version: tuple[int, int]) -> BagIndex:
    with BagFile(path) as bag:
        return bag.read_index()


class BagFile(ExitStack):
    """Reads `path` through its index with rosbags, or sequentially if the index is missing or unusable."""

    def __init__(self, path: Path) -> None:
        import zstandard
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore

        super().__init__()
        self._path = self._storage_path = path
        self._reader: Any = None
        # Bags from before ROS 2 Iron contain no message definitions.
        self._ros2_types, self._ros1_types = get_typestore(Stores.ROS2_HUMBLE), get_typestore(Stores.ROS1_NOETIC)
        if path.suffix.lower() == ".zstd":
            self._storage_path = Path(self.enter_context(TemporaryDirectory()), path.stem)
            with suppress(zstandard.ZstdError), zstandard.open(path) as source, self._storage_path.open("wb") as target:
                shutil.copyfileobj(source, target)
        with suppress(Exception):  # each storage plugin raises its own type
            if not has_write_ahead_log(path):  # rosbags would silently omit the messages in it
                reader = AnyReader([self._storage_path], default_typestore=self._ros2_types)
                self._reader = self.enter_context(reader)

    def read_index(self) -> BagIndex:
        counts, start_ns, end_ns = Counter[tuple[str, str]](), 0, 0
        if self._reader:
            for connection in self._reader.connections:
                counts[connection.topic, connection.msgtype] += connection.msgcount
            start_ns, end_ns = self._reader.start_time, self._reader.end_time
        else:
            with suppress(Exception):  # `iter_messages` reports it
                for topic, message_type, end_ns, *_ in scan_messages(self._storage_path):
                    start_ns = start_ns or end_ns
                    counts[topic, message_type] += 1
        return BagIndex(+counts, start_ns, end_ns)

    def iter_messages(self, topics: Collection[str | None]) -> Iterator[tuple[str, int, Any]]:
        """Yield (topic, recording time in ns, message) for `topics`. Raises BerryscopeError where the file is cut."""
        import zstandard

        try:
            for topic, message_type, recorded_ns, data, is_ros1 in self._iter_serialized(topics):
                if data[:4] == _ZSTD_MAGIC:  # rosbag2's --compression-mode message
                    data = zstandard.ZstdDecompressor().stream_reader(data).read()
                decode = self._ros1_types.deserialize_ros1 if is_ros1 else self._ros2_types.deserialize_cdr
                decode = self._reader.deserialize if self._reader else decode
                yield topic, recorded_ns, decode(data, message_type)
        except Exception as error:
            raise BerryscopeError(
                f"{self._path}: is corrupt or was cut off while recording, so only part of it could be read; "
                "copy it again, or record the plot again"
            ) from error

    def _iter_serialized(self, topics: Collection[str | None]) -> Iterator[SerializedMessage]:
        if not (reader := self._reader):
            yield from (message for message in scan_messages(self._storage_path) if message.topic in topics)
        elif connections := [connection for connection in reader.connections if connection.topic in topics]:
            for connection, recorded_ns, data in reader.messages(connections):
                yield SerializedMessage(connection.topic, connection.msgtype, recorded_ns, data)
