"""One JSON file per image, as LabelMe and X-AnyLabeling write them."""

import base64
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from berryscope_training.datasets import shapes
from berryscope_training.datasets.class_names import resolve_class_name
from berryscope_training.datasets.directory import DatasetDirectory
from berryscope_training.datasets.sample import RawAnnotation, parse_licenses
from berryscope_training.datasets.shapes import Shape

_BOX_SHAPE_TYPES = ("rectangle", "oriented_rectangle", "rotation", "quadrilateral")
"""Defined by two or four corners, which are already rotated."""


def read_labelme(path: Path, document: dict[str, Any], directory: DatasetDirectory) -> RawAnnotation:
    merged = shapes.merge_groups((shape.get("group_id"), _parse_shape(shape)) for shape in document["shapes"])
    size = int(document.get("imageWidth") or 0), int(document.get("imageHeight") or 0)
    # The file's own name first: imagePath goes stale when images are renamed.
    image_path = directory.find_image(path, path.name, document.get("imagePath") or path.name)
    return RawAnnotation(image_path, path, merged, directory.infer_split(path), size, licenses=parse_licenses(document))


def _parse_shape(shape: dict[str, Any]) -> Shape:
    set_flags = [flag for flag, is_set in (shape.get("flags") or {}).items() if is_set]
    name = resolve_class_name(str(shape["label"]), [*set_flags, *(shape.get("attributes") or {}).values()])
    shape_type, points = shape.get("shape_type") or "polygon", shape["points"]
    if shape_type in _BOX_SHAPE_TYPES:
        xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
        return Shape(name, (min(xs), min(ys), max(xs), max(ys)))
    if shape_type == "polygon":
        return shapes.from_polygon(name, points)
    if shape_type == "circle":
        return shapes.from_ellipse(name, points[0], np.linalg.norm(np.subtract(points[1], points[0])))
    if shape_type == "mask":
        pixels = cv2.imdecode(np.frombuffer(base64.b64decode(shape["mask"]), np.uint8), cv2.IMREAD_GRAYSCALE)
        if pixels is None:
            raise ValueError("a mask is corrupt")
        corners = np.array(points, float)
        return shapes.from_points(name, corners, shapes.from_mask(name, pixels, corners.min(0)).parts)
    return shapes.from_unsupported(name, shape_type)
