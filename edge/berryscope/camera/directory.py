"""A watched directory, into which another program or a tethered camera saves images."""

import logging
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from berryscope.camera.frames import Shot, ShotGenerator
from berryscope.errors import BerryscopeError
from berryscope.pictures import FileInfo, classify_file, format_skip_warnings, list_files, read_picture, read_tags

_POLL_S = 0.2
_IDLE_TO_SCAN_RATIO = 20  # limits the scanning of a large directory to 5% of the time


class _WatchedFile(NamedTuple):
    modified_ns: int
    fingerprint: str
    info: FileInfo


class DirectoryWatcher:
    """Yields each image once, oldest first, when it has stopped changing. An unusable file yields a gap reason."""

    def __init__(self, directory: Path, timeout_s: float, skip: Iterable[str]) -> None:
        self._directory, self._timeout_s = directory, timeout_s
        self._processed = set(skip)
        self._warned: set[Path] = set()
        self._classified: dict[Path, _WatchedFile] = {}

    def iter_shots(self, stop: threading.Event) -> ShotGenerator:
        unchanged_since: dict[str, float] = {}
        while not stop.is_set():
            started = time.monotonic()
            pending = self._scan_directory()
            interval_s = max(_POLL_S, _IDLE_TO_SCAN_RATIO * (time.monotonic() - started))
            unchanged_since = {file.fingerprint: unchanged_since.get(file.fingerprint, started) for file in pending}
            for _, fingerprint, info in pending:
                if (age_s := started - unchanged_since[fingerprint]) == 0:
                    continue
                item: Shot | str
                try:
                    item = _read_file(info, fingerprint)
                except BerryscopeError as error:
                    if age_s < self._timeout_s:  # its writer may only have paused, or a raw file's JPEG may follow
                        continue
                    item = str(error)
                if self._fingerprint_file(info.path)[1] == fingerprint:  # if modified meanwhile, it is read again
                    self._processed.add(fingerprint)
                    yield item
            stop.wait(interval_s)

    def _scan_directory(self) -> list[_WatchedFile]:
        """Return the unprocessed files, oldest first. Only new and changed files are opened."""
        if not self._directory.is_dir():
            raise BerryscopeError("the directory no longer exists; mount or create it again")
        previous, self._classified = self._classified, {}

        def classify_cached(path: Path) -> FileInfo:
            modified_ns, fingerprint = self._fingerprint_file(path)
            if (watched := previous.get(path)) is None or watched.fingerprint != fingerprint:
                info = FileInfo(path, "picture") if fingerprint in self._processed else classify_file(path)
                watched = _WatchedFile(modified_ns, fingerprint, info)
            self._classified[path] = watched
            return watched.info

        infos = list_files([self._directory], classify_cached)
        self._warn_skipped([info for info in infos if info.kind == "other" and not info.path.name.startswith(".")])
        watched = (
            _WatchedFile(*(self._classified.get(info.path) or self._fingerprint_file(info.path))[:2], info)
            for info in infos
            if info.kind != "other"
        )
        return sorted(file for file in watched if file.fingerprint and file.fingerprint not in self._processed)

    def _warn_skipped(self, skipped: list[FileInfo]) -> None:
        for warning in format_skip_warnings(info for info in skipped if info.path not in self._warned):
            logging.getLogger(__name__).warning(warning)
        self._warned = {info.path for info in skipped}

    def _fingerprint_file(self, path: Path) -> tuple[int, str]:
        """Return (mtime in ns, fingerprint), or (0, "") if `path` no longer exists."""
        try:
            stat = path.stat()
        except OSError:
            return 0, ""
        return stat.st_mtime_ns, f"{path.relative_to(self._directory)}:{stat.st_size}:{stat.st_mtime_ns}"


def read_still(path: Path, fingerprint: str | None = None, seconds: float | None = None) -> Shot:
    image, taken = read_picture(path), read_tags(path).taken
    return Shot(image, seconds, path, fingerprint, captured_at=taken.timestamp() if taken else None)


def _read_file(info: FileInfo, fingerprint: str) -> Shot:
    if info.kind == "refused":
        raise BerryscopeError(f"{info.path}: {info.reason}")
    return read_still(info.path, fingerprint)
