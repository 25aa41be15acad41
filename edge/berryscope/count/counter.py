"""The counter of one pass: it adds each frame to the map, and reports a berry when it leaves the view."""

from dataclasses import replace

import numpy as np

from berryscope.count.association import Matches
from berryscope.count.confirmation import LOW_FRAME_RATE_STEP, MAX_FRAME_STRIDE, TrackConfirmation
from berryscope.count.features import FrameFeatures
from berryscope.count.loop_closure import close_loop, has_drifted
from berryscope.count.measurements import Intrinsics, Measurements
from berryscope.count.motion_estimation import MAX_UNCONFIRMED_FRAMES, MIN_INLIERS, MotionEstimator, TrackingState
from berryscope.count.results import CountedBerries, TrackedFrame
from berryscope.count.snapshot import Snapshot
from berryscope.detections import MATURITIES, Detections
from berryscope.lens import Distortion

MAX_OUT_OF_VIEW_TRACKS = 4000  # kept on the map, so that backing up does not count them again

_MAX_SNAPSHOT_TRACKS = 500
_RESUME_ID_OFFSET = 100_000  # more ids than can be assigned between a snapshot and a crash
_DRIFT_CORRECTION_INTERVAL, _PRUNE_INTERVAL = 4, 32  # frames
_LOOP_SEARCH_FRAMES = 1000  # loop closure is attempted for this long after a frame without berry matches
_MAX_TENTATIVE_AGE = 60  # frames without a hit before an unconfirmed track is pruned
_SCALE_CORRECTION_RATE = 0.045  # fraction of the scale error that is removed per unit of frame weight
_RECOVERY_FRAMES = 10  # consecutive tracked frames before `linked` is true again
_MAX_COASTED_DISTANCE = 0.75  # in view widths: coasting farther misses berries
# At a low frame rate, a frame with a smaller ratio of inliers to matches is ambiguous: it splits and merges tracks.
_MIN_INLIER_RATIO = 0.8
_MAX_AMBIGUOUS_DISTANCE, _MAX_AMBIGUOUS_FRACTION = 0.5, 0.4  # in view widths, and of the distance traveled
_CONVERGENCE_FRAMES = 3  # until parallax has corrected a track's depth
_MIN_PROCESSED_FPS = 10
_MAX_STEP = 0.055  # in view widths, between processed frames


