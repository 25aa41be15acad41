"""Terminal output for commands that process many files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from berryscope.apps.cli.console import create_progress_bar, print_error, print_note

if TYPE_CHECKING:
    from berryscope.importing.image_batch import ImageBatch


def track_progress(items: Sequence[Any], title: str) -> Iterator[Any]:
    with create_progress_bar() as progress:
        yield from progress.track(items, description=title)


def open_image_batch(paths: Sequence[Path], output_directory: Path | None = None) -> ImageBatch:
    """Return a batch that shows its progress, warnings and errors on stderr."""
    from berryscope.importing.image_batch import ImageBatch

    return ImageBatch(paths, output_directory, print_note, print_error, track_progress)
