"""Selects and ranks the mature berries for a picking robot."""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace

import numpy as np

from berryscope.camera import Camera, Frame
from berryscope.camera.frames import Intrinsics
from berryscope.camera.transforms import TransformBuffer, build_matrix, iter_bag_transforms, transform_points
from berryscope.count import TrackedFrame, locate_berries
from berryscope.detections import MATURE, Detections
from berryscope.errors import BerryscopeError
from berryscope.pipeline import pick_geometry
from berryscope.pipeline.pick_exclusions import PickExclusions
from berryscope.pipeline.pick_geometry import BerryView, GripperMask
from berryscope.pipeline.settings import PickingSettings

MAX_PICKS = 50
_MAX_CANDIDATES = 200
_HALF_SCORE_DEPTH_M = 0.05  # a berry this far behind the nearest one has half its pick score
_EDGE_PIXELS = 2
_EMA_DECAY = 0.8  # the fraction of a berry's priority that carries over to the next frame
_HYSTERESIS_RATIO = 1.5
_MIN_SCORE_SUM = 0.005
_DEFAULT_FOV_DEG = 64  # for ranking without intrinsics
_KEYS_PER_TRACKER = 1 << 32
_POSE_TIMEOUT_S = 0.1
_BAG_READ_AHEAD_S = 2.0
_PICK_DTYPE = np.dtype(
    [
        ("index", np.intp),
        ("priority", float),
        ("visible_fraction", float),
        ("clearance_m", float),
        ("approach", float, 3),
    ]
)


@dataclass(frozen=True, eq=False)
class PickRanking:
    picks: np.ndarray
    """Rows of `_PICK_DTYPE`, best first. `approach` is in the camera's optical frame."""
    view: BerryView
    robot_frame: str | None = None
    camera_pose: np.ndarray | None = None
    """(4, 4) from the optical frame to `robot_frame`. None if there is no such frame, or no pose at capture time."""
    scene_pose: np.ndarray | None = None
    problem: str | None = None
    """Why no berry can be offered."""
    is_paused: bool = False

    @property
    def indices(self) -> np.ndarray:
        return self.picks["index"]


