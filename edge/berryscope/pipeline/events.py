"""The events that a stream yields. docs/reference/messages.md describes their JSON."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import numpy as np

from berryscope.camera import Frame
from berryscope.camera.transforms import transform_points
from berryscope.detections import Detections, compute_mature_fraction
from berryscope.pipeline.clusters import NO_CLUSTER, describe_clusters
from berryscope.pipeline.picks import PickRanking
from berryscope.pipeline.quality_flags import get_frame_flags
from berryscope.storage.log import Position
from berryscope.storage.log.records import format_time

MESSAGE_VERSION = 1


def build_message(message_type: str, **fields: Any) -> dict[str, Any]:
    return {"type": message_type, "version": MESSAGE_VERSION, **fields}


def format_timestamp(wall_time: float) -> str:
    return format_time(datetime.fromtimestamp(wall_time, timezone.utc))


@dataclass(frozen=True)
class PassSummary:
    """A pass's distinct berries. As an event, it signals that the pass has stopped."""

    id: str | None
    """None between passes, when berries are tracked but not logged, and for stills."""
    plot: str | None
    side: str | None
    counts: dict[str, int]
    """Includes what was logged before a restart."""
    frames: int
    """The number of frames run through the model since the last restart."""
    finished: bool = False
    """False while the pass is current, and when it was interrupted and may be resumed."""
    partial: tuple[str, ...] = ()
    """Why the count is incomplete, as keys of `berryscope.reasons.REASONS`."""
    void: bool = False
    """Whether the pass is excluded from all totals."""
    metres: float | None = None
    camera: str | None = None
    captured_at: datetime | None = None
    dated_by: str | None = None
    """Where a file's `captured_at` comes from: "tags", "given" or "modified"."""

    @property
    def berries_per_metre(self) -> float | None:
        return sum(self.counts.values()) / self.metres if self.metres else None

    def to_json(self) -> dict[str, Any]:
        return build_message(
            "summary",
            camera=self.camera,
            **self.to_dict(),
            finished=self.finished,
            void=self.void,
            captured_at=self.captured_at and format_time(self.captured_at),
            dated_by=self.dated_by,
        )

    def to_dict(self) -> dict[str, Any]:
        per_metre = self.berries_per_metre
        return {
            "pass_id": self.id,
            "plot": self.plot,
            "side": self.side,
            "counts": self.counts,
            "ripe_share": compute_mature_fraction(self.counts),
            "frames": self.frames,
            "partial": list(self.partial),
            "metres": self.metres and round(self.metres, 2),
            "berries_per_metre": per_metre and round(per_metre, 1),
        }


