"""Relocalization and merging of duplicate tracks, after lost tracking, a restart, or drift where there is no fruit."""

from dataclasses import replace

import numpy as np

from berryscope.count.berry_map import BerryMap, PoseEstimate
from berryscope.count.localization import search_map
from berryscope.count.measurements import Measurements
from berryscope.count.motion_estimation import MIN_INLIERS
from berryscope.count.tracks import NO_SUBMAP, ProjectedTracks

_RECENT_FRAMES = 6
_MIN_INLIER_RATIO = 0.3  # on a large map some cluster always matches at random, but the berries around it do not
_SUMMED_COLUMNS = ("hit_counts", "class_votes", "weight_sums", "view_weight_sums", "evidence_sums", "diameter_sums")


def relocalize_camera(
    berry_map: BerryMap, measurements: Measurements, mask: np.ndarray
) -> tuple[int, PoseEstimate] | None:
    """Search all tracks in `mask` for `measurements`. Return the submap id and pose, or None with too few inliers."""
    tracks, indices = berry_map.tracks, np.flatnonzero(mask)
    if min(len(indices), len(measurements)) < MIN_INLIERS:
        return None
    submap_id, coarse_pose = search_map(tracks, indices, measurements, berry_map.pose.rotation)
    mask = mask & (tracks.submap_ids == submap_id)
    pose = berry_map.localize_camera(measurements, coarse_pose, mask).pose
    estimate = berry_map.localize_camera(measurements, pose, mask, allow_jump=False)
    min_inliers = MIN_INLIERS + _MIN_INLIER_RATIO * min(len(measurements), len(estimate.matches.projected))
    return (submap_id, estimate) if estimate.matches.inlier_count >= min_inliers else None


def has_drifted(berry_map: BerryMap, projected: ProjectedTracks) -> bool:
    """Return whether most of the reported tracks in `projected` have no recent hit, which indicates map drift."""
    reported = projected.indices[berry_map.tracks.is_reported[projected.indices]]
    missed_count = np.count_nonzero(berry_map.tracks.last_hit_frames[reported] < berry_map.frame_count - _RECENT_FRAMES)
    return bool(missed_count >= max(MIN_INLIERS, 0.6 * len(reported)))


def close_loop(berry_map: BerryMap, measurements: Measurements) -> bool:
    """If the recent tracks match older ones, move them and the camera there, merge the duplicates and return True."""
    tracks, pose = berry_map.tracks, berry_map.pose
    is_recent = tracks.last_hit_frames > berry_map.frame_count - _RECENT_FRAMES
    is_recent &= tracks.submap_ids == berry_map.submap_id
    recent = tracks.project_to_image(np.flatnonzero(is_recent), pose)
    descriptors = tracks.descriptors[recent.indices]
    query = replace(measurements, points=recent.points, sizes=recent.sizes, descriptors=descriptors)
    if not (result := relocalize_camera(berry_map, query, ~is_recent & (tracks.submap_ids != NO_SUBMAP))):
        return False
    berry_map.submap_id, (berry_map.pose, matches) = result
    for positions in tracks.positions_m, tracks.ray_origins_m:
        in_camera_m = pose.to_camera(positions[recent.indices]).T
        positions[recent.indices] = in_camera_m @ berry_map.pose.rotation + berry_map.pose.position_m
    tracks.submap_ids[recent.indices] = berry_map.submap_id

    new, old = recent.indices[matches.measurement_indices], matches.projected.indices[matches.projected_indices]
    tracks.ids[new] = tracks.ids[old]
    tracks.is_reported[new] |= tracks.is_reported[old]
    for name in _SUMMED_COLUMNS:
        getattr(tracks, name)[new] += getattr(tracks, name)[old]
    tracks.submap_ids[old], tracks.is_in_view[old] = NO_SUBMAP, False
    return True
