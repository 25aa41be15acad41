"""Lists a dataset's files, and resolves the image that a label file refers to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from berryscope.errors import BerryscopeError
from berryscope.pictures import IMAGE_SUFFIXES
from berryscope_training.datasets.load_warnings import LoadWarnings
from berryscope_training.datasets.split import parse_split_name

LICENSE_FILE = "LABELS-LICENCE.txt"
"""Lists the licenses of the labels in and below its directory, one per line. Unlike a JSON key, it survives editors."""
MASK_DIRECTORIES = {"SegmentationClass", "SegmentationObject"}
"""Pascal VOC keeps masks there, as images with the same names as the photos."""


def normalize_stem(stem: str) -> str:
    """Return a key that ignores the case and Unicode normalization that Windows or macOS may change."""
    return unicodedata.normalize("NFC", stem).casefold()


def normalize_uploaded_stem(stem: str) -> str:
    """Return a key that ignores Label Studio's changes: a prefix, underscores for spaces, dropped punctuation."""
    return re.sub(r"^([0-9a-f]{8}(-|__))+|[^-\w.]", "", normalize_stem(unquote(stem)).replace(" ", "_"))


def group_by_stem(files: Iterable[Path], key: Callable[[str], str]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file.stem)].append(file)
    return groups


class DatasetDirectory:
    """A dataset's root, listed once on first use. Hidden files, such as macOS's `._` files, are skipped."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.warnings = LoadWarnings()
        self._splits: dict[Path, str | None] = {}
        self._licenses: dict[Path, tuple[str, ...]] = {}

    @cached_property
    def _files(self) -> list[Path]:
        files, visited = [], set()
        for parent, children, names in os.walk(self.root, followlinks=True):
            directory = Path(parent)
            visited.add(directory.resolve())
            children[:] = [name for name in children if name[0] != "." and (directory / name).resolve() not in visited]
            files += [directory / name for name in names if name[0] != "."]
        return sorted(files, key=str)

    def list_files(self, suffixes: Collection[str]) -> list[Path]:
        return [file for file in self._files if file.suffix.lower() in suffixes]

    @cached_property
    def images(self) -> list[Path]:
        depth = len(self.root.parts)
        return [file for file in self.list_files(IMAGE_SUFFIXES) if MASK_DIRECTORIES.isdisjoint(file.parts[depth:])]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        return group_by_stem(self.images, normalize_stem)

    @cached_property
    def _by_uploaded_name(self) -> dict[str, list[Path]]:
        return group_by_stem(self.images, normalize_uploaded_stem)

    def has_image(self, label_file: Path) -> bool:
        return normalize_stem(label_file.stem) in self._by_name

    def infer_split(self, file: Path) -> str | None:
        """Return the split named by the directories between the root and `file`, if any."""
        if (parent := file.parent) not in self._splits:
            is_inside = parent.is_relative_to(self.root)
            self._splits[parent] = parse_split_name(parent.relative_to(self.root).parts) if is_inside else None
        return self._splits[parent]

    def read_licenses(self, directory: Path) -> tuple[str, ...]:
        """Return the lines of every `LICENSE_FILE` from the root down to `directory`."""
        if directory not in self._licenses:
            file = directory / LICENSE_FILE
            lines = file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else []
            inherited = self.read_licenses(directory.parent) if self.root in directory.parents else ()
            self._licenses[directory] = (*inherited, *filter(None, map(str.strip, lines)))
        return self._licenses[directory]

    def find_image(self, label_file: Path, *stated_names: str, subset: str | None = None) -> Path:
        """Resolve the first of `stated_names` that exists: at its path, else by stem, as images get moved."""
        stated = [PureWindowsPath(name) for name in stated_names]  # which reads both kinds of slash
        for name in stated:
            if name.suffix.lower() in IMAGE_SUFFIXES and (exact := label_file.parent / name.as_posix()).is_file():
                return Path(os.path.normpath(exact))
            if candidates := self._by_name.get(normalize_stem(name.stem)):
                return _choose_best_match(candidates, label_file, stated, subset)
        for name in stated:
            if candidates := self._by_uploaded_name.get(normalize_uploaded_stem(name.stem)):
                return _choose_best_match(candidates, label_file, stated, subset)
        raise BerryscopeError(
            f"{label_file}: its image {stated_names[-1]} is not in {self.root}; "
            "put the images there (some exports leave them out), or pass the directory that contains both"
        )


def _choose_best_match(
    candidates: list[Path], label_file: Path, stated: list[PureWindowsPath], subset: str | None
) -> Path:
    """Return the candidate whose path best matches the label file, names and subset. Raises on a tie."""
    if len(candidates) == 1:
        return candidates[0]
    hints = {*label_file.parent.parts, *(part for name in stated for part in name.parent.parts), subset}
    names = {normalize_stem(name.name) for name in stated}
    split = parse_split_name([subset or label_file.stem])

    def score_match(path: Path) -> tuple[bool, int, bool, bool]:
        in_split = split is not None and parse_split_name([path.parent.name]) == split
        shared_part_count = len(hints.intersection(path.parent.parts))
        return path.parent == label_file.parent, shared_part_count, in_split, normalize_stem(path.name) in names

    best, second, *_ = sorted(candidates, key=score_match, reverse=True)
    if score_match(second) == score_match(best):
        raise BerryscopeError(f"{label_file}: could mean {best} or {second}; rename or remove one of them")
    return best
