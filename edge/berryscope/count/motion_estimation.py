"""Frame-to-frame camera motion: from berry matches, else from the image shift, else at constant velocity."""

from enum import Enum, auto

import numpy as np

from berryscope.count.berry_map import BerryMap, PoseEstimate
from berryscope.count.measurements import Measurements
from berryscope.count.phase_correlation import BLANK_THUMBNAIL, estimate_image_shift, make_thumbnail
from berryscope.count.pose import Pose

MIN_INLIERS = 6  # an inlier count that random matches do not reach

# Inliers as fractions of the maximum match count. An unconstrained pose search finds some at random.
_WEAK_INLIER_RATIO, _RANDOM_INLIER_RATIO, _STRONG_INLIER_RATIO = 0.12, 0.2, 0.4
_RECENT_FRAMES = 2
_SKIP_THUMBNAIL_INLIERS = 40
_MIN_MEASUREMENT_RATIO = 0.3  # of the mean measurement count: a frame with fewer is blurred or occluded
MAX_UNCONFIRMED_FRAMES = 4  # consecutive, before tracking is lost
_MAX_COASTED_FRAMES = 30


class TrackingState(Enum):
    MATCHED = auto()
    IMAGE_SHIFT = auto()
    COASTING = auto()  # no motion measurement: the pose is extrapolated at constant velocity
    LOST = auto()
    """The frame has berries, but not those of the previous frame. They start a new submap."""


