"""The track table, with one entry per candidate berry, and its projection into a camera."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields

import numpy as np

from berryscope.count.measurements import DESCRIPTOR_LENGTH
from berryscope.count.pose import Pose
from berryscope.detections import MATURITIES

MIN_DEPTH_M = 0.02
NO_SUBMAP = -1  # the submap id of a track that was merged into another, until it is pruned


def _make_column_factory(dtype: type, *shape: int) -> Callable[[], np.ndarray]:
    return lambda: np.zeros((0, *shape), dtype)


@dataclass(eq=False)
class Tracks:
    ids: np.ndarray = field(default_factory=_make_column_factory(np.int64))
    submap_ids: np.ndarray = field(default_factory=_make_column_factory(np.int64))
    """A new submap starts where tracking is lost. Positions in different submaps are not comparable."""
    positions_m: np.ndarray = field(default_factory=_make_column_factory(float, 3))
    """On the ray of the last measurement, so that only the depth is uncertain."""
    ray_origins_m: np.ndarray = field(default_factory=_make_column_factory(float, 3))
    relative_depth_std: np.ndarray = field(default_factory=_make_column_factory(float))
    diameters_m: np.ndarray = field(default_factory=_make_column_factory(float))
    descriptors: np.ndarray = field(default_factory=_make_column_factory(np.float32, DESCRIPTOR_LENGTH))
    last_hit_frames: np.ndarray = field(default_factory=_make_column_factory(np.int64))
    """The map's `frame_count` when the track last had a measurement."""
    hit_counts: np.ndarray = field(default_factory=_make_column_factory(np.int64))
    hit_streaks: np.ndarray = field(default_factory=_make_column_factory(np.int64))
    """Consecutive frames with a measurement, up to the last hit."""
    is_in_view: np.ndarray = field(default_factory=_make_column_factory(bool))
    """Whether the position projects into the image, detected or not."""

    class_votes: np.ndarray = field(default_factory=_make_column_factory(float, len(MATURITIES)))
    """Per class, the sum of detection score times frame weight."""
    weight_sums: np.ndarray = field(default_factory=_make_column_factory(float))
    view_weight_sums: np.ndarray = field(default_factory=_make_column_factory(float))
    """Like `weight_sums`, but over all frames in view, detected or not."""
    evidence_sums: np.ndarray = field(default_factory=_make_column_factory(float))
    """Like `weight_sums`, but weighted by the rank of each score."""
    diameter_sums: np.ndarray = field(default_factory=_make_column_factory(float, 2))
    """Where scale is calibrated: the sum of weighted diameters in millimetres, and the sum of their weights."""
    is_background_row: np.ndarray = field(default_factory=_make_column_factory(bool))
    is_reported: np.ndarray = field(default_factory=_make_column_factory(bool))

    def __post_init__(self) -> None:
        # Each column is a view of a longer buffer, so that appending in every frame copies nothing.
        self._buffers = self.columns

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in COLUMN_NAMES}

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, indices: np.ndarray) -> Tracks:
        return Tracks(**{name: column[indices] for name, column in self.columns.items()})

    def set_in_view(self, indices: np.ndarray) -> np.ndarray:
        """Mark exactly `indices` as in view, and return the indices of the tracks that left it."""
        previous = np.flatnonzero(self.is_in_view)
        self.is_in_view[previous] = False
        self.is_in_view[indices] = True
        return previous[~self.is_in_view[previous]]

    def select_recent(self, mask: np.ndarray, max_out_of_view: int) -> Tracks:
        """Return the tracks in `mask` that are in view, and the `max_out_of_view` most recently detected others."""
        keep = mask & (self.submap_ids != NO_SUBMAP)
        out_of_view = np.flatnonzero(keep & ~self.is_in_view)
        keep[out_of_view[self.last_hit_frames[out_of_view].argsort()[:-max_out_of_view]]] = False
        return self[np.flatnonzero(keep)]

    def append_zeros(self, track_count: int) -> np.ndarray:
        """Append `track_count` zero-filled tracks, and return their indices."""
        start, end = len(self), len(self) + track_count
        if end > len(self._buffers["ids"]):
            for name, column in self.columns.items():
                self._buffers[name] = np.zeros((end + end // 2, *column.shape[1:]), column.dtype)
                self._buffers[name][:start] = column
        for name, buffer in self._buffers.items():
            setattr(self, name, buffer[:end])
        return np.arange(start, end)

    def project_to_image(self, indices: np.ndarray, pose: Pose) -> ProjectedTracks:
        positions = pose.to_camera(self.positions_m.take(indices, axis=0))
        origins = pose.to_camera(self.ray_origins_m.take(indices, axis=0))
        depths = np.maximum(positions[2], MIN_DEPTH_M)
        points = positions[:2] / depths
        offsets = (origins[:2] - points * origins[2]) * (self.relative_depth_std[indices] / depths)
        return ProjectedTracks(indices, points, depths, self.diameters_m[indices] / depths, offsets)


COLUMN_NAMES = tuple(column.name for column in fields(Tracks))


@dataclass(frozen=True, eq=False)
class ProjectedTracks:
    """The predicted points (2, N) and sizes (N,), in normalized image coordinates, of the tracks at `indices`."""

    indices: np.ndarray
    points: np.ndarray
    depths_m: np.ndarray
    sizes: np.ndarray
    depth_uncertainty_offsets: np.ndarray
    """(2, N) displacement of each point if its berry is one standard deviation nearer than estimated."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, subset: np.ndarray) -> ProjectedTracks:
        points, offsets = self.points.take(subset, axis=1), self.depth_uncertainty_offsets.take(subset, axis=1)
        return ProjectedTracks(self.indices[subset], points, self.depths_m[subset], self.sizes[subset], offsets)
