"""The report's map: each plot as a line segment, in meters along and across its field's rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_EARTH_RADIUS_M = 6_371_000
_METERS_PER_DEGREE = math.radians(_EARTH_RADIUS_M)
_GPS_ERROR_M = 10
_DEFAULT_ROW_LENGTH_M, _MAX_ROW_LENGTH_M = 50, 1000
_MIN_SEGMENT_LENGTH_M = 2
_MIN_SITE_GAP_M = 40
_SITE_GAP_IN_PLOT_SPACINGS = 6


class GpsTrack(NamedTuple):
    points: Sequence[tuple[float, float]]
    """(latitude, longitude) in degrees, in any order."""
    distance_m: float | None = None
    """The pass length from visual odometry."""


@dataclass(frozen=True)
class Site:
    lat: float
    lon: float
    north_degrees: float
    """The direction of north, clockwise from the top of the map."""
    stretches: dict[str, list[float]]
    """Each plot's endpoints (x0, y0, x1, y1) in meters. They coincide for a plot with one position."""


def build_sites(tracks: Mapping[str, GpsTrack]) -> list[Site]:
    """Cluster plots into sites, largest first. One map of distant fields or GPS outliers would be unreadable."""
    positions = {plot: np.unique(track.points, axis=0) for plot, track in tracks.items() if track.points}
    if not positions:
        return []
    center = np.median([np.median(points, 0) for points in positions.values()], 0)
    positions = {plot: _remove_outliers(points, tracks[plot].distance_m, center) for plot, points in positions.items()}
    names, median_length_m = list(positions), float(np.median(list(map(_compute_extent_m, positions.values()))))
    groups = _cluster_plots(np.array([points.mean(0) for points in positions.values()]), median_length_m)
    return [_build_site({names[index]: positions[names[index]] for index in group}) for group in groups]


def _to_local_meters(points: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Convert (latitude, longitude) `points` (N, 2) to meters (east, north) of `origin`."""
    north, east = (points - origin).T
    return _METERS_PER_DEGREE * np.stack([east * math.cos(math.radians(origin[0])), north], 1)


def _compute_extent_m(points: np.ndarray) -> float:
    return float(np.hypot(*np.ptp(_to_local_meters(points, points[0]), axis=0)))


def _remove_outliers(points: np.ndarray, distance_m: float | None, field_center: np.ndarray) -> np.ndarray:
    """Drop the (latitude, longitude) `points` (N, 2) that are too far out for a pass of `distance_m`."""
    radii = np.hypot(*_to_local_meters(points, np.median(points, 0)).T)
    points = points[radii <= max(4 * np.median(radii), 2 * (distance_m or _DEFAULT_ROW_LENGTH_M)) + _GPS_ERROR_M]
    max_extent_m = 2 * (distance_m + _GPS_ERROR_M) if distance_m else _MAX_ROW_LENGTH_M
    if _compute_extent_m(points) <= max_extent_m:
        return points
    # Half the points are outliers, as when a pass has only its two ends. Keep those nearer to the other plots.
    nearest = points[np.hypot(*_to_local_meters(points, field_center).T).argmin()]
    return points[np.hypot(*_to_local_meters(points, nearest).T) <= max_extent_m]


def _cluster_plots(centers: np.ndarray, plot_length_m: float) -> list[list[int]]:
    """Group indices of `centers` (N, 2) by single linkage, within a plot length or a few plot spacings."""
    lat, lon = np.radians(centers).T
    xyz_m = _EARTH_RADIUS_M * np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])

    def compute_distances(index: int) -> np.ndarray:
        return np.sqrt(((xyz_m - xyz_m[:, index, None]) ** 2).sum(0))

    sample = range(0, len(centers), len(centers) // 100 + 1) if len(centers) > 2 else ()
    nearest_distances = [np.partition(compute_distances(index), 1)[1] for index in sample]
    spacing = float(np.median(nearest_distances or [_MAX_ROW_LENGTH_M]))
    radius_m = min(max(_SITE_GAP_IN_PLOT_SPACINGS * spacing, plot_length_m, _MIN_SITE_GAP_M), 2 * _MAX_ROW_LENGTH_M)
    unassigned, groups = np.ones(len(centers), bool), []
    while unassigned.any():
        group = [int(unassigned.argmax())]
        unassigned[group] = False
        for index in group:  # breadth-first search: the list grows during iteration
            neighbors = np.flatnonzero(unassigned & (compute_distances(index) <= radius_m))
            unassigned[neighbors] = False
            group += neighbors.tolist()
        groups.append(sorted(group))
    return sorted(groups, key=len, reverse=True)


def _build_site(positions: Mapping[str, np.ndarray]) -> Site:
    origin = np.mean([points.mean(0) for points in positions.values()], 0)
    tracks = {plot: _to_local_meters(points, origin) for plot, points in positions.items()}
    centers = np.array([track.mean(0) for track in tracks.values()])
    offsets = np.concatenate([track - center for track, center in zip(tracks.values(), centers, strict=True)])
    if np.abs(offsets).max() > _MIN_SEGMENT_LENGTH_M:
        axis = _compute_principal_axis(offsets)  # the row direction
    else:  # Plots that are only points run down the page, which leaves space for their labels.
        axis = _compute_principal_axis(centers[:, ::-1] * (1, -1))
    rotation = np.array([axis, (-axis[1], axis[0])]).T
    segments = {plot: (_fit_segment(track) @ rotation).round(1).ravel().tolist() for plot, track in tracks.items()}
    return Site(float(origin[0]), float(origin[1]), math.degrees(math.atan2(axis[1], axis[0])), segments)


def _compute_principal_axis(offsets: np.ndarray) -> np.ndarray:
    """Return the unit vector (2,) of greatest variance of the centered `offsets` (N, 2), with x >= 0."""
    (xx, xy), (_, yy) = offsets.T @ offsets
    angle = math.atan2(2 * xy, xx - yy) / 2
    return np.array([math.cos(angle), math.sin(angle)])


def _fit_segment(track: np.ndarray) -> np.ndarray:
    """Return the endpoints (2, 2) of the line segment through `track` (N, 2), in meters."""
    center = track.mean(0)
    axis = _compute_principal_axis(track - center)
    projections = (track - center) @ axis
    if np.ptp(projections) < _MIN_SEGMENT_LENGTH_M:
        return np.array([center, center])
    return center + np.outer([projections.min(), projections.max()], axis)
