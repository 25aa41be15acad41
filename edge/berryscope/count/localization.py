"""Camera pose estimation from berries as landmarks.

Descriptors propose candidate matches. Many are outliers, but only the inliers agree on a pose.
"""

from typing import NamedTuple

import cv2
import numpy as np

from berryscope.count.measurements import Measurements
from berryscope.count.pose import Pose
from berryscope.count.tracks import ProjectedTracks, Tracks

_MAX_MEASUREMENTS, _MAX_CANDIDATES, _MAX_HYPOTHESES = 48, 72, 24
_SIMILARITY_MARGIN = 0.12  # tracks this close to a measurement's best cosine similarity are candidates too
_LOG_SIZE_STD = 0.3

# In berry diameters.
_ROBUST_SCALES = (2.5, 1.0, 0.5)  # per iteration: larger residuals are down-weighted
_BOX_STD = 0.25
_MOTION_PRIOR_SCALE = 4.0
_POSITION_BANDWIDTH = 8.0

# Prior on the error of the initial pose: standard deviations in metres along each axis, and radians about it. It
# regularizes directions that the matches leave unconstrained, as when all berries are in one cluster.
_PRIOR_PRECISION = np.diag(np.repeat([0.02, 0.03], 3) ** -2.0)


class _CandidateMatches(NamedTuple):
    rows: np.ndarray  # indices into the queried tracks
    columns: np.ndarray  # indices into the measurements
    weights: np.ndarray


def estimate_camera_pose(
    tracks: Tracks, projected: ProjectedTracks, measurements: Measurements, initial_pose: Pose, allow_jump: bool
) -> Pose:
    """Refine `initial_pose`, from which `projected` was computed. `allow_jump` first tries a large translation."""
    if not len(projected) or not len(measurements):
        return initial_pose
    rows, columns, weights = _match_descriptors(tracks.descriptors.take(projected.indices, axis=0), measurements)
    sizes = measurements.sizes[columns]
    residuals = (measurements.points.take(columns, axis=1) - projected.points.take(rows, axis=1)) / sizes
    weights *= np.exp(-0.5 * (np.log(sizes / projected.sizes[rows]) / _LOG_SIZE_STD) ** 2)
    # A heavy-tailed prior: a distant match is less likely, but must be able to win after a camera jump.
    weights /= 1 + _compute_squared_norms(residuals) / _MOTION_PRIOR_SCALE**2
    rows, columns, weights = _select_top_candidates(rows, columns, weights)
    paired, points, pose = projected[rows], measurements.points.take(columns, axis=1), initial_pose
    depth_std = tracks.relative_depth_std[paired.indices]
    if allow_jump:
        pose = pose.apply_motion(_estimate_lateral_translation(paired, points, weights, depth_std))
        paired = tracks.project_to_image(paired.indices, pose)
    return _refine_pose(paired, points, weights, depth_std, pose)


def search_map(
    tracks: Tracks, indices: np.ndarray, measurements: Measurements, rotation: np.ndarray
) -> tuple[int, Pose]:
    """Return the submap id and coarse pose with `rotation` that best fit `measurements` to tracks at `indices`."""
    candidates = _match_descriptors(tracks.descriptors.take(indices, axis=0), measurements)
    rows, columns, weights = _select_top_candidates(*candidates)
    indices = indices[rows]
    diameters, submap_ids = tracks.diameters_m[indices], tracks.submap_ids[indices]
    # Each candidate's size ratio implies a depth, and so votes for a camera position.
    offsets = Pose(rotation=rotation).to_map(measurements.points[:, columns], diameters / measurements.sizes[columns])
    positions = tracks.positions_m[indices] - offsets
    bandwidth_m = _POSITION_BANDWIDTH * diameters.mean()
    distances = _compute_squared_norms((positions[:, None] - positions).T) / bandwidth_m**2
    support = weights * (submap_ids[:, None] == submap_ids) / (1 + distances) ** 2
    best = support.sum(axis=1).argmax()
    return int(submap_ids[best]), Pose(support[best] @ positions / support[best].sum(), rotation)


