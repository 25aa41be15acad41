"""Serialized counter state, to resume a pass after a restart."""

from __future__ import annotations

import io
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from berryscope.count.berry_map import BerryMap
from berryscope.count.loop_closure import relocalize_camera
from berryscope.count.measurements import Intrinsics, Measurements
from berryscope.count.motion_estimation import MIN_INLIERS
from berryscope.count.odometry import RowOdometer
from berryscope.count.phase_correlation import BLANK_THUMBNAIL, estimate_image_shift, make_thumbnail
from berryscope.count.pose import Pose
from berryscope.count.tracks import Tracks
from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.lens import Distortion

FORMAT_VERSION = 2


@dataclass(eq=False)
class Snapshot:
    berry_map: BerryMap
    odometer: RowOdometer
    thumbnail: np.ndarray
    reported_count: int = 0
    lost_tracking: bool = False

    @classmethod
    def create_empty(cls) -> Snapshot:
        return cls(BerryMap(), RowOdometer(), BLANK_THUMBNAIL)

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {"version": FORMAT_VERSION}
        for part in self.berry_map.tracks, self.berry_map.pose, self.berry_map, self.odometer, self:
            arrays |= {key: getattr(part, field) for field, key in ARCHIVE_KEYS[type(part)].items()}
        arrays["looks"], buffer = arrays["looks"].astype(np.float16), io.BytesIO()
        np.savez(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Snapshot:
        """Version 1 stored a 2D map, which has no 3D equivalent, so it loads as an empty snapshot."""
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as archive:
                if archive["version"] > FORMAT_VERSION:
                    raise BerryscopeError("The saved pass is from a newer Berryscope; upgrade, or start a new pass")
                if archive["version"] < FORMAT_VERSION:
                    return cls.create_empty()
                arrays = {**archive, "looks": archive["looks"].astype(np.float32)}
            for key, substitute in _SUBSTITUTE_KEYS.items():
                arrays.setdefault(key, arrays[substitute].copy())
            berry_map = _load_part(BerryMap, arrays, tracks=_load_part(Tracks, arrays), pose=_load_part(Pose, arrays))
            return _load_part(cls, arrays, berry_map=berry_map, odometer=_load_part(RowOdometer, arrays))
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError) as error:
            raise BerryscopeError("The saved pass is corrupt; the berries in view may be counted again") from error


# Field name -> key in the .npz archive. The keys are the stored format, and must not follow a renamed field.
ARCHIVE_KEYS: dict[type, dict[str, str]] = {
    Tracks: {
        "ids": "ids",
        "submap_ids": "pieces",
        "positions_m": "places_m",
        "ray_origins_m": "seen_from_m",
        "relative_depth_std": "doubt",
        "diameters_m": "diameters_m",
        "descriptors": "looks",
        "last_hit_frames": "last_seen_in",
        "hit_counts": "frames_found",
        "hit_streaks": "hit_streaks",
        "is_in_view": "in_view",
        "class_votes": "votes",
        "weight_sums": "weight_found",
        "view_weight_sums": "view_weight_sums",
        "evidence_sums": "evidence_sums",
        "diameter_sums": "diameter_sums",
        "is_background_row": "behind",
        "is_reported": "reported",
    },
    Pose: {"position_m": "position_m", "rotation": "axes"},
    BerryMap: {
        "submap_id": "piece",
        "frame_count": "frames",
        "next_id": "next_id",
        "median_diameter_m": "berry_m",
        "process_noise_std": "wind",
    },
    RowOdometer: {
        "depth_m": "depth_m",
        "view_size_m": "view_m",
        "look_at_point_m": "spot_m",
        "endpoints_m": "ends_m",
        "endpoint_view_sizes_m": "end_views_m",
        "distances_m": "distances_m",
        "row_boundary_m": "back_m",
        "follows_plot": "follows_plot",
    },
    Snapshot: {"thumbnail": "thumbnail", "reported_count": "total", "lost_tracking": "lost_tracking"},
}
# Keys that snapshots of release 0.2 lack -> the closest key that they have.
_SUBSTITUTE_KEYS = {"hit_streaks": "frames_found", "view_weight_sums": "weight_found", "evidence_sums": "weight_found"}


def _load_part(part_class: type, arrays: dict[str, np.ndarray], **children: object) -> Any:
    fields = {field: arrays[key] for field, key in ARCHIVE_KEYS[part_class].items()}
    return part_class(**{field: array if array.ndim else array.item() for field, array in fields.items()}, **children)


def matches_snapshot(
    snapshot: bytes,
    image: np.ndarray,
    detections: Detections,
    intrinsics: Intrinsics | None = None,
    distortion: Distortion | None = None,
) -> bool:
    """Return whether the frame can be localized on the map in `snapshot`; False if `snapshot` is unreadable."""
    try:
        saved = Snapshot.from_bytes(snapshot)
    except BerryscopeError:
        return False
    measurements = Measurements.from_detections(image, detections, intrinsics, distortion)
    tracks = saved.berry_map.tracks
    if relocalize_camera(saved.berry_map, measurements, np.ones(len(tracks), bool)):
        return True
    # A robot's arm correlates any two images, so the thumbnail decides only when there are too few berries.
    saved_count, count = int(np.count_nonzero(tracks.is_in_view & (tracks.hit_counts > 1))), len(measurements)
    is_sparse = min(count, saved_count) < 2 * MIN_INLIERS and abs(count - saved_count) < MIN_INLIERS
    return is_sparse and estimate_image_shift(saved.thumbnail, make_thumbnail(image)) is not None
