"""Berry clusters, with ids that persist from frame to frame."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from berryscope.count import TrackedFrame
from berryscope.detections import MATURITIES, Detections, compute_mature_fraction
from berryscope.phenotype.grouping import group_berries

NO_CLUSTER = 0
_MAX_DEPTH_GAP_M = 0.04
_MAX_MERGE_GAP = 1.5  # in berry diameters: a berry that is missed in one frame leaves such a gap in its cluster
_MAX_TRACKS = 5000


class ClusterTracker:
    """A cluster inherits the id that most of its berries had when they were last detected."""

    def __init__(self) -> None:
        self._cluster_by_track: OrderedDict[int, int] = OrderedDict()
        self._new_ids = count(1)

    def update(self, tracked: TrackedFrame) -> np.ndarray:
        """Return (N,) cluster ids, with `NO_CLUSTER` for isolated berries and the background row."""
        boxes, track_ids, history = tracked.berries.boxes, tracked.track_ids.tolist(), self._cluster_by_track
        members: dict[int, list[int]] = {}
        for indices in sorted(_iter_groups(tracked), key=len, reverse=True):
            previous_ids = [cluster_id for index in indices if (cluster_id := history.get(track_ids[index]))]
            cluster = Counter(previous_ids).most_common(1)[0][0] if previous_ids else None
            if cluster in members and _is_adjacent(boxes[indices], boxes[members[cluster]]):
                members[cluster] += indices
            elif len(indices) > 1:
                members[next(self._new_ids) if cluster is None or cluster in members else cluster] = indices

        ids = [NO_CLUSTER] * len(track_ids)
        for cluster, indices in members.items():
            for index in indices:
                ids[index] = history[track_ids[index]] = cluster
                history.move_to_end(track_ids[index])
        while len(history) > _MAX_TRACKS:
            history.popitem(last=False)
        return np.array(ids, np.int64)


def describe_clusters(
    berries: Detections, cluster_ids: np.ndarray, positions_m: dict[str, np.ndarray | None], depth_measured: np.ndarray
) -> list[dict[str, Any]]:
    """Return a message's `clusters`. Each of `positions_m` is averaged over measured berries, else over all."""
    indices = np.flatnonzero(cluster_ids != NO_CLUSTER)
    if not len(indices):
        return []
    indices = indices[cluster_ids[indices].argsort(kind="stable")]
    ids, starts, sizes = np.unique(cluster_ids[indices], return_index=True, return_counts=True)
    boxes = berries.boxes[indices].astype(float)
    extents = np.hstack([np.minimum.reduceat(boxes[:, :2], starts), np.maximum.reduceat(boxes[:, 2:], starts)])
    class_counts = np.add.reduceat(np.eye(len(MATURITIES), dtype=int)[berries.classes[indices]], starts)
    members, clusters = indices.tolist(), []
    for cluster, start, size, box, class_count in zip(
        ids.tolist(), starts.tolist(), sizes.tolist(), extents.round(1).tolist(), class_counts.tolist(), strict=True
    ):
        counts = dict(zip(MATURITIES, class_count, strict=True))
        berry_rows, fraction = members[start : start + size], compute_mature_fraction(counts)
        clusters.append({"id": cluster, "berries": berry_rows, "box": box, "counts": counts, "ripe_share": fraction})
    for name, xyz_m in positions_m.items():
        if xyz_m is None:
            continue
        has_depth = np.logical_or.reduceat(depth_measured[indices], starts)
        weights = (depth_measured[indices] | ~has_depth.repeat(sizes)).astype(float)[:, None]
        centers_m = np.add.reduceat(weights * xyz_m[indices], starts) / np.add.reduceat(weights, starts)
        for description, center_m, is_measured in zip(clusters, centers_m.round(4).tolist(), has_depth, strict=True):
            description |= {name: center_m, "depth": "measured" if is_measured else "estimated"}
    return clusters


def _iter_groups(tracked: TrackedFrame) -> Iterator[list[int]]:
    """Yield the indices of berries that touch in the image, split at gaps in measured depth."""
    foreground = np.flatnonzero(~tracked.behind)
    centers_m = tracked.xyz_m if tracked.depth_measured.any() else None
    for touching in group_berries(tracked.berries.boxes[foreground]) if len(foreground) else ():
        indices = foreground[touching]
        if centers_m is None or len(indices) == 1:
            yield indices.tolist()
        else:
            indices = indices[centers_m[indices, 2].argsort()]
            gaps = np.flatnonzero(np.diff(centers_m[indices, 2]) > _MAX_DEPTH_GAP_M)
            yield from (part.tolist() for part in np.split(indices, gaps + 1))


def _is_adjacent(boxes: np.ndarray, other_boxes: np.ndarray) -> bool:
    gaps = np.maximum(boxes[:, None, :2] - other_boxes[:, 2:], other_boxes[:, :2] - boxes[:, None, 2:]).max(axis=2)
    return bool(gaps.min() <= _MAX_MERGE_GAP * (boxes[:, 2:] - boxes[:, :2]).mean())
