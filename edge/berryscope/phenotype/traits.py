"""The clusters of one image, and their traits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from berryscope.detections import Detections
from berryscope.phenotype.compactness import compute_cluster_compactness
from berryscope.phenotype.grouping import group_berries
from berryscope.segment.masks import Mask, Segmentation, compute_mask_boxes


@dataclass(frozen=True, eq=False)
class Cluster:
    members: np.ndarray
    """Indices into `Phenotype.berries`."""
    counts: dict[str, int]
    compactness: float
    rectangle: np.ndarray
    """(4, 2) corners of the minimum-area rotated rectangle around the masks, in pixels."""
    diameter_mm: float | None = None
    corrected_count: float | None = None

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def maturity(self) -> float:
        """The fraction of berries that are mature. Semi-mature berries are not mature."""
        return self.counts["mature"] / self.count

    def to_json(self) -> dict[str, Any]:
        calibrated = {"corrected_count": self.corrected_count, "diameter_mm": self.diameter_mm}
        return {
            "count": self.count,
            "maturity": round(self.maturity, 4),
            "compactness": round(self.compactness, 4),
            **{name: round(value, 2) for name, value in calibrated.items() if value is not None},
            "counts": self.counts,
            "berries": self.members.tolist(),
            "rectangle": self.rectangle.astype(float).round(1).tolist(),
        }


@dataclass(frozen=True, eq=False)
class Phenotype:
    berries: Detections
    masks: list[Mask]
    clusters: list[Cluster]
    """Largest first. An isolated berry is in no cluster, except with `single_cluster`."""

    @classmethod
    def from_segmentation(
        cls,
        segmentation: Segmentation,
        single_cluster: bool = False,
        correct_count: Callable[[int], float] | None = None,
    ) -> Phenotype:
        if single_cluster and segmentation.masks:
            groups = [np.arange(len(segmentation.masks))]
        else:  # an isolated berry is usually part of an occluded cluster, and always has a disc's compactness
            groups = [members for members in group_berries(compute_mask_boxes(segmentation.masks)) if len(members) > 1]
        clusters = []
        for members in groups:
            detections = segmentation.berries[members]
            diameter_mm = None if detections.diameters_mm is None else float(detections.diameters_mm.mean())
            compactness, rectangle = compute_cluster_compactness(segmentation, members)
            corrected_count = correct_count(len(members)) if correct_count else None
            clusters.append(Cluster(members, detections.counts, compactness, rectangle, diameter_mm, corrected_count))
        return cls(segmentation.berries, segmentation.masks, clusters)

    @property
    def lone_berries(self) -> int:
        return len(self.berries) - sum(cluster.count for cluster in self.clusters)

    def to_json(self) -> dict[str, Any]:
        clusters = [cluster.to_json() for cluster in self.clusters]
        return {**self.berries.to_json(), "clusters": clusters, "lone_berries": self.lone_berries}
