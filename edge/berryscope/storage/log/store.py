"""The log directory and its SQLite database."""

import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from berryscope.errors import BerryscopeError
from berryscope.storage.log import schema
from berryscope.storage.log.records import Record
from berryscope.storage.log.rows import RowDecoder, to_cells
from berryscope.system.files import write_atomically
from berryscope.system.locks import create_file_lock

DATABASE_FILE = "log.sqlite"
IMAGE_DIRECTORY = "pictures"

_BUSY_TIMEOUT_S, _UPGRADE_TIMEOUT_S = 30, 5
_CELLS_PER_ROW, _ROWS_PER_STATEMENT = 7, 1000
_MAX_JOURNAL_BYTES = 8 << 20


class CorruptLogError(BerryscopeError):
    pass


class LogNotFoundError(BerryscopeError):
    def __init__(self, directory: Path) -> None:
        super().__init__(
            f"{directory}: holds no field log; set --log to the directory "
            "that `berryscope run`, `import` or `collect` wrote to"
        )


def is_corruption_error(error: BaseException) -> bool:
    """`sqlite3` raises CORRUPT and NOTADB as the bare `DatabaseError`, and all other errors as subclasses."""
    return type(error) is sqlite3.DatabaseError or isinstance(error, CorruptLogError)


def get_image_path(directory: Path, digest: str, suffix: str = ".jpg") -> Path:
    return directory / IMAGE_DIRECTORY / digest[:2] / f"{digest}{suffix}"


