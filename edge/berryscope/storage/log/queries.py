"""Queries for uncorrected records. Corrupt records are skipped and added to `store.decoder.corrupt_records`."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from berryscope.storage.log.records import Record
from berryscope.storage.log.store import Store, is_corruption_error
from berryscope.tables.names import normalize_name

_FROM_BOOT = "FROM records r WHERE boot_key = (SELECT key FROM boots WHERE device = ? AND boot = ?)"
_FROM_KIND = "FROM records r INDEXED BY events WHERE r.kind != 'frame' AND r.kind = ?"
"""The partial index excludes frames. SQLite uses it only if the query repeats its condition."""


@dataclass(frozen=True)
class Selection:
    since: datetime | None = None
    until: datetime | None = None
    """Exclusive."""
    devices: Sequence[str] = ()
    plots: Sequence[str] = ()

    def contains_time(self, timestamp: datetime) -> bool:
        return (self.since is None or timestamp >= self.since) and (self.until is None or timestamp < self.until)

    def contains_plot(self, plot: str | None) -> bool:
        return not self.plots or (plot is not None and normalize_name(plot) in self._plot_keys)

    def matches(self, device: str, plot: str | None, timestamp: datetime) -> bool:
        has_device = not self.devices or device in self.devices
        return has_device and self.contains_plot(plot) and self.contains_time(timestamp)

    @cached_property
    def _plot_keys(self) -> set[str]:
        return set(map(normalize_name, self.plots))


SELECT_ALL = Selection()


def _select_records(store: Store, clauses: str, *parameters: Any) -> Iterator[Record]:
    rows = store.db.execute(f"SELECT {store.decoder.columns} {clauses}", parameters)
    return filter(None, map(store.decoder.decode_record, rows))


def iter_events(store: Store, kind: str) -> Iterator[Record]:
    """Yield all records of `kind` (not "frame"), unordered."""
    return _select_records(store, _FROM_KIND, kind)


def iter_events_after(store: Store, boot_key: int, seq: int) -> Iterator[Record]:
    return _select_records(store, "FROM records r WHERE boot_key = ? AND seq > ? AND kind != 'frame'", boot_key, seq)


def get_record(store: Store, record_id: str) -> Record | None:
    device, boot, seq = (*record_id.split(":"), "", "")[:3]
    return next(_select_records(store, f"{_FROM_BOOT} AND seq = ?", device, boot, seq), None)


def find_first_frame(store: Store, device: str, boot: str, first: int, last: int) -> Record | None:
    query = f"{_FROM_BOOT} AND seq BETWEEN ? AND ? AND kind = 'frame' ORDER BY seq LIMIT 1"
    return next(_select_records(store, query, device, boot, first, last), None)


def iter_last_increments(store: Store) -> Iterator[Record]:
    """Yield the last readable `berries` record of each boot and context, unless a readable `pass_end` follows it."""
    newest = f"SELECT boot_key, context_key, max(seq) {_FROM_KIND} GROUP BY context_key, boot_key"
    ends = {(boot_key, context_key): seq for boot_key, context_key, seq in store.fetch_rows(newest, "pass_end")}
    for boot_key, context_key, seq in store.fetch_rows(newest, "berries"):
        end = ends.get((boot_key, context_key), 0)
        corrupt = store.decoder.corrupt_records
        if end < seq or (corrupt and (*store.decoder.get_boot(boot_key), end) in corrupt):
            query = f"{_FROM_KIND} AND context_key = ? AND boot_key = ? ORDER BY seq DESC"
            if increment := next(_select_records(store, query, "berries", context_key, boot_key), None):
                yield increment


def sample_pass_positions(store: Store, pass_id: str, max_count: int) -> list[tuple[float, float]]:
    """Return (latitude, longitude) of up to `max_count` evenly spaced `berries` records of a pass."""
    from_pass = f"{_FROM_KIND} AND context_key IN (SELECT key FROM contexts WHERE pass_id = ?)"
    keys = store.fetch_rows(f"SELECT boot_key, seq {from_pass}", "berries", pass_id)
    query, sampled = "FROM records r WHERE boot_key = ? AND seq = ?", keys[:: len(keys) // max_count + 1]
    increments = (record for key in sampled for record in _select_records(store, query, *key))
    return [
        (increment["position"]["lat"], increment["position"]["lon"])
        for increment in increments
        if "position" in increment
    ]


def iter_range_lines(store: Store, boot_key: int, first: int, last: int) -> Iterator[tuple[int, bytes | None]]:
    """Yield (seq, JSON record) from `first` to `last` inclusive, with None for an unreadable record.

    After a corrupt database page, the query restarts at the next sequence number.
    """
    query = f"SELECT {store.decoder.columns} FROM records r WHERE boot_key = ? AND seq BETWEEN ? AND ? ORDER BY seq"
    next_seq, decode_line = first, store.decoder.decode_line
    while next_seq <= last:
        try:
            with closing(store.db.execute(query, (boot_key, next_seq, last))) as rows:
                for row in rows:
                    if row[1] != next_seq:
                        break
                    yield next_seq, decode_line(row)
                    next_seq += 1
        except sqlite3.DatabaseError as error:
            if not is_corruption_error(error):
                raise
        if next_seq <= last:
            yield next_seq, _read_single_line(store, boot_key, next_seq)
            next_seq += 1


def _read_single_line(store: Store, boot_key: int, seq: int) -> bytes | None:
    """Read one record. `sqlite3` prefetches a row, so a range query loses the last row before a corrupt page."""
    try:
        query = f"SELECT {store.decoder.columns} FROM records r WHERE boot_key = ? AND seq = ?"
        rows = store.fetch_rows(query, boot_key, seq)
        return store.decoder.decode_line(rows[0]) if rows else None
    except sqlite3.DatabaseError as error:
        if not is_corruption_error(error):
            raise
        return None


def count_unreplicated(store: Store) -> int:
    """Count the log's own records that have no confirmed replica."""
    batched = store.fetch_value(
        "SELECT coalesce(sum(s.last_seq - first_seq + 1), 0) FROM batches s JOIN boots b ON b.key = boot_key "
        "WHERE own AND NOT safe"
    )
    return batched + sum(last - first + 1 for _, first, last in find_unbatched_ranges(store))


def find_unbatched_ranges(store: Store) -> list[tuple[int, int, int]]:
    """Return (boot key, first seq, last seq) of the log's own records that are in no batch yet."""
    ranges = []
    for boot_key, batched, last in store.fetch_rows(
        "SELECT key, (SELECT coalesce(max(last_seq), 0) FROM batches WHERE boot_key = b.key) AS batched, last_seq "
        "FROM boots b WHERE own AND last_seq > batched ORDER BY key"
    ):
        try:  # A boot's first records are elsewhere if its log was recreated.
            first = store.fetch_value("SELECT min(seq) FROM records WHERE boot_key = ? AND seq > ?", boot_key, batched)
        except sqlite3.DatabaseError as error:
            if not is_corruption_error(error):
                raise
            first = None
        ranges.append((boot_key, first or batched + 1, last))
    return ranges
