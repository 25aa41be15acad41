"""Track association: match measurements to projected tracks, given the camera pose.

A pair's cost is the negative log odds that it is the same berry, from position, size and appearance.
"""

from dataclasses import dataclass

import numpy as np

from berryscope.count.measurements import Measurements
from berryscope.count.tracks import ProjectedTracks, Tracks

# In berry diameters. Neighbors in a cluster are about 1 apart.
BOX_STD = 0.16
_DRIFT_PER_MISSED_FRAME = 0.04
_MIN_GATING_RADIUS, _MAX_GATING_RADIUS = 2.3, 6.0

_BOX_STD_PIXELS = 1.5  # in addition to BOX_STD
_MAX_PROCESS_NOISE_FRAMES, _MAX_DRIFT_FRAMES = 4, 14  # a missed track's position variance stops growing after these
_LOG_SIZE_STD = 0.25
_NEUTRAL_SIMILARITY = 0.68  # equally likely for the same berry and for two berries of a cluster
_APPEARANCE_COST_SCALE, _MAX_APPEARANCE_COST = 14.0, 4.0  # capped, as a leaf or a shadow can change any descriptor
_MAX_COST = 9.5  # above it, a measurement is more likely a new berry
_MAX_INLIER_COST, _MAX_ANCHOR_COST = 4.0, 2.0  # for a match to support the pose, and to predict its neighbors' motion
_MAX_LOG_DEPTH_RATIO = 0.4  # within a cluster
_PRIOR_WEIGHT = 0.5  # of a track's own position; each neighbor has up to 1
_BLOCK_SIZE = 512  # points compared at once, which bounds memory
_GREEDY_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Matches:
    """M matches: `projected[projected_indices]` with the measurements at `measurement_indices`."""

    projected: ProjectedTracks
    projected_indices: np.ndarray
    measurement_indices: np.ndarray
    inlier_mask: np.ndarray  # (M,) whether the match is reliable enough to support the pose
    local_motion: np.ndarray  # (2, N) for every projected track, the mean residual of its neighbors

    @property
    def inlier_count(self) -> int:
        return int(np.count_nonzero(self.inlier_mask))


def associate_tracks(
    tracks: Tracks, projected: ProjectedTracks, measurements: Measurements, frame: int, process_noise_std: float
) -> Matches:
    """Match one to one. `process_noise_std` is the berries' own motion per frame, in diameters."""
    missed_frames = frame - tracks.last_hit_frames[projected.indices]
    box_variance = BOX_STD**2 + (_BOX_STD_PIXELS * measurements.pixel_size / projected.sizes) ** 2
    variance = box_variance + (process_noise_std * np.minimum(missed_frames, _MAX_PROCESS_NOISE_FRAMES)) ** 2
    variance += (_DRIFT_PER_MISSED_FRAME * np.minimum(missed_frames, _MAX_DRIFT_FRAMES)) ** 2
    gating_radii = 3 * np.sqrt(variance + (projected.depth_uncertainty_offsets**2).sum(axis=0) / projected.sizes**2)
    gating_radii = gating_radii.clip(_MIN_GATING_RADIUS, _MAX_GATING_RADIUS) * projected.sizes
    rows, columns = find_pairs_in_radius(projected.points, measurements.points, gating_radii)  # a sparse cost matrix

    sizes = projected.sizes[rows]
    residuals = (measurements.points.take(columns, axis=1) - projected.points.take(rows, axis=1)) / sizes
    offsets = projected.depth_uncertainty_offsets.take(rows, axis=1) / sizes
    descriptors = tracks.descriptors.take(projected.indices[rows], axis=0)
    cosine_similarity = np.einsum("ij,ij->i", descriptors, measurements.descriptors.take(columns, axis=0))
    base_costs = np.minimum(_APPEARANCE_COST_SCALE * (_NEUTRAL_SIMILARITY - cosine_similarity), _MAX_APPEARANCE_COST)
    base_costs += 0.5 * (np.log(measurements.sizes[columns] / sizes) / _LOG_SIZE_STD) ** 2
    base_costs += (1 / tracks.hit_counts[projected.indices])[rows]  # prefer an established track to a tentative one
    costs = base_costs + _compute_position_cost(residuals, offsets, variance[rows])

    # A cluster sways as a whole, so the lowest-cost matches predict the residuals of their neighbors.
    anchors = match_greedy(rows, columns, costs, _MAX_ANCHOR_COST)
    local_motion, weights = _estimate_local_motion(projected, measurements, rows, columns, anchors)
    local_variance = 1.3 * box_variance + (variance - box_variance) * _PRIOR_WEIGHT / weights
    local_residuals = residuals - local_motion.take(rows, axis=1) / sizes
    costs = np.minimum(costs, base_costs + _compute_position_cost(local_residuals, offsets, local_variance[rows]))

    pairs = match_greedy(rows, columns, costs, _MAX_COST)
    inlier_mask = (costs[pairs] < _MAX_INLIER_COST) & (cosine_similarity[pairs] > _NEUTRAL_SIMILARITY)
    return Matches(projected, rows[pairs], columns[pairs], inlier_mask, local_motion)


