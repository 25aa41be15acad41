"""Cache entries: one JSON line with build metadata and the content's SHA-256, followed by the content."""

import json
from pathlib import Path

from berryscope.system.files import compute_sha256, write_atomically


def write_entry(path: Path, content: bytes, **metadata: str) -> None:
    write_atomically(path, json.dumps({**metadata, "sha256": compute_sha256(content)}).encode() + b"\n" + content)


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata passed to `write_entry`, or {} if `path` is missing or unreadable."""
    try:
        with path.open("rb") as file:
            return dict(json.loads(file.readline()))
    except (OSError, ValueError, TypeError):
        return {}


def read_entry(path: Path) -> bytes | None:
    """Return the content, or None if `path` is missing or fails its checksum."""
    if not (metadata := read_metadata(path)):
        return None
    content = path.read_bytes().partition(b"\n")[2]
    return content if compute_sha256(content) == metadata.get("sha256") else None
