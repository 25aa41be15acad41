"""The 3D map of one pass: berry tracks as landmarks, and the camera pose."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from berryscope.count.association import BOX_STD, Matches, associate_tracks
from berryscope.count.localization import estimate_camera_pose
from berryscope.count.measurements import DEFAULT_DIAMETER_M, Measurements, normalize_rows
from berryscope.count.pose import Pose
from berryscope.count.tracks import MIN_DEPTH_M, ProjectedTracks, Tracks

# Standard deviations of a depth, relative to it.
_SIZE_DEPTH_STD, _TRUNCATED_DEPTH_STD, _SENSOR_DEPTH_STD = 0.28, 0.4, 0.03
_DEPTH_STD_PER_FRAME = 0.01
_REPEAT_SIZE_WEIGHT = 0.05  # of a track's later size measurements relative to its first, as their errors are correlated

_SEARCH_MARGIN = 0.3  # in image widths, for tracks that a camera jump may have brought into view
_MAX_DEPTH_RATIO = 2.5  # a track this many times deeper than at its last hit has left the view
_DESCRIPTOR_ALPHA, _SIZE_ALPHA = 0.3, 0.4  # weight of the latest measurement in a track's moving averages
_MAX_SINGLE_HIT_AGE, _MIN_REVISIT_AGE = 8, 16  # frames
_MAX_PROCESS_NOISE_STD = 0.4


class PoseEstimate(NamedTuple):
    pose: Pose
    matches: Matches


@dataclass(eq=False)
class BerryMap:
    tracks: Tracks = field(default_factory=Tracks)
    pose: Pose = field(default_factory=Pose)
    submap_id: int = 0
    frame_count: int = 0
    next_id: int = 1
    median_diameter_m: float = DEFAULT_DIAMETER_M  # measured by a depth camera; without one, it sets the map's scale
    process_noise_std: float = 0.15  # the berries' own motion per frame, as from wind, in diameters

    def localize_camera(
        self, measurements: Measurements, pose: Pose, mask: np.ndarray | None = None, allow_jump: bool = True
    ) -> PoseEstimate:
        """Refine the initial `pose` and associate `measurements` with tracks, without modifying the map.

        `mask` selects the tracks to use, by default those of the current submap.
        """
        tracks, margin = self.tracks, _SEARCH_MARGIN * measurements.image_extent.max()
        mask = tracks.submap_ids == self.submap_id if mask is None else mask
        for _ in range(2):  # a long jump brings other tracks into view
            initial = tracks.project_to_image(self._find_near_tracks(measurements, pose, mask, margin), pose)
            pose = estimate_camera_pose(tracks, initial, measurements, pose, allow_jump)
            projected = tracks.project_to_image(initial.indices, pose)
            if np.abs(projected.points - initial.points).max(initial=0) < margin:
                break
        projected = projected[np.flatnonzero(measurements.is_in_image(projected.points, projected.sizes))]
        matches = associate_tracks(tracks, projected, measurements, self.frame_count, self.process_noise_std)
        return PoseEstimate(pose, matches)

    def _find_near_tracks(self, measurements: Measurements, pose: Pose, mask: np.ndarray, margin: float) -> np.ndarray:
        """Return indices of the tracks in `mask` that project to within `margin` of the image at `pose`."""
        tracks = self.tracks
        positions = pose.to_camera(tracks.positions_m)
        depths = np.maximum(positions[2], MIN_DEPTH_M)
        is_near = measurements.is_in_image(positions[:2] / depths, margin)
        # An old track with a single hit is probably a false positive, and would only attract false matches.
        is_plausible = (tracks.hit_counts > 1) | (tracks.last_hit_frames >= self.frame_count - _MAX_SINGLE_HIT_AGE)
        indices = np.flatnonzero(mask & is_near & is_plausible & (depths > MIN_DEPTH_M))
        last_rays_m = tracks.positions_m.take(indices, axis=0) - tracks.ray_origins_m.take(indices, axis=0)
        return indices[depths[indices] < _MAX_DEPTH_RATIO * (last_rays_m @ pose.rotation[2])]

    def update_tracks(self, measurements: Measurements, estimate: PoseEstimate) -> tuple[np.ndarray, np.ndarray]:
        """Update matched tracks and start new ones. Return each measurement's track index and depth in metres."""
        tracks, (self.pose, matches) = self.tracks, estimate
        projected, matched = matches.projected[matches.projected_indices], matches.measurement_indices
        residuals = measurements.points.take(matched, axis=1) - projected.points
        ages = self.frame_count - tracks.last_hit_frames[projected.indices]
        self._apply_local_motion(matches)
        self._correct_revisit_drift(projected, residuals, matches.inlier_mask & (ages > _MIN_REVISIT_AGE))
        self._update_process_noise(projected, residuals, matches.inlier_mask & (ages == 1))
        indices = self._assign_tracks(len(measurements), matched, projected.indices)

        # Fuse the depth from apparent size with the depth from parallax, weighted by precision.
        depths = self.median_diameter_m * measurements.relative_diameters / measurements.sizes
        precision = np.where(measurements.is_truncated, _TRUNCATED_DEPTH_STD**-2, _SIZE_DEPTH_STD**-2)
        parallax_depths, parallax_precision = self._triangulate_depths(projected, residuals / projected.sizes, ages)
        precision[matched] = _REPEAT_SIZE_WEIGHT * precision[matched] + parallax_precision
        depths[matched] *= (parallax_depths / depths[matched]) ** (parallax_precision / precision[matched])
        measured = np.flatnonzero(measurements.depths_m > 0)
        depths[measured], precision[measured] = measurements.depths_m[measured], _SENSOR_DEPTH_STD**-2

        sizes, descriptors = measurements.sizes.copy(), measurements.descriptors.copy()
        sizes[matched] = _SIZE_ALPHA * sizes[matched] + (1 - _SIZE_ALPHA) * projected.sizes
        history = (1 - _DESCRIPTOR_ALPHA) * tracks.descriptors.take(projected.indices, axis=0)
        descriptors[matched] = normalize_rows(_DESCRIPTOR_ALPHA * descriptors.take(matched, axis=0) + history)
        tracks.positions_m[indices] = self.pose.to_map(measurements.points, depths)
        tracks.ray_origins_m[indices] = self.pose.position_m
        tracks.relative_depth_std[indices] = np.sqrt(1 / precision + _DEPTH_STD_PER_FRAME**2)
        tracks.diameters_m[indices], tracks.descriptors[indices] = sizes * depths, descriptors
        tracks.hit_streaks[indices] *= tracks.last_hit_frames[indices] == self.frame_count - 1
        tracks.hit_streaks[indices] += 1
        tracks.last_hit_frames[indices] = self.frame_count
        tracks.hit_counts[indices] += 1
        return indices, depths

    def _assign_tracks(self, measurement_count: int, matched: np.ndarray, matched_tracks: np.ndarray) -> np.ndarray:
        """Return a track index per measurement: `matched_tracks` for those at `matched`, new tracks for the others."""
        indices, new = np.full(measurement_count, -1), self.tracks.append_zeros(measurement_count - len(matched))
        indices[matched] = matched_tracks
        indices[indices < 0] = new
        self.tracks.ids[new], self.tracks.submap_ids[new] = self.next_id + np.arange(len(new)), self.submap_id
        self.next_id += len(new)
        return indices

    def _triangulate_depths(
        self, projected: ProjectedTracks, residuals: np.ndarray, ages: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return depths in metres and their relative precision, after a Kalman update of inverse depth by parallax.

        `residuals` (2, N) are measured minus projected points, in diameters. `ages` are frames since the last hit.
        """
        offsets = projected.depth_uncertainty_offsets / projected.sizes
        depth_std, signal = self.tracks.relative_depth_std[projected.indices], (offsets * offsets).sum(axis=0)
        noise = BOX_STD**2 + (2 * self.process_noise_std * np.minimum(ages, 3)) ** 2
        correction = depth_std * (residuals * offsets).sum(axis=0) / (signal + noise)
        return projected.depths_m / (1 + correction.clip(-0.5, 1)), (1 + signal / noise) / depth_std**2

    def _update_process_noise(self, projected: ProjectedTracks, residuals: np.ndarray, mask: np.ndarray) -> None:
        """Estimate it from the `residuals` in `mask` of tracks with a precise depth, minus the box jitter."""
        indices = np.flatnonzero(mask & (np.hypot(*projected.depth_uncertainty_offsets) < BOX_STD * projected.sizes))
        if len(indices) >= 4:
            residuals = residuals.take(indices, axis=1) / projected.sizes[indices]
            std = float(np.sqrt(max(np.vdot(residuals, residuals) / residuals.size - (BOX_STD / 2) ** 2, 0)))
            self.process_noise_std += 0.2 * (min(1.5 * std, _MAX_PROCESS_NOISE_STD) - self.process_noise_std)

    def _apply_local_motion(self, matches: Matches) -> None:
        """Move each track with its neighbors, so that a missed berry keeps its position within its cluster."""
        shifts_m = (matches.local_motion * matches.projected.depths_m).T @ self.pose.rotation[:2]
        self.tracks.positions_m[matches.projected.indices] += shifts_m

    def _correct_revisit_drift(self, projected: ProjectedTracks, residuals: np.ndarray, is_revisit: np.ndarray) -> None:
        """When the camera backs up, shift the submap's old tracks by the mean residual of the revisited ones."""
        tracks = self.tracks
        if len(revisited := np.flatnonzero(is_revisit & tracks.is_reported[projected.indices])):
            mean_residual_m = residuals[:, revisited] @ projected.depths_m[revisited] / (len(revisited) + 3)
            drift_m = mean_residual_m @ self.pose.rotation[:2]
            is_old = tracks.last_hit_frames < self.frame_count - _MIN_REVISIT_AGE
            indices = np.flatnonzero(is_old & (tracks.submap_ids == self.submap_id))
            tracks.positions_m[indices] += drift_m
            tracks.ray_origins_m[indices] += drift_m

    def correct_scale(self, measurements: Measurements, indices: np.ndarray, rate: float) -> None:
        """Correct monocular scale drift at `rate`, so that the tracks at `indices` have `median_diameter_m`.

        With measured depths the map is already metric, and `median_diameter_m` is corrected instead.
        """
        tracks, is_measured = self.tracks, measurements.depths_m > 0
        has_depth = is_measured.any()
        is_usable = ~measurements.is_truncated & (is_measured == has_depth)
        diameters = np.sort((tracks.diameters_m[indices] / measurements.relative_diameters)[is_usable])
        if not len(diameters):
            return
        weight = rate * len(diameters) / (len(diameters) + 10)
        factor = (diameters[len(diameters) // 2] / self.median_diameter_m) ** weight
        if has_depth:
            self.median_diameter_m *= factor
            return
        for positions in tracks.positions_m, tracks.ray_origins_m:
            positions /= factor
            positions += self.pose.position_m * (1 - 1 / factor)
        tracks.diameters_m /= factor
