"""The database schema, and its migrations. Version 3 has the tables of version 2, and new record kinds and fields."""

import sqlite3
from collections.abc import Mapping
from typing import Any

from berryscope.storage.log.passes import migrate_version_1_rows

VERSION = 3
APPLICATION_ID = 0x42455259  # "BERY"

_TABLES = {
    "state": "(name TEXT PRIMARY KEY, value) WITHOUT ROWID",
    "boots": """(
        key INTEGER PRIMARY KEY, device TEXT NOT NULL, boot TEXT NOT NULL, own INTEGER NOT NULL,
        last_seq INTEGER NOT NULL DEFAULT 0, UNIQUE (device, boot)
    )""",
    "contexts": "(key INTEGER PRIMARY KEY, plot TEXT, pass_id TEXT, fields TEXT NOT NULL UNIQUE)",
    "records": """(
        boot_key INTEGER NOT NULL, seq INTEGER NOT NULL, kind TEXT NOT NULL, time TEXT NOT NULL,
        context_key INTEGER NOT NULL, fields TEXT NOT NULL, checksum INTEGER, PRIMARY KEY (boot_key, seq)
    ) WITHOUT ROWID""",
    "files": "(digest TEXT PRIMARY KEY, id TEXT NOT NULL, model TEXT, rank INTEGER NOT NULL) WITHOUT ROWID",
    "batches": """(
        key INTEGER PRIMARY KEY, boot_key INTEGER NOT NULL, first_seq INTEGER NOT NULL, last_seq INTEGER NOT NULL,
        safe INTEGER NOT NULL DEFAULT 0, dropped INTEGER NOT NULL DEFAULT 0, rescued_from TEXT,
        UNIQUE (boot_key, first_seq, last_seq)
    )""",
    "pictures": """(
        key INTEGER PRIMARY KEY, device TEXT NOT NULL, sha256 TEXT NOT NULL UNIQUE, bytes INTEGER NOT NULL,
        own INTEGER NOT NULL, safe INTEGER NOT NULL DEFAULT 0, dropped INTEGER NOT NULL DEFAULT 0,
        suffix TEXT NOT NULL DEFAULT '.jpg'
    )""",
    "sent": """(
        target TEXT NOT NULL, name TEXT NOT NULL, batch_key INTEGER, picture_key INTEGER, PRIMARY KEY (name, target)
    ) WITHOUT ROWID""",
    "collected": "(name TEXT PRIMARY KEY) WITHOUT ROWID",
}

NEW_DATABASE = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
{"".join(f"CREATE TABLE {name} {columns};" for name, columns in _TABLES.items())}
CREATE INDEX contexts_by_pass ON contexts (pass_id);
CREATE INDEX events ON records (kind, context_key) WHERE kind != 'frame';
INSERT INTO state VALUES ('log_id', lower(hex(randomblob(8))));
COMMIT;
"""
_FROM_VERSION_1 = (
    "ALTER TABLE records ADD COLUMN checksum INTEGER",
    "ALTER TABLE batches ADD COLUMN rescued_from TEXT",
    "ALTER TABLE pictures ADD COLUMN suffix TEXT NOT NULL DEFAULT '.jpg'",
    f"CREATE TABLE files {_TABLES['files']}",
    "DROP TABLE retakes",
    "DROP INDEX contexts_by_plot",
)


def upgrade_schema(db: sqlite3.Connection) -> None:
    """Migrate in one transaction that rewrites no record: instant at any size, and atomic if killed."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        if db.execute("PRAGMA user_version").fetchone()[0] == 1:  # Another process may have been first.
            for statement in _FROM_VERSION_1:
                db.execute(statement)
            set_state(db, migrate_version_1_rows(db))
        db.execute(f"PRAGMA user_version = {VERSION}")


def set_state(db: sqlite3.Connection, rows: Mapping[str, Any]) -> None:
    """A value of None deletes its row."""
    for name, value in rows.items():
        if value is None:
            db.execute("DELETE FROM state WHERE name = ?", (name,))
        else:
            db.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (name, value))


def shadow_sync_tables(db: sqlite3.Connection) -> None:
    """Shadow the tables that `sync` writes with in-memory copies, so that it works on a read-only log.

    A corrupt table starts empty, which only makes `sync` send more than necessary.
    """
    db.execute("PRAGMA temp_store = MEMORY")
    for table in ("state", "batches", "pictures", "sent"):
        columns = ", ".join(row[1] for row in db.execute(f"PRAGMA main.table_info({table})"))
        db.execute(f"CREATE TEMP TABLE {table} {_TABLES[table]}")
        try:
            db.execute(f"INSERT INTO temp.{table} ({columns}) SELECT {columns} FROM main.{table}")
        except sqlite3.DatabaseError:
            continue
