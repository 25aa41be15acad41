"""COCO instance files, with boxes, polygons or run-length masks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from berryscope.pictures import validate_image_size
from berryscope_training.datasets import shapes
from berryscope_training.datasets.class_names import resolve_class_name
from berryscope_training.datasets.directory import DatasetDirectory
from berryscope_training.datasets.sample import RawAnnotation, parse_licenses
from berryscope_training.datasets.shapes import Shape
from berryscope_training.datasets.split import parse_split_name


def read_coco(path: Path, document: dict[str, Any], directory: DatasetDirectory) -> Iterator[RawAnnotation]:
    names = {str(category["id"]): str(category["name"]) for category in document["categories"]}
    shapes_by_image: dict[str, list[Shape]] = {str(image["id"]): [] for image in document["images"]}
    if len(shapes_by_image) < len(document["images"]):
        raise ValueError("two images share an id")
    for annotation in document["annotations"]:
        image, category = str(annotation["image_id"]), str(annotation["category_id"])
        if image not in shapes_by_image or category not in names:
            raise ValueError(f"an annotation names image {image} and category {category}, and one is not listed")
        shapes_by_image[image].append(_parse_annotation(names[category], annotation))
    split = parse_split_name([path.stem]) or directory.infer_split(path)
    subset = path.stem.removeprefix("instances_")  # CVAT keeps each subset's images in a directory of this name
    licenses = parse_licenses(document.get("info"))
    for image in document["images"]:
        image_path = directory.find_image(path, image["file_name"], subset=subset)
        size = int(image.get("width") or 0), int(image.get("height") or 0)
        image_split = split or directory.infer_split(image_path)
        key = str(image["id"])
        yield RawAnnotation(image_path, path, shapes_by_image[key], image_split, size, False, licenses, key, names)


def _parse_annotation(category: str, annotation: dict[str, Any]) -> Shape:
    attributes = annotation.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    name = resolve_class_name(category, attributes.values())
    parts = _parse_segmentation(annotation.get("segmentation") or [])
    if not annotation.get("bbox"):
        if not parts:
            return shapes.from_unsupported(name, "no box or mask")
        return shapes.from_points(name, np.concatenate(parts), parts)
    x, y, width, height = map(float, annotation["bbox"])
    if parts:
        return Shape(name, (x, y, x + width, y + height), parts)
    # CVAT writes a rotated box as it was before the rotation.
    return shapes.from_rectangle(name, (x, y, x + width, y + height), float(attributes.get("rotation") or 0))


def _parse_segmentation(segmentation: dict[str, Any] | list[Any]) -> list[np.ndarray]:
    """Return polygons (K, 2) in pixels from a COCO polygon list or RLE mask."""
    if isinstance(segmentation, list):
        return [np.array(part, np.float32).reshape(-1, 2) for part in segmentation if len(part) >= 6]
    from pycocotools import mask

    validate_image_size("a mask", *segmentation["size"][::-1])
    is_compressed = not isinstance(segmentation["counts"], list)
    rle: Any = segmentation if is_compressed else mask.frPyObjects(segmentation, *segmentation["size"])
    x, y, width, height = mask.toBbox(rle).astype(int)
    return list(shapes.from_mask("", mask.decode(rle)[y : y + height, x : x + width], (x, y)).parts) if width else []