class PickRanker:
    """A ranking that is stable enough for an arm to follow.

    Scores and boxes jitter, so a priority is an exponential moving average of pick scores, with a miss as zero. The top
    pick has hysteresis: it changes only when another is clearly better.
    """

    def __init__(self) -> None:
        self._score_sums: dict[int, float] = {}
        self._weight = 0.0
        self._top_track_id: int | None = None

    def update(self, ids: list[int], pick_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices that sort the tracks `ids` best first, and their priorities in that order."""
        sums = {track_id: _EMA_DECAY * total for track_id, total in self._score_sums.items() if total > _MIN_SCORE_SUM}
        for track_id, pick_score in zip(ids, pick_scores.tolist(), strict=True):
            sums[track_id] = sums.get(track_id, 0.0) + pick_score
        self._score_sums, self._weight = sums, _EMA_DECAY * self._weight + 1
        if not ids:
            return np.empty(0, np.intp), pick_scores

        priorities = np.minimum([sums[track_id] / self._weight for track_id in ids], 1)
        first = int(priorities.argmax())
        incumbent = ids.index(self._top_track_id) if self._top_track_id in ids else first
        if _HYSTERESIS_RATIO * priorities[incumbent] >= priorities[first]:
            priorities[incumbent], first = priorities[first], incumbent
        self._top_track_id = ids[first]
        order = np.lexsort((np.arange(len(ids)) != first, -priorities))  # the best pick wins a tie
        return order, priorities[order]


class PickPlanner:
    """One camera's picks. The counting thread calls `rank_berries` and `close`; any thread may call the rest."""

    def __init__(self, settings: PickingSettings, camera: Camera, transforms: TransformBuffer) -> None:
        self.is_paused = False
        self.problem: str | None = None
        self._settings, self._camera, self._transforms = settings, camera, transforms
        self._mask = GripperMask(settings.gripper_mask) if settings.gripper_mask else None
        translation_m, quaternion = settings.camera_translation_m, settings.camera_quaternion_xyzw
        self._hand_eye = build_matrix(translation_m, quaternion) if translation_m and quaternion else np.eye(4)
        self._bag_messages, self._bag_time = iter_bag_transforms(camera.files), 0.0
        self._exclusions, self._lock = PickExclusions(settings.exclusion_s), threading.Lock()
        self._ranker, self._key_offset = PickRanker(), 0
        self._tracker: object = None

    def close(self) -> None:
        self._bag_messages.close()

    def remove_masked(self, frame: Frame, detections: Detections) -> Detections:
        """Drop the detections centered on the gripper, which move with the camera and would be counted repeatedly."""
        if not self._mask:
            return detections
        x, y = (detections.boxes[:, :2] + detections.boxes[:, 2:]).T / 2
        return detections[~self._mask.contains_points(x, y, frame.picture)]

    def exclude_berry(self, track_id: int | None, robot_xyz_m: tuple[float, ...] | None, is_picked: bool) -> None:
        """Stop offering this camera's berry `track_id` or, if that was never offered, the one at `robot_xyz_m`."""
        with self._lock:
            key = None if track_id is None else self._key_offset + track_id
            if not self._exclusions.add_berry(key, robot_xyz_m if self._settings.robot_frame else None, is_picked):
                raise BerryscopeError(
                    "unknown berry; pass a track_id from this camera's picks (with camera, if the command goes to all "
                    "cameras), or robot_xyz_m if [picking] robot_frame is set"
                )

    def apply_commands(self, ranking: PickRanking) -> PickRanking:
        """Return `ranking` without the picks that commands have withdrawn since it was computed."""
        with self._lock:
            picks = ranking.picks[:0] if self.is_paused else ranking.picks
            if len(picks) and ranking.scene_pose is not None:
                picks = picks[~self._exclusions.match_berries(ranking.view, ranking.scene_pose)[ranking.indices]]
            return replace(ranking, picks=picks, is_paused=self.is_paused)

    def rank_berries(self, frame: Frame, detections: Detections, tracked: TrackedFrame, tracker: object) -> PickRanking:
        """Rank a frame's berries. `tracker` is the owner of their track IDs, or None if those are valid only once."""
        pose, self.problem = self._get_camera_pose(frame)
        with self._lock:
            if tracker is None or tracker is not self._tracker:
                self._tracker, self._ranker = tracker, PickRanker()
                self._key_offset += _KEYS_PER_TRACKER
            view, robot_frame = _build_view(frame, tracked, self._key_offset), self._settings.robot_frame
            if pose is None:
                return PickRanking(np.empty(0, _PICK_DTYPE), view, robot_frame, problem=self.problem)
            scene_pose = self._exclusions.update_scene_pose(view, pose, tracked.linked)
            # The track's vote is not enough: an unripe berry can inherit the track of the ripe one that hid it.
            is_ripe = (tracked.berries.classes == MATURE) & (detections.classes == MATURE)
            is_candidate = is_ripe & ~tracked.behind & self._is_reachable(transform_points(pose, view.xyz_m))
            indices = np.flatnonzero(is_candidate & ~self._exclusions.match_berries(view, scene_pose))
            indices = indices[view.xyz_m[indices, 2].argsort()[:_MAX_CANDIDATES]]
            picks = _score_picks(
                frame, detections, view, indices, np.flatnonzero(~is_ripe & ~tracked.behind), self._mask
            )
            order, priorities = self._ranker.update(view.keys[indices].tolist(), picks["priority"])
            picks = picks[order[:MAX_PICKS]]
            picks["priority"] = priorities[:MAX_PICKS]
            self._exclusions.record_offers(view, scene_pose, picks["index"])
        return PickRanking(picks, view, robot_frame, pose if robot_frame else None, scene_pose)

    def _get_camera_pose(self, frame: Frame) -> tuple[np.ndarray | None, str | None]:
        """Return the (4, 4) pose at capture time, which is the identity without a robot frame; or None and why."""
        settings, time = self._settings, frame.captured_at if frame.stamp_ns is None else frame.stamp_ns / 1e9
        has_workspace = settings.workspace_min_m or settings.workspace_max_m or settings.max_reach_m
        if not frame.intrinsics and (settings.robot_frame or has_workspace):
            return None, "berry positions are unknown without intrinsics; set [camera] fov_deg, or publish camera_info"
        if not (settings.robot_frame and settings.is_pose_streamed):
            return self._hand_eye, None
        while self._bag_time < time + _BAG_READ_AHEAD_S and (item := next(self._bag_messages, None)):
            self._bag_time = self._transforms.add_tf_message(*item)
        source = settings.mount_frame or frame.frame_id or self._camera.label or "camera"
        try:
            timeout_s = _POSE_TIMEOUT_S if self._camera.live else 0
            return self._transforms.get_transform(settings.robot_frame, source, time, timeout_s) @ self._hand_eye, None
        except BerryscopeError as error:
            return None, str(error)

    def _is_reachable(self, xyz_m: np.ndarray) -> np.ndarray:
        settings = self._settings
        is_in_box = (xyz_m >= (settings.workspace_min_m or -np.inf)) & (xyz_m <= (settings.workspace_max_m or np.inf))
        return is_in_box.all(axis=1) & (np.linalg.norm(xyz_m, axis=1) <= (settings.max_reach_m or np.inf))


def _build_view(frame: Frame, tracked: TrackedFrame, key_offset: int) -> BerryView:
    berries, size = tracked.berries, (frame.picture.shape[1], frame.picture.shape[0])
    intrinsics = frame.intrinsics or Intrinsics.from_field_of_view(_DEFAULT_FOV_DEG, *size)
    xyz_m, is_measured = tracked.xyz_m, tracked.depth_measured
    if xyz_m is None:
        xyz_m, is_measured = locate_berries(berries, intrinsics, frame.depth, size)
    diameters_m = np.maximum(berries.box_sizes, 1) * xyz_m[:, 2] / intrinsics.fx
    keys = tracked.track_ids.astype(np.int64) + key_offset
    return BerryView(keys, xyz_m.astype(float), diameters_m, is_measured, frame.seconds)


def _score_picks(
    frame: Frame,
    berries: Detections,
    view: BerryView,
    indices: np.ndarray,
    unripe: np.ndarray,
    mask: GripperMask | None,
) -> np.ndarray:
    """Return a row of `_PICK_DTYPE` for each of `indices`, with this frame's pick score, 0 to 1, as its priority.

    The best berry is confidently detected, near, visible, not truncated, and clear of unripe fruit.
    """
    picks = np.zeros(len(indices), _PICK_DTYPE)
    if not len(indices):
        return picks
    picks["index"] = indices
    picks["visible_fraction"], to_hidden = pick_geometry.measure_occlusion(frame, berries.boxes, view, indices, mask)
    picks["clearance_m"], to_unripe = pick_geometry.measure_clearance(view, indices, unripe)
    picks["approach"] = pick_geometry.compute_approaches(view.xyz_m[indices], to_unripe + 4 * to_hidden)

    depths_m, is_measured, boxes = view.xyz_m[indices, 2], view.is_measured[indices], berries.boxes[indices]
    if is_measured.any():
        offsets = np.maximum(depths_m - depths_m[is_measured].min(), 0) / _HALF_SCORE_DEPTH_M
        proximity = np.where(is_measured, 1, 0.5) / (1 + offsets**2)
    else:  # estimated depths are too noisy for a steep weighting
        proximity = np.sqrt(depths_m.min() / depths_m)
    is_inside = ((boxes[:, :2] > _EDGE_PIXELS) & (boxes[:, 2:] + _EDGE_PIXELS < frame.picture.shape[1::-1])).all(axis=1)
    accessibility = picks["visible_fraction"] * np.minimum(0.5 + picks["clearance_m"] / view.diameters_m[indices], 1)
    picks["priority"] = berries.scores[indices] * proximity * accessibility * np.where(is_inside, 1, 0.25)
    return picks
