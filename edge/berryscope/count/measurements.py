"""One frame's detections as tracker measurements: image point, size and appearance descriptor.

Points are normalized image coordinates (x / z, y / z) and sizes are diameter / z, so neither depends on resolution.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.lens import Distortion

Intrinsics = tuple[float, float, float, float]  # fx, fy, cx and cy, in pixels

DEFAULT_DIAMETER_M = 0.014
RELATIVE_DIAMETER_BY_CLASS = np.array([0.88, 1.0, 1.12])
"""Berries swell as they ripen: these are the ratios between neighboring berries in field photos."""

_DEFAULT_FOCAL_LENGTH = 0.8  # relative to max(width, height): a field of view of 64 degrees
_BORDER_PIXELS = 2
_BORDER_POINTS = np.array([[0, 1, 0.5, 0.5, 0, 0, 1, 1], [0.5, 0.5, 0, 1, 0, 1, 0, 1]])  # edge midpoints, then corners

# A descriptor samples colors at these offsets, in diameters. They avoid the rim, where the background changes.
_GRID = 0.16 * (np.mgrid[:5, :5].reshape(2, -1) - 2)
_SAMPLE_OFFSETS = _GRID[:, np.hypot(*_GRID) < 0.4].astype(np.float32)
DESCRIPTOR_LENGTH = 3 * _SAMPLE_OFFSETS.shape[1] + 1
_NOISE_LEVEL = 8.0
_MAX_REMAP_ROWS = 30_000  # the limit of cv2.remap


@dataclass(frozen=True, eq=False)
class Measurements:
    points: np.ndarray  # (2, N) berry centers
    sizes: np.ndarray
    relative_diameters: np.ndarray  # (N,) from `RELATIVE_DIAMETER_BY_CLASS`
    descriptors: np.ndarray
    """(N, DESCRIPTOR_LENGTH) unit vectors. Cosine similarity is about 0.9 for the same berry, and 0.3 otherwise."""
    is_truncated: np.ndarray  # (N,) whether the image border truncates the box
    depths_m: np.ndarray  # (N,) from a depth camera; NaN where not measured
    image_bounds: np.ndarray  # left, top, right and bottom, in normalized image coordinates
    image_extent: np.ndarray  # (2,) width and height through the image center, in normalized image coordinates
    pixel_size: float

    @classmethod
    def from_detections(
        cls, image: np.ndarray, detections: Detections, intrinsics: Intrinsics | None, distortion: Distortion | None
    ) -> Measurements:
        if distortion and intrinsics is None:
            raise BerryscopeError("distortion requires intrinsics: pass the (fx, fy, cx, cy) of the same calibration")
        height, width = image.shape[:2]
        focal_length = _DEFAULT_FOCAL_LENGTH * max(width, height)
        default_intrinsics = (focal_length, focal_length, width / 2, height / 2)
        fx, fy, cx, cy = default_intrinsics if intrinsics is None else validate_intrinsics(intrinsics)
        centers, diameters, is_truncated = boxes_to_circles(detections.boxes, width, height)
        points, sizes = normalize_circles(centers, diameters, (fx, fy, cx, cy), distortion)
        border, _ = normalize_circles(_BORDER_POINTS * [[width], [height]], np.ones(8), (fx, fy, cx, cy), distortion)
        return cls(
            points=points,
            sizes=sizes,
            relative_diameters=RELATIVE_DIAMETER_BY_CLASS[detections.classes],
            descriptors=_compute_descriptors(image, detections.boxes),
            is_truncated=is_truncated,
            depths_m=np.full(len(diameters), np.nan),
            image_bounds=np.concatenate([border.min(axis=1), border.max(axis=1)]),
            image_extent=np.array([border[0, 1] - border[0, 0], border[1, 3] - border[1, 2]]),
            pixel_size=1 / fx,
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def is_in_image(self, points: np.ndarray, margin: float | np.ndarray = 0.0) -> np.ndarray:
        """Return an (N,) mask of the (2, N) `points` that are inside the image or at most `margin` outside it."""
        left, top, right, bottom = self.image_bounds.tolist()
        x, y = points
        return np.maximum(np.maximum(left - x, x - right), np.maximum(top - y, y - bottom)) <= margin


def validate_intrinsics(intrinsics: Intrinsics) -> Intrinsics:
    fx, fy, cx, cy = map(float, intrinsics)
    if not (fx > 0 and fy > 0 and np.isfinite(fx + fy + cx + cy)):
        raise BerryscopeError(
            "invalid intrinsics: expected finite (fx, fy, cx, cy) in pixels with fx > 0 and fy > 0, "
            f"got {(fx, fy, cx, cy)}"
        )
    return fx, fy, cx, cy


def boxes_to_circles(boxes: np.ndarray, width: int, height: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For (N, 4) xyxy `boxes`, return centers (2, N) and diameters (N,) in pixels, and a border truncation mask."""
    corners = np.ascontiguousarray(boxes.T, float)
    starts, ends = corners[:2], corners[2:]
    wh = ends - starts
    diameters = np.maximum(wh.max(axis=0), 1)
    # Berries are round, so a truncated one has its center half a diameter from the opposite edge of its box.
    direction = (ends > [[width - _BORDER_PIXELS], [height - _BORDER_PIXELS]]).astype(float) - (starts < _BORDER_PIXELS)
    return (starts + ends + direction * (diameters - wh)) / 2, diameters, direction.any(axis=0)


