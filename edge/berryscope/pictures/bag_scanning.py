"""Sequential reading of ROS bag files that have no usable index, as after a power cut."""

import io
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, NamedTuple


class SerializedMessage(NamedTuple):
    topic: str
    message_type: str
    recorded_ns: int
    data: bytes
    is_ros1: bool = False


def scan_messages(path: Path) -> Iterator[SerializedMessage]:
    """Yield the messages of `path` in file order. Raises, with any exception type, unless its recorder closed it."""
    with path.open("rb") as file:
        signature = file.readline(16)
        if signature.startswith(b"SQLite"):
            yield from _scan_sqlite(path)
        elif signature.startswith(b"#ROSBAG"):
            yield from _scan_ros1(file, {})
            raise EOFError("no index")
        else:
            file.seek(0)
            yield from _scan_mcap(file)


def has_write_ahead_log(path: Path) -> bool:
    return (log := Path(f"{path}-wal")).is_file() and log.stat().st_size > 0


def _scan_sqlite(path: Path) -> Iterator[SerializedMessage]:
    is_unclosed = has_write_ahead_log(path)
    uri = f"{path.absolute().as_uri()}?{'mode=ro' if is_unclosed else 'immutable=1'}"
    with closing(sqlite3.connect(uri, uri=True)) as database:
        database.execute("PRAGMA writable_schema = ON")  # accepts a file that is shorter than its header states
        query = "SELECT name, type, timestamp, data FROM messages CROSS JOIN topics ON topics.id = topic_id"
        yield from (SerializedMessage(*row) for row in database.execute(query))
        (page_bytes,) = database.execute("PRAGMA page_size").fetchone()
    if is_unclosed or path.stat().st_size % page_bytes:  # SQLite pads a truncated last page with zeros
        raise EOFError("not closed")


def _scan_mcap(file: BinaryIO) -> Iterator[SerializedMessage]:
    from mcap.reader import NonSeekingReader
    from rosbags.typesys.msg import normalize_msgtype

    for schema, channel, message in NonSeekingReader(file, validate_crcs=True).iter_messages(log_time_order=False):
        message_type, is_ros1 = normalize_msgtype(schema.name) if schema else "", channel.message_encoding == "ros1"
        yield SerializedMessage(channel.topic, message_type, message.log_time, message.data, is_ros1)


def _scan_ros1(file: BinaryIO, connections: dict[int, tuple[str, str]]) -> Iterator[SerializedMessage]:
    """Parse the records of `file`, adding the (topic, message type) of each connection id to `connections`."""
    from rosbags.rosbag1.reader import Header, RecordType, decompressors, read_bytes, read_uint32
    from rosbags.typesys.msg import normalize_msgtype

    while file.read(1) and file.seek(-1, io.SEEK_CUR) >= 0:
        header = Header.read(file)
        if (kind := header.get_uint8("op")) == RecordType.CONNECTION:
            message_type = normalize_msgtype(Header.read(file).get_string("type"))
            connections[header.get_uint32("conn")] = header.get_string("topic"), message_type
        elif kind == RecordType.CHUNK and header["compression"] == b"none":
            read_uint32(file)  # its records follow inline. The size is 0 in a chunk that was never finished
        else:
            data = read_bytes(file, read_uint32(file))
            if kind == RecordType.CHUNK:
                yield from _scan_ros1(io.BytesIO(decompressors[header.get_string("compression")](data)), connections)
            elif kind == RecordType.MSGDATA:
                yield SerializedMessage(*connections[header.get_uint32("conn")], header.get_time("time"), data, True)
