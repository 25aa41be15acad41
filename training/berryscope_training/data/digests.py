"""Digests by which a model records its training images."""

import hashlib
from pathlib import Path


def compute_image_digest(path: Path) -> str:
    """Return the first 12 hex digits of the file's SHA-256, as stored in `ModelSpec.trained_on`."""
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]
