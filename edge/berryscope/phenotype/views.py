"""One cluster's traits from several views of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from berryscope.phenotype.traits import Cluster


@dataclass(frozen=True)
class ClusterTraits:
    views: int
    count: int
    corrected_count: float | None
    maturity: float
    compactness: float
    diameter_mm: float | None


def combine_views(views: Sequence[Cluster]) -> ClusterTraits:
    """Return the maximum count over `views`, since each view occludes some berries, and the mean of other traits."""
    max_count_view = max(views, key=lambda view: view.count)
    diameters_mm = [view.diameter_mm for view in views if view.diameter_mm is not None]
    return ClusterTraits(
        len(views),
        max_count_view.count,
        max_count_view.corrected_count,
        fmean(view.maturity for view in views),
        fmean(view.compactness for view in views),
        fmean(diameters_mm) if diameters_mm else None,
    )
