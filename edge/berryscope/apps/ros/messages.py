"""Conversion of frame results to vision_msgs (version 4, ROS 2 Humble and later)."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from berryscope.pipeline import FrameResult

TOPICS = {
    "berries": "vision_msgs/msg/Detection2DArray",
    "picks": "vision_msgs/msg/Detection2DArray",
    "berries_3d": "vision_msgs/msg/Detection3DArray",
    "picks_3d": "vision_msgs/msg/Detection3DArray",
    "clusters_3d": "vision_msgs/msg/Detection3DArray",
}
_POSITION_STD_M = 0.005
_RELATIVE_DEPTH_STD = 0.15


class _Object3D(NamedTuple):
    name: str
    scores: dict[str, float]
    xyz_m: list[float]
    is_measured: bool
    size_m: list[float]


class MessageBuilder:
    """Builds detection arrays. `find_type` maps a type name such as "std_msgs/msg/Header" to its class."""

    def __init__(self, find_type: Callable[[str], Any]) -> None:
        self._find_type = cache(find_type)
        self._zero_pose = self._with_covariance(self._build_pose([0.0, 0.0, 0.0]), np.zeros(36))

    def build_message(self, topic: str, result: FrameResult, header: Any) -> Any | None:
        """Return the message for `topic`, a key of `TOPICS`, or None for a 3D topic if `result` has no positions."""
        ranking = result.ranking
        indices = ranking.indices if topic.startswith("picks") else np.flatnonzero(~result.behind)
        if not topic.endswith("_3d"):
            detections = self._build_2d_detections(result, indices, header)
            return self._new_message(TOPICS[topic], header=header, detections=detections)
        if (xyz_m := result.robot_xyz_m if ranking.robot_frame else result.xyz_m) is None:
            return None
        header = type(header)(stamp=header.stamp, frame_id=ranking.robot_frame or header.frame_id)
        pose = np.eye(4) if ranking.camera_pose is None else ranking.camera_pose
        if topic == "clusters_3d":
            rows = [_describe_cluster(result, cluster, xyz_m) for cluster in result.clusters]
        else:
            rows = _describe_berries(result, indices, xyz_m)
        directions = ranking.picks["approach"] @ pose[:3, :3].T if topic == "picks_3d" else [(0, 0, 1)] * len(rows)
        detections = [
            self._build_3d_detection(header, row, direction, pose[:3, 3])
            for row, direction in zip(rows, directions, strict=True)
        ]
        return self._new_message(TOPICS[topic], header=header, detections=detections)

    def _build_2d_detections(self, result: FrameResult, indices: np.ndarray, header: Any) -> list[Any]:
        detections = []
        boxes = result.berries.boxes[indices].tolist()
        for (track_id, maturity, score), (x0, y0, x1, y1) in zip(_get_labels(result, indices), boxes, strict=True):
            point = self._new_message("vision_msgs/msg/Point2D", x=(x0 + x1) / 2, y=(y0 + y1) / 2)
            center = self._new_message("vision_msgs/msg/Pose2D", position=point, theta=0.0)
            box = self._new_message("vision_msgs/msg/BoundingBox2D", center=center, size_x=x1 - x0, size_y=y1 - y0)
            results = [self._build_hypothesis(maturity, score, self._zero_pose)]
            fields = {"header": header, "results": results, "bbox": box, "id": track_id}
            detections.append(self._new_message("vision_msgs/msg/Detection2D", **fields))
        return detections

    def _build_3d_detection(self, header: Any, row: _Object3D, direction: Sequence[float], camera_m: np.ndarray) -> Any:
        pose = self._build_pose(row.xyz_m, direction)
        uncertain_pose = self._with_covariance(pose, _compute_covariance(row.xyz_m - camera_m, row.is_measured))
        results = [self._build_hypothesis(maturity, score, uncertain_pose) for maturity, score in row.scores.items()]
        extent = self._new_message("geometry_msgs/msg/Vector3", x=row.size_m[0], y=row.size_m[1], z=row.size_m[2])
        box = self._new_message("vision_msgs/msg/BoundingBox3D", center=pose, size=extent)
        return self._new_message("vision_msgs/msg/Detection3D", header=header, results=results, bbox=box, id=row.name)

    def _build_hypothesis(self, maturity: str, score: float, pose: Any) -> Any:
        hypothesis = self._new_message("vision_msgs/msg/ObjectHypothesis", class_id=maturity, score=score)
        return self._new_message("vision_msgs/msg/ObjectHypothesisWithPose", hypothesis=hypothesis, pose=pose)

    def _build_pose(self, position: list[float], direction: Sequence[float] = (0, 0, 1)) -> Any:
        """The orientation is the shortest rotation of the z axis onto the unit vector `direction`."""
        x, y, w = -direction[1], direction[0], 1 + direction[2]
        norm = math.hypot(x, y, w)
        x, y, w = (float(x / norm), float(y / norm), float(w / norm)) if norm > 1e-6 else (1.0, 0.0, 0.0)
        rotation = self._new_message("geometry_msgs/msg/Quaternion", x=x, y=y, z=0.0, w=w)
        point = self._new_message("geometry_msgs/msg/Point", x=position[0], y=position[1], z=position[2])
        return self._new_message("geometry_msgs/msg/Pose", position=point, orientation=rotation)

    def _with_covariance(self, pose: Any, covariance: np.ndarray) -> Any:
        return self._new_message("geometry_msgs/msg/PoseWithCovariance", pose=pose, covariance=covariance)

    def _new_message(self, type_name: str, **fields: Any) -> Any:
        return self._find_type(type_name)(**fields)


def _get_labels(result: FrameResult, indices: np.ndarray) -> list[tuple[str, str, float]]:
    """Return (track ID, maturity, score) for each detection in `indices`."""
    detections = result.berries[indices]
    track_ids = [""] * len(indices) if result.track_ids is None else list(map(str, result.track_ids[indices].tolist()))
    return list(zip(track_ids, detections.maturity, detections.scores.tolist(), strict=True))


def _describe_berries(result: FrameResult, indices: np.ndarray, xyz_m: np.ndarray) -> list[_Object3D]:
    columns = (xyz_m, result.depth_measured, result.ranking.view.diameters_m)
    rows = zip(_get_labels(result, indices), *(column[indices].tolist() for column in columns), strict=True)
    return [
        _Object3D(track_id, {maturity: score}, position, is_measured, [diameter] * 3)
        for (track_id, maturity, score), position, is_measured, diameter in rows
    ]


def _describe_cluster(result: FrameResult, cluster: dict[str, Any], xyz_m: np.ndarray) -> _Object3D:
    """Its scores are the cluster's maturity fractions, mature first."""
    indices, counts, center_m = cluster["berries"], cluster["counts"], cluster.get("robot_xyz_m", cluster["xyz_m"])
    extents_m = np.abs(xyz_m[indices] - center_m) + result.ranking.view.diameters_m[indices, None] / 2
    fractions = {maturity: counts[maturity] / len(indices) for maturity in reversed(counts)}
    size_m = (2 * extents_m.max(axis=0)).tolist()
    return _Object3D(str(cluster["id"]), fractions, center_m, cluster["depth"] == "measured", size_m)


def _compute_covariance(ray_m: np.ndarray, is_measured: bool) -> np.ndarray:
    """Return the flat 6x6 pose covariance at `ray_m` from the camera. Estimated depth adds variance along the ray."""
    covariance = np.zeros((6, 6))
    covariance[:3, :3] = _POSITION_STD_M**2 * np.eye(3)
    if not is_measured:
        covariance[:3, :3] += _RELATIVE_DEPTH_STD**2 * np.outer(ray_m, ray_m)
    return covariance.ravel()
