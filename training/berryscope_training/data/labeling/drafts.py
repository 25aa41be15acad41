"""Draft labels: a model's detections as LabelMe files, for a person to correct."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.inference.model import Model
from berryscope.pictures import encode_jpeg
from berryscope.segment import Segmenter
from berryscope.system.files import write_atomically
from berryscope_training.data.footage import FrameCandidate
from berryscope_training.data.labeling.writers import write_labelme
from berryscope_training.datasets.directory import LICENSE_FILE

_RANKED_NAME = re.compile(r"\d{4,}-(.+-h[0-9a-f]{7})")
_LABELING_TOOL_SUFFIXES = (".jpg", ".jpeg", ".png")


class DraftWriter:
    """Every draft records the model's license, which weights trained on it inherit."""

    def __init__(self, model: Model) -> None:
        self._model, self._licensed_directories, self.draft_count = model, set[Path](), 0
        license_name = model.spec.licence
        self.license = None if license_name == ModelSpec.model_fields["licence"].default else license_name

    def write(self, file: Path, image_path: Path, image: np.ndarray) -> None:
        if isinstance(self._model, Segmenter):
            segmentation = self._model.segment(image)
            detections, masks = segmentation.berries, segmentation.masks
        else:
            detections, masks = self._model.detect(image), None
        self._write_license_file(file.parent)
        label = str(self._model.provenance["model"])
        write_labelme(file, image_path, image.shape[1::-1], detections, masks, label, self.license)
        self.draft_count += 1

    def _write_license_file(self, directory: Path) -> None:
        """Also record the license in `LICENSE_FILE`, since some editors drop unknown keys."""
        if self.license and directory not in self._licensed_directories:
            self._licensed_directories.add(directory)
            file, line = directory / LICENSE_FILE, " ".join(self.license.split())
            lines = file.read_text(encoding="utf-8-sig").splitlines() if file.exists() else []
            if line not in lines:
                write_atomically(file, "\n".join([*lines, line, ""]).encode())


def list_drafted_frames(directory: Path) -> dict[str, Path]:
    """Return the image files in `directory` that have a draft, by `FrameCandidate.name`."""
    image_paths = (file for file in sorted(directory.glob("*-h*.*")) if file.suffix in _LABELING_TOOL_SUFFIXES)
    return {
        match[1]: file
        for file in image_paths
        if (match := _RANKED_NAME.fullmatch(file.stem)) and file.with_suffix(".json").exists()
    }


def save_ranked_frames(candidates: Iterable[FrameCandidate], directory: Path) -> Iterator[tuple[Path, np.ndarray]]:
    """Save each frame and yield (file, image). Labeling tools sort by name, so names start with a running rank."""
    last_rank = max((int(file.name.partition("-")[0]) for file in list_drafted_frames(directory).values()), default=0)
    for rank, candidate in enumerate(candidates, last_rank + 1):
        image, suffix = candidate.image, candidate.origin.suffix.lower()
        if candidate.jpeg is None and suffix in _LABELING_TOOL_SUFFIXES:
            content = candidate.origin.read_bytes()
        else:
            content, suffix = candidate.jpeg or encode_jpeg(image, 95), ".jpg"
        write_atomically(file := directory / f"{rank:04}-{candidate.name}{suffix}", content)
        yield file, image