def _match_descriptors(track_descriptors: np.ndarray, measurements: Measurements) -> _CandidateMatches:
    """For an even sample of `measurements`, return the most similar tracks, weighted by the odds of a true match."""
    sample_size = min(len(measurements), _MAX_MEASUREMENTS)
    sample = np.arange(sample_size) * len(measurements) // sample_size
    similarity = measurements.descriptors[sample] @ track_descriptors.T
    pairs = np.flatnonzero(similarity >= similarity.max(axis=1, keepdims=True) - _SIMILARITY_MARGIN)
    sample_indices, rows = np.divmod(pairs, len(track_descriptors))
    return _CandidateMatches(rows, sample[sample_indices], np.exp(15 * (similarity.take(pairs).astype(float) - 0.7)))


def _select_top_candidates(rows: np.ndarray, columns: np.ndarray, odds: np.ndarray) -> _CandidateMatches:
    """Normalize `odds` to probabilities per measurement, allowing for no match, and return the highest, sorted."""
    probabilities = odds / (np.bincount(columns, odds)[columns] + 1) + 1e-9
    best = np.argpartition(-probabilities, min(_MAX_CANDIDATES, len(probabilities) - 1))[:_MAX_CANDIDATES]
    best = best[np.argsort(-probabilities[best])]
    return _CandidateMatches(rows[best], columns[best], probabilities[best])


def _estimate_lateral_translation(
    paired: ProjectedTracks, points: np.ndarray, weights: np.ndarray, relative_depth_std: np.ndarray
) -> np.ndarray:
    """Return the camera translation (x, y, 0) in metres, by consensus over matches of `paired` to (2, N) `points`."""
    translations = (paired.points - points) * paired.depths_m
    (x, y), (hypothesis_x, hypothesis_y) = translations, translations[:, :_MAX_HYPOTHESES, None]
    # Depth uncertainty affects the length of a translation, but not its direction.
    variance = (paired.sizes * paired.depths_m) ** 2
    squared_length = hypothesis_x**2 + hypothesis_y**2 + 1e-12
    across = (x * hypothesis_y - y * hypothesis_x) ** 2 / squared_length
    along = (x * hypothesis_x + y * hypothesis_y - squared_length) ** 2 / squared_length
    squared_errors = across / variance + along / (variance + squared_length * relative_depth_std**2)
    support = (1 / (1 + squared_errors) ** 2) * weights
    inlier_weights = support[support.sum(axis=1).argmax()]
    return np.append(translations @ inlier_weights / inlier_weights.sum(), 0)


def _refine_pose(
    paired: ProjectedTracks, points: np.ndarray, weights: np.ndarray, relative_depth_std: np.ndarray, pose: Pose
) -> Pose:
    """Minimize the reprojection error of `paired` against (2, N) `points` by iteratively reweighted least squares."""
    (x, y), inv_z, zero = paired.points, 1 / paired.depths_m, np.zeros(len(paired))
    jacobian = np.array(  # (6, 2, N): of each point, by translation and rotation
        [[-inv_z, zero], [zero, -inv_z], [x * inv_z, y * inv_z], [x * y, 1 + y * y], [-1 - x * x, -x * y], [y, -x]]
    )
    initial_residuals = residuals = points - paired.points
    offsets, areas = paired.depth_uncertainty_offsets, paired.sizes**2
    depth_variance = offsets**2
    precision = weights / (_BOX_STD**2 * areas + depth_variance)
    depth_gain = offsets * (relative_depth_std / (depth_variance[0] + depth_variance[1] + _BOX_STD**2 * areas))
    design = jacobian.reshape(6, -1)
    for scale in _ROBUST_SCALES:
        error_x, error_y = residuals**2 / (scale**2 * areas + 4 * depth_variance)
        weighted = jacobian * (precision / (1 + error_x + error_y) ** 2)
        # Depth errors would bias part of each translation into rotation, and so bend the row. To prevent that,
        # the translation terms use the inverse depths that this frame's parallax implies.
        correction_x, correction_y = residuals * depth_gain
        weighted[:3] *= 1 + np.minimum(np.maximum(correction_x + correction_y, -0.5), 0.5)
        weighted = weighted.reshape(6, -1)
        delta = cv2.solve(weighted @ design.T + _PRIOR_PRECISION, weighted @ initial_residuals.reshape(-1, 1))[1][:, 0]
        residuals = initial_residuals - (delta @ design).reshape(2, -1)
    return pose.apply_motion(delta[:3], delta[3:])


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    return (vectors * vectors).sum(axis=0)