@dataclass(frozen=True, eq=False)
class FrameResult:
    """One frame's berries. Each array has one row for each of `berries`."""

    frame: Frame
    detections: Detections
    """The same rows as `berries`, with the maturity predicted from this frame alone."""
    berries: Detections
    """With the maturity that each berry's track has voted for."""
    track_ids: np.ndarray | None
    """Unique within the pass. None for the stills of a watched directory."""
    xyz_m: np.ndarray | None
    """(N, 3) centers in the camera's optical frame: x right, y down, z forward. None without intrinsics."""
    depth_measured: np.ndarray
    """Whether `xyz_m` comes from the depth image, or is estimated."""
    behind: np.ndarray
    """Whether the berry is in the background row, and so in no count, cluster or pick."""
    linked: bool
    """False while tracking is lost, so that ids don't persist."""
    cluster_ids: np.ndarray
    ranking: PickRanking
    so_far: PassSummary
    position: Position | None
    record_id: str | None
    inference_s: float
    age_s: float
    """The latency from capture until this result was ready."""

    @property
    def spoiled(self) -> tuple[str, ...]:
        """Why this frame's count is unreliable, as keys of `berryscope.reasons.REASONS`."""
        return get_frame_flags(self.frame, self.detections, self.linked)

    @property
    def robot_xyz_m(self) -> np.ndarray | None:
        """(N, 3) centers in the robot's frame. None without one, or without the camera's pose at capture time."""
        pose = self.ranking.camera_pose
        return None if pose is None or self.xyz_m is None else transform_points(pose, self.xyz_m)

    @property
    def picks(self) -> list[dict[str, Any]]:
        """The mature berries to pick, best first. `berry` is an index into `berries`."""
        picks, indices = self.ranking.picks, self.ranking.indices
        boxes = self.berries.boxes[indices].astype(float)
        columns = {
            "berry": indices.tolist(),
            "track_id": [None] * len(indices) if self.track_ids is None else self.track_ids[indices].tolist(),
            "centre": ((boxes[:, :2] + boxes[:, 2:]) / 2).round(1).tolist(),
            "priority": picks["priority"].round(4).tolist(),
            "visible_fraction": picks["visible_fraction"].round(2).tolist(),
            **self._get_position_columns(indices),
        }
        if self.xyz_m is not None:
            columns["clearance_m"] = [gap if gap < np.inf else None for gap in picks["clearance_m"].round(4).tolist()]
            columns["approach"] = picks["approach"].round(3).tolist()
        if (pose := self.ranking.camera_pose) is not None:
            columns["robot_approach"] = (picks["approach"] @ pose[:3, :3].T).round(3).tolist()
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    @property
    def clusters(self) -> list[dict[str, Any]]:
        positions_m = {"xyz_m": self.xyz_m, "robot_xyz_m": self.robot_xyz_m}
        return describe_clusters(self.berries, self.cluster_ids, positions_m, self.depth_measured)

    def to_json(self) -> dict[str, Any]:
        frame, detection_fields = self.frame, self.berries.to_json()
        columns = self._get_position_columns(slice(None))
        if self.track_ids is not None:
            columns["track_id"], columns["behind"] = self.track_ids.tolist(), self.behind.tolist()
            columns["cluster_id"] = [None if value == NO_CLUSTER else value for value in self.cluster_ids.tolist()]
        for name, values in columns.items():
            for berry, value in zip(detection_fields["berries"], values, strict=True):
                berry[name] = value
        return build_message(
            "frame",
            camera=self.so_far.camera,
            frame=frame.number,
            id=self.record_id,
            captured_at=format_timestamp(frame.captured_at),
            age_ms=round(1000 * self.age_s, 1),
            width=frame.picture.shape[1],
            height=frame.picture.shape[0],
            file=frame.path and str(frame.path),
            dropped=frame.dropped,
            flaws=list(frame.flaws),
            linked=self.linked,
            position=self.position,
            so_far=self.so_far.to_dict(),
            **detection_fields,
            clusters=self.clusters,
            picks=self.picks,
            robot_frame=self.ranking.robot_frame,
            paused=self.ranking.is_paused,
            pick_problem=self.ranking.problem,
        )

    def _get_position_columns(self, indices: np.ndarray | slice) -> dict[str, list[Any]]:
        if self.xyz_m is None:
            return {}
        depths = ["measured" if measured else "estimated" for measured in self.depth_measured[indices].tolist()]
        columns = {"xyz_m": self.xyz_m[indices].astype(float).round(4).tolist(), "depth": depths}
        if (robot_xyz_m := self.robot_xyz_m) is not None:
            columns["robot_xyz_m"] = robot_xyz_m[indices].round(4).tolist()
        return columns


@dataclass(frozen=True)
class CameraGap:
    """A camera outage, from `started_at` until the next frame. It never means that there are no berries."""

    reason: str
    started_at: float
    cause: str = "gap"
    """The key in `berryscope.reasons.REASONS`: "gap" for no images, else "frozen", "covered" or "grey"."""
    camera: str | None = None

    def to_json(self) -> dict[str, Any]:
        started_at = format_timestamp(self.started_at)
        return build_message("gap", camera=self.camera, reason=self.reason, cause=self.cause, started_at=started_at)


Event = FrameResult | CameraGap | PassSummary
