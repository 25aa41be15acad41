"""A pass that is being written, and its checkpoint in the `state` table, from which a restart resumes it."""

import logging
import sqlite3
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic import TypeAdapter, ValidationError

from berryscope.storage.log.records import Record, add_counts

_PASS_PREFIX, _SNAPSHOT_PREFIX = "pass:", "snapshot:"
_CHECKSUM_BYTES = 4
_logger = logging.getLogger(__name__)


@dataclass
class OpenPass:
    """One pass along one side of one plot. The field names are stored as JSON keys."""

    id: str
    machine: str
    """The hardware that started it. A copy of the SD card in another device must not resume it."""
    plot: str | None
    side: str | None
    source: str | None
    started: datetime
    updated: datetime
    time_trusted: bool
    """Whether `updated` was read from a synchronized clock."""
    power_on: str | None = None
    """The kernel boot id at `updated`. While it is unchanged, even an unset clock measures ages."""
    counts: dict[str, int] = field(default_factory=lambda: add_counts([]))
    observed: bool = False
    """Whether any frame arrived. A pass without frames has no count."""
    state: bytes | None = None
    """The counter's last snapshot."""
    camera: str | None = None
    metres: float | None = None
    reasons: tuple[str, ...] = ()
    steps: int = 0
    """The number of `berries` and `pass_end` records logged."""
    about: Record = field(default_factory=dict)
    """Cultivar and origin fields. Both `pass_start` and `pass_end` carry them, so that either can be lost."""

    @property
    def state_key(self) -> str:
        """One pass is stored per named camera, and per source for unnamed cameras."""
        return f"camera {self.camera}" if self.camera else f"source {self.source}"


_PASS_ADAPTER = TypeAdapter(OpenPass)


def encode_pass_row(open_pass: OpenPass) -> dict[str, Any]:
    return {
        _PASS_PREFIX + open_pass.state_key: _prepend_checksum(_PASS_ADAPTER.dump_json(open_pass, exclude={"state"}))
    }


def encode_snapshot_row(open_pass: OpenPass) -> dict[str, Any]:
    return {_SNAPSHOT_PREFIX + open_pass.state_key: _prepend_checksum(open_pass.state) if open_pass.state else None}


def build_tombstone_rows(ended: OpenPass) -> dict[str, Any]:
    return {_PASS_PREFIX + ended.state_key: None, _SNAPSHOT_PREFIX + ended.state_key: None}


def load_unfinished_passes(db: sqlite3.Connection) -> list[OpenPass]:
    """Load checkpoints without snapshots. A corrupt one is skipped, and its pass is totaled as `cut_short`."""
    query = "SELECT CAST(value AS BLOB) FROM state WHERE name GLOB ?"
    saved = (_verify_checksum(value) for (value,) in db.execute(query, (f"{_PASS_PREFIX}*",)))
    return [_PASS_ADAPTER.validate_json(content) for content in saved if content]


def load_snapshot(db: sqlite3.Connection, unfinished: OpenPass) -> bytes | None:
    value = _read_state(db, _SNAPSHOT_PREFIX + unfinished.state_key)
    if value and not _verify_checksum(value):
        _logger.warning("%s: the counter snapshot is corrupt, so the pass resumes without it", unfinished.id)
    return _verify_checksum(value)


def migrate_version_1_rows(db: sqlite3.Connection) -> dict[str, Any]:
    """Return `state` updates for version 1's single checkpoint, which had other keys and no checksum."""
    rows: dict[str, Any] = {"pass": None, "pass_snapshot": None}
    with suppress(ValidationError):
        unfinished = _PASS_ADAPTER.validate_json(_read_state(db, "pass") or b"")
        unfinished.state = _read_state(db, "pass_snapshot")
        rows |= encode_pass_row(unfinished) | encode_snapshot_row(unfinished)
    return rows


def _read_state(db: sqlite3.Connection, name: str) -> bytes | None:
    row = db.execute("SELECT CAST(value AS BLOB) FROM state WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def _prepend_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "big") + content


def _verify_checksum(value: bytes | None) -> bytes | None:
    content = (value or b"")[_CHECKSUM_BYTES:]
    return content if value == _prepend_checksum(content) else None