def normalize_circles(
    centers: np.ndarray, diameters: np.ndarray, intrinsics: Intrinsics, distortion: Distortion | None
) -> tuple[np.ndarray, np.ndarray]:
    """Convert (2, N) `centers` and (N,) `diameters` from pixels to undistorted, normalized image coordinates."""
    fx, fy, cx, cy = intrinsics
    points = (centers - [[cx], [cy]]) / [[fx], [fy]]
    points, factors = distortion.undistort_points(points) if distortion else (points, np.ones(1))
    return points, diameters * factors / fx


def _build_descriptor_projection() -> np.ndarray:
    """Return the linear map from the sampled BGR values to a descriptor of shading and, weighted higher, hue.

    It removes the mean brightness, which changes with exposure, and half of the mean hue.
    """
    sample_count = _SAMPLE_OFFSETS.shape[1]
    brightness, hues = np.array([[1, 1, 1]]) / 3**0.5, np.array([[1, 0, -1], [1, -2, 1]]) / [[2**0.5], [6**0.5]]
    filters = (
        np.kron(np.eye(sample_count) - 1 / sample_count, brightness),
        np.kron(np.eye(sample_count) - 0.5 / sample_count, 3 * hues),
        np.zeros((1, 3 * sample_count)),
    )
    return np.vstack(filters).T.astype(np.float32, order="C")


_DESCRIPTOR_PROJECTION = _build_descriptor_projection()


def _compute_descriptors(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    if not len(boxes):
        return np.empty((0, DESCRIPTOR_LENGTH), np.float32)
    if len(boxes) > _MAX_REMAP_ROWS:
        return np.vstack([_compute_descriptors(image, half) for half in np.array_split(boxes, 2)])
    x0, y0, x1, y1 = boxes.T.astype(np.float32)[..., None]
    box_sizes = (x1 - x0 + y1 - y0) / 2
    x, y = (x0 + x1) / 2 + box_sizes * _SAMPLE_OFFSETS[0], (y0 + y1) / 2 + box_sizes * _SAMPLE_OFFSETS[1]
    colors = cv2.remap(image, x, y, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    descriptors = colors.reshape(len(boxes), -1).astype(np.float32) @ _DESCRIPTOR_PROJECTION
    descriptors[:, -1] = _NOISE_LEVEL  # makes textureless patches similar, so that they match by position alone
    return normalize_rows(descriptors)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors * (np.einsum("ij,ij->i", vectors, vectors) ** -0.5)[:, None]
