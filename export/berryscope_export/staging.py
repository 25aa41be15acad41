"""Replaces a bundle directory atomically."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from berryscope.bundles.bundle import MANIFEST_FILE, Bundle
from berryscope.errors import BerryscopeError
from berryscope.system import paths
from berryscope.system.files import fsync_path


@contextmanager
def stage_directory(target: Path) -> Iterator[Path]:
    """Yield a hidden sibling of the directory `target`, which replaces it only if the block raises no exception."""
    target = target.resolve()
    require_replaceable(target)
    staging, backup = (target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.{end}") for end in ("partial", "old"))
    staging.mkdir(parents=True)
    try:
        yield staging
        if target.exists():
            target.rename(backup)
        staging.rename(target)
        fsync_path(target.parent)
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)
        for directory in (staging, backup):
            shutil.rmtree(directory, ignore_errors=True)


def require_replaceable(target: Path) -> None:
    """Raise if `target` is an installed model, is a file, or contains anything but a bundle."""
    if target.is_relative_to((paths.get_home_directory() / "models").resolve()):
        raise BerryscopeError(f"{target}: is among the installed models; export elsewhere, then run `model install`")
    if target.is_file():
        raise BerryscopeError(f"{target}: is a file; --out must be a directory")
    bundle_files = {MANIFEST_FILE, *Bundle.open(target).manifest.files} if (target / MANIFEST_FILE).exists() else set()
    for path in target.rglob("*"):
        if not path.is_dir() and path.relative_to(target).as_posix() not in bundle_files:
            raise BerryscopeError(f"{target}: contains {path.name}, which is not part of a bundle; change --out")
