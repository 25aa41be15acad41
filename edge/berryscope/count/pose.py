"""Camera pose in map coordinates. The camera frame has x right, y down and z forward, in metres."""

from __future__ import annotations

from dataclasses import dataclass, field

import cv2
import numpy as np


@dataclass(frozen=True, eq=False)
class Pose:
    position_m: np.ndarray = field(default_factory=lambda: np.zeros(3))
    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))
    """(3, 3) from map to camera: its rows are the camera's x, y and z axes in map coordinates."""

    def to_camera(self, positions_m: np.ndarray) -> np.ndarray:
        """Transform (N, 3) map positions to (3, N) camera coordinates."""
        return self.rotation @ positions_m.T - (self.rotation @ self.position_m)[:, None]

    def to_map(self, points: np.ndarray, depths_m: np.ndarray) -> np.ndarray:
        """Back-project (2, N) normalized image `points` at `depths_m` to (N, 3) map positions."""
        return np.vstack([points * depths_m, depths_m]).T @ self.rotation + self.position_m

    def apply_motion(self, translation_m: np.ndarray, rotation_vector: np.ndarray | None = None) -> Pose:
        """Return the pose after a translation and a rotation, both (3,) in the camera frame."""
        rotation = self.rotation if rotation_vector is None else cv2.Rodrigues(-rotation_vector)[0] @ self.rotation
        return Pose(self.position_m + translation_m @ self.rotation, rotation)