class Store:
    """One SQLite connection, for one thread.

    `write` migrates an older log, `create` creates a missing one, and `salvage` also opens a truncated file. Reading
    changes nothing, and works on a read-only or full disk.
    """

    def __init__(self, directory: Path, create: bool = False, write: bool = False, salvage: bool = False) -> None:
        self.directory = directory
        self.path = directory / DATABASE_FILE
        self._salvage = salvage
        if not self.path.exists():
            if not create:
                raise LogNotFoundError(directory)
            self._create_database()
        try:
            self._connect("mode=ro" if salvage else "mode=rw", upgrade=create or write)
        except sqlite3.OperationalError as error:
            if create or write or "locked" in str(error):
                raise
            self._connect_read_only()

    def _connect(self, options: str, upgrade: bool = False, exclusive: bool = False) -> None:
        uri = f"{self.path.resolve().as_uri()}?{options}"
        self.db = sqlite3.connect(uri, uri=True, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
        self.db.text_factory = lambda text: text.decode(errors="replace")  # A bad byte must not end a whole query.
        try:
            if exclusive:
                self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if self._salvage:  # Without this, SQLite refuses a file that is shorter than its header says.
                self.db.execute("PRAGMA writable_schema = ON")
            version = self._read_version()
            self.db.execute("PRAGMA synchronous = FULL")
            self.db.execute("PRAGMA secure_delete = OFF")  # or deleting records would itself need free space
            self.db.execute(f"PRAGMA journal_size_limit = {_MAX_JOURNAL_BYTES}")
            if upgrade and version < schema.VERSION:
                self._upgrade_schema()
                version = schema.VERSION
        except BaseException:
            self.db.close()
            raise
        self.version, self.decoder = version, RowDecoder(self.db, version)

    def _upgrade_schema(self) -> None:
        """Migrate once no version 1 daemon is running, as it could not write afterwards. Only it takes this lock."""
        try:
            with create_file_lock(self.directory / "daemon.lock").acquire(timeout=_UPGRADE_TIMEOUT_S):
                schema.upgrade_schema(self.db)
        except Timeout as error:
            raise BerryscopeError(
                f"{self.directory}: a daemon of an earlier release is still writing to this log; restart it"
            ) from error

    def _connect_read_only(self) -> None:
        """Connect without creating the `-shm` WAL index, which SQLite otherwise writes even for a reader."""
        wal_file = self.directory / f"{DATABASE_FILE}-wal"
        if wal_file.exists() and wal_file.stat().st_size:
            self._connect("mode=ro&vfs=unix-none", exclusive=True)
        else:
            self._connect("mode=ro&immutable=1")

    def _create_database(self) -> None:
        """Create the database atomically, so that neither a power cut nor another process leaves a partial schema."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with create_file_lock(self.directory / "create.lock"):
            if self.path.exists():
                return
            partial = self.directory / f".{secrets.token_hex(4)}.partial"
            try:
                with closing(sqlite3.connect(partial, isolation_level=None)) as db:
                    db.executescript(schema.NEW_DATABASE)
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                content = partial.read_bytes()
            finally:
                for temporary in self.directory.glob(f"{partial.name}*"):
                    temporary.unlink()
            for wal_file in self.directory.glob(f"{DATABASE_FILE}-*"):  # of a database that was deleted
                wal_file.unlink()
            write_atomically(self.path, content)

    def _read_version(self) -> int:
        if self.fetch_value("PRAGMA application_id") != schema.APPLICATION_ID:
            raise CorruptLogError(f"{self.path}: is empty or not a field log; restore it, or collect it again")
        if (version := self.fetch_value("PRAGMA user_version")) > schema.VERSION:
            raise BerryscopeError(
                f"{self.path}: has format version {version}, and this release reads up to {schema.VERSION}; "
                "upgrade Berryscope"
            )
        return version

    def close(self) -> None:
        self.db.close()

    def resolve_output_path(self, path: Path) -> Path:
        """Resolve an export's `path`, and reject the database itself or anything but a regular file."""
        resolved = path.resolve()
        if resolved == self.path.resolve() or (path.exists() and not path.is_file()):
            raise BerryscopeError(f"{path}: is the log itself, or not a regular file; name a file to write")
        return resolved

    def fetch_value(self, query: str, *parameters: Any) -> Any:
        row = self.db.execute(query, parameters).fetchone()
        return row[0] if row else None

    def fetch_rows(self, query: str, *parameters: Any) -> list[Any]:
        return self.db.execute(query, parameters).fetchall()

    def get_state(self, name: str) -> Any:
        return self.fetch_value("SELECT value FROM state WHERE name = ?", name)

    def list_state_names(self, prefix: str) -> list[str]:
        """Return the `state` keys that start with `prefix`, without the prefix."""
        names = self.fetch_rows("SELECT name FROM state WHERE name GLOB ?", f"{prefix}*")
        return [name.removeprefix(prefix) for (name,) in names]

    def set_state(self, name: str, value: Any) -> None:
        schema.set_state(self.db, {name: value})

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[None]:
        self.db.execute("BEGIN IMMEDIATE" if write and not self._salvage else "BEGIN")
        with self.db:
            yield

    def register_boot(self, device: str, boot: str, own: bool) -> int:
        self.db.execute("INSERT OR IGNORE INTO boots (device, boot, own) VALUES (?, ?, ?)", (device, boot, own))
        return self.fetch_value("SELECT key FROM boots WHERE device = ? AND boot = ?", device, boot)

    def insert_records(self, boot_key: int, records: Sequence[Record]) -> int:
        """Insert validated records of one boot, in ascending seq, inside a transaction. Return how many were new."""
        cells, added, step = to_cells(self.db, boot_key, records), 0, _CELLS_PER_ROW * _ROWS_PER_STATEMENT
        # Insert many rows per statement, because this thread must reacquire the GIL after each.
        for start in range(0, len(cells), step):
            chunk = cells[start : start + step]
            placeholders = ",".join(["(?,?,?,?,?,?,?)"] * (len(chunk) // _CELLS_PER_ROW))
            added += self.db.execute(f"INSERT OR IGNORE INTO records VALUES {placeholders}", chunk).rowcount
        for record in records:
            if "digests" in record and record["kind"] in ("still", "pass_end") and record["counts"]:
                self._register_counted_files(record)
        if records:
            last = records[-1]["seq"]
            self.db.execute("UPDATE boots SET last_seq = max(last_seq, ?) WHERE key = ?", (last, boot_key))
        return added

    def _register_counted_files(self, result: Record) -> None:
        values = (result["pass_id"] or result["id"], result["model"], result.get("rank", 0))
        self.db.executemany(
            "INSERT INTO files VALUES (?, ?, ?, ?) ON CONFLICT (digest) DO UPDATE "
            "SET id = excluded.id, model = excluded.model, rank = excluded.rank WHERE excluded.rank >= rank",
            [(digest, *values) for digest in result["digests"]],
        )

    def get_image_path(self, digest: str, suffix: str = ".jpg") -> Path:
        return get_image_path(self.directory, digest, suffix)

    def register_image(self, device: str, path: Path, own: bool) -> None:
        """Add an image whose file is already at its `get_image_path` to the `pictures` table."""
        self.db.execute(
            "INSERT INTO pictures (device, sha256, suffix, bytes, own) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (sha256) DO UPDATE SET dropped = 0",
            (device, path.stem, path.suffix, path.stat().st_size, own),
        )


@contextmanager
def open_store(directory: Path, create: bool = False, write: bool = False, salvage: bool = False) -> Iterator[Store]:
    """Open a `Store`, and translate SQLite errors into `BerryscopeError`s with a remedy."""
    try:
        with closing(Store(directory, create, write, salvage)) as store:
            yield store
    except sqlite3.DatabaseError as error:
        if is_corruption_error(error):
            raise CorruptLogError(
                f"{directory / DATABASE_FILE}: is damaged ({error}); `berryscope sync` sends what can still be read, "
                "and `berryscope collect` makes a new log of that"
            ) from error
        if isinstance(error, sqlite3.OperationalError):
            raise BerryscopeError(
                f"{directory / DATABASE_FILE}: {error}; check the disk's free space and the directory's permissions"
            ) from error
        raise
