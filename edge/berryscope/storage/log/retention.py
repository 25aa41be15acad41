"""Disk space management. Only a log's own, replicated data is ever evicted."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from berryscope.storage.log.passes import load_unfinished_passes
from berryscope.storage.log.settings import LogSettings
from berryscope.storage.log.store import Store

MEGABYTE = 1_000_000
RESERVE_FILE = "reserve"
RESERVE_BYTES = 16 * MEGABYTE
_RESERVE_THRESHOLD_BYTES = 2000 * MEGABYTE
_IMAGES_PER_STEP = 20
_FRAMES_EVICTED, _ALL_EVICTED = 1, 2
_KEPT_KINDS = "'boot', 'clock', 'pass_start', 'pass_end', 'correction'"
"""Never evicted: they are small, and the remaining records need them for their dates and counts."""
_OPTIONAL_FRACTION = 0.8


@dataclass(frozen=True)
class DiskUsage:
    used_bytes: int
    free_bytes: int
    excess_bytes: int
    """The bytes to evict to satisfy both `quota_mb` and `keep_free_mb`."""
    unsynced_image_bytes: int


def measure_disk_usage(store: Store, settings: LogSettings) -> DiskUsage:
    query = "SELECT total(bytes), total(bytes * NOT safe) FROM pictures WHERE NOT dropped"
    image_bytes, unsynced = map(int, store.fetch_rows(query)[0])
    used = store.fetch_value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size") + image_bytes
    free = shutil.disk_usage(store.directory).free
    over_quota = used - settings.quota_mb * MEGABYTE if settings.quota_mb else 0
    return DiskUsage(used, free, max(over_quota, settings.keep_free_mb * MEGABYTE - free, 0), unsynced)


def has_capacity_for_optional(usage: DiskUsage | None, settings: LogSettings, size: int) -> bool:
    """Whether `size` more bytes of unannotated frames or clips still leave space for other images."""
    unsynced = size + (usage.unsynced_image_bytes if usage else 0)
    if settings.quota_mb and unsynced > _OPTIONAL_FRACTION * settings.quota_mb * MEGABYTE:
        return False
    return usage is None or (usage.free_bytes - size) * _OPTIONAL_FRACTION > settings.keep_free_mb * MEGABYTE


def allocate_reserve(directory: Path) -> None:
    """Preallocate a reserve file on a filling disk, because sync and eviction both need to write to the log."""
    path = directory / RESERVE_FILE
    is_filling = 2 * RESERVE_BYTES < shutil.disk_usage(directory).free < _RESERVE_THRESHOLD_BYTES
    if sys.platform == "linux" and is_filling and not path.exists():
        with path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)


def release_reserve_if_full(directory: Path) -> None:
    path = directory / RESERVE_FILE
    if path.exists() and shutil.disk_usage(directory).free < RESERVE_BYTES / 2:
        path.unlink(missing_ok=True)


def can_evict(store: Store) -> bool:
    return store.fetch_value(
        "SELECT EXISTS (SELECT 1 FROM pictures WHERE own AND safe AND NOT dropped) OR EXISTS "
        "(SELECT 1 FROM batches JOIN boots b ON b.key = boot_key WHERE own AND safe AND dropped < ?)",
        _ALL_EVICTED,
    )


def evict_replicated(store: Store, required_bytes: int) -> None:
    """Run one short eviction step, oldest first: images, then frame records, then other records."""
    release_reserve_if_full(store.directory)
    if not _evict_images(store, required_bytes) and not _evict_records(store, _FRAMES_EVICTED):
        _evict_records(store, _ALL_EVICTED)


def _evict_images(store: Store, required_bytes: int) -> bool:
    images = store.fetch_rows(
        "SELECT key, sha256, suffix, bytes FROM pictures WHERE own AND safe AND NOT dropped ORDER BY key LIMIT ?",
        _IMAGES_PER_STEP,
    )
    evicted = []
    for key, digest, suffix, size in images:
        store.get_image_path(digest, suffix).unlink(missing_ok=True)
        evicted.append((key,))
        if (required_bytes := required_bytes - size) <= 0:
            break
    if evicted:
        with store.transaction():
            store.db.executemany("UPDATE pictures SET dropped = 1 WHERE key = ?", evicted)
    return bool(evicted)


def _evict_records(store: Store, stage: int) -> bool:
    batches = store.fetch_rows(
        "SELECT s.key, boot_key, first_seq, s.last_seq FROM batches s JOIN boots b ON b.key = boot_key "
        "WHERE own AND safe AND dropped < ? ORDER BY boot_key, first_seq LIMIT 1",
        stage,
    )
    if not batches:
        return False
    key, *span = batches[0]
    open_ids = [open_pass.id for open_pass in load_unfinished_passes(store.db)]
    with store.transaction():
        store.db.execute(
            "DELETE FROM records WHERE boot_key = ? AND seq BETWEEN ? AND ? AND (kind = 'frame' OR ? "
            f"AND kind NOT IN ({_KEPT_KINDS}) AND context_key NOT IN "
            f"(SELECT key FROM contexts WHERE pass_id IN ({','.join('?' * len(open_ids))})))",
            (*span, stage == _ALL_EVICTED, *open_ids),
        )
        store.db.execute("UPDATE batches SET dropped = ? WHERE key = ?", (stage, key))
    # Only a script runs the vacuum to its end: `execute` frees a single page.
    store.db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(PASSIVE);")
    return True
