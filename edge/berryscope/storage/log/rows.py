"""Encodes records as rows of the `records` table, and decodes them with checksum verification."""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any
from zlib import crc32

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from berryscope.storage.log.records import CONTEXT, RECORD_ADAPTER, Record, format_record_id

RecordRow = tuple[int, int, int, bytes, bytes, int | None]
"""The result of selecting `RowDecoder.columns`."""

_get_context = itemgetter(*CONTEXT)
_COLUMN_FIELDS = ("id", "device", "boot", "seq", "kind", "time", *CONTEXT)
_LINE_TEMPLATE = b'{"id":"%b:%d",%b,"seq":%d,"kind":"%b",%b,%b'


def to_cells(db: sqlite3.Connection, boot_key: int, records: Sequence[Record]) -> list[Any]:
    """Return the records' column values in row-major order, and insert the contexts that they refer to."""
    contexts: dict[tuple[Any, ...], tuple[int, int]] = {}
    cells: list[Any] = []
    for record in records:
        shared = _get_context(record)
        if shared not in contexts:
            contexts[shared] = _add_context(db, record)
        context_key, context_checksum = contexts[shared]
        seq, kind, time, remaining = record["seq"], record["kind"], record["time"], record.copy()
        for name in _COLUMN_FIELDS:
            del remaining[name]
        fields = to_json(remaining, inf_nan_mode="null")
        checksum = crc32(fields, crc32(f'{kind}","time":"{time}'.encode(), context_checksum ^ seq))
        cells += (boot_key, seq, kind, time, context_key, fields.decode(), checksum)
    return cells


def _add_context(db: sqlite3.Connection, record: Record) -> tuple[int, int]:
    """Insert the record's context if it is new, and return its key and checksum."""
    fields = to_json({name: record[name] for name in CONTEXT})
    db.execute(
        "INSERT OR IGNORE INTO contexts (plot, pass_id, fields) VALUES (?, ?, ?)",
        (record["plot"], record["pass_id"], fields.decode()),
    )
    return db.execute("SELECT key FROM contexts WHERE fields = ?", (fields.decode(),)).fetchone()[0], crc32(fields)


class RowDecoder:
    """Decodes a corrupt row as None, and adds it to `corrupt_records`."""

    def __init__(self, db: sqlite3.Connection, version: int) -> None:
        self.columns = (
            """r.boot_key, r.seq, r.context_key, CAST(r.kind || '","time":"' || r.time AS BLOB), """
            f"CAST(r.fields AS BLOB), {'r.checksum' if version > 1 else 'NULL'}"
        )
        self.corrupt_records: set[tuple[str, str, int]] = set()
        """(device, boot, seq) of each."""
        self._db = db
        self._boots: dict[int, tuple[bytes, bytes]] = {}
        self._contexts: dict[int, tuple[bytes, int]] = {}
        self._backup_contexts: dict[int, tuple[bytes, int]] = {}

    def decode_line(self, row: RecordRow) -> bytes | None:
        """Return the record as JSON, by concatenating its stored JSON fragments without parsing them."""
        if line := self._build_verified_line(row, self._contexts.get(row[2]) or self._read_context(row[2])):
            return line
        backup = self._backup_contexts.get(row[2]) or self._read_backup_context(row[2])
        if line := self._build_verified_line(row, backup):
            return line
        with suppress(TypeError):  # The row's key may be corrupt.
            self.corrupt_records.add((*self.get_boot(row[0]), int(row[1])))
        return None

    def decode_record(self, row: RecordRow) -> Record | None:
        line = self.decode_line(row)
        return from_json(line) if line else None

    def get_boot(self, boot_key: int) -> tuple[str, str]:
        """Return (device, boot id)."""
        return self._db.execute("SELECT device, boot FROM boots WHERE key = ?", (boot_key,)).fetchone()

    def _build_verified_line(self, row: RecordRow, context: tuple[bytes, int]) -> bytes | None:
        boot_key, seq, _, kind_and_time, fields, checksum = row
        try:
            id_prefix, boot_fields = self._boots.get(boot_key) or self._read_boot(boot_key)
            line = _LINE_TEMPLATE % (id_prefix, seq, boot_fields, seq, kind_and_time, context[0], fields[1:])
            if checksum is None:  # Version 1 has no checksums, so only schema violations are detected.
                RECORD_ADAPTER.validate_json(line)
                return line
            return line if checksum == crc32(fields, crc32(kind_and_time, context[1] ^ seq)) else None
        except (ValidationError, TypeError):  # A corrupt cell can have any type.
            return None

    def _read_boot(self, key: int) -> tuple[bytes, bytes]:
        device, boot = self.get_boot(key)
        id_prefix = format_record_id(device, boot, 0).removesuffix(":0")
        self._boots[key] = id_prefix.encode(), to_json({"device": device, "boot": boot})[1:-1]
        return self._boots[key]

    def _read_context(self, key: int) -> tuple[bytes, int]:
        self._contexts[key] = self._fetch_context("WHERE key = ?", key)
        return self._contexts[key]

    def _read_backup_context(self, key: int) -> tuple[bytes, int]:
        """Read the copy in the unique index, so that one corrupt byte does not lose all records of a pass."""
        clause = "INDEXED BY sqlite_autoindex_contexts_1 WHERE fields > '' AND +key = ?"
        self._backup_contexts[key] = self._fetch_context(clause, key)
        return self._backup_contexts[key]

    def _fetch_context(self, where: str, key: int) -> tuple[bytes, int]:
        row = self._db.execute(f"SELECT CAST(fields AS BLOB) FROM contexts {where}", (key,)).fetchone()
        fields = (row and row[0]) or b""
        return fields[1:-1], crc32(fields)