class MotionEstimator:
    def __init__(self, thumbnail: np.ndarray) -> None:
        self.thumbnail = thumbnail
        self.velocity_m = np.zeros(3)  # metres per captured frame, in the camera frame
        self._mean_measurement_count = 0.0
        self._unconfirmed_frames = self._first_unconfirmed_id = 0
        self._matched_distance = self._image_distance = 0.1  # decaying sums, over the frames with both estimates

    def estimate_pose(
        self, berry_map: BerryMap, image: np.ndarray, measurements: Measurements, elapsed_frames: int, depth_m: float
    ) -> tuple[PoseEstimate, TrackingState]:
        """Localize `image`, captured `elapsed_frames` after the previous one, whose median berry depth is `depth_m`."""
        predicted_pose = berry_map.pose.apply_motion(self.velocity_m * min(elapsed_frames, _MAX_COASTED_FRAMES))
        estimate, state = berry_map.localize_camera(measurements, predicted_pose), TrackingState.MATCHED
        inlier_count, previous_thumbnail = estimate.matches.inlier_count, self.thumbnail
        random_inlier_count = _RANDOM_INLIER_RATIO * _count_max_matches(berry_map, estimate, measurements)
        is_confirmed = inlier_count >= MIN_INLIERS + random_inlier_count
        # With this many inliers the next frame will have matches too, and a thumbnail costs a tenth of the time.
        skip_thumbnail = is_confirmed and inlier_count >= _SKIP_THUMBNAIL_INLIERS
        self.thumbnail = BLANK_THUMBNAIL if skip_thumbnail else make_thumbnail(image)

        image_step_m = None
        if inlier_count < 2 * MIN_INLIERS or not is_confirmed:
            shift = estimate_image_shift(previous_thumbnail, self.thumbnail)
            image_step_m = None if shift is None else np.append(-shift * measurements.image_extent * depth_m, 0)
        is_pending = self._unconfirmed_frames > 0
        if not is_pending:
            self._first_unconfirmed_id = berry_map.next_id
        if is_confirmed:
            self._unconfirmed_frames = 0
        else:
            estimate, state = self._select_fallback(berry_map, measurements, estimate, predicted_pose, image_step_m)
        if is_pending and not self._unconfirmed_frames and self._has_only_new_inliers(berry_map, estimate):
            state = TrackingState.LOST
            submap_ids, is_new = berry_map.tracks.submap_ids, berry_map.tracks.ids >= self._first_unconfirmed_id
            submap_ids[is_new & (submap_ids == berry_map.submap_id)] = berry_map.frame_count

        if state is TrackingState.LOST:
            berry_map.submap_id, self._first_unconfirmed_id = berry_map.frame_count, 0  # an unused submap id
            estimate = berry_map.localize_camera(measurements, berry_map.pose)
        elif state is not TrackingState.COASTING:
            step_m = estimate.pose.rotation @ (estimate.pose.position_m - berry_map.pose.position_m)
            self.velocity_m += 0.7 * (step_m / elapsed_frames - self.velocity_m)
            if image_step_m is not None and estimate.matches.inlier_count >= 3:
                self._matched_distance = 0.95 * self._matched_distance + float(np.hypot(*step_m[:2])) / depth_m
                self._image_distance = 0.95 * self._image_distance + float(np.hypot(*image_step_m[:2])) / depth_m
        if len(measurements):
            self._mean_measurement_count += 0.2 * (len(measurements) - self._mean_measurement_count)
        return estimate, state

    def _has_only_new_inliers(self, berry_map: BerryMap, estimate: PoseEstimate) -> bool:
        """Return whether the tracks from before the unconfirmed frames are in view, but match no better than at random.

        The weak evidence was then a coincidence after a jump, and `estimate` rests on the tracks started since.
        """
        tracks, matches = berry_map.tracks, estimate.matches
        indices, oldest_frame = matches.projected.indices, berry_map.frame_count - MAX_UNCONFIRMED_FRAMES - 1
        is_old = tracks.ids[indices] < self._first_unconfirmed_id
        expected_count = int(np.count_nonzero(is_old & (tracks.last_hit_frames[indices] >= oldest_frame)))
        inlier_count = np.count_nonzero(is_old[matches.projected_indices] & matches.inlier_mask)
        max_count = min(expected_count, matches.inlier_count)
        return bool(expected_count >= MIN_INLIERS and inlier_count < _STRONG_INLIER_RATIO * max_count)

    def _select_fallback(
        self,
        berry_map: BerryMap,
        measurements: Measurements,
        unconstrained: PoseEstimate,
        predicted_pose: Pose,
        image_step_m: np.ndarray | None,
    ) -> tuple[PoseEstimate, TrackingState]:
        """With few inliers, choose between `unconstrained` and a pose near `image_step_m` or else `predicted_pose`."""
        has_shift, measurement_count = image_step_m is not None, len(measurements)
        if image_step_m is not None:
            # The background shifts less than the berries. The ratio comes from frames that had both estimates.
            ratio = np.clip(self._matched_distance / self._image_distance, 1, 4)
            predicted_pose = berry_map.pose.apply_motion(image_step_m * ratio)
        local = berry_map.localize_camera(measurements, predicted_pose, allow_jump=False)
        max_match_count = _count_max_matches(berry_map, local, measurements)
        # A translation aligns any one berry with any other, so the unconstrained estimate must win by a margin.
        best = unconstrained if unconstrained.matches.inlier_count >= max(3, local.matches.inlier_count + 2) else local
        if best.matches.inlier_count >= max(1, _STRONG_INLIER_RATIO * max_match_count):
            self._unconfirmed_frames = 0
            return best, TrackingState.MATCHED

        unconfirmed = local, TrackingState.IMAGE_SHIFT if has_shift else TrackingState.COASTING
        mean_count = self._mean_measurement_count
        is_occluded = mean_count >= MIN_INLIERS and measurement_count < _MIN_MEASUREMENT_RATIO * mean_count
        has_nothing_to_match = not measurement_count or not berry_map.tracks.is_in_view.any()
        if is_occluded or has_nothing_to_match or (has_shift and max_match_count < MIN_INLIERS):
            return unconfirmed
        # Weak evidence is accepted for a few frames only: a robot's arm, for example, correlates any two images.
        self._unconfirmed_frames += 1
        if self._unconfirmed_frames <= MAX_UNCONFIRMED_FRAMES:
            if local.matches.inlier_count >= 2 + _WEAK_INLIER_RATIO * max_match_count:
                return best, TrackingState.MATCHED
            if has_shift or measurement_count < MIN_INLIERS:
                return unconfirmed
        return local, TrackingState.LOST


def _count_max_matches(berry_map: BerryMap, estimate: PoseEstimate, measurements: Measurements) -> int:
    """Return an upper bound on the matches between `measurements` and the recently detected tracks in view."""
    last_hit_frames = berry_map.tracks.last_hit_frames[estimate.matches.projected.indices]
    return min(len(measurements), int(np.count_nonzero(last_hit_frames >= berry_map.frame_count - _RECENT_FRAMES)))
