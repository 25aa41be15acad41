"""Inter-process file locks."""

from pathlib import Path

from filelock import BaseFileLock, FileLock


def create_file_lock(path: Path) -> BaseFileLock:
    """Create a lock that any thread may release.

    Its file is group-writable, or one `sudo berryscope` would lock the service's user out permanently.
    """
    return FileLock(path, mode=0o664, thread_local=False)
