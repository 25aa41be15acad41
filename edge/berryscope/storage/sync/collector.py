"""Merges devices' batches into one log, idempotently and in any order."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from berryscope.errors import BerryscopeError
from berryscope.storage.log.missing import MissingRange, find_missing_records, group_corrupt_records, mark_unreadable
from berryscope.storage.log.observation_index import increment_merge_count
from berryscope.storage.log.records import DEVICE_PATTERN, MAX_IMAGE_BYTES
from berryscope.storage.log.recovery import recover_records
from berryscope.storage.log.store import Store, open_store
from berryscope.storage.sync import batch
from berryscope.storage.sync.directory import DirectoryTarget, is_prepared
from berryscope.storage.sync.receipts import Receipt, write_receipt
from berryscope.storage.sync.sender import ProgressCallback
from berryscope.storage.sync.target import SyncTarget
from berryscope.storage.sync.urls import open_target
from berryscope.system.files import write_atomically


@dataclass
class CollectResult:
    """The field names are JSON keys."""

    target: str
    devices: list[str] = field(default_factory=list)
    records: int = 0
    pictures: int = 0
    """Like `records`, counts only what was new to the log."""
    skipped: list[str] = field(default_factory=list)
    """One message per file or record that could not be merged."""
    warnings: list[str] = field(default_factory=list)
    missing: list[MissingRange] = field(default_factory=list)


def collect_batches(
    url: str, log_directory: Path, progress: ProgressCallback = lambda done, total: None
) -> CollectResult:
    """Merge the batches and images at `url` into the log in `log_directory`, and write receipts to a drive."""
    with open_target(url) as target:
        names = target.list_files(batch.BATCH_DIRECTORY) + target.list_files(batch.IMAGE_DIRECTORY)
        if not names and not (isinstance(target, DirectoryTarget) and is_prepared(target.directory)):
            raise BerryscopeError(
                f"{target.label}: holds no batches; pass the target that `berryscope sync` wrote to, and check that "
                "it is mounted"
            )
        with open_store(log_directory, create=True) as store:
            recover_records(store)
            return _Collector(store, target).run(names, progress)


class _Collector:
    def __init__(self, store: Store, target: SyncTarget) -> None:
        self.store, self.target = store, target
        self.result = CollectResult(target.label)

    def run(self, names: list[str], progress: ProgressCallback) -> CollectResult:
        unmerged = []
        for name in names:
            if not name.isprintable():
                self.result.skipped.append(f"{self.target.label}/{name!a}: is not a synced file; remove it")
            elif not self._is_merged(name):
                unmerged.append(name)
        batches = [name for name in unmerged if name.startswith(batch.BATCH_DIRECTORY)]
        for done, name in enumerate(batches, 1):
            with self._skip_if_unusable(name):
                self._merge_batch(name)
            progress(done, len(unmerged))
        done = len(batches)
        for group in self.target.map_in_groups(self._copy_image, unmerged[done:]):
            with self.store.transaction():
                for name, is_copied in group:
                    if is_copied:
                        self._register_image(name)
            progress(done := done + len(group), len(unmerged))
        self._write_receipts(list(filter(str.isprintable, names)))
        self.result.missing = find_missing_records(self.store)
        return self.result

    @contextmanager
    def _skip_if_unusable(self, name: str) -> Iterator[None]:
        try:
            yield
        except batch.UnusableFileError as error:
            self.result.skipped.append(f"{self.target.label}/{name}: {error}")

    def _read_file(self, name: str, limit: int) -> bytes:
        try:
            content = self.target.read_file(name, limit)
        except BerryscopeError as error:
            # A bad sector skips one file, but a removed drive or an unreachable server ends the run.
            if not isinstance(self.target, DirectoryTarget):
                raise
            self.target.check_mounted()
            raise batch.UnusableFileError(str(error).removeprefix(f"{self.target.label}/{name}: ")) from error
        if len(content) > limit:
            raise batch.build_corruption_error(f"it is over {limit >> 20} MiB")
        return content

    def _merge_batch(self, name: str) -> None:
        span, digest = batch.parse_batch_name(name)
        records, errors = batch.unpack_batch(span, digest, self._read_file(name, batch.MAX_BYTES))
        with self.store.transaction():
            boot_key = self.store.register_boot(span.device, span.boot, own=False)
            self.result.records += self.store.insert_records(boot_key, records)
            self.store.db.execute(
                "INSERT OR IGNORE INTO batches (boot_key, first_seq, last_seq) SELECT key, ?, ? FROM boots "
                "WHERE key = ? AND NOT own",
                (span.first_seq, span.last_seq, boot_key),
            )
            for seq in errors:
                mark_unreadable(self.store, span.device, span.boot, seq)
            increment_merge_count(self.store)
            self._mark_merged(name)
        for corrupt in group_corrupt_records((span.device, span.boot, seq) for seq in errors):
            self.result.skipped.append(
                f"{self.target.label}/{name}: {corrupt} ({errors[corrupt.first_seq]}), and the rest is merged; "
                "replace that device's card"
            )

    def _copy_image(self, name: str) -> bool:
        with self._skip_if_unusable(name):
            _, digest, suffix = batch.parse_image_name(name)
            content = self._read_file(name, MAX_IMAGE_BYTES)
            batch.check_digest(content, digest)
            write_atomically(self.store.get_image_path(digest, suffix), content)
            return True
        return False

    def _register_image(self, name: str) -> None:
        device, digest, suffix = batch.parse_image_name(name)
        self.result.pictures += not self.store.fetch_value("SELECT 1 FROM pictures WHERE sha256 = ?", digest)
        self.store.register_image(device, self.store.get_image_path(digest, suffix), own=False)
        self._mark_merged(name)

    def _mark_merged(self, name: str) -> None:
        self.store.db.execute("INSERT OR IGNORE INTO collected VALUES (?)", (name,))

    def _is_merged(self, name: str) -> bool:
        """Whether the file's content is committed to the log."""
        return bool(self.store.fetch_value("SELECT 1 FROM collected WHERE name = ?", name))

    def _write_receipts(self, names: list[str]) -> None:
        receipts: dict[str, Receipt] = defaultdict(Receipt)
        for name in names:
            receipt = receipts[name.split("/")[1]]
            (receipt.merged if self._is_merged(name) else receipt.damaged).append(name)
        self.result.devices = sorted(device for device, receipt in receipts.items() if receipt.merged)
        try:
            for device, receipt in receipts.items():
                if self.target.is_removable and re.fullmatch(DEVICE_PATTERN, device):
                    write_receipt(self.target, self.store, device, receipt)
        except BerryscopeError as error:
            self.result.warnings.append(
                f"no receipt was written, so the devices will keep and send these records again: {error}"
            )
