"""Quarantines a corrupt log and copies its readable records into the new log, from where they are synced."""

import secrets
import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from berryscope.errors import BerryscopeError
from berryscope.storage.log.observation_index import increment_merge_count
from berryscope.storage.log.queries import count_unreplicated, iter_range_lines
from berryscope.storage.log.records import Record
from berryscope.storage.log.store import DATABASE_FILE, IMAGE_DIRECTORY, CorruptLogError, Store, open_store

_QUARANTINE_PREFIX = "damaged-"
_RECOVERED_PREFIX = "rescued:"
_MAX_RUN_RECORDS, _MAX_RUN_BYTES = 2000, 8 << 20


def quarantine_log(directory: Path) -> Path:
    """Move the log into a new subdirectory. The database goes last, or its successor would adopt the stale WAL."""
    quarantine = directory / f"{_QUARANTINE_PREFIX}{secrets.token_hex(4)}"
    quarantine.mkdir()
    for name in (IMAGE_DIRECTORY, f"{DATABASE_FILE}-wal", f"{DATABASE_FILE}-shm", DATABASE_FILE):
        with suppress(FileNotFoundError):
            (directory / name).rename(quarantine / name)
    return quarantine


def list_quarantined_logs(directory: Path) -> list[Path]:
    return sorted(path.parent for path in directory.glob(f"{_QUARANTINE_PREFIX}*/{DATABASE_FILE}"))


def list_unrecovered_logs(store: Store) -> list[Path]:
    return [
        quarantine
        for quarantine in list_quarantined_logs(store.directory)
        if not store.get_state(_RECOVERED_PREFIX + quarantine.name)
    ]


def recover_incrementally(store: Store) -> Generator[None]:
    """Copy unreplicated data from quarantined logs, yielding after each step. Safe to interrupt and repeat."""
    for quarantine in list_unrecovered_logs(store):
        if source := _open_quarantined(quarantine):
            with closing(source):
                for device, boot, own, records in _iter_readable_runs(source):
                    _copy_records(store, source, store.register_boot(device, boot, own), records)
                    yield
                query = "SELECT device, sha256, own FROM pictures WHERE NOT safe"
                for device, digest, own in _fetch_readable_rows(source, query):
                    _move_image(store, source, device, digest, own)
        store.set_state(_RECOVERED_PREFIX + quarantine.name, True)


def recover_records(store: Store) -> None:
    for _ in recover_incrementally(store):
        pass


def _open_quarantined(quarantine: Path) -> Store | None:
    try:
        return Store(quarantine, salvage=True)
    except (sqlite3.DatabaseError, CorruptLogError):
        return None


def _fetch_readable_rows(source: Store, query: str, *parameters: Any) -> list[Any]:
    """Return the rows that precede any database error."""
    rows = []
    with suppress(sqlite3.DatabaseError):
        for row in source.db.execute(query, parameters):
            rows.append(row)
    return rows


def _iter_readable_runs(source: Store) -> Iterator[tuple[str, str, bool, list[Record]]]:
    """Yield (device, boot, own, records) for contiguous unreplicated records, each run small enough for one batch."""
    boots = _fetch_readable_rows(source, "SELECT key, device, boot, own, last_seq FROM boots")
    for boot_key, device, boot, own, last_seq in boots:
        query = "SELECT first_seq, last_seq FROM batches WHERE boot_key = ? AND safe"
        replicated = _fetch_readable_rows(source, query, boot_key)
        first = 1
        for range_first, range_last in [*sorted(replicated), (last_seq + 1, last_seq)]:
            run, size = list[Record](), 0
            for _, line in iter_range_lines(source, boot_key, first, range_first - 1):
                if run and (not line or len(run) == _MAX_RUN_RECORDS or size > _MAX_RUN_BYTES):
                    yield device, boot, own, run
                    run, size = [], 0
                if line:
                    run.append(from_json(line))
                    size += len(line)
            if run:
                yield device, boot, own, run
            first = max(first, range_last + 1)


def _copy_records(store: Store, source: Store, boot_key: int, records: list[Record]) -> None:
    with store.transaction():
        store.insert_records(boot_key, records)
        store.db.execute(
            "INSERT OR IGNORE INTO batches (boot_key, first_seq, last_seq, rescued_from) VALUES (?, ?, ?, ?)",
            (boot_key, records[0]["seq"], records[-1]["seq"], source.directory.name),
        )
        increment_merge_count(store)
        own = store.fetch_value("SELECT own FROM boots WHERE key = ?", boot_key)
        for record in records:
            if record["kind"] == "picture":  # The `pictures` table may be the corrupt part.
                _move_image(store, source, record["device"], record["sha256"], own)


def _move_image(store: Store, source: Store, device: str, digest: str, own: bool) -> None:
    destination = store.get_image_path(digest).parent
    for path in source.get_image_path(digest).parent.glob(f"{digest}.*"):
        destination.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # `sync` and the daemon may be recovering concurrently.
            path.replace(destination / path.name)
    for path in destination.glob(f"{digest}.*"):
        store.register_image(device, path, own)


def count_unsent_recovered(store: Store) -> dict[Path, int]:
    """Count the recovered records that have not been sent yet, by quarantine directory."""
    if store.version == 1:
        return {}
    rows = store.fetch_rows(
        "SELECT rescued_from, sum(s.last_seq - first_seq + 1) FROM batches s JOIN boots b ON b.key = boot_key "
        "WHERE rescued_from IS NOT NULL AND own AND NOT safe "
        "AND s.key NOT IN (SELECT batch_key FROM sent WHERE batch_key IS NOT NULL) GROUP BY rescued_from"
    )
    return {store.directory / name: count for name, count in rows}


def _count_readable(quarantine: Path) -> int:
    if not (source := _open_quarantined(quarantine)):
        return 0
    with closing(source):
        return sum(len(records) for _, _, own, records in _iter_readable_runs(source) if own)


def count_unsynced_quarantined(directory: Path | str) -> dict[Path, int]:
    """Count the readable, unsynced records of each quarantined log that has any."""
    counts, unrecovered = dict[Path, int](), list_quarantined_logs(Path(directory))
    with suppress(BerryscopeError), open_store(Path(directory)) as store:
        counts, unrecovered = count_unsent_recovered(store), list_unrecovered_logs(store)
    counts |= {quarantine: _count_readable(quarantine) for quarantine in unrecovered}
    return {quarantine: count for quarantine, count in counts.items() if count}


def count_backlog(directory: Path | str) -> int:
    """Count the log's own unreplicated records, including those in quarantined logs."""
    with open_store(Path(directory)) as store:
        return count_unreplicated(store) + sum(map(_count_readable, list_unrecovered_logs(store)))
