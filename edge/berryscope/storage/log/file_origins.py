"""Reads a media file's capture time, position and digest."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path

from berryscope.camera.bag import BagReader
from berryscope.errors import BerryscopeError
from berryscope.pictures import read_capture_info
from berryscope.pictures.bags import is_bag_file
from berryscope.storage.log.origin import Origin, compute_file_digest
from berryscope.storage.log.records import Position
from berryscope.system.files import compute_sha256


def read_origin(files: Sequence[Path], default_date: date | None = None, channel: str = "") -> Origin:
    """Read the origin of an image or of a video's chapters. The time is from `read_capture_info`.

    A bag's digests include its camera, `channel`, so that one camera's count never replaces another's.
    """
    if not channel and is_bag_file(files[0]):
        with suppress(BerryscopeError, ModuleNotFoundError):  # reported when it is counted
            channel = BagReader(files).channel
    digests = [compute_file_digest(file) for file in files]
    capture = read_capture_info(files[0], default_date)
    return Origin(
        digests=[compute_sha256(f"{digest} {channel}".encode()) for digest in digests] if channel else digests,
        captured=capture.time,
        dated_by=capture.source,
        position=Position(lat=capture.position[0], lon=capture.position[1]) if capture.position else None,
    )


def get_date_warning(file: Path, origin: Origin, default_date: date | None) -> str | None:
    """Return a warning if the file was dated by its mtime, or if its tags or name override `default_date`."""
    if origin.dated_by == "modified":
        return (
            f"{file}: has no capture time in its tags, so it is dated {origin.captured:%Y-%m-%d}, when it was last "
            "modified; if that is wrong, pass --date"
        )
    if (
        default_date
        and origin.dated_by in ("tags", "name")
        and f"{default_date:%Y-%m-%d}" != f"{origin.captured:%Y-%m-%d}"
    ):
        return (
            f"{file}: is dated {origin.captured:%Y-%m-%d} by its {origin.dated_by}, so --date was not used; "
            "if the camera's clock was wrong, re-date it with `berryscope log`"
        )
    return None
