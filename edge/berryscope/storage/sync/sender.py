"""Sends a log's records and images to a sync target.

A sync may be interrupted at any point, so the order is fixed: store the batch's range in the log, write the file, read
it back, then mark it as sent. Repeating a step rewrites the same file.
"""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from berryscope.errors import BerryscopeError
from berryscope.storage.log import recovery, retention, schema
from berryscope.storage.log.missing import group_corrupt_records
from berryscope.storage.log.queries import count_unreplicated, find_unbatched_ranges, iter_range_lines
from berryscope.storage.log.store import DATABASE_FILE, CorruptLogError, LogNotFoundError, Store, open_store
from berryscope.storage.sync import batch
from berryscope.storage.sync.directory import DirectoryTarget
from berryscope.storage.sync.receipts import read_receipts
from berryscope.storage.sync.target import SyncTarget
from berryscope.storage.sync.urls import open_target
from berryscope.system.locks import create_file_lock

ProgressCallback = Callable[[int, int], None]
"""Called with (completed, total) work units."""

_RECORDS_PER_IMAGE = 2000
"""The progress weight of an image: this many records have about the same size."""


@dataclass
class SendResult:
    """The field names are JSON keys."""

    target: str
    records: int = 0
    pictures: int = 0
    confirmed: int = 0
    """The number of files newly acknowledged by receipts."""
    not_yet_safe: int = 0
    """The number of records without a confirmed replica."""
    problems: list[str] = field(default_factory=list)


def send_log(
    url: str, log_directory: Path, again: bool = False, progress: ProgressCallback = lambda done, total: None
) -> SendResult:
    """Send unreplicated data that is not yet at `url`. With `again`, also send replicated data."""
    if not (log_directory / DATABASE_FILE).exists() and not recovery.list_quarantined_logs(log_directory):
        raise LogNotFoundError(log_directory)
    with open_target(url) as target:
        result = SendResult(target.label)
        try:
            with ExitStack() as stack:
                retention.release_reserve_if_full(log_directory)
                stack.enter_context(create_file_lock(log_directory / "sync.lock"))
                store = stack.enter_context(closing(Store(log_directory, create=True)))
                recovery.recover_records(store)
                _Sender(store, target, again, progress, result).run()
        except (sqlite3.DatabaseError, CorruptLogError, OSError) as error:  # Targets raise only BerryscopeError.
            result = _send_without_writing(log_directory, target, again, progress)
            result.problems.append(
                f"{log_directory}: is damaged or can't be written ({error}), so the readable data was sent without "
                "being marked as sent, and will be sent again; free some space or replace the card"
            )
        return result


def _send_without_writing(
    log_directory: Path, target: SyncTarget, again: bool, progress: ProgressCallback
) -> SendResult:
    """Send from a full, read-only or corrupt log, with the sync state in memory."""
    result, quarantined = SendResult(target.label), recovery.list_quarantined_logs(log_directory)
    with suppress(BerryscopeError), open_store(log_directory, salvage=True) as store:
        quarantined = recovery.list_unrecovered_logs(store)
    # The card may have failed just after its log was quarantined, before a new one was created.
    for directory in (log_directory, *quarantined) if (log_directory / DATABASE_FILE).exists() else quarantined:
        try:
            with open_store(directory, salvage=True) as store:
                schema.shadow_sync_tables(store.db)
                _Sender(store, target, again, progress, result).run()
        except CorruptLogError as error:
            result.problems.append(str(error).partition(";")[0] + "; no more of it can be sent")
    return result


class _ImageRow(NamedTuple):
    key: int
    device: str
    digest: str
    suffix: str


