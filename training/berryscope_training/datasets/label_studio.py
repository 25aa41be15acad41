"""Label Studio's own exports, JSON and JSON-MIN: a list of tasks, each with one image."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from berryscope.pictures import IMAGE_SUFFIXES, validate_image_size
from berryscope_training.datasets import shapes
from berryscope_training.datasets.class_names import resolve_class_name
from berryscope_training.datasets.directory import DatasetDirectory
from berryscope_training.datasets.sample import RawAnnotation
from berryscope_training.datasets.shapes import Shape
from berryscope_training.datasets.split import parse_split_name

_Region = dict[str, Any]
"""The merged results of one shape: its geometry in percent of the image, its labels and the image size."""


def is_export(document: object) -> bool:
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, dict) and ({"data", "annotations"} <= first.keys() or "annotation_id" in first)


def read_label_studio(path: Path, tasks: list[dict[str, Any]], directory: DatasetDirectory) -> Iterator[RawAnnotation]:
    for task in tasks:
        name = _parse_image_name(task.get("data", task))
        regions = _parse_regions(task, name, directory) if "data" in task else _parse_json_min_regions(task)
        if regions is None:
            directory.warnings.add("{task|tasks} that nobody has labelled {is|are} left out", name)
            continue
        choice_count = sum("original_width" not in region for region in regions)
        directory.warnings.add("{choice|choices} about whole images {is|are} left out", name, choice_count)
        regions = [region for region in regions if "original_width" in region]
        size = (int(regions[0]["original_width"]), int(regions[0]["original_height"])) if regions else (0, 0)
        image_path = directory.find_image(path, name)
        split = parse_split_name([path.stem]) or directory.infer_split(path) or directory.infer_split(image_path)
        yield RawAnnotation(image_path, path, [_parse_shape(region) for region in regions], split, size)


def _parse_image_name(fields: Mapping[str, Any]) -> str:
    """Extract the path from a URL like /data/upload/3/a.jpg, /data/local-files/?d=photos/a.jpg or s3://farm/a.jpg."""
    for url in (urlsplit(value) for value in fields.values() if isinstance(value, str)):
        name = parse_qs(url.query).get("d", [unquote(url.path)])[0]
        if PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES:
            return name.lstrip("/")
    raise ValueError("a task names no image")


def _parse_regions(task: dict[str, Any], name: str, directory: DatasetDirectory) -> list[_Region] | None:
    """Return the task's regions, or None if it is unlabeled. Results that share an ID describe one region."""
    annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    if not annotations:
        return None
    if len(annotations) > 1:
        directory.warnings.add("{task has|tasks have} several annotations; the ground truth or newest is used", name)
    best = max(annotations, key=lambda item: (bool(item.get("ground_truth")), item.get("updated_at") or ""))
    regions: dict[object, _Region] = defaultdict(dict)
    for number, result in enumerate(best["result"]):
        if "value" in result:  # a relation between two regions has none
            size = {key: result[key] for key in ("original_width", "original_height") if key in result}
            regions[result.get("id", number)] |= size | result["value"]
    return list(regions.values())


def _parse_json_min_regions(task: dict[str, Any]) -> list[_Region] | None:
    """JSON-MIN has each annotation as a task of its own, with a list of regions under each tool's name."""
    if task["annotation_id"] is None:
        return None
    return [item for value in task.values() if isinstance(value, list) for item in value if isinstance(item, dict)]


def _parse_shape(region: _Region) -> Shape:
    labels = [label for key, value in region.items() if key.endswith("labels") for label in value]
    choices = region.get("choices") or []
    name = resolve_class_name(" ".join(labels) or "berry", choices) if labels or choices else "(no label)"
    width, height = int(region["original_width"]), int(region["original_height"])
    percent, degrees = np.array([width, height]) / 100, float(region.get("rotation") or 0)
    if "rle" in region:
        return shapes.from_mask(name, _decode_brush_mask(region["rle"], width, height))
    if "points" in region:
        return shapes.from_polygon(name, np.array(region["points"], float) * percent)
    if "radiusX" in region:
        radii = percent * (region["radiusX"], region["radiusY"])
        return shapes.from_ellipse(name, percent * (region["x"], region["y"]), radii, degrees)
    if "height" in region:
        corner = percent * (region["x"], region["y"])
        opposite = corner + percent * (region["width"], region["height"])
        return shapes.from_rectangle(name, (*corner, *opposite), degrees, pivot=corner)
    return shapes.from_unsupported(name, "point" if "x" in region else "another shape")


def _decode_brush_mask(packed: list[int], width: int, height: int) -> np.ndarray:
    """Return a boolean mask (height, width) from RGBA bytes in the `@thi.ng/rle-pack` bit format."""
    validate_image_size("a mask", width, height)
    bits, position = "".join(f"{byte:08b}" for byte in packed), 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    if read_bits(32) != width * height * 4:
        raise ValueError("a brush mask is not of its image's size")
    value_bits, length_bits = read_bits(5) + 1, [read_bits(4) + 1 for _ in range(4)]
    rgba, filled = np.zeros(width * height * 4, np.uint8), 0
    while filled < rgba.size:
        is_run, length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
        rgba[filled : filled + length] = [read_bits(value_bits) for _ in range(1 if is_run else length)]
        filled += length
    return rgba[3::4].reshape(height, width) > 0
