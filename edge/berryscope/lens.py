"""Lens distortion, in the models of OpenCV and ROS."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from berryscope.errors import BerryscopeError

_MAX_RAY_ANGLE = np.radians(75)  # from the optical axis. Pinhole coordinates diverge at 90 degrees


@dataclass(frozen=True)
class Distortion:
    """`coefficients` are OpenCV's k1, k2, p1, p2 and k3 to k6, or k1 to k4 if `fisheye`. Omitted ones are 0."""

    coefficients: tuple[float, ...]
    fisheye: bool = False

    def __post_init__(self) -> None:
        if not np.isfinite(self.coefficients).all():
            raise BerryscopeError(f"invalid lens distortion: expected finite coefficients, got {self.coefficients}")

    @classmethod
    def from_model_name(cls, model: str, coefficients: Iterable[float]) -> Distortion:
        """`model` is the `distortion_model` of a ROS CameraInfo."""
        return cls(tuple(map(float, coefficients)), fisheye=model.lower() in ("equidistant", "fisheye"))

    @cached_property
    def _radius_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Distorted and undistorted radii. A fitted polynomial turns back beyond its data, so the table ends there."""
        angles = np.linspace(1e-6, _MAX_RAY_ANGLE, 1024)
        radii, k = np.tan(angles), np.pad(self.coefficients, (0, 8))
        if self.fisheye:
            distorted = angles * np.polyval([*k[3::-1], 1], angles**2)
        else:
            distorted = radii * np.polyval([*k[[4, 1, 0]], 1], radii**2) / np.polyval([*k[7:4:-1], 1], radii**2)
        is_monotonic = np.logical_and.accumulate(np.diff(distorted, prepend=0) > 0)
        return distorted[is_monotonic], radii[is_monotonic]

    def undistort_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (2, N) normalized image `points`, return their pinhole coordinates and the (N,) factors of their sizes.

        cv2.undistortPoints diverges in the corners of a wide lens, so the radial term is inverted by interpolation.
        """
        distorted, radii = self._radius_table
        factors = np.interp(np.hypot(*points), distorted, radii / distorted)
        if not self.fisheye:
            (x, y), (p1, p2) = points * factors, (*self.coefficients, 0, 0, 0, 0)[2:4]
            points = points - [2 * p1 * x * y + p2 * (3 * x * x + y * y), 2 * p2 * x * y + p1 * (x * x + 3 * y * y)]
            factors = np.interp(np.hypot(*points), distorted, radii / distorted)
        return points * factors, factors
