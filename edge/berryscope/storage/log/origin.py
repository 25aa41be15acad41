"""The source files of a pass or still: their digests, capture time and position."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path

from berryscope.storage.log.records import DatedBy, Position, Record

_MAX_FULL_HASH_BYTES = 64 << 20
_CHUNK_COUNT, _CHUNK_BYTES = 32, 256 << 10


@dataclass(frozen=True)
class Origin:
    """Create one per import run. Results that share an `import_run_id` do not replace each other."""

    digests: Sequence[str] = ()
    """From `compute_file_digest`: one per chapter of a video, or per view of a cluster."""
    captured: datetime | date | None = None
    dated_by: DatedBy = "tags"
    position: Position | None = None
    import_run_id: str = field(default_factory=lambda: secrets.token_hex(8))

    def to_record_fields(self) -> Record:
        fields: Record = {"digests": list(self.digests), "reading": self.import_run_id} if self.digests else {}
        if self.captured:
            fields |= {"captured": format_capture_time(self.captured), "dated_by": self.dated_by}
        return fields


def format_capture_time(captured: datetime | date) -> str:
    """Format as ISO 8601. A naive datetime stays local time, and a date becomes noon."""
    if not isinstance(captured, datetime):
        captured = datetime.combine(captured, time(12))
    if (offset := captured.utcoffset()) and offset % timedelta(minutes=1):
        captured = captured.astimezone(timezone.utc)
    return captured.isoformat(timespec="milliseconds")


def compute_file_digest(path: Path | str) -> str:
    """Return a file's SHA-256. Above 64 MiB, hash only its size and 32 chunks, to avoid reading a card twice."""
    size = Path(path).stat().st_size
    with Path(path).open("rb") as file:
        if size <= _MAX_FULL_HASH_BYTES:
            return hashlib.sha256(file.read()).hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for index in range(_CHUNK_COUNT):
            file.seek((size - _CHUNK_BYTES) * index // (_CHUNK_COUNT - 1))
            digest.update(file.read(_CHUNK_BYTES))
        return digest.hexdigest()
