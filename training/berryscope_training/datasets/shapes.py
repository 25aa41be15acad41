"""Converts the shape types of labeling tools to a bounding box and polygons."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_UNIT_CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_NO_BOX = (0.0, 0.0, 0.0, 0.0)


class Shape(NamedTuple):
    """One labeled object: the file's class name, an xyxy box, and polygons of shape (K, 2)."""

    name: str
    box: Sequence[float]
    parts: Sequence[np.ndarray] = ()
    unsupported_type: str = ""
    """Set for a point, a line or another shape without area. It is rejected unless its class is ignored."""


def from_points(name: str, points: np.ndarray, parts: Sequence[np.ndarray] = ()) -> Shape:
    """Return the shape whose box bounds `points` (K, 2)."""
    return Shape(name, (*points.min(0), *points.max(0)), parts)


def from_unsupported(name: str, shape_type: str) -> Shape:
    return Shape(name, _NO_BOX, (), shape_type)


def from_rectangle(name: str, box: Sequence[float], degrees: float = 0, pivot: ArrayLike | None = None) -> Shape:
    """Return the axis-aligned bounds of an xyxy `box` rotated clockwise about `pivot`, by default its center."""
    if not degrees:
        return Shape(name, box)
    x0, y0, x1, y1 = box
    corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    return from_points(name, _rotate_points(corners, degrees, corners.mean(0) if pivot is None else np.asarray(pivot)))


def from_ellipse(name: str, center_xy: ArrayLike, radii: ArrayLike, degrees: float = 0) -> Shape:
    center = np.asarray(center_xy, float)
    return from_polygon(name, _rotate_points(center + _UNIT_CIRCLE * np.asarray(radii), degrees, center))


def from_polygon(name: str, points: ArrayLike) -> Shape:
    corners = np.asarray(points, float).reshape(-1, 2)
    return from_points(name, corners, [corners] if len(corners) >= 3 else [])


def from_mask(name: str, pixels: np.ndarray, corner: ArrayLike = (0, 0)) -> Shape:
    """`corner` is the (x, y) of the mask's top left in the image. Contours run through the border pixels' centers."""
    pixels, offset = np.ascontiguousarray(pixels, np.uint8), np.asarray(corner, float)
    x, y, width, height = cv2.boundingRect(pixels)
    contours, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    parts = [contour.reshape(-1, 2) + 0.5 + offset for contour in contours if len(contour) >= 3]
    return from_points(name, np.array([(x, y), (x + width, y + height)]) + offset, parts)


def merge_groups(shapes: Iterable[tuple[Hashable | None, Shape]]) -> list[Shape]:
    """Merge shapes with the same name and group ID: they are parts of one berry, as when a twig crosses it."""
    groups: dict[Hashable, list[Shape]] = {}
    for index, (group, shape) in enumerate(shapes):
        groups.setdefault(index if group is None or shape.unsupported_type else (shape.name, group), []).append(shape)
    return [group[0] if len(group) == 1 else _merge_shapes(group) for group in groups.values()]


def _merge_shapes(shapes: list[Shape]) -> Shape:
    corners = np.reshape([shape.box for shape in shapes], (-1, 2))
    return from_points(shapes[0].name, corners, [part for shape in shapes for part in shape.parts])


def _rotate_points(points: np.ndarray, degrees: float, pivot: np.ndarray) -> np.ndarray:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points - pivot) @ np.array([(cos, sin), (-sin, cos)]) + pivot