class _Sender:
    def __init__(
        self, store: Store, target: SyncTarget, again: bool, progress: ProgressCallback, result: SendResult
    ) -> None:
        self.store, self.target, self.again, self.progress = store, target, again, progress
        self.result = result
        self.target_id = ""
        self.present_batch_keys: set[int] = set()
        self.present_image_keys: set[int] = set()
        self.done = self.total = 0

    def run(self) -> None:
        if isinstance(self.target, DirectoryTarget):
            self._scan_drive(self.target)
        query = "SELECT key, boot_key, first_seq, last_seq FROM batches WHERE NOT dropped AND (? OR NOT safe)"
        batches = [row for row in self.store.fetch_rows(query, self.again) if row[0] not in self.present_batch_keys]
        query = "SELECT key, device, sha256, suffix FROM pictures WHERE NOT dropped AND (? OR NOT safe)"
        rows = self.store.fetch_rows(query, self.again)
        images = [_ImageRow(*row) for row in rows if row[0] not in self.present_image_keys]
        # Fixed now, so that a sync ends although the daemon keeps writing.
        unbatched = find_unbatched_ranges(self.store)
        self.total = sum(last - first + 1 for *_, first, last in batches + unbatched) + len(images) * _RECORDS_PER_IMAGE
        for key, boot_key, first, last in batches:
            self._resend_batch(key, boot_key, first, last)
        for boot_key, first, last in unbatched:
            self._send_new_records(boot_key, first, last)
        for group in self.target.map_in_groups(self._send_image, images):
            with self.store.transaction():
                for image, is_written in group:
                    self._record_image_result(image, is_written)
            self._advance_progress(len(group) * _RECORDS_PER_IMAGE)
        self.result.not_yet_safe += count_unreplicated(self.store)

    def _scan_drive(self, drive: DirectoryTarget) -> None:
        """Apply the drive's receipts, and find which sent files are still intact on it."""
        store, state_key = self.store, f"mount_point_of:{drive.directory}"
        self.target_id = drive.identify_drive(store.get_state(state_key))
        store.set_state(state_key, drive.mount_point)
        intact: set[str] = set()
        for (device,) in store.fetch_rows("SELECT device FROM boots UNION SELECT device FROM pictures"):
            for directory in (f"{batch.BATCH_DIRECTORY}/{device}", f"{batch.IMAGE_DIRECTORY}/{device}"):
                drive.remove_partial_files(directory)
                intact.update(drive.list_files(directory))
            for receipt in read_receipts(drive, store, device):
                self._mark_replicated(receipt.merged)
                intact.difference_update(receipt.damaged)
        query = "SELECT name, batch_key, picture_key FROM sent WHERE target = ?"
        for name, batch_key, image_key in store.fetch_rows(query, self.target_id):
            if name in intact and not self.again:
                self.present_batch_keys.add(batch_key)
                self.present_image_keys.add(image_key)

    def _mark_replicated(self, names: list[str]) -> None:
        with self.store.transaction():
            for table, column in (("batches", "batch_key"), ("pictures", "picture_key")):
                self.result.confirmed += self.store.db.executemany(
                    f"UPDATE {table} SET safe = 1 WHERE NOT safe AND key IN (SELECT {column} FROM sent WHERE name = ?)",
                    [(name,) for name in names],
                ).rowcount

    def _read_batch_lines(self, boot_key: int, first: int, last: int) -> list[bytes | None]:
        """Read up to one batch of JSON records from seq `first`, with None for unreadable ones."""
        lines, size = list[bytes | None](), 0
        for _, line in iter_range_lines(self.store, boot_key, first, min(last, first + batch.MAX_RECORDS - 1)):
            lines.append(line)
            if (size := size + len(line or b"")) >= batch.TARGET_BYTES:
                break
        return lines

    def _resend_batch(self, key: int, boot_key: int, first: int, last: int) -> None:
        lines = [line for _, line in iter_range_lines(self.store, boot_key, first, last)]
        if not self.store.fetch_value("SELECT dropped FROM batches WHERE key = ?", key):  # Evicted meanwhile.
            self._send_batch(key, boot_key, first, lines)

    def _send_new_records(self, boot_key: int, first: int, last: int) -> None:
        while first <= last:
            lines = self._read_batch_lines(boot_key, first, last)
            span = (boot_key, first, first + len(lines) - 1)
            query = "INSERT OR IGNORE INTO batches (boot_key, first_seq, last_seq) VALUES (?, ?, ?)"
            self.store.db.execute(query, span)
            query = "SELECT key FROM batches WHERE (boot_key, first_seq, last_seq) = (?, ?, ?)"
            key = self.store.fetch_value(query, *span)
            self._send_batch(key, boot_key, first, lines)
            first += len(lines)

    def _send_batch(self, key: int, boot_key: int, first: int, lines: list[bytes | None]) -> None:
        device, boot = self.store.decoder.get_boot(boot_key)
        filled_lines = [
            line or batch.build_placeholder_line(device, boot, seq) for seq, line in enumerate(lines, first)
        ]
        name, content = batch.pack_batch(batch.RecordRange(device, boot, first, first + len(lines) - 1), filled_lines)
        self.target.write_verified(name, content)
        self._mark_sent(name, batch_key=key)
        unreadable = [(device, boot, seq) for seq, line in enumerate(lines, first) if not line]
        self.result.problems += [
            f"{self.store.path}: {corrupt} and could not be sent; replace the card"
            for corrupt in group_corrupt_records(unreadable)
        ]
        self.result.records += len(lines) - len(unreadable)
        self._advance_progress(len(lines))

    def _send_image(self, image: _ImageRow) -> bool:
        """Send one image. Return False if the local file is corrupt or missing."""
        try:
            content = self.store.get_image_path(image.digest, image.suffix).read_bytes()
            batch.check_digest(content, image.digest)
        except (OSError, batch.UnusableFileError):
            return False
        self.target.write_verified(batch.format_image_name(image.device, image.digest, image.suffix), content)
        return True

    def _record_image_result(self, image: _ImageRow, is_written: bool) -> None:
        if is_written:
            self._mark_sent(batch.format_image_name(image.device, image.digest, image.suffix), image_key=image.key)
            self.result.pictures += 1
        else:
            path = self.store.get_image_path(image.digest, image.suffix)
            self.result.problems.append(f"{path}: is damaged or missing, and is left out from now on; check the card")
            self.store.db.execute("UPDATE pictures SET dropped = 1 WHERE key = ?", (image.key,))

    def _mark_sent(self, name: str, batch_key: int | None = None, image_key: int | None = None) -> None:
        if self.target.is_removable:
            row = (self.target_id, name, batch_key, image_key)
            self.store.db.execute("INSERT OR REPLACE INTO sent VALUES (?, ?, ?, ?)", row)
        else:
            table = "batches" if batch_key else "pictures"
            self.store.db.execute(f"UPDATE {table} SET safe = 1 WHERE key = ?", (batch_key or image_key,))

    def _advance_progress(self, units: int) -> None:
        self.done += units
        self.progress(self.done, self.total)