def _estimate_local_motion(
    projected: ProjectedTracks, measurements: Measurements, rows: np.ndarray, columns: np.ndarray, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return per track the weighted mean residual (2, N) of nearby anchors at a similar depth, and the weight sum (N,).

    `rows` and `columns` are the gated (track, measurement) pairs, and `anchors` indexes the low-cost matches in them.
    """
    residuals, depths = np.zeros((2, len(measurements))), np.full(len(measurements), np.inf)
    residuals[:, columns[anchors]] = measurements.points[:, columns[anchors]] - projected.points[:, rows[anchors]]
    depths[columns[anchors]] = projected.depths_m[rows[anchors]]
    affinity = np.maximum(1 - (np.log(depths[columns] / projected.depths_m[rows]) / _MAX_LOG_DEPTH_RATIO) ** 2, 0)
    affinity[anchors] = 0  # an anchor must not predict its own residual
    weights = np.bincount(rows, affinity, len(projected)) + _PRIOR_WEIGHT
    sums = np.array([np.bincount(rows, affinity * component[columns], len(projected)) for component in residuals])
    return sums / weights, weights


def _compute_position_cost(residuals: np.ndarray, depth_offsets: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the negative log likelihood of (2, N) `residuals` under a Student's t distribution, robust to outliers.

    The covariance is the isotropic `variance`, plus the depth uncertainty along `depth_offsets`.
    """
    (x, y), (offset_x, offset_y) = residuals, depth_offsets
    major_variance = variance + offset_x * offset_x + offset_y * offset_y
    squared_distance = (x * x + y * y - (x * offset_x + y * offset_y) ** 2 / major_variance) / variance
    return 12 * np.log1p(squared_distance / 20) + 0.5 * np.log(variance * major_variance / BOX_STD**4)


def find_pairs_in_radius(centers: np.ndarray, points: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs of (2, N) `centers` and (2, M) `points` that are closer than the center's radius."""
    # |a - b|² < r² is a·a - r² - 2 a·b + b·b < 0, which one matrix product evaluates for all pairs.
    left, right = np.ones((4, centers.shape[1]), np.float32), np.ones((4, points.shape[1]), np.float32)
    left[:2], left[2] = -2 * centers, (centers * centers).sum(axis=0) - radii * radii
    right[:2], right[3] = points, (points * points).sum(axis=0)
    pairs = [
        start * right.shape[1] + np.flatnonzero(left.T[start : start + _BLOCK_SIZE] @ right < 0)
        for start in range(0, max(1, left.shape[1]), _BLOCK_SIZE)
    ]
    return np.divmod(np.concatenate(pairs), max(1, right.shape[1]))


def match_greedy(rows: np.ndarray, columns: np.ndarray, costs: np.ndarray, max_cost: float) -> np.ndarray:
    """Return indices of the pairs below `max_cost` to keep, lowest cost first, using no row or column twice."""
    candidates = np.flatnonzero(costs < max_cost)
    if not len(candidates):
        return candidates
    candidates = candidates[costs[candidates].argsort()[::-1]]
    best_by_row, best_by_column = np.empty(rows.max() + 1, np.intp), np.empty(columns.max() + 1, np.intp)
    matches = []
    for _ in range(_GREEDY_ROUNDS):
        free_rows, free_columns = rows[candidates], columns[candidates]
        best_by_row[free_rows] = best_by_column[free_columns] = candidates  # the last write has the lowest cost
        is_mutual = best_by_row[free_rows] == best_by_column[free_columns]
        matches.append(candidates[is_mutual])
        best_by_row[free_rows[is_mutual]] = best_by_column[free_columns[is_mutual]] = -1
        candidates = candidates[(best_by_row[free_rows] >= 0) & (best_by_column[free_columns] >= 0)]
        if not len(candidates):
            break
    return np.concatenate(matches)
