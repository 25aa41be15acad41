"""Track confirmation and maturity voting.

A frame has weight 1 when the camera has moved 2% of the view since the previous one. Evidence therefore grows with
distance, and a count depends on neither speed nor frame rate. Scores enter only by their rank, so it does not depend
on a model's score scale either.
"""

import numpy as np

from berryscope.count.measurements import Measurements
from berryscope.count.pose import Pose
from berryscope.count.tracks import MIN_DEPTH_M, Tracks
from berryscope.detections import Detections

MAX_FRAME_STRIDE = 8  # a frame's weight includes the frames skipped before it, up to this many in all
LOW_FRAME_RATE_STEP = 0.08  # in view widths: above it, berries are in few frames, and more easily confused

_UNIT_STEP, _VIEWPOINT_RADIUS = 0.02, 0.25  # in view widths
_SATURATION_WEIGHT = 3.0  # weight above this counts a quarter, as one frame carries limited information
_STATIONARY_WEIGHT, _STATIONARY_FRAMES = 0.4, 15

_MIN_EVIDENCE = 3.6  # sum of frame weights, each times the relative rank of the detection's score
_MIN_HIT_RATIO = 0.5  # of the frame weight during which a track was in view
_MIN_HITS = 3
_MIN_HIT_STREAK = 11
_SCORE_HISTORY_LENGTH = 1000


class TrackConfirmation:
    def __init__(self, is_resumed: bool) -> None:
        self._frame_count = 2 * _MIN_HITS if is_resumed else 0
        self._displacement, self._max_distance, self._viewpoint_frames = np.zeros(3), 0.0, 0
        self._weight = self._motion_weight = 0.0
        self._min_hits = _MIN_HITS
        self._total_motion_weight = np.inf if is_resumed else 0.0
        self._scores = np.empty(0, np.float32)

    def compute_frame_weight(self, step: np.ndarray, elapsed_frames: int, is_new_view: bool) -> float:
        """Return the weight of a frame after a (3,) `step` in view widths. Camera shake adds no distance.

        The first frames at each viewpoint have a minimum weight, so that a stationary camera counts. It decays, or
        false positives would accumulate into berries.
        """
        if is_new_view or self._max_distance >= _VIEWPOINT_RADIUS:
            self._displacement, self._max_distance, self._viewpoint_frames = np.zeros(3), 0.0, 0
        self._displacement += step
        progress = max(0.0, float(np.sqrt(self._displacement @ self._displacement)) - self._max_distance)
        elapsed_frames = min(elapsed_frames, MAX_FRAME_STRIDE)
        self._max_distance += progress
        self._viewpoint_frames += elapsed_frames
        min_weight = _STATIONARY_WEIGHT * elapsed_frames * min(1, _STATIONARY_FRAMES / self._viewpoint_frames) ** 2
        weight = progress / _UNIT_STEP
        self._motion_weight = min(weight, _SATURATION_WEIGHT + (weight - _SATURATION_WEIGHT) / 4)
        self._weight = max(min_weight, self._motion_weight)
        self._total_motion_weight += self._motion_weight
        self._frame_count += 1
        self._min_hits = 1 if progress > LOW_FRAME_RATE_STEP else min(_MIN_HITS, (self._frame_count + 1) // 2)
        return self._weight

    def add_votes(self, tracks: Tracks, indices: np.ndarray, detections: Detections) -> None:
        """Add the frame's `detections` to their tracks at `indices`."""
        weight, scores = self._weight, detections.scores
        self._scores = np.concatenate([self._scores[-_SCORE_HISTORY_LENGTH:], scores])
        history = np.sort(self._scores)
        relative_ranks = (history.searchsorted(scores) + history.searchsorted(scores, "right")) / max(1, len(history))
        tracks.evidence_sums[indices] += weight * relative_ranks  # the median has rank 1
        if self._motion_weight < _STATIONARY_WEIGHT:  # the weight may have decayed before a berry came into view
            tracks.evidence_sums[indices[tracks.hit_streaks[indices] == _MIN_HIT_STREAK]] += _MIN_EVIDENCE
        tracks.class_votes[indices, detections.classes] += weight * scores
        tracks.weight_sums[indices] += weight
        if detections.diameters_mm is not None:
            tracks.diameter_sums[indices, 0] += weight * np.nan_to_num(detections.diameters_mm)
            tracks.diameter_sums[indices, 1] += weight * (detections.diameters_mm > 0)

    def add_view_weights(
        self, tracks: Tracks, indices: np.ndarray, measurements: Measurements, previous_pose: Pose
    ) -> None:
        """Add the frame's weight to the tracks in view. Those at `indices` have the `measurements`.

        A new track also gets the weight of the frames since it entered the view, extrapolated from its last motion.
        """
        is_new = tracks.hit_counts[indices] == 1
        new, points = indices[is_new], measurements.points[:, is_new]
        previous = previous_pose.to_camera(tracks.positions_m[new])
        flow = previous[:2] / np.maximum(previous[2], MIN_DEPTH_M) - points
        borders = np.where(flow < 0, measurements.image_bounds[:2, None], measurements.image_bounds[2:, None])
        missed_frames = np.floor(np.abs(borders - points) / (np.abs(flow) + 1e-9)).min(axis=0)
        tracks.view_weight_sums[new] = np.minimum(missed_frames * self._motion_weight, self._total_motion_weight)
        tracks.view_weight_sums[tracks.is_in_view] += self._weight

    def is_confirmed(self, tracks: Tracks, indices: np.ndarray) -> np.ndarray:
        """Return a mask of the tracks at `indices` that count: those with enough evidence, or with few misses.

        The first ignores misses, as leaves occlude most berries at times. The second covers berries that are in few
        frames: at the ends of a pass, at a low frame rate, or in a one-frame video, which counts like a still.
        """
        is_frequent = tracks.weight_sums[indices] >= _MIN_HIT_RATIO * tracks.view_weight_sums[indices]
        is_frequent &= tracks.hit_counts[indices] >= self._min_hits
        return is_frequent | (tracks.evidence_sums[indices] >= _MIN_EVIDENCE)
