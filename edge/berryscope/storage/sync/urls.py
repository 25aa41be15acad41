"""Opens the sync target for a URL."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import url2pathname

from berryscope.errors import BerryscopeError
from berryscope.storage.sync.directory import DirectoryTarget
from berryscope.storage.sync.target import SyncTarget


def parse_local_directory(url: str) -> Path | None:
    """Return the URL's local path, or None for a network URL. As in fsspec, `file://name` is a relative path."""
    path = re.sub(r"(?i)^file:(//localhost(?=/)|//)?", "", url)
    if not path.strip():
        raise BerryscopeError("the sync URL is empty; pass a directory, s3://BUCKET/PATH or sftp://HOST/PATH")
    if "://" in path:
        return None
    return Path(path if path == url else url2pathname(path)).expanduser()


@contextmanager
def open_target(url: str) -> Iterator[SyncTarget]:
    target: SyncTarget
    if directory := parse_local_directory(url):
        target = DirectoryTarget(directory)
    elif url.lower().startswith(("sftp://", "ssh://")):
        from berryscope.storage.sync.sftp import SftpTarget

        target = SftpTarget(url)
    else:
        from berryscope.storage.sync.network import FsspecTarget

        target = FsspecTarget(url)
    try:
        yield target
    finally:
        target.close()
