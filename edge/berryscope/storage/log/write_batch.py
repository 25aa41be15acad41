"""Uncommitted records, images and state, and how they are committed."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from berryscope.errors import BerryscopeError
from berryscope.storage.log import schema
from berryscope.storage.log.missing import list_previous_boots
from berryscope.storage.log.pending_record import PendingRecord
from berryscope.storage.log.records import Record, parse_time, to_epoch_ms
from berryscope.storage.log.store import Store
from berryscope.system.files import write_atomically

_RECORDS_PER_COMMIT = 2000
_logger = logging.getLogger(__name__)


@dataclass
class WriteBatch:
    records: list[PendingRecord] = field(default_factory=list)
    images: dict[Path, bytes] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    """`state` table updates. They are committed with the last records, so that they are never ahead of them."""
    lost_count: int = 0
    """Records and images that could not be stored."""

    def extend(self, later: WriteBatch) -> None:
        self.records += later.records
        self.images |= later.images
        self.state |= later.state

    @property
    def image_bytes(self) -> int:
        return sum(map(len, list(self.images.values())))  # A copy, since the writer may be emptying it.

    def commit(self, store: Store) -> None:
        """Commit to `store`, removing what was committed, so that the call can be retried after a failure."""
        self._save_images(store)
        while self.records or self.state:
            # In chunks, so that a retry on a full disk stays cheap at any queue length.
            chunk = self.records[:_RECORDS_PER_COMMIT]
            records, errors = _to_records(chunk)
            state = self.state if len(chunk) == len(self.records) else {}
            with store.transaction():
                if records:
                    _fill_derived_fields(store, records)
                    boot_key = store.register_boot(records[0]["device"], records[0]["boot"], own=True)
                    store.insert_records(boot_key, records)
                schema.set_state(store.db, state)
            del self.records[: len(chunk)]
            state.clear()
            if errors:
                _logger.error("%s: %s", store.directory, errors[0])
                self.lost_count += len(errors)

    def _save_images(self, store: Store) -> None:
        """Write the image files. One that fails is discarded, so that it never blocks the records."""
        for path, content in list(self.images.items()):
            try:
                write_atomically(path, content)
                store.register_image(self.records[0].device, path, own=True)
            except OSError:
                self.lost_count += 1
            del self.images[path]


def _to_records(chunk: list[PendingRecord]) -> tuple[list[Record], list[BerryscopeError]]:
    records, errors = [], []
    for pending in chunk:
        try:
            records.append(pending.to_record())
        except BerryscopeError as error:
            errors.append(error)
    return records, errors


def _fill_derived_fields(store: Store, records: list[Record]) -> None:
    """Set the fields that depend on the database, which only the writer thread may wait for."""
    for record in records:
        if record["kind"] == "boot":
            record["earlier"] = list_previous_boots(store)
        elif "digests" in record:  # A recount must rank higher even if the clock has gone backwards.
            query = "SELECT rank FROM files WHERE digest = ?"
            timestamps = (store.fetch_value(query, digest) or 0 for digest in record["digests"])
            record["rank"] = max(to_epoch_ms(parse_time(record["time"])), max(timestamps, default=0) + 1)
            record["log_id"] = store.get_state("log_id")
