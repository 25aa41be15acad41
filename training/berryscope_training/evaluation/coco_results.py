"""Another program's detections, from a COCO results file: a list of `image_id`, `category_id`, `bbox` and `score`."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES, Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.metrics.accuracy import EVAL_SCORE_THRESHOLD
from berryscope_training.datasets import Sample
from berryscope_training.datasets.class_names import ClassNameResolver
from berryscope_training.datasets.formats import read_annotations
from berryscope_training.datasets.sample import RawAnnotation, translate_parse_errors

_FORMAT_NAME = "COCO results, a list of image_id, category_id, bbox and score"
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CocoResults:
    """Takes the role of a `Model` in evaluation. Its threshold is the default of `ModelSpec` and of Ultralytics."""

    detections: dict[Path, Detections]
    provenance: dict[str, str | None]
    spec = ModelSpec.model_validate({"name": "results", "task": "detect", "architecture": "", "classes": MATURITIES})
    backend, precision = "results file", None

    def disable_size_logit_offsets(self) -> None:
        """Stored scores have none."""


def read_coco_results(
    path: Path, label_paths: Sequence[Path], samples: Sequence[Sample], class_map: Mapping[str, str]
) -> CocoResults:
    """Read the detections of `samples`, which were loaded from `label_paths`. Those files define the ids."""
    annotations = {item.image_path: item for labels in label_paths for item in read_annotations(labels)[0]}
    evaluated = [annotations[sample.path] for sample in samples]
    paths_by_key, resolver = _index_images(evaluated), ClassNameResolver(class_map)
    rows_by_path: dict[Path, list[list[float]]] = {sample.path: [] for sample in samples}
    with translate_parse_errors(path, _FORMAT_NAME):
        results = json.loads(path.read_bytes())
        if not isinstance(results, list):
            raise ValueError("it is not a list")
        names = _name_categories(path, results, evaluated, resolver)
        unmatched_count = 0
        for result in results:
            key = Path(result["file_name"]).stem if "file_name" in result else str(result["image_id"])
            matches = paths_by_key["stem" if "file_name" in result else "id", key]
            row = [*map(float, result["bbox"]), float(result["score"])]
            if len(row) != 5 or not np.isfinite(row).all() or min(row[2:]) < 0 or row[4] > 1:
                raise ValueError(f"expected x, y, width, height and a score from 0 to 1, got {row}")
            if len(matches) > 1:
                raise BerryscopeError(f"{path}: image {key!r} could be {matches[0]} or {matches[1]}; pass one data set")
            unmatched_count += not matches
            if matches and (class_index := resolver.get_class_index(names[int(result["category_id"])])) is not None:
                rows_by_path[matches[0]].append([*row, class_index])
    if unmatched_count == len(results):
        raise BerryscopeError(
            f"{path}: has no results for the {len(samples)} evaluated images; check --split, and that each image_id "
            "is an id in the COCO label file, or else a file name without its extension"
        )
    if unmatched_count:
        _logger.warning("note: %s: %d results are for other images", path, unmatched_count)
    if (min_score := min(float(result["score"]) for result in results)) > 10 * EVAL_SCORE_THRESHOLD:
        _logger.warning("note: %s: has no score below %.2f, so its AP may be too low", path, min_score)
    detections = {image_path: _to_detections(rows) for image_path, rows in rows_by_path.items()}
    return CocoResults(detections, {"model": str(path), "backend": CocoResults.backend})


def _index_images(annotations: Sequence[RawAnnotation]) -> dict[tuple[str, str], list[Path]]:
    """Map ("stem", name) and ("id", id) to images. Without COCO labels an id is a stem, as a number if it is one."""
    paths_by_key = defaultdict(list)
    for annotation in annotations:
        stem = annotation.image_path.stem
        default_ids = {stem, annotation.image_path.name, str(int(stem)) if stem.isdecimal() else stem}
        image_ids = {annotation.image_id} if annotation.image_id else default_ids
        for key in (("stem", stem), *(("id", image_id) for image_id in image_ids)):
            paths_by_key[key].append(annotation.image_path)
    return paths_by_key


def _name_categories(
    path: Path, results: Sequence[Any], annotations: Sequence[RawAnnotation], resolver: ClassNameResolver
) -> dict[int, str]:
    """Return each `category_id`'s class name: from --class, `category_name`, or the label files' numbering."""
    names = {int(result["category_id"]): str(result.get("category_name", result["category_id"])) for result in results}
    names |= {number: str(number) for number in names if resolver.is_known(str(number))}
    unnamed = {number for number, name in names.items() if not resolver.is_known(name)}
    # Programs number YOLO classes from 0 or from 1. The ids in use must rule out one.
    offsets = (0,) if any(annotation.image_id for annotation in annotations) else (0, 1)
    tables = {tuple((annotation.class_names or {}).items()) for annotation in annotations}
    numberings = [{int(key) + offset: name for key, name in table} for table in tables for offset in offsets]
    candidates = [numbering for numbering in numberings if numbering.keys() >= names.keys()]
    if unnamed and len(candidates) != 1:
        raise BerryscopeError(
            f"{path}: the labels don't determine the classes of category_id {', '.join(map(str, sorted(unnamed)))}; "
            f"name each, such as --class {min(unnamed)}=immature"
        )
    names |= {number: candidates[0][number] for number in unnamed}
    resolver.require_known(dict.fromkeys(names.values(), path))
    return names


def _to_detections(rows: Sequence[Sequence[float]]) -> Detections:
    """Convert rows of x, y, width, height, score and class index."""
    table = np.array(sorted(rows, key=lambda row: -row[4]), np.float32).reshape(-1, 6)
    table[:, 2:4] += table[:, :2]
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.intp))
