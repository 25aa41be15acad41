"""3D berry positions in metres, from a depth image or else from apparent size."""

import numpy as np

from berryscope.count.measurements import (
    DEFAULT_DIAMETER_M,
    RELATIVE_DIAMETER_BY_CLASS,
    Intrinsics,
    boxes_to_circles,
    normalize_circles,
    validate_intrinsics,
)
from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.diameters import measure_diameters
from berryscope.lens import Distortion

# Depth is sampled on a golden-angle spiral in each box. It avoids the rim, where the background shows.
_SPIRAL = np.arange(24) + 0.5
_SAMPLE_RADII = 0.7 * np.sqrt(_SPIRAL / len(_SPIRAL))
_SAMPLE_OFFSETS = _SAMPLE_RADII * np.array([np.cos(2.39996 * _SPIRAL), np.sin(2.39996 * _SPIRAL)])
_SURFACE_OFFSETS = np.sqrt(1 - _SAMPLE_RADII**2)  # depth from a sphere's surface to its center, in radii
_MIN_INLIER_SAMPLES = 4
_RELATIVE_DEPTH_NOISE = 0.015
_MIN_DIAMETER_M, _MAX_DIAMETER_M = 0.004, 0.035


def locate_berries(
    detections: Detections,
    intrinsics: Intrinsics,
    depth: np.ndarray | None = None,
    size: tuple[int, int] | None = None,
    distortion: Distortion | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, 3) berry centers in the camera's optical frame, in metres, and a mask of those that `depth` measured.

    `size` is the image's (width, height), by default that of `depth`.
    """
    fx, fy, cx, cy = validate_intrinsics(intrinsics)
    width, height = size or ((round(2 * cx), round(2 * cy)) if depth is None else depth.shape[1::-1])
    centers, diameters, _ = boxes_to_circles(detections.boxes, width, height)
    (x, y), sizes = normalize_circles(centers, diameters, (fx, fy, cx, cy), distortion)
    depths = np.full(len(x), np.nan) if depth is None else measure_depths(detections, sizes, depth, (width, height))
    is_measured = depths > 0
    sizes = sizes / RELATIVE_DIAMETER_BY_CLASS[detections.classes]
    diameter_m = np.median((sizes * depths)[is_measured]) if is_measured.any() else DEFAULT_DIAMETER_M
    depths = np.where(is_measured, depths, diameter_m / sizes)
    return np.column_stack([x * depths, y * depths, depths]).astype(np.float32), is_measured


def measure_diameters_mm(
    image: np.ndarray, detections: Detections, intrinsics: Intrinsics, depth: np.ndarray, distortion: Distortion | None
) -> np.ndarray:
    """Return float32 (N,) diameters at each berry's measured depth: NaN in a depth hole and at the image border."""
    height, width = image.shape[:2]
    centers, box_sizes, is_truncated = boxes_to_circles(detections.boxes, width, height)
    rays, sizes = normalize_circles(centers, box_sizes, intrinsics, distortion)
    pixels = measure_diameters(image, detections, rays)
    diameters_mm = 1000 * pixels / box_sizes * sizes * measure_depths(detections, sizes, depth, (width, height))
    return np.where(is_truncated, np.nan, diameters_mm).astype(np.float32)


def measure_depths(detections: Detections, sizes: np.ndarray, depth: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return (N,) center depths in metres, NaN where `depth` has too few valid samples.

    `sizes` are the berries' diameters relative to their depths, and `size` is the image's (width, height).
    """
    if depth.ndim != 2 or not depth.size or not (depth.dtype == np.uint16 or depth.dtype.kind == "f"):
        raise BerryscopeError(
            f"invalid depth: expected H x W float metres or uint16 millimetres, got {depth.dtype} {depth.shape}"
        )
    x0, y0, x1, y1 = detections.boxes.T[..., None]
    height, width = depth.shape
    x = ((x0 + x1 + (x1 - x0) * _SAMPLE_OFFSETS[0]) * (width / size[0] / 2)).astype(int).clip(0, width - 1)
    y = ((y0 + y1 + (y1 - y0) * _SAMPLE_OFFSETS[1]) * (height / size[1] / 2)).astype(int).clip(0, height - 1)
    samples_m = depth[y, x] * (0.001 if depth.dtype == np.uint16 else 1.0)
    radii = sizes[:, None] / 2
    centers_m = samples_m * (1 + radii * _SURFACE_OFFSETS)
    diameters_m = 2 * radii * centers_m
    is_valid = (diameters_m > _MIN_DIAMETER_M) & (diameters_m < _MAX_DIAMETER_M)  # rejects holes: 0, NaN or infinite
    centers_m = np.where(is_valid, centers_m, 0)

    # Any other surface inside a berry's contour occludes it, so the berry is the farthest one.
    far_m = np.sort(centers_m, axis=1)[np.arange(len(centers_m)), -1 - np.count_nonzero(is_valid, axis=1) // 4][:, None]
    is_inlier = is_valid & (np.abs(centers_m - far_m) < far_m * (radii + _RELATIVE_DEPTH_NOISE))
    inlier_counts = np.count_nonzero(is_inlier, axis=1)
    means_m = (centers_m * is_inlier).sum(axis=1) / np.maximum(inlier_counts, 1)
    return np.where(inlier_counts >= _MIN_INLIER_SAMPLES, means_m, np.nan)
