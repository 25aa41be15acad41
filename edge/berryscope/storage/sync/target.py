"""The interface of a location that batches are sent to and collected from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from berryscope.errors import BerryscopeError

_MAX_DEPTH = 3
_GROUP_SIZE = 32
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class SyncTarget(ABC):
    """Names are relative paths with `/` separators. All errors are raised as `BerryscopeError`."""

    label: str
    """The URL without its password."""
    is_removable: bool
    max_workers = 4
    """Image transfers are I/O-bound, so several run concurrently."""

    @abstractmethod
    def list_entries(self, directory: str) -> list[tuple[str, bool]]:
        """Return (name, is_directory) for each entry. A missing directory is empty."""

    @abstractmethod
    def read_file(self, name: str, limit: int) -> bytes:
        """Read at most `limit` + 1 bytes, bypassing caches."""

    @abstractmethod
    def put_file(self, name: str, content: bytes) -> None:
        """Write a file atomically."""

    @abstractmethod
    def close(self) -> None: ...

    def write_verified(self, name: str, content: bytes) -> None:
        self.put_file(name, content)
        if self.read_file(name, len(content)) != content:
            raise BerryscopeError(f"{self.label}: read-back verification of {name} failed; replace the medium")

    def map_in_groups(
        self, function: Callable[[_Item], _Result], items: Sequence[_Item]
    ) -> Iterator[list[tuple[_Item, _Result]]]:
        """Apply `function` in a thread pool, and yield (item, result) pairs in groups sized for one commit."""
        with ThreadPoolExecutor(self.max_workers) as pool:
            for start in range(0, len(items), _GROUP_SIZE):
                group = items[start : start + _GROUP_SIZE]
                yield list(zip(group, pool.map(function, group), strict=True))

    def list_files(self, directory: str) -> list[str]:
        """List files recursively, without hidden and system files such as partial writes."""
        paths = []
        for name, is_directory in sorted(self.list_entries(directory)):
            if not name.startswith(".") and name.lower() not in ("thumbs.db", "desktop.ini"):
                path = f"{directory}/{name}"
                paths += self.list_files(path) if is_directory and path.count("/") < _MAX_DEPTH else [path]
        return paths
