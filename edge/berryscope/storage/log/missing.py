"""Finds records that a device wrote and that are absent or corrupt in this log."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from berryscope.storage.log.queries import get_record, iter_events
from berryscope.storage.log.records import PreviousBoot, format_record_id
from berryscope.storage.log.store import Store

_MAX_PREVIOUS_BOOTS = 50
_UNREADABLE_PREFIX = "unreadable:"


@dataclass(frozen=True)
class MissingRange:
    device: str
    boot: str
    first_seq: int
    last_seq: int
    is_damaged: bool = False

    def __str__(self) -> str:
        if self.first_seq == self.last_seq and self.is_damaged:
            return f"record {format_record_id(self.device, self.boot, self.first_seq)} is damaged"
        state = "damaged" if self.is_damaged else "missing"
        return f"{self.device}, boot {self.boot}: records {self.first_seq} to {self.last_seq} are {state}"


def group_corrupt_records(records: Iterable[tuple[str, str, int]]) -> list[MissingRange]:
    """Group (device, boot, seq) keys into contiguous ranges."""
    ranges: list[MissingRange] = []
    for device, boot, seq in sorted(records):
        if ranges and (ranges[-1].device, ranges[-1].boot, ranges[-1].last_seq + 1) == (device, boot, seq):
            ranges[-1] = replace(ranges[-1], last_seq=seq)
        else:
            ranges.append(MissingRange(device, boot, seq, seq, is_damaged=True))
    return ranges


def mark_unreadable(store: Store, device: str, boot: str, seq: int) -> None:
    """Store that a collected batch had no valid copy of this record."""
    store.set_state(_UNREADABLE_PREFIX + format_record_id(device, boot, seq), True)


def find_corrupt_records(store: Store) -> list[MissingRange]:
    """Return records that only arrived corrupt, and those found corrupt since `store` was opened."""
    absent = (id.split(":") for id in store.list_state_names(_UNREADABLE_PREFIX) if not get_record(store, id))
    keys = {(device, boot, int(seq)) for device, boot, seq in absent}
    return group_corrupt_records(keys | store.decoder.corrupt_records)


def list_previous_boots(store: Store) -> list[PreviousBoot]:
    """Return the boots that a new `boot` record lists: the last one, and those not yet replicated."""
    boots = store.fetch_rows(
        "SELECT device, boot, last_seq FROM boots b WHERE own AND (key = (SELECT max(key) FROM boots WHERE own) OR "
        "NOT EXISTS (SELECT 1 FROM batches WHERE boot_key = b.key AND last_seq = b.last_seq AND safe)) "
        "ORDER BY key DESC LIMIT ?",
        _MAX_PREVIOUS_BOOTS,
    )
    return [{"device": device, "boot": boot, "last_seq": last_seq} for device, boot, last_seq in boots]


def find_missing_records(store: Store) -> list[MissingRange]:
    """Return gaps between batches, missing tails of boots that a later boot lists, and corrupt records."""
    stored: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for device, boot, first, last in store.fetch_rows(
        "SELECT device, boot, first_seq, s.last_seq FROM batches s JOIN boots b ON b.key = boot_key WHERE NOT own "
        "UNION ALL SELECT device, boot, 1, last_seq FROM boots WHERE own"
    ):
        stored[device, boot].append((first, last))
    for record in iter_events(store, "boot"):
        for previous in record["earlier"]:
            # An empty range just past the boot's known end makes any missing tail a gap.
            stored[previous["device"], previous["boot"]].append((previous["last_seq"] + 1, previous["last_seq"]))
    missing: list[MissingRange] = []
    for (device, boot), ranges in sorted(stored.items()):
        next_seq, gaps = 1, dict[int, int]()
        for first, last in sorted(ranges):
            if first > next_seq:
                gaps[next_seq] = first - 1
            if first <= last:
                next_seq = max(next_seq, last + 1)
        missing += [MissingRange(device, boot, *gap) for gap in gaps.items()]
    return missing + find_corrupt_records(store)
