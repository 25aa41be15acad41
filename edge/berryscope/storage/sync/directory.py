"""The sync target for a removable drive or any other local directory."""

import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from berryscope.errors import BerryscopeError
from berryscope.storage.sync.target import SyncTarget
from berryscope.system.files import compute_sha256, fsync_path, write_atomically

MARKER_FILE = "berryscope-sync.json"
MOUNT_ROOTS = (Path("/media"), Path("/mnt"), Path("/run"), Path("/Volumes"))
FSTAB = Path("/etc/fstab")


def is_prepared(directory: Path) -> bool:
    return os.path.isfile(directory / MARKER_FILE)  # noqa: PTH113  (Path.is_file raises without read permission)


def prepare_directory(directory: Path) -> None:
    """Mark `directory` as a sync target, by writing a marker file with a random id."""
    if not directory.parent.is_dir() or _is_unmounted(directory):
        raise _build_not_mounted_error(directory)
    if not is_prepared(directory):
        marker = json.dumps({"format_version": 1, "id": secrets.token_hex(8)})
        write_atomically(directory / MARKER_FILE, marker.encode() + b"\n")


def _build_not_mounted_error(directory: Path) -> BerryscopeError:
    return BerryscopeError(f"{directory}: no stick is mounted there; plug it in and mount it, or check the path")


def _is_unmounted(directory: Path) -> bool:
    """Whether `directory` is under a mount point for removable drives, but on the system disk."""
    for ancestor in (directory.resolve(), *directory.resolve().parents):
        if ancestor in MOUNT_ROOTS:
            return True
        if os.path.ismount(ancestor):
            return False
        if ancestor in _read_fstab_mount_points():
            return True
    return False


def _read_fstab_mount_points() -> set[Path]:
    rows = [line.partition("#")[0].split() for line in FSTAB.read_text().splitlines()] if FSTAB.exists() else []
    return {Path(row[1].replace(r"\040", " ")) for row in rows if len(row) > 1}


class DirectoryTarget(SyncTarget):
    is_removable = True

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise BerryscopeError(
                f"{directory}: does not exist; mount the stick, or run `berryscope sync --prepare {directory}`"
            )
        self.directory = directory.resolve()
        self.label = str(directory)
        self._marker = self._read_marker()

    def _read_marker(self) -> bytes | None:
        with self._translate_errors(MARKER_FILE):
            return self.read_file(MARKER_FILE, 1000) if is_prepared(self.directory) else None

    @property
    def mount_point(self) -> str:
        return str(next(filter(os.path.ismount, (self.directory, *self.directory.parents))))

    def identify_drive(self, previous_mount_point: str | None) -> str:
        """Return the drive's id. An unmarked directory is prepared, unless its drive is unmounted."""
        if self._marker is None:
            if previous_mount_point and not os.path.ismount(previous_mount_point):
                raise BerryscopeError(
                    f"{self.label}: was on a stick at an earlier sync; mount the stick, "
                    f"or to sync to this directory run `berryscope sync --prepare {self.label}`"
                )
            prepare_directory(self.directory)
            self._marker = self._read_marker()
        return compute_sha256(self._marker or b"")[:16]

    def check_mounted(self) -> None:
        if not self.directory.is_dir() or self._read_marker() != self._marker:
            raise BerryscopeError(f"{self.label}: was removed; plug it in and run this again, which resumes the work")

    def remove_partial_files(self, directory: str) -> None:
        with self._translate_errors(directory):
            for partial_file in self._resolve_path(directory).rglob(".*.partial"):
                partial_file.unlink(missing_ok=True)

    def list_entries(self, directory: str) -> list[tuple[str, bool]]:
        with self._translate_errors(directory):
            path = self._resolve_path(directory)
            entries = os.scandir(path) if path.is_dir() else ()
            return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]

    def read_file(self, name: str, limit: int) -> bytes:
        with self._translate_errors(name):
            path = self._resolve_path(name)
            if not path.is_file():
                raise BerryscopeError(f"{self.label}/{name}: is missing, or not a regular file; check the stick")
            with path.open("rb") as file:
                if sys.platform == "linux":
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                return file.read(min(limit, path.stat().st_size) + 1)

    def put_file(self, name: str, content: bytes) -> None:
        # A removed drive's mount point is a directory on the system disk, so check before and after writing.
        self.check_mounted()
        with self._translate_errors(name):
            path = self._resolve_path(str(Path(name).parent)) / Path(name).name
            for parent in reversed(Path(name).parents[:-1]):
                if not (self.directory / parent).is_dir():
                    (self.directory / parent).mkdir(exist_ok=True)
                    fsync_path(self.directory / parent.parent)
            write_atomically(path, content)
        self.check_mounted()

    def close(self) -> None:
        """Every write is already flushed."""

    def _resolve_path(self, name: str) -> Path:
        path = self.directory / name
        if not Path(os.path.realpath(path)).is_relative_to(self.directory):
            raise BerryscopeError(f"{self.label}/{name}: is a link to a path outside the target; remove it")
        return path

    @contextmanager
    def _translate_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BerryscopeError(
                f"{self.label}/{name}: {error.strerror}; check that the stick is plugged in, writable and not full"
            ) from error