class PassCounter:
    """Counts the distinct berries of one pass. `threshold` is the detector's score threshold.

    `resume` is a `snapshot()` of the same pass. `logged` is the pass's berry count in the log, which exceeds the
    snapshot's if berries were reported between the snapshot and a crash. To start the next plot without recounting
    the berries at its border, resume from the previous plot's snapshot with `logged=0`.
    `same_pass` says whether `metres` and `lost_tracking` continue from the snapshot; the default is `logged > 0`.
    """

    def __init__(
        self, threshold: float, resume: bytes | None = None, logged: int = 0, same_pass: bool | None = None
    ) -> None:
        saved = Snapshot.from_bytes(resume) if resume else Snapshot.create_empty()
        if resume and same_pass is not False:
            saved.berry_map.next_id += _RESUME_ID_OFFSET
        self._restore_state(saved, threshold, logged, logged > 0 if same_pass is None else same_pass)

    def start_next_pass(self, threshold: float, logged: int = 0) -> None:
        """Count from zero on the same map: the in-place form of resuming from `snapshot()` with `same_pass=False`."""
        self._restore_state(self._build_snapshot(), threshold, logged, same_pass=False)

    def _restore_state(self, saved: Snapshot, threshold: float, logged: int, same_pass: bool) -> None:
        self.threshold = threshold
        self.lost_tracking = saved.lost_tracking and same_pass
        """Whether tracking was lost during this pass, so that its count is an estimate."""
        self.max_displacement = 0.0
        """The camera's largest distance from where this counter started, in view widths."""
        self.measured_step = np.inf
        """The camera's motion between the last two frames, in view widths. Infinite unless their berries matched."""
        self._map, self._odometer, self._motion = saved.berry_map, saved.odometer, MotionEstimator(saved.thumbnail)
        self._confirmation = TrackConfirmation(is_resumed=self._map.frame_count > 0)
        if not same_pass:
            self._odometer.start_plot()
        self._first_id, self._first_frame = self._map.next_id, self._map.frame_count + 1
        self._logged_after_snapshot = min(max(0, logged - saved.reported_count), len(self._find_countable_in_view()))
        self._reported_count = logged - self._logged_after_snapshot
        self._reported_by_class = np.zeros(len(MATURITIES), np.int64)
        self._last_frame_number: int | None = None
        self._displacement, self._coasted_distance, self._scale_weight = np.zeros(3), 0.0, 0.0
        self._ambiguous_distance = self._traveled_distance = 0.0
        self._unlinked_until = self._loop_search_until = self._matched_frames = 0

    @property
    def counts(self) -> dict[str, int]:
        """Berries by maturity since construction: those reported, and those in view that `finish` would report."""
        classes = self._get_voted_classes(self._exclude_logged(self._find_countable_in_view()))
        counts = self._reported_by_class + np.bincount(classes, minlength=len(MATURITIES))
        return dict(zip(MATURITIES, counts.tolist(), strict=True))

    @property
    def metres(self) -> float:
        """The row length that the pass has covered. Backing up adds nothing."""
        return self._odometer.length_m

    @property
    def linked(self) -> bool:
        """False from a frame in which tracking is lost until 10 consecutive frames are tracked."""
        return self._map.frame_count >= self._unlinked_until

    def frames_to_skip(self, fps: float) -> int:
        """Return how many frames of a video at `fps` may be skipped after each processed frame."""
        if self._matched_frames < _CONVERGENCE_FRAMES:
            return 0
        step = np.linalg.norm(self._motion.velocity_m) / self._odometer.view_size_m.max()
        return max(0, int(min(fps / _MIN_PROCESSED_FPS + 0.1, _MAX_STEP / (step + 1e-9), MAX_FRAME_STRIDE)) - 1)

    def update(
        self,
        picture: np.ndarray,
        detections: Detections,
        number: int | None = None,
        *,
        intrinsics: Intrinsics | None = None,
        depth: np.ndarray | None = None,
        distortion: Distortion | None = None,
    ) -> TrackedFrame:
        """Track the next frame: `picture` is (H, W, 3) uint8 BGR, and a gap in `number` indicates dropped frames.

        `depth` is aligned to the image, in float metres or uint16 millimetres, with 0 or NaN in holes.
        """
        return self.track_frame(FrameFeatures.from_image(picture, detections, number, intrinsics, depth, distortion))

    def track_frame(self, features: FrameFeatures) -> TrackedFrame:
        """Like `update`, for a frame whose `features` are already extracted."""
        image, detections, measurements, number, intrinsics = features
        last_number, self._last_frame_number = self._last_frame_number, number
        elapsed_frames = 1 if number is None or last_number is None else max(1, number - last_number)
        if self._map.frame_count % _PRUNE_INTERVAL == 0:
            self._prune_tracks()
        self._map.frame_count += 1

        previous_pose, previous_submap_id, odometer = self._map.pose, self._map.submap_id, self._odometer
        estimate, state = self._motion.estimate_pose(self._map, image, measurements, elapsed_frames, odometer.depth_m)
        indices, depths_m = self._map.update_tracks(measurements, estimate)
        tracks, xyz_m = self._map.tracks, np.vstack([measurements.points * depths_m, depths_m])
        just_converged = tracks.hit_counts[indices] == _CONVERGENCE_FRAMES
        is_background_row = odometer.classify_background(xyz_m, tracks.relative_depth_std[indices], just_converged)
        tracks.is_background_row[indices] = is_background_row
        step = odometer.update(previous_pose, estimate.pose, measurements.image_extent, depths_m[~is_background_row])
        self._displacement += step
        self.max_displacement = max(self.max_displacement, float(np.sqrt(self._displacement @ self._displacement)))

        is_new_view = len(indices) - len(estimate.matches.measurement_indices) >= max(MIN_INLIERS, len(indices) / 2)
        weight = self._confirmation.compute_frame_weight(step, elapsed_frames, is_new_view)
        self._confirmation.add_votes(tracks, indices, detections)
        in_view, is_lost = self._correct_drift(measurements, estimate.matches, state, indices, weight)
        if self._map.pose is not estimate.pose and self._map.submap_id == previous_submap_id:  # a loop in one submap
            odometer.update(estimate.pose, self._map.pose, measurements.image_extent, np.empty(0))
        self._record_tracking_state(state, is_lost, step, len(measurements))
        self._record_ambiguity(estimate.matches)
        exited = tracks.set_in_view(np.concatenate([in_view, indices]))
        self._confirmation.add_view_weights(tracks, indices, measurements, previous_pose)
        counted = self._report_tracks(self._select_countable(exited, is_lost))
        return TrackedFrame(
            berries=replace(detections, classes=self._get_voted_classes(indices)),
            track_ids=tracks.ids[indices],
            counts=self.counts,
            counted=counted,
            xyz_m=None if intrinsics is None else xyz_m.T.astype(np.float32, order="C"),
            depth_measured=measurements.depths_m > 0,
            behind=is_background_row,
            linked=self.linked,
        )

    def finish(self) -> CountedBerries:
        """Report the berries still in view."""
        return self._report_tracks(self._find_countable_in_view())

    def snapshot(self) -> bytes:
        """Serialize the map near the camera, for the `resume` parameter."""
        return self._build_snapshot().to_bytes()

    def _build_snapshot(self) -> Snapshot:
        tracks, thumbnail = self._map.tracks, self._motion.thumbnail
        local_map = replace(self._map, tracks=tracks.select_recent(tracks.hit_counts > 0, _MAX_SNAPSHOT_TRACKS))
        return Snapshot(local_map, self._odometer, thumbnail, self._reported_count, self.lost_tracking)

    def _correct_drift(
        self, measurements: Measurements, matches: Matches, state: TrackingState, indices: np.ndarray, weight: float
    ) -> tuple[np.ndarray, bool]:
        """Correct the scale and close loops. Return the track indices in view, and whether tracking is still lost."""
        frame, is_lost = self._map.frame_count, state is TrackingState.LOST
        self._scale_weight += weight
        if state is not TrackingState.MATCHED and frame > 1:
            self._loop_search_until = frame + _LOOP_SEARCH_FRAMES
        is_due = frame % _DRIFT_CORRECTION_INTERVAL == 0
        if is_due:
            self._map.correct_scale(measurements, indices, min(0.5, _SCALE_CORRECTION_RATE * self._scale_weight))
            self._scale_weight = 0
        may_have_duplicates = is_due and (frame < self._loop_search_until or has_drifted(self._map, matches.projected))
        if (is_lost or may_have_duplicates) and close_loop(self._map, measurements):
            matches, is_lost = self._map.localize_camera(measurements, self._map.pose, allow_jump=False).matches, False
        return matches.projected.indices, is_lost

    def _record_tracking_state(self, state: TrackingState, is_lost: bool, step: np.ndarray, berry_count: int) -> None:
        frame, is_coasting = self._map.frame_count, state is TrackingState.COASTING
        is_matched = state is TrackingState.MATCHED and berry_count >= MIN_INLIERS
        self._matched_frames = self._matched_frames + 1 if is_matched else 0
        distance = float(np.sqrt(step @ step))
        self.measured_step = distance if state is TrackingState.MATCHED else np.inf
        self._coasted_distance = self._coasted_distance + distance if is_coasting else 0
        if is_lost:
            self._odometer.advance_half_view()
        # A different camera position in the first frame after a restart is not a tracking failure.
        if (is_lost and frame > self._first_frame) or self._coasted_distance > _MAX_COASTED_DISTANCE:
            self.lost_tracking, self._unlinked_until = True, frame + _RECOVERY_FRAMES

    def _record_ambiguity(self, matches: Matches) -> None:
        """Set `lost_tracking` if much of the pass has too low a frame rate for its motion, although frames link."""
        if self.measured_step == np.inf:
            return
        self._traveled_distance += self.measured_step
        is_ambiguous = matches.inlier_count + 1 < _MIN_INLIER_RATIO * len(matches.inlier_mask)
        if is_ambiguous and self.measured_step > LOW_FRAME_RATE_STEP:
            self._ambiguous_distance += self.measured_step
            limit = max(_MAX_AMBIGUOUS_DISTANCE, _MAX_AMBIGUOUS_FRACTION * self._traveled_distance)
            self.lost_tracking |= self._ambiguous_distance > limit

    def _get_voted_classes(self, indices: np.ndarray) -> np.ndarray:
        return self._map.tracks.class_votes.take(indices, axis=0).argmax(axis=1)

    def _find_countable_in_view(self) -> np.ndarray:
        return self._select_countable(np.flatnonzero(self._map.tracks.is_in_view))

    def _select_countable(self, indices: np.ndarray, is_lost: bool = False) -> np.ndarray:
        """Return the `indices` of tracks that are confirmed, not yet reported and not in the background row."""
        tracks = self._map.tracks
        indices = indices[~(tracks.is_reported[indices] | tracks.is_background_row[indices])]
        is_countable = self._confirmation.is_confirmed(tracks, indices)
        if is_lost:
            # The previous frames' tracks had no time to be confirmed, and their overlap with this frame is unknown.
            # So half of them count, and the others are assumed to be in this frame.
            is_interrupted = tracks.last_hit_frames[indices] >= self._map.frame_count - 1 - MAX_UNCONFIRMED_FRAMES
            is_countable |= is_interrupted & (tracks.ids[indices] % 2 == 0)
        return indices[is_countable]

    def _exclude_logged(self, indices: np.ndarray) -> np.ndarray:
        """Drop from `indices` the berries logged after the snapshot: its first tracks to leave the view."""
        if not self._logged_after_snapshot:
            return indices
        restored = np.flatnonzero(self._map.tracks.ids[indices] < self._first_id)
        return np.delete(indices, restored[: self._logged_after_snapshot])

    def _report_tracks(self, countable: np.ndarray) -> CountedBerries:
        """Mark the tracks at `countable` as reported, and return those that are not yet in the log."""
        tracks = self._map.tracks
        tracks.is_reported[countable] = True
        indices = self._exclude_logged(countable)
        self._logged_after_snapshot -= len(countable) - len(indices)
        self._reported_count += len(countable)
        votes, (sums, weights) = tracks.class_votes[indices], tracks.diameter_sums[indices].T
        classes, scores = votes.argmax(axis=1), votes.sum(axis=1) / tracks.weight_sums[indices]
        self._reported_by_class += np.bincount(classes, minlength=len(MATURITIES))
        diameters_mm = sums / np.where(weights > 0, weights, np.nan) if weights.any() else None
        return CountedBerries(tracks.ids[indices], classes, scores, diameters_mm)

    def _prune_tracks(self) -> None:
        """Drop stale unconfirmed tracks, and the oldest tracks beyond `MAX_OUT_OF_VIEW_TRACKS`."""
        tracks = self._map.tracks
        keep = tracks.is_reported | (tracks.last_hit_frames > self._map.frame_count - _MAX_TENTATIVE_AGE)
        keep |= self._confirmation.is_confirmed(tracks, np.arange(len(tracks)))
        self._map.tracks = tracks.select_recent(keep, MAX_OUT_OF_VIEW_TRACKS)
