"""YOLO labels: one text file per image, with a data.yaml or a class list; or Ultralytics' NDJSON."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.pictures import IMAGE_SUFFIXES
from berryscope_training.datasets import shapes
from berryscope_training.datasets.directory import (
    LICENSE_FILE,
    DatasetDirectory,
    group_by_stem,
    normalize_stem,
    normalize_uploaded_stem,
)
from berryscope_training.datasets.sample import RawAnnotation, parse_licenses, translate_parse_errors
from berryscope_training.datasets.shapes import Shape
from berryscope_training.datasets.split import parse_split_name

CLASS_LISTS = ("classes.txt", "obj.names", "_darknet.labels")
_NON_SUBSET_KEYS = ("path", "names", "download", "licence")
_POSE_SAMPLE_FILES = 20
_COORDINATE_TOLERANCE = 0.5
"""How far a normalized coordinate may lie outside [0, 1]. Beyond that, the file is in pixels."""


@dataclass(frozen=True)
class _YoloConfig:
    names: Mapping[int, str]
    has_keypoints: bool = False
    licenses: tuple[str, ...] = ()
    pose_lengths: frozenset[int] = frozenset()
    """Rows of these lengths are pose labels, although no `kpt_shape` says so."""


def read_yaml(path: Path, directory: DatasetDirectory) -> Iterator[RawAnnotation]:
    import yaml

    with translate_parse_errors(path, "YOLO data.yaml"):
        try:
            document = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if not isinstance(document, dict):
            raise ValueError("it has no train, val or names")
        fields = {str(key).lower(): value for key, value in document.items()}
        config = _YoloConfig(_parse_class_names(fields["names"]), "kpt_shape" in fields, parse_licenses(fields))
    subsets = list(_iter_subsets(path, fields, directory))
    if not any(resolved for _, _, resolved in subsets):
        subset, stated, _ = subsets[0] if subsets else ("train", "", None)
        raise BerryscopeError(f"{path}: its {subset} directory {stated} does not exist; correct `path` or `{subset}`")
    reader = _LabelFileReader(directory, config)
    for subset, stated, resolved in subsets:
        split = parse_split_name([subset])
        image_paths = resolved if isinstance(resolved, list) else _list_images(resolved, directory) if resolved else []
        if not image_paths:
            if split != "test":  # Roboflow lists a test directory whether or not there is one
                directory.warnings.add("listed {split is|splits are} missing or empty", f"{subset} at {stated}")
            continue
        if not split and subset != "default":
            directory.warnings.add("{image|images} of other subsets {is|are} taken as train", subset, len(image_paths))
        yield from reader.read(
            image_paths, [split] * len(image_paths), resolved if isinstance(resolved, Path) else path
        )
    reader.warn_unused_files()


def read_directory(
    directory: DatasetDirectory, class_list: Path, labeled_only: bool = False
) -> Iterator[RawAnnotation]:
    """Read a dataset without a data.yaml. `labeled_only` skips the images that have no label file."""
    with translate_parse_errors(class_list, "list of classes"):
        names = dict(enumerate(line.strip() for line in _read_text(class_list).strip().splitlines()))
    reader = _LabelFileReader(directory, _YoloConfig(names))
    image_paths = [path for path in directory.images if not labeled_only or reader.find_label_file(path)]
    listed = _read_split_lists(directory, class_list.parent)
    splits = [listed.get(path) or directory.infer_split(path) for path in image_paths]
    yield from reader.read(image_paths, splits, directory.root)
    reader.warn_unused_files()


def read_ndjson(path: Path, directory: DatasetDirectory) -> Iterator[RawAnnotation]:
    """The first line describes the set, and each other line an image. Images are never downloaded."""
    with translate_parse_errors(path, "Ultralytics NDJSON"):
        header, *images = (json.loads(line) for line in _read_text(path).splitlines() if line.strip())
        config = _YoloConfig(_parse_class_names(header["class_names"]), header.get("task") == "pose")
        for image in images:
            rows: list[list[float]] = next(iter((image.get("annotations") or {}).values()), [])
            parsed_shapes = [_parse_row(row, config, path, directory) for row in rows]
            image_path = directory.find_image(path, image["file"], subset=image.get("split"))
            size = int(image.get("width") or 0), int(image.get("height") or 0)
            split = parse_split_name([image.get("split") or ""])
            yield RawAnnotation(image_path, path, parsed_shapes, split, size, True, class_names=config.names)


def _parse_class_names(listed: object) -> dict[int, str]:
    if not isinstance(listed, dict | list):
        raise ValueError("names should be a list, such as [immature, mature]")
    return {int(key): str(name) for key, name in (listed.items() if isinstance(listed, dict) else enumerate(listed))}


def _iter_subsets(
    yaml_path: Path, fields: Mapping[str, Any], directory: DatasetDirectory
) -> Iterator[tuple[str, str, Path | list[Path] | None]]:
    """Yield (subset name, stated path, resolved path, images of an inline list, or None).

    CVAT writes a list file for any subset name.
    """
    parent, root = yaml_path.parent, str(fields.get("path") or "")
    for subset, value in fields.items():
        inline_images = []
        for stated in value if isinstance(value, list) else [value]:
            if subset in _NON_SUBSET_KEYS or not stated or not isinstance(stated, str):
                continue
            # `path` often names another machine's directory, and Roboflow writes `../train` for `train`.
            location = stated.replace("\\", "/")
            options = (parent / root / location, parent / location.removeprefix("../"), parent / location)
            existing = next(filter(os.path.exists, options), None)
            if parse_split_name([subset]) and Path(location).suffix.lower() in IMAGE_SUFFIXES:
                name = str(existing.absolute()) if existing else location
                inline_images.append(directory.find_image(yaml_path, name, subset=subset))
            elif parse_split_name([subset]) or (existing and existing.suffix == ".txt"):
                yield subset, stated, existing and existing.resolve()
        if inline_images:
            yield subset, "", inline_images


def _list_images(location: Path, directory: DatasetDirectory) -> list[Path]:
    """List the images in a directory, or those named by a list file."""
    if location.is_dir():
        return DatasetDirectory(location).images
    search_directory = directory if location.is_relative_to(directory.root) else DatasetDirectory(location.parent)
    with translate_parse_errors(location, "list of images"):
        names = filter(None, map(str.strip, _read_text(location).splitlines()))
        return [search_directory.find_image(location, name) for name in names]


def _read_split_lists(directory: DatasetDirectory, list_directory: Path) -> dict[Path, str]:
    """Map images to splits by lists such as Darknet's `valid.txt` and Ultralytics' `autosplit_val.txt`."""
    lists = (file for file in directory.list_files([".txt"]) if file.parent == list_directory)
    named = ((file, parse_split_name([file.stem])) for file in lists if _is_image_list(file))
    return {image_path: split for file, split in named if split for image_path in _list_images(file, directory)}


def _is_image_list(file: Path) -> bool:
    name = file.stem.lower().removeprefix("autosplit_")
    return name.isalpha() and parse_split_name([name]) is not None


class _LabelFileReader:
    """Finds and reads each image's label file, listing each directory once."""

    def __init__(self, directory: DatasetDirectory, config: _YoloConfig) -> None:
        self._directory, self._config = directory, config
        self._listings: dict[Path, list[Path]] = {}
        self._files_by_stem: dict[Path, tuple[dict[str, list[Path]], dict[str, list[Path]]]] = {}
        self._used: set[Path] = set()

    def find_label_file(self, image_path: Path) -> Path | None:
        if (parent := image_path.parent) not in self._files_by_stem:
            files = [file for location in _list_label_directories(parent) for file in self._list_text_files(location)]
            by_name, by_upload = group_by_stem(files, normalize_stem), group_by_stem(files, normalize_uploaded_stem)
            self._files_by_stem[parent] = by_name, by_upload
        by_name, by_upload = self._files_by_stem[parent]
        if matches := by_name.get(normalize_stem(image_path.stem)):
            return next((file for file in matches if file.stem == image_path.stem), matches[0])
        # A label file that has an image of exactly its name belongs to that one.
        candidates = by_upload.get(normalize_uploaded_stem(image_path.stem), [])
        matches = [file for file in candidates if not self._directory.has_image(file)]
        if len(matches) > 1:
            raise BerryscopeError(f"{image_path}: could have its labels in {matches[0]} or {matches[1]}; remove one")
        return matches[0] if matches else None

    def read(self, image_paths: list[Path], splits: Sequence[str | None], location: Path) -> Iterator[RawAnnotation]:
        """Yield one annotation per image. As in Ultralytics, an image without a label file has no berries."""
        files = [self.find_label_file(image_path) for image_path in image_paths]
        if image_paths and not any(files):
            raise BerryscopeError(
                f"{location}: none of its {len(image_paths)} images has a label file; "
                "put NAME.txt beside each image, or in a `labels` directory that mirrors `images`"
            )
        sampled_files = list(filter(None, files[:: len(files) // _POSE_SAMPLE_FILES + 1]))
        pose_lengths = _find_pose_lengths(chain.from_iterable(map(_read_rows, sampled_files)))
        self._config = replace(self._config, pose_lengths=self._config.pose_lengths | pose_lengths)
        for image_path, file, split in zip(image_paths, files, splits, strict=True):
            if file:
                self._used.add(file)
            else:
                self._directory.warnings.add("{image has|images have} no label file, and so no berries", image_path)
            rows = self._read_shapes(file) if file else []
            licenses, names = self._config.licenses, self._config.names
            yield RawAnnotation(image_path, file or image_path, rows, split, (0, 0), True, licenses, class_names=names)

    def warn_unused_files(self) -> None:
        non_label_names = (*CLASS_LISTS, LICENSE_FILE.lower(), "readme.dataset.txt", "readme.roboflow.txt")
        files = (file for listing in self._listings.values() for file in listing if file not in self._used)
        orphans = (file for file in files if file.name.lower() not in non_label_names and not _is_image_list(file))
        self._directory.warnings.add_all("label {file has|files have} no image and {is|are} left out", orphans)

    def _list_text_files(self, location: Path) -> list[Path]:
        if location not in self._listings:
            self._listings[location] = sorted(location.glob("[!.]*.[tT][xX][tT]"), key=str)
        return self._listings[location]

    def _read_shapes(self, path: Path) -> list[Shape]:
        return list(_read_rows(path, lambda row: _parse_row(row, self._config, path, self._directory)))


def _read_rows(path: Path, parse: Callable[[list[float]], Any] = list) -> Iterator[Any]:
    with translate_parse_errors(path, "YOLO text"):
        for number, line in enumerate(_read_text(path).splitlines(), 1):
            if fields := line.partition("#")[0].split():
                try:
                    yield parse(list(map(float, fields)))
                except ValueError as error:
                    raise ValueError(f"line {number}: {error}") from error


def _find_pose_lengths(rows: Iterable[list[float]]) -> set[int]:
    """Return the row lengths at which over a quarter of `rows` are recognizably pose labels. Not all of those are."""
    counts = Counter((len(row), _is_pose(row[1:])) for row in rows)
    return {length for length, _ in counts if 3 * counts[length, True] > counts[length, False]}


def _is_pose(values: Sequence[float]) -> bool:
    """Return whether `values` are a cxcywh box and its key points, as x, y or as x, y, visibility.

    Read as a polygon, they would have one long spike: the vertex (w, h), far from all the others.
    """
    if len(values) < 6:
        return False
    x, y, width, height, *rest = values
    if len(rest) % 3 == 0 and {2} <= set(rest[2::3]) <= {0, 1, 2}:
        return True
    radius = min(math.dist((x, y), (width, height)) / 2, 2 * max(width, height))
    return any(
        all(
            point == (0, 0) or math.dist(point, (x, y)) < radius
            for point in zip(rest[::step], rest[1::step], strict=True)
        )
        for step in (2, 3)
        if len(rest) % step == 0
    )


def _list_label_directories(image_directory: Path) -> list[Path]:
    """Return the directories that may contain the labels for `image_directory`, in order of precedence."""
    parts = image_directory.parts
    mirrors = (
        Path(*parts[:index], labels, *parts[index + 1 :])
        for index in reversed(range(len(parts)))
        if parts[index].lower() in ("images", "jpegimages")
        for labels in ("labels", "Labels")
    )
    # Where letter case makes no difference, both spellings name one directory.
    return [*list(filter(Path.is_dir, mirrors))[:1], image_directory]


def _parse_row(numbers: Sequence[float], config: _YoloConfig, path: Path, directory: DatasetDirectory) -> Shape:
    """Parse a class index followed by a normalized cxcywh box, a polygon or an oriented box."""
    index, *values = numbers
    if index not in config.names:
        raise ValueError(f"class {index:g} is not among the {len(config.names)} class names")
    name = config.names[int(index)]
    is_pose = config.has_keypoints or len(numbers) in config.pose_lengths or _is_pose(values)
    if len(values) == 5 or (is_pose and len(values) > 4):
        directory.warnings.add("{box has|boxes have} a score, a track ID or key points, which are left out", path)
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"expected a class and then a box or a polygon, found {len(numbers)} numbers")
    if not all(-_COORDINATE_TOLERANCE <= value <= 1 + _COORDINATE_TOLERANCE for value in values):
        raise ValueError("coordinates should be fractions of the image, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        return Shape(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    points = np.reshape(values, (-1, 2))
    # An oriented box is written as its four corners, whose diagonals halve each other. It is not a contour.
    is_box = len(points) == 4 and np.allclose(points[0] + points[2], points[1] + points[3], atol=1e-3)
    return shapes.from_points(name, points, () if is_box else [points])


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")
