"""The berries that the arm has picked or failed on.

A track ID is lost when the arm hides the berry, and means nothing to another camera. So a berry is also recognized by
its position in the scene frame: the robot's frame, minus the berries' common motion as the robot drives.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

import numpy as np

from berryscope.camera.transforms import transform_points
from berryscope.pipeline.pick_geometry import BerryView

_MAX_EXCLUSIONS, _MAX_OFFERS = 1000, 2000
_MATCH_RADIUS = 0.6  # in diameters: the center of a touching neighbor is at 1
_MEASURED_DEPTH_ERROR, _ESTIMATED_DEPTH_ERROR = 0.01, 0.3  # relative to the depth
_MAX_OFFSET_M = 0.05  # between a command's position and that of its track
_MOTION_TOLERANCE_M, _MIN_MOTION_INLIERS = 0.01, 3


@dataclass(eq=False)
class _Exclusion:
    key: int | None
    position_m: np.ndarray  # in the scene frame
    is_measured: bool
    is_picked: bool
    neighbor_keys: np.ndarray  # the berries that were detected apart from it, and may since have swung into its place
    seconds: float


class PickExclusions:
    """Not thread-safe. An exclusion expires `timeout_s` after its berry was last detected."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._seconds = timeout_s, 0.0
        self._exclusions: deque[_Exclusion] = deque(maxlen=_MAX_EXCLUSIONS)
        self._offers: OrderedDict[int, tuple[BerryView, np.ndarray, int]] = OrderedDict()
        self._previous_keys, self._previous_m, self._drift_m = np.empty(0, int), np.empty((0, 3)), np.zeros(3)

    def update_scene_pose(self, view: BerryView, pose: np.ndarray, is_tracking: bool) -> np.ndarray:
        """Advance to `view`, from a camera at the (4, 4) `pose` in the robot's frame. Return its pose in the scene."""
        usable = view.is_measured == view.is_measured.any()
        keys, positions_m = view.keys[usable], transform_points(pose, view.xyz_m[usable])
        _, current, previous = np.intersect1d(keys, self._previous_keys, assume_unique=True, return_indices=True)
        if is_tracking and len(current):
            steps_m = positions_m[current] - self._previous_m[previous]
            is_inlier = np.abs(steps_m - np.median(steps_m, axis=0)).max(axis=1) < _MOTION_TOLERANCE_M
            if is_inlier.sum() >= max(_MIN_MOTION_INLIERS, len(current) / 2):
                self._drift_m += steps_m[is_inlier].mean(axis=0)  # unlike a median, its noise cancels over frames
        self._previous_keys, self._previous_m, self._seconds = keys, positions_m, view.seconds
        for expired in [item for item in self._exclusions if view.seconds - item.seconds > self._timeout_s]:
            self._exclusions.remove(expired)
        scene_pose = pose.copy()
        scene_pose[:3, 3] -= self._drift_m
        return scene_pose

    def record_offers(self, view: BerryView, scene_pose: np.ndarray, indices: np.ndarray) -> None:
        """Remember the berries at `indices`, since the arm reports on one when it is no longer in view."""
        for key, index in zip(view.keys[indices].tolist(), indices.tolist(), strict=True):
            self._offers[key] = view, scene_pose, index
            self._offers.move_to_end(key)
        while len(self._offers) > _MAX_OFFERS:
            self._offers.popitem(last=False)

    def add_berry(self, key: int | None, robot_xyz_m: tuple[float, ...] | None, is_picked: bool) -> bool:
        """Exclude the offered berry `key`, or else the one at `robot_xyz_m`. Returns False if neither is known."""
        position_m = None if robot_xyz_m is None else np.array(robot_xyz_m) - self._drift_m
        if key is not None and key in self._offers:
            view, scene_pose, index = self._offers[key]
            offered_m = transform_points(scene_pose, view.xyz_m[index])
            position_m = offered_m if position_m is None else position_m
            if np.linalg.norm(position_m - offered_m) < _MAX_OFFSET_M:  # otherwise a new pass has reused the track ID
                distances = np.linalg.norm(view.xyz_m - view.xyz_m[index], axis=1) / view.diameters_m[index]
                is_measured, keys = bool(view.is_measured[index]), view.keys[distances > _MATCH_RADIUS]
                self._exclusions.append(_Exclusion(key, position_m, is_measured, is_picked, keys, self._seconds))
                return True
        if position_m is not None:
            self._exclusions.append(_Exclusion(None, position_m, True, is_picked, np.empty(0, int), self._seconds))
        return position_m is not None

    def match_berries(self, view: BerryView, scene_pose: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the excluded berries in `view`, and update the exclusions' track IDs."""
        is_excluded = np.zeros(len(view.keys), bool)
        if not (self._exclusions and len(view.keys)):
            return is_excluded
        positions_m = np.array([item.position_m for item in self._exclusions])
        x, y, z = transform_points(np.linalg.inv(scene_pose), positions_m).T[..., None]
        berry_x, berry_y, berry_z = view.xyz_m.T
        scales, radii_m = berry_z / np.maximum(z, 1e-3), _MATCH_RADIUS * view.diameters_m
        is_measured = np.array([[item.is_measured] for item in self._exclusions]) & view.is_measured
        tolerances_m = radii_m + berry_z * np.where(is_measured, _MEASURED_DEPTH_ERROR, _ESTIMATED_DEPTH_ERROR)
        lateral_errors = np.hypot(berry_x - x * scales, berry_y - y * scales) / radii_m
        depth_errors = (berry_z - z) / tolerances_m
        errors = np.maximum(lateral_errors, np.abs(depth_errors))
        index_by_key = dict(zip(view.keys.tolist(), range(len(view.keys)), strict=True))
        for item, row, row_depths in zip(self._exclusions, errors, depth_errors, strict=True):
            matches: list[int] = np.flatnonzero(row <= 1).tolist()
            indices = [index for index in matches if view.keys[index] not in item.neighbor_keys]
            indices.sort(key=row.__getitem__)
            tracked = index_by_key.get(item.key)
            # The berry behind a picked one can inherit its track.
            if tracked is not None and not (item.is_picked and view.is_measured[tracked] and row_depths[tracked] > 1):
                indices.insert(0, tracked)
            if indices:
                is_excluded[indices] = True
                if view.is_measured[indices[0]] or not item.is_measured:
                    item.key, item.seconds = int(view.keys[indices[0]]), view.seconds
                    item.neighbor_keys = np.delete(view.keys, indices)
        return is_excluded
