"""The results that `PassCounter` returns."""

from dataclasses import dataclass

import numpy as np

from berryscope.detections import Detections, count_by_maturity


@dataclass(frozen=True, eq=False)
class CountedBerries:
    """Berries whose count is final. Each is reported once and never retracted."""

    track_ids: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    """(N,) mean detection score of each track, weighted by frame."""
    diameters_mm: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.track_ids)

    @property
    def counts(self) -> dict[str, int]:
        return count_by_maturity(self.classes)


@dataclass(frozen=True, eq=False)
class TrackedFrame:
    berries: Detections
    """The frame's detections in input order, each with its track's voted maturity."""
    track_ids: np.ndarray
    counts: dict[str, int]
    """By maturity: the berries reported so far, and those in view that would count if the pass ended now."""
    counted: CountedBerries
    """The berries that left the view in this frame."""
    xyz_m: np.ndarray | None
    """(N, 3) berry centers in the camera's optical frame (x right, y down, z forward). None without intrinsics."""
    depth_measured: np.ndarray
    """(N,) whether `xyz_m` comes from the depth image rather than from the map."""
    behind: np.ndarray
    """(N,) whether the berry is in the background row, which no count includes."""
    linked: bool
    """False while tracking is lost: track ids do not persist, and the count is an estimate."""
