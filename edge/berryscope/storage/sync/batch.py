"""Names and encoding of batch and image files. See docs/reference/formats.md."""

import gzip
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError
from pydantic_core import to_json

from berryscope.errors import format_validation_error
from berryscope.storage.log.records import (
    BOOT_PATTERN,
    DEVICE_PATTERN,
    DIGEST_PATTERN,
    MAX_STILL_BYTES,
    RECORD_ADAPTER,
    Record,
    format_record_id,
)
from berryscope.system.files import compute_sha256

FORMAT_VERSION = 3
BATCH_DIRECTORY, IMAGE_DIRECTORY = "batches", "pictures"
MAX_RECORDS = 10_000
TARGET_BYTES = 16 << 20
"""A batch is closed when it reaches this size."""
MAX_BYTES = 32 << 20
"""Applies both compressed and uncompressed."""

_MAX_LINE_BYTES = MAX_STILL_BYTES + (1 << 20)
_DIGEST_LENGTH = 32
_GZIP_LEVEL = 4
_GZIP_FRAMING = 31
_RECORD_SEPARATOR = re.compile(rb'\n(?=\{"id":)')
_VERSION = re.compile(r"\.v(\d{1,6})\.")
_BATCH_NAME = re.compile(
    rf"{BATCH_DIRECTORY}/({DEVICE_PATTERN})/({BOOT_PATTERN})\.(\d{{12}})-(\d{{12}})"
    rf"\.([0-9a-f]{{{_DIGEST_LENGTH}}})\.v[1-{FORMAT_VERSION}]\.jsonl\.gz"
)
_IMAGE_NAME = re.compile(rf"{IMAGE_DIRECTORY}/({DEVICE_PATTERN})/[0-9a-f]/({DIGEST_PATTERN})(\.jpg|\.mkv|\.mp4)")


class UnusableFileError(Exception):
    """The file is skipped, and collection continues."""


def build_corruption_error(cause: str) -> UnusableFileError:
    return UnusableFileError(f"is damaged ({cause}); sync its device again")


@dataclass(frozen=True)
class RecordRange:
    """Consecutive records of one boot, with inclusive bounds."""

    device: str
    boot: str
    first_seq: int
    last_seq: int

    def __len__(self) -> int:
        return self.last_seq - self.first_seq + 1


def pack_batch(span: RecordRange, lines: Sequence[bytes]) -> tuple[str, bytes]:
    """Compress JSON `lines`, and return the batch's file name and content."""
    content = gzip.compress(b"\n".join([*lines, b""]), _GZIP_LEVEL, mtime=0)
    stem = f"{span.boot}.{span.first_seq:012}-{span.last_seq:012}.{compute_sha256(content)[:_DIGEST_LENGTH]}"
    return f"{BATCH_DIRECTORY}/{span.device}/{stem}.v{FORMAT_VERSION}.jsonl.gz", content


def build_placeholder_line(device: str, boot: str, seq: int) -> bytes:
    """Return the placeholder for a record that is corrupt on the device, so that the collector can report its id."""
    record_id = format_record_id(device, boot, seq)
    return to_json({"id": record_id, "device": device, "boot": boot, "seq": seq, "kind": "unreadable"})


def parse_batch_name(name: str) -> tuple[RecordRange, str]:
    if (version := _VERSION.search(name)) and int(version[1]) > FORMAT_VERSION:
        raise UnusableFileError(
            f"has format version {version[1]}, and this release reads up to {FORMAT_VERSION}; upgrade Berryscope"
        )
    if not (match := _BATCH_NAME.fullmatch(name)):
        raise UnusableFileError("is not named like a batch; restore its name, or remove it")
    device, boot, first, last, digest = match.groups()
    if not 0 <= int(last) - int(first) < MAX_RECORDS:
        raise build_corruption_error(f"a batch holds 1 to {MAX_RECORDS} records")
    return RecordRange(device, boot, int(first), int(last)), digest


def unpack_batch(span: RecordRange, digest: str, content: bytes) -> tuple[list[Record], dict[int, str]]:
    """Verify and decompress a batch. Return its valid records, and an error message by seq for the others."""
    check_digest(content, digest)
    decompressor = zlib.decompressobj(_GZIP_FRAMING)
    try:
        text = decompressor.decompress(content, MAX_BYTES + 1)
    except zlib.error as error:
        raise build_corruption_error(str(error)) from error
    if len(text) > MAX_BYTES:
        raise build_corruption_error(f"it unpacks to over {MAX_BYTES >> 20} MiB")
    lines = (text := text.removesuffix(b"\n")).split(b"\n", len(span))
    if len(lines) > len(span):  # Version 1 sent corrupt records unchanged, and a bad byte may be a line break.
        lines = _RECORD_SEPARATOR.split(text, len(span))
    if not decompressor.eof or decompressor.unused_data or len(lines) != len(span):
        raise build_corruption_error(f"it does not contain the {len(span)} records in its name")
    records, errors, device, boot = [], {}, span.device, span.boot
    for seq, line in enumerate(lines, span.first_seq):
        if len(line) > _MAX_LINE_BYTES:
            errors[seq] = f"it is over {_MAX_LINE_BYTES >> 20} MiB"
            continue
        try:
            record = RECORD_ADAPTER.validate_json(line)
        except ValidationError as error:
            is_placeholder = line == build_placeholder_line(device, boot, seq)
            errors[seq] = "its device could not read it" if is_placeholder else format_validation_error(error)
            continue
        key_matches = record["seq"] == seq and record["boot"] == boot and record["device"] == device
        if key_matches and record["id"] == format_record_id(device, boot, seq):
            records.append(record)
        else:
            errors[seq] = "it has another record's id"
    return records, errors


def format_image_name(device: str, digest: str, suffix: str = ".jpg") -> str:
    """Shard by the first hex digit, because a FAT32 directory holds only 9,000 names of this length."""
    return f"{IMAGE_DIRECTORY}/{device}/{digest[0]}/{digest}{suffix}"


def parse_image_name(name: str) -> tuple[str, str, str]:
    """Return (device, digest, suffix)."""
    if not (match := _IMAGE_NAME.fullmatch(name)):
        raise UnusableFileError("is not named like a synced image; restore its name, or remove it")
    return match[1], match[2], match[3]


def check_digest(content: bytes, digest: str) -> None:
    if not compute_sha256(content).startswith(digest):
        raise build_corruption_error("truncated or modified: its checksum differs from its name")
