"""Detects a dataset's format from its files, and dispatches to that format's reader."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from berryscope.errors import BerryscopeError
from berryscope_training.datasets import coco, cvat, label_studio, labelme, voc, yolo
from berryscope_training.datasets.directory import DatasetDirectory
from berryscope_training.datasets.sample import RawAnnotation, translate_parse_errors

_YAML_SUFFIXES = (".yaml", ".yml")
_DOCUMENT_SUFFIXES = (".xml", ".json", ".ndjson")
_UNSUPPORTED_SUFFIXES = (".csv", ".tfrecord", ".zip")
_LABEL_DIRECTORIES = ("annotations", "labels")
_UNLABELED = "{image has|images have} no labels or no listed split, and {is|are} left out"
_UNKNOWN_FORMAT = "{file is|files are} in no format that is read (unpack labels, or export them as COCO)"


def read_annotations(path: Path) -> tuple[list[RawAnnotation], list[str]]:
    """Return one annotation per labeled image at `path`, and warnings about what was skipped or assumed."""
    if not path.exists():
        raise BerryscopeError(f"{path}: does not exist; expected a data.yaml, a COCO file or a labelled directory")
    path = path.resolve()
    parent = path if path.is_dir() else path.parent
    directory = DatasetDirectory(parent.parent if parent.name.lower() in _LABEL_DIRECTORIES else parent)
    annotations = _read_directory(path, directory) if path.is_dir() else _read_file(path, directory)
    if not annotations:
        causes = "".join(f"{warning}; " for warning in directory.warnings.format_lines())
        raise BerryscopeError(
            f"{path}: contains no labelled images; {causes}expected "
            "YOLO (data.yaml or classes.txt), COCO, Pascal VOC, LabelMe, CVAT or Label Studio labels, with images"
        )
    _check_duplicates_agree(annotations)
    if path.is_dir() or path.suffix.lower() in _YAML_SUFFIXES:
        labeled = {annotation.image_path for annotation in annotations}
        unlabeled = (image for image in directory.images if image not in labeled and image.resolve() not in labeled)
        directory.warnings.add_all(_UNLABELED, unlabeled)
    warnings = [f"{path}: {warning}" for warning in directory.warnings.format_lines()]
    return [_attach_licenses(annotation, directory) for annotation in annotations], warnings


def _read_file(path: Path, directory: DatasetDirectory) -> list[RawAnnotation]:
    if path.suffix.lower() in _YAML_SUFFIXES:
        return list(yolo.read_yaml(path, directory))
    if path.name.lower() in yolo.CLASS_LISTS:
        return list(yolo.read_directory(directory, path))
    return list(_read_documents([path], directory))


def _read_directory(path: Path, directory: DatasetDirectory) -> list[RawAnnotation]:
    def list_files(*suffixes: str) -> list[Path]:
        return [file for file in directory.list_files(suffixes) if str(file).startswith(f"{path}{os.sep}")]

    yaml_files = [file for file in list_files(*_YAML_SUFFIXES) if file.stem.lower() == "data"]
    yaml_files = yaml_files or [file for file in list_files(*_YAML_SUFFIXES) if b"names" in file.read_bytes().lower()]
    if len(yaml_files) > 1:
        raise BerryscopeError(f"{path}: contains both {yaml_files[0]} and {yaml_files[1]}; pass the ones to use")
    if yaml_files:
        ignored_files = list_files(*_DOCUMENT_SUFFIXES)
        directory.warnings.add_all("other {file is|files are} not read beside a YOLO data.yaml", ignored_files)
        return list(yolo.read_yaml(yaml_files[0], directory))
    annotations = list(_read_documents(list_files(*_DOCUMENT_SUFFIXES, *_UNSUPPORTED_SUFFIXES), directory))
    class_lists = [file for file in list_files(".txt", ".names", ".labels") if file.name.lower() in yolo.CLASS_LISTS]
    if len({file.read_bytes().strip() for file in class_lists}) > 1:
        raise BerryscopeError(f"{path}: has class lists that differ; pass each one's directory separately")
    if class_lists:
        annotations[:0] = yolo.read_directory(directory, class_lists[0], labeled_only=bool(annotations))
    return annotations


def _read_documents(files: list[Path], directory: DatasetDirectory) -> Iterator[RawAnnotation]:
    voc_splits = voc.read_split_lists(directory) if any(file.suffix.lower() == ".xml" for file in files) else {}
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".xml":
            yield from _read_xml(file, directory, voc_splits)
        elif suffix == ".json":
            yield from _read_json(file, directory)
        elif suffix == ".ndjson":
            yield from yolo.read_ndjson(file, directory)
        else:
            directory.warnings.add(_UNKNOWN_FORMAT, file)


def _read_xml(path: Path, directory: DatasetDirectory, voc_splits: dict[Path, str]) -> Iterator[RawAnnotation]:
    with translate_parse_errors(path, "Pascal VOC or CVAT XML"):
        root = ElementTree.parse(path).getroot()
        if root.tag == "annotation":
            yield voc.read_voc(path, root, directory, voc_splits)
        elif root.tag == "annotations":
            yield from cvat.read_cvat(path, root, directory)
        else:
            directory.warnings.add(_UNKNOWN_FORMAT, path)


def _read_json(path: Path, directory: DatasetDirectory) -> Iterator[RawAnnotation]:
    with translate_parse_errors(path, "COCO, LabelMe or Label Studio JSON"):
        document = json.loads(path.read_bytes())
        keys = document.keys() if isinstance(document, dict) else set()
        if keys & {"shapes", "imagePath"}:
            yield labelme.read_labelme(path, document, directory)
        elif keys & {"annotations", "images"}:
            yield from coco.read_coco(path, document, directory)
        elif label_studio.is_export(document):
            yield from label_studio.read_label_studio(path, document, directory)
        elif keys != {"categories", "info"}:  # Label Studio's notes.json, which repeats classes.txt
            directory.warnings.add(_UNKNOWN_FORMAT, path)


def _check_duplicates_agree(annotations: list[RawAnnotation]) -> None:
    """Raise if an image has two differing annotations. A copy converted to another format is accepted."""
    first: dict[Path, RawAnnotation] = {}
    for current in annotations:
        previous = first.setdefault(current.image_path, current)
        if previous is current or previous.is_equivalent(current):
            continue
        if previous.label_file == current.label_file:
            raise BerryscopeError(
                f"{current.label_file}: lists {current.image_path.name} twice, with different labels; if they are two "
                "images, rename one and export again; else delete the outdated labels"
            )
        raise BerryscopeError(
            f"{current.image_path}: has {len(previous.shapes)} labels in {previous.label_file} and "
            f"{len(current.shapes)} in {current.label_file}, which differ; move the outdated files away"
        )


def _attach_licenses(annotation: RawAnnotation, directory: DatasetDirectory) -> RawAnnotation:
    inherited = directory.read_licenses(annotation.label_file.parent)
    return replace(annotation, licenses=tuple(sorted({*annotation.licenses, *inherited}))) if inherited else annotation
