"""The thread that commits records, so that no frame waits for the disk and no disk error ends the program."""

import logging
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path

from berryscope.storage.log import recovery, retention
from berryscope.storage.log.health import LogHealth
from berryscope.storage.log.settings import LogSettings
from berryscope.storage.log.store import DATABASE_FILE, Store, is_corruption_error
from berryscope.storage.log.write_batch import WriteBatch

COMMIT_SECONDS = 0.25
SPACE_CHECK_SECONDS = 5.0
STALLED_SECONDS = 20.0
MAX_PENDING_FRAMES = 50_000
MAX_PENDING_RECORDS = 100_000
MAX_PENDING_IMAGE_BYTES = 128 << 20
_logger = logging.getLogger(__name__)


class BackgroundWriter:
    """Each cycle takes the `queued` batch, commits it, and then runs eviction and recovery."""

    def __init__(self, directory: Path, settings: LogSettings, before_commit: Callable[[], None]) -> None:
        """`before_commit` runs under `lock`, and may add to `queued`."""
        self.lock = threading.RLock()
        self._cycle_done = threading.Condition(self.lock)
        self.queued, self._in_flight = WriteBatch(), WriteBatch()
        self.rejected_count = 0
        """Records and images rejected because the queue was full."""
        self._directory, self._settings, self._before_commit = directory, settings, before_commit
        self._store: Store | None = None
        self.database_inode = 0
        """The inode of the connected database file."""
        self.reported_corruption: tuple[int, BaseException] | None = None
        """A reader puts a `database_inode` and its error here, to have the log quarantined."""
        self._recovery: Generator[None] | None = None
        self._unsynced_recovered_count = 0
        self._disk_usage: retention.DiskUsage | None = None
        self._next_maintenance = 0.0
        self._is_disk_full = False
        self._failure: str | None = None
        self._corruption_message: str | None = None
        self._cycle_count = self._last_committed_cycle = 0
        self._cycle_start = time.monotonic()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run_loop, name="log", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def pending_count(self) -> int:
        return len(self.queued.records) + len(self._in_flight.records)

    def has_capacity_for(self, kind: str) -> bool:
        """While the disk fails, frames are rejected first, because counts and stills matter more."""
        return self.pending_count < (MAX_PENDING_FRAMES if kind == "frame" else MAX_PENDING_RECORDS)

    def admit_image(self, size: int, is_optional: bool) -> bool:
        """Return whether to queue `size` more bytes. Optional images (unannotated frames, clips) have a lower limit."""
        queued = self.queued.image_bytes + self._in_flight.image_bytes + size
        is_over_limit = is_optional and not retention.has_capacity_for_optional(
            self._disk_usage, self._settings, queued
        )
        if self._is_disk_full or is_over_limit:
            return False
        self.rejected_count += queued > MAX_PENDING_IMAGE_BYTES
        return queued <= MAX_PENDING_IMAGE_BYTES

    @property
    def health(self) -> LogHealth:
        """Takes no lock, so that it can report a thread that hangs while holding it."""
        usage, lost, failure = self._disk_usage, self.rejected_count + self._in_flight.lost_count, self._failure
        if not self._closing and (stalled := time.monotonic() - self._cycle_start) > STALLED_SECONDS:
            failure = f"nothing has been written for {stalled:.0f} s; check the card, and restart the program"
        problems = [
            failure,
            self._corruption_message,
            self._unsynced_recovered_count
            and f"{self._unsynced_recovered_count:,} records from a damaged log are on this card only; sync now",
            self._is_disk_full
            and "the disk is nearly full or the log's quota is used up, so images are not saved; "
            "sync the log or free some space",
            lost and f"{lost} records or images could not be stored",
        ]
        return LogHealth(
            problems=tuple(f"{self._directory}: {problem}" for problem in problems if problem),
            writable=not failure,
            pending=self.pending_count,
            lost=lost,
            saving_pictures=not self._is_disk_full,
            free_bytes=usage.free_bytes if usage else None,
            used_bytes=usage.used_bytes if usage else None,
            stranded=self._unsynced_recovered_count,
        )

    def flush(self, timeout: float) -> bool:
        with self.lock:
            if self._closing:
                return not self.pending_count
            cycle = self._cycle_count
            self._wake.set()
            return self._cycle_done.wait_for(lambda: self._last_committed_cycle > cycle, timeout)

    def close(self, timeout: float) -> bool:
        with self.lock:
            self._closing = True
        self._wake.set()
        self._thread.join(timeout)
        return not self.pending_count

    def _run_loop(self) -> None:
        is_last = False
        while not is_last:
            is_last, self._cycle_start = self._closing, time.monotonic()
            try:
                self._run_cycle(is_last)
            except Exception as error:  # Any error must appear in `health` and not end this thread.
                self._record_failure(error)
            if not is_last:
                self._wake.wait(COMMIT_SECONDS)
                self._wake.clear()
        self._disconnect()

    def _run_cycle(self, is_last: bool) -> None:
        callback_error = None
        with self.lock:
            try:
                self._before_commit()
            except Exception as error:  # The queued records are still committed.
                callback_error = error
            self._cycle_count += 1
            self._in_flight.extend(self.queued)
            self.queued = WriteBatch()
        corruption, self.reported_corruption = self.reported_corruption, None
        if corruption and corruption[0] == self.database_inode == (self._directory / DATABASE_FILE).stat().st_ino:
            self._quarantine_log(corruption[1])
        if self._in_flight.images:
            self._next_maintenance = 0
        if not self._try_step(self._in_flight.commit):
            self._try_step(self._free_space)
            if not self._try_step(self._in_flight.commit):
                return
        succeeded = is_last or time.monotonic() < self._next_maintenance or self._try_step(self._run_maintenance)
        if callback_error:
            self._record_failure(callback_error)
        elif succeeded:
            self._failure = None
        with self.lock:
            self._last_committed_cycle = self._cycle_count
            self._cycle_done.notify_all()

    def _try_step(self, step: Callable[[Store], object]) -> bool:
        try:
            step(self._connect())
        except Exception as error:
            self._record_failure(error)
            if is_corruption_error(error):
                self._quarantine_log(error)
            return False
        return True

    def _record_failure(self, error: Exception) -> None:
        if not self._failure:
            _logger.error("%s: can't be written: %s", self._directory, error)
        self._failure = f"can't be written ({error}); free some space or replace the card"

    def _connect(self) -> Store:
        path = self._directory / DATABASE_FILE
        if self._store and not (path.exists() and path.stat().st_ino == self.database_inode):
            self._disconnect()  # Another process quarantined it.
        if not self._store:
            retention.release_reserve_if_full(self._directory)
            self._store = Store(self._directory, create=True)
            self.database_inode, self._next_maintenance = path.stat().st_ino, 0
        return self._store

    def _disconnect(self) -> None:
        if self._recovery:
            self._recovery.close()
        if self._store:
            self._store.close()
        self._store = self._recovery = None

    def _quarantine_log(self, error: BaseException) -> None:
        with suppress(OSError):  # On a card that has gone read-only, the failure stays in `health`.
            quarantine = recovery.quarantine_log(self._directory)
            self._disconnect()
            self._corruption_message = (
                f"the log was damaged ({error}) and moved to {quarantine.name}, and a new one holds what could be read "
                "and wasn't safe yet; replace the card"
            )
            _logger.error("%s: %s", self._directory, self._corruption_message)

    def _run_maintenance(self, store: Store) -> None:
        """Run eviction and recovery in short time slices, so that new records never wait long."""
        is_evicted, is_recovered = self._free_space(store), self._continue_recovery(store)
        self._unsynced_recovered_count = sum(recovery.count_unsent_recovered(store).values())
        if is_evicted and is_recovered:
            self._next_maintenance = time.monotonic() + SPACE_CHECK_SECONDS

    def _continue_recovery(self, store: Store) -> bool:
        """Continue recovery for one time slice. Return True when it is complete."""
        deadline = time.monotonic() + COMMIT_SECONDS
        steps, self._recovery = self._recovery or recovery.recover_incrementally(store), None
        for _ in steps:
            if time.monotonic() > deadline:
                self._recovery = steps
                return False
        return True

    def _free_space(self, store: Store) -> bool:
        """Evict for one time slice. Return True when there is nothing more to evict."""
        deadline = time.monotonic() + COMMIT_SECONDS
        self._disk_usage = usage = retention.measure_disk_usage(store, self._settings)
        while usage.excess_bytes and retention.can_evict(store):
            retention.evict_replicated(store, usage.excess_bytes)
            self._disk_usage = usage = retention.measure_disk_usage(store, self._settings)
            if time.monotonic() > deadline:
                return False
        self._is_disk_full = usage.excess_bytes > 0
        retention.allocate_reserve(self._directory)
        return True
