"""Iteration over the image files that a command was passed."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from berryscope.errors import OUT_OF_MEMORY_MESSAGE, BerryscopeError
from berryscope.pictures import IMAGE_SUFFIXES, format_skip_warnings, list_files, read_picture
from berryscope.pictures.quality import assess_quality, require_usable

if TYPE_CHECKING:
    from berryscope import Detections, Detector


class ImageBatch:
    """Yields (path, BGR image) for each readable image, prefetching one. Other files are reported to the callbacks."""

    def __init__(
        self,
        paths: Sequence[Path],
        output_directory: Path | None,
        on_warning: Callable[[str], None],
        on_error: Callable[[str], None],
        track_progress: Callable[[Sequence[Path], str], Iterable[Path]],
    ) -> None:
        self.has_errors = False
        self._on_error, self._track_progress = on_error, track_progress
        self._output_directory, self._reserved_names = output_directory, set[str]()
        files = list_files(paths)
        selected = {file.path for file in files if file.kind in ("picture", "refused")} | set(paths)
        self.paths = [file.path for file in files if file.path in selected]
        for warning in format_skip_warnings(file for file in files if file.path not in selected):
            on_warning(warning)
        if not self.paths:
            raise BerryscopeError(
                f"{', '.join(map(str, paths))}: no images found; expected the extensions {', '.join(IMAGE_SUFFIXES)}"
            )
        if output_directory is not None:
            output_directory.mkdir(parents=True, exist_ok=True)
            self._root = os.path.commonpath([path.parent.resolve() for path in self.paths])
        self._reader = ThreadPoolExecutor(1, "read")
        self._prefetched = self._reader.submit(read_picture, self.paths[0])

    def __iter__(self) -> Iterator[tuple[Path, np.ndarray]]:
        for index, path in enumerate(self._track_progress(self.paths, "Images")):
            future = self._prefetched
            if index + 1 < len(self.paths):
                self._prefetched = self._reader.submit(read_picture, self.paths[index + 1])
            try:
                bgr = future.result()
            except BerryscopeError as error:
                self.report_error(str(error))
            except MemoryError:
                self.report_error(f"{path}: {OUT_OF_MEMORY_MESSAGE}")
            else:
                yield path, bgr
        self._reader.shutdown()

    def detect_berries(self, detector: Detector) -> Iterator[tuple[Path, np.ndarray, tuple[str, ...], Detections]]:
        """Yield (path, image, quality flags, detections). Images run two at a time; a single one uses all cores."""
        pending: deque[tuple[Path, np.ndarray, tuple[str, ...]]] = deque()

        def iter_usable_images() -> Iterator[np.ndarray]:
            for path, bgr in self:
                try:
                    require_usable(quality_flags := assess_quality(bgr))
                except BerryscopeError as error:
                    self.report_error(f"{path}: {error}")
                else:
                    pending.append((path, bgr, quality_flags))
                    yield bgr

        images = iter_usable_images()
        for detections in detector.detect_all(images) if self.paths[1:] else map(detector.detect, images):
            yield *pending.popleft(), detections

    def report_error(self, message: str) -> None:
        self._on_error(message)
        self.has_errors = True

    def reserve_output_path(self, path: Path, suffix: str, infix: Literal["overlay", "enhanced"] = "overlay") -> Path:
        """Return a unique output path in the same subdirectory as `path`. `infix` prevents overwriting an input."""
        assert self._output_directory is not None
        name = str(path.parent.resolve().relative_to(self._root) / path.stem)
        while name.casefold() in self._reserved_names:
            name += path.suffix or "_"
        self._reserved_names.add(name.casefold())
        return self._output_directory / f"{name}.{infix}{suffix}"
