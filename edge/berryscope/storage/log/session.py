"""One boot of a log: the sequence numbers, clock and writer thread that its recorders share."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from berryscope.storage.log.background_writer import COMMIT_SECONDS, BackgroundWriter
from berryscope.storage.log.device import Clock, get_device_name
from berryscope.storage.log.passes import OpenPass, encode_pass_row
from berryscope.storage.log.pending_record import PendingRecord
from berryscope.storage.log.records import Position, Record, format_record_id
from berryscope.storage.log.redaction import redact_paths
from berryscope.storage.log.settings import LogSettings
from berryscope.storage.log.store import CorruptLogError, Store, open_store

_KINDS_AT_FRAME_RATE = ("frame", "berries")
_MIN_CLOCK_STEP_S = 2.0
_MAX_EVENT_AGE_S = 60
_READ_TIMEOUT_S = 5.0


class LogSession:
    """Hold `lock` to append, or to change any field."""

    def __init__(self, directory: Path, settings: LogSettings, clock: Clock) -> None:
        self.directory, self.clock = directory, clock
        self.machine = get_device_name()
        self.device = (settings.device or self.machine).lower()
        self.boot = secrets.token_hex(8)
        self.time_trusted, self.kernel_boot_id = clock.is_synchronized(), clock.get_kernel_boot_id()
        self.open_passes: dict[str, OpenPass] = {}
        self.passes_to_save: dict[str, OpenPass] = {}
        self.still_ids_by_request: dict[str, str] = {}

        self.closed = False
        self._start_time = clock.get_monotonic_time()
        self._clock_offset = clock.get_wall_time() - self._start_time
        self._seq = self._last_event_seq = self._flushed_seq = 0
        self.writer = BackgroundWriter(directory, settings, self._prepare_commit)
        self.lock = self.writer.lock
        self.append_record("boot", {"earlier": []})

    @property
    def next_id(self) -> str:
        return format_record_id(self.device, self.boot, self._seq + 1)

    def append_record(
        self,
        kind: str,
        fields: Record,
        open_pass: OpenPass | None = None,
        provenance: Mapping[str, Any] | None = None,
        position: Position | None = None,
        event_time: float | None = None,
    ) -> str | None:
        """Queue a record dated `event_time` (Unix seconds). Return its id, or None if the queue is full."""
        if self.closed:
            raise ValueError("the field log is closed")
        if not self.writer.has_capacity_for(kind):
            self.writer.rejected_count += 1
            return None
        age = self.compute_age_s(event_time)
        pending = PendingRecord(
            self.device,
            self.boot,
            self._seq + 1,
            kind,
            fields,
            self.clock.get_wall_time() - age,
            self.clock.get_monotonic_time() - self._start_time - age,
            self.time_trusted,
            open_pass,
            provenance or {},
            position,
        )
        if kind not in _KINDS_AT_FRAME_RATE:  # Validate now, so that the caller gets the error.
            pending = pending._replace(fields=redact_paths(pending.to_record()), position=None)
            self._last_event_seq = pending.seq
        self.writer.queued.records.append(pending)
        self._seq += 1
        return format_record_id(self.device, self.boot, self._seq)

    def set_state(self, rows: Mapping[str, Any]) -> None:
        self.writer.queued.state |= rows

    def get_utc_time(self) -> datetime:
        return datetime.fromtimestamp(self.clock.get_wall_time(), timezone.utc)

    def compute_age_s(self, wall_time: float | None) -> float:
        """Return the seconds since `wall_time`, or 0 if it is implausible because the clock has since stepped."""
        age = 0 if wall_time is None else self.clock.get_wall_time() - wall_time
        return age if 0 <= age < _MAX_EVENT_AGE_S else 0

    @contextmanager
    def open_for_reading(self, flush: bool = False) -> Iterator[Store]:
        """Yield the store once pending records are committed. Frames and count increments wait only with `flush`."""
        last_event, timeout_s = self._last_event_seq, _READ_TIMEOUT_S if self.writer.health.writable else COMMIT_SECONDS
        if (flush or last_event > self._flushed_seq) and self.writer.flush(timeout_s):
            self._flushed_seq = last_event
        inode = self.writer.database_inode
        try:
            with open_store(self.directory) as store, store.transaction(write=False):
                yield store
        except CorruptLogError as error:  # The writer may never read the corrupt page itself.
            self.writer.reported_corruption = (inode, error.__cause__ or error)
            raise

    def _prepare_commit(self) -> None:
        offset, trusted = self.clock.get_wall_time() - self.clock.get_monotonic_time(), self.clock.is_synchronized()
        changed = trusted != self.time_trusted or abs(offset - self._clock_offset) > _MIN_CLOCK_STEP_S
        self._clock_offset, self.time_trusted = offset, trusted
        if changed and not self.closed:
            self.append_record("clock", {})
        while self.passes_to_save:
            _, open_pass = self.passes_to_save.popitem()
            open_pass.updated = self.get_utc_time()
            open_pass.time_trusted, open_pass.power_on = trusted, self.kernel_boot_id
            self.set_state(encode_pass_row(open_pass))
