"""Writers of COCO and LabelMe files, which state that a model made the labels."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from berryscope.detections import MATURITIES, Detections
from berryscope.segment import Mask
from berryscope.system.files import write_atomically
from berryscope_training.datasets import Sample

_MIN_PART_FRACTION = 0.05


def mask_to_polygons(mask: Mask, tolerance: float) -> list[np.ndarray]:
    """Return a polygon (K, 2) in image pixels per component of `mask`, omitting tiny ones.

    `tolerance` is the simplification error as a fraction of the mask's size.
    """
    if not mask.pixels.any():
        return []
    # Doubled, so that the contour runs near the pixels' edges rather than through their centers.
    doubled = Mask(0, 0, mask.pixels.repeat(2, 0).repeat(2, 1))
    min_area = _MIN_PART_FRACTION * doubled.pixels.sum()
    parts = [part for part in doubled.find_contours() if cv2.contourArea(part) >= min_area]
    epsilon = max(1.5, tolerance * max(doubled.pixels.shape))
    simplified = [cv2.approxPolyDP(part, epsilon, True)[:, 0] for part in parts]
    return [(part + 0.5) / 2 + (mask.x, mask.y) for part in simplified if len(part) >= 3]


def write_coco(path: Path, samples: Sequence[Sample], description: str) -> None:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(samples, 1):
        name = _get_relative_path(sample.path, path)
        images.append({"id": image_id, "file_name": name, "width": sample.width, "height": sample.height})
        for box, maturity, parts in zip(sample.boxes, sample.classes.tolist(), sample.polygons or [], strict=True):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": maturity + 1,
                "bbox": _to_rounded_list(np.concatenate([box[:2], box[2:] - box[:2]])),
                "area": round(sum(cv2.contourArea(part.astype(np.float32)) for part in parts), 1),
                "iscrowd": 0,
                "segmentation": [_to_rounded_list(part.ravel()) for part in parts],
            }
            annotations.append(annotation)
    categories = [{"id": number, "name": name} for number, name in enumerate(MATURITIES, 1)]
    licenses = "; ".join(sorted({license_name for sample in samples for license_name in sample.licenses}))
    info = {"description": description, **({"licence": licenses} if licenses else {})}
    document = {"info": info, "images": images, "annotations": annotations}
    write_atomically(path, json.dumps({**document, "categories": categories}).encode())


def write_labelme(
    path: Path,
    image_path: Path,
    size: tuple[int, int],
    detections: Detections,
    masks: Sequence[Mask] | None,
    model: str,
    license_name: str | None = None,
) -> None:
    """Write polygons, with one `group_id` for the parts of a berry, or rectangles where there are no masks."""
    shapes: list[dict[str, Any]] = []
    for row, (box, maturity) in enumerate(zip(detections.boxes, detections.maturity, strict=True)):
        parts = mask_to_polygons(masks[row], tolerance=0.02) if masks else []
        shapes += [
            {
                "label": maturity,
                "points": _to_rounded_list(points),
                "group_id": row + 1 if len(parts) > 1 else None,
                "description": f"model-labelled by {model}, score {detections.scores[row]:.2f}",
                "shape_type": "polygon" if parts else "rectangle",
                "flags": {},
            }
            for points in parts or [box.reshape(2, 2)]
        ]
    document: dict[str, Any] = {
        "version": "5.2.1",
        "flags": {},
        "shapes": shapes,
        "imagePath": _get_relative_path(image_path, path),
        "imageData": None,
        "imageHeight": size[1],
        "imageWidth": size[0],
        **({"licence": license_name} if license_name else {}),
    }
    write_atomically(path, json.dumps(document, indent=1).encode())


def _to_rounded_list(values: np.ndarray) -> list[Any]:
    return values.astype(float).round(2).tolist()


def _get_relative_path(image_path: Path, label_file: Path) -> str:
    return Path(os.path.relpath(image_path.resolve(), label_file.resolve().parent)).as_posix()
