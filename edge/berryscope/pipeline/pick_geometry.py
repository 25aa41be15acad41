"""What a gripper needs to know about a berry, and which pixels show the gripper itself."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from berryscope.camera import Frame
from berryscope.count.measurements import boxes_to_circles
from berryscope.errors import BerryscopeError

_SPIRAL = np.arange(32) + 0.5
_SAMPLE_OFFSETS = 0.9 * np.sqrt(_SPIRAL / 32) * np.array([np.cos(2.39996 * _SPIRAL), np.sin(2.39996 * _SPIRAL)])
"""(2, samples) points spread evenly over a disc, in radii. They avoid the rim."""
_RELATIVE_DEPTH_NOISE = 0.015
_MIN_LEAF_EXCESS_GREEN = 0.15  # (2G - R - B) / (R + G + B)
_ASPECT_TOLERANCE = 0.02


class BerryView(NamedTuple):
    """One frame's berries in the camera's optical frame. Each array has one row per detection."""

    keys: np.ndarray
    """Track IDs, offset so that they stay unique when the tracker is replaced."""
    xyz_m: np.ndarray
    diameters_m: np.ndarray
    is_measured: np.ndarray
    seconds: float


class GripperMask:
    """An image at any resolution that is white, or opaque on a transparent background, where the gripper is."""

    def __init__(self, path: Path) -> None:
        content = np.fromfile(path, np.uint8)
        image = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if content.size else None
        if image is None:
            raise BerryscopeError(f"{path}: is not an image; set gripper_mask to a PNG file")
        channels = np.atleast_3d(image)
        alpha = channels[..., 3:]
        levels = (alpha if alpha.size and not alpha.all() else channels[..., :3]).max(axis=2)
        self._path, self._mask = path, levels > levels.max() / 2
        if self._mask.all() or not self._mask.any():
            raise BerryscopeError(f"{path}: has one color; paint the gripper white on a black background")

    def contains_points(self, x: np.ndarray, y: np.ndarray, image: np.ndarray) -> np.ndarray:
        """Return whether each point, in pixels of `image`, is on the gripper."""
        (height, width), (mask_height, mask_width) = image.shape[:2], self._mask.shape
        if abs(mask_width * height / (mask_height * width) - 1) > _ASPECT_TOLERANCE:
            raise BerryscopeError(
                f"{self._path}: is {mask_width} x {mask_height} and the image {width} x {height}; "
                "draw gripper_mask on an image from this camera"
            )
        return _sample_pixels(self._mask, x / width, y / height)


def measure_occlusion(
    frame: Frame, boxes: np.ndarray, view: BerryView, indices: np.ndarray, mask: GripperMask | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the visible fractions (M,) of the mature berries at `indices`, and (M, 2) offsets to their hidden parts.

    A point of a berry's disc is hidden if it is outside its box, on the gripper, green, or measured in front of it.
    """
    height, width = frame.picture.shape[:2]
    centers, diameters, _ = boxes_to_circles(boxes[indices], width, height)
    x, y = centers[..., None] + diameters[:, None] / 2 * _SAMPLE_OFFSETS[:, None]
    x0, y0, x1, y1 = boxes[indices].T[..., None]
    blue, green, red = _sample_pixels(frame.picture, x / width, y / height).astype(np.float32).transpose(2, 0, 1)
    is_hidden = (x < x0) | (x > x1) | (y < y0) | (y > y1)
    is_hidden |= 2 * green - red - blue > _MIN_LEAF_EXCESS_GREEN * (red + green + blue)
    if frame.depth is not None:
        front_m = view.xyz_m[indices, 2] * (1 - _RELATIVE_DEPTH_NOISE) - view.diameters_m[indices] / 2
        depths_m = _sample_pixels(frame.depth, x / width, y / height)
        is_hidden |= (depths_m > 0) & (depths_m < front_m[:, None]) & view.is_measured[indices, None]
    if mask:
        is_hidden |= mask.contains_points(x, y, frame.picture)
    return 1 - is_hidden.mean(axis=1), is_hidden @ _SAMPLE_OFFSETS.T / len(_SPIRAL)


def measure_clearance(view: BerryView, indices: np.ndarray, obstacles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gaps (M,) in metres from the berries at `indices` to the nearest of `obstacles`, infinite if none.

    Also returns (M, 2) offsets towards the obstacles within one diameter. Unless both depths are measured, an obstacle
    is assumed to be at the berry's depth, which is the worst case.
    """
    xyz_m, others_m = view.xyz_m[indices].T[..., None], view.xyz_m[obstacles].T[:, None]
    is_measured = view.is_measured[indices, None] & view.is_measured[obstacles]
    scales, diameters_m = np.where(is_measured, 1, xyz_m[2] / others_m[2]), view.diameters_m[indices, None]
    offsets_m = others_m * scales - xyz_m
    distances_m = np.sqrt((offsets_m * offsets_m).sum(axis=0)) + 1e-9
    gaps_m = np.maximum(distances_m - (diameters_m + view.diameters_m[obstacles] * scales) / 2, 0)
    weights = np.maximum(1 - gaps_m / diameters_m, 0) / distances_m
    return gaps_m.min(axis=1, initial=np.inf), (offsets_m[:2] * weights).sum(axis=2).T


def compute_approaches(xyz_m: np.ndarray, obstacle_offsets: np.ndarray) -> np.ndarray:
    """Return (M, 3) unit directions in which a gripper travels to the berries at `xyz_m`.

    The line of sight is known to be free. It is tilted by up to 30 degrees, so that the gripper comes from the side
    opposite to the (M, 2) `obstacle_offsets`.
    """
    directions = xyz_m / np.linalg.norm(xyz_m, axis=1, keepdims=True)
    directions[:, :2] += 0.5 * obstacle_offsets / np.maximum(np.hypot(*obstacle_offsets.T), 1)[:, None]
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _sample_pixels(image: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`x` and `y` are fractions of the width and height."""
    height, width = image.shape[:2]
    return image[(y * height).astype(int).clip(0, height - 1), (x * width).astype(int).clip(0, width - 1)]
