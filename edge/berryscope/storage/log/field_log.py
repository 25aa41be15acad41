"""A field log that is open for writing."""

from __future__ import annotations

import sqlite3
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path

from filelock import Timeout

from berryscope.errors import BerryscopeError
from berryscope.storage.log.device import Clock
from berryscope.storage.log.health import LogHealth
from berryscope.storage.log.origin import format_capture_time
from berryscope.storage.log.reader import LogReader
from berryscope.storage.log.recorder import Recorder
from berryscope.storage.log.records import Record, to_epoch_ms
from berryscope.storage.log.session import LogSession
from berryscope.storage.log.settings import LogSettings
from berryscope.storage.log.store import DATABASE_FILE, CorruptLogError, Store
from berryscope.system import paths
from berryscope.system.files import compute_sha256
from berryscope.system.locks import create_file_lock
from berryscope.tables.names import clean_name, normalize_name

_EXIT_TIMEOUT_S = 30.0


def _get_lock_path(directory: Path, camera: str | None = None) -> Path:
    """Return the lock file that allows one daemon per log and camera."""
    return directory / f"daemon-{compute_sha256(normalize_name(camera or '').encode())[:12]}.lock"


class FieldLog(Recorder):
    """The log's writer: a `Recorder` that also creates others. Records reach the disk within a second.

    Query it through `reader`. Each opening is a *boot* with a random id and its own sequence numbers, so several
    processes can share a log, and copies of a log never write the same id.
    """

    def __init__(
        self,
        directory: Path | str | None = None,
        settings: LogSettings | None = None,
        exclusive: bool = False,
        clock: Clock | None = None,
        camera: str | None = None,
    ) -> None:
        directory = Path(directory) if directory else paths.get_default_log_directory()
        session = LogSession(directory, settings or LogSettings(), clock or Clock())
        super().__init__(session, camera)
        self._writer = session.writer
        self.reader = LogReader(session)
        self._daemon_lock = create_file_lock(_get_lock_path(self.directory, self.camera))
        self._check_directory()
        if exclusive:
            try:
                self._daemon_lock.acquire(timeout=0)
            except Timeout as error:
                raise BerryscopeError(
                    f"{self.directory}: another `berryscope run` is writing to this log; stop it, or pass another --log"
                ) from error
        self._writer.start()

    def _check_directory(self) -> None:
        """Raise for errors that retrying cannot fix. The writer thread handles corruption and a full disk."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with suppress(sqlite3.Error, CorruptLogError):
            if (self.directory / DATABASE_FILE).exists():
                Store(self.directory, write=True).close()
        Path(self._daemon_lock.lock_file).touch()  # Fails immediately in a read-only directory.

    def __enter__(self) -> FieldLog:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.close(_EXIT_TIMEOUT_S):
            health = self.health
            cause = health.problems[0] if health.problems else f"{self.directory}: the disk is not responding; check it"
            raise BerryscopeError(f"{cause} ({health.pending} records were not saved)")

    def close(self, timeout: float = 1.0) -> bool:
        """Return False if records remain unwritten after `timeout` seconds. Open passes stay resumable."""
        with self._session.lock:
            super().close()
            self._session.closed = True
        is_complete = self._writer.close(timeout)
        self._daemon_lock.release(force=True)
        return is_complete

    def flush(self, timeout: float = 5.0) -> bool:
        """Wait up to `timeout` seconds for all appended records to be committed, and return whether they were."""
        return self._writer.flush(timeout)

    @property
    def health(self) -> LogHealth:
        return self._writer.health

    def create_recorder(self, camera: str | None = None, resumable: bool = True) -> Recorder:
        """Create the recorder of one stream. `camera` defaults to this log's."""
        return Recorder(self._session, camera or self.camera, resumable)

    def append_correction(
        self,
        observation_id: str,
        void: bool | None = None,
        plot: str | None = None,
        side: str | None = None,
        captured: datetime | date | None = None,
        cultivar: str | None = None,
    ) -> str:
        """Void, restore, move or re-date a pass or still. None keeps a field, and an empty name clears it."""
        names = {"plot": plot, "side": side, "cultivar": cultivar}
        change: Record = {field: clean_name(name, field) for field, name in names.items() if name is not None}
        if void is not None:
            change["void"] = void
        if captured is not None:
            change["captured"] = format_capture_time(captured)
        with self.reader.lock_index() as index:
            if not index.has_observation(observation_id):
                raise BerryscopeError(
                    f"{observation_id}: is not a pass or still in {self.directory}; `berryscope log list` shows them"
                )
            with self._session.lock:
                timestamp = max(to_epoch_ms(self._session.get_utc_time()), index.max_correction_timestamp + 1)
                fields = {"of": observation_id, "change": change, "rank": timestamp}
                correction_id = self._session.append_record("correction", fields)
            if not correction_id:
                raise BerryscopeError(f"{self.directory}: has no space for a correction; free some space and try again")
            index.max_correction_timestamp = timestamp
            return correction_id
