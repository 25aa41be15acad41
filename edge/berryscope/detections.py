"""The detections of one image."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

MATURITIES = ("immature", "semi_mature", "mature")
MATURE = MATURITIES.index("mature")


def count_by_maturity(classes: np.ndarray) -> dict[str, int]:
    return dict(zip(MATURITIES, np.bincount(classes, minlength=len(MATURITIES)).tolist(), strict=True))


def compute_mature_fraction(counts: dict[str, int]) -> float | None:
    """Return the mature count divided by the total of `counts`, or None if the total is 0."""
    total = sum(counts.values())
    return counts["mature"] / total if total else None


@dataclass(frozen=True, eq=False)
class Detections:
    boxes: np.ndarray
    """float32 (N, 4): x0, y0, x1, y1 in pixels of the upright original image."""
    scores: np.ndarray
    """float32 (N,), from 0 to 1."""
    classes: np.ndarray
    """Integer (N,) indices into `MATURITIES`, regardless of the model's class order."""
    capped: bool = False
    """Whether the maximum number of detections was reached, so the counts are too low."""
    diameters_mm: np.ndarray | None = None
    """float32 (N,), or None without a scale calibration or depth. NaN where depth was not measured."""
    too_small: bool = False
    """Whether most boxes are below the countable size, so the counts are too low."""

    def __post_init__(self) -> None:
        count = len(self.boxes)
        if (self.boxes.shape, self.scores.shape, self.classes.shape) != ((count, 4), (count,), (count,)):
            raise ValueError(
                "expected N x 4 boxes, N scores and N classes, "
                f"got {self.boxes.shape}, {self.scores.shape} and {self.classes.shape}"
            )

    @classmethod
    def empty(cls) -> Detections:
        return cls(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.intp))

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, indices: np.ndarray | slice) -> Detections:
        diameters = None if self.diameters_mm is None else self.diameters_mm[indices]
        boxes, scores, classes = self.boxes[indices], self.scores[indices], self.classes[indices]
        return replace(self, boxes=boxes, scores=scores, classes=classes, diameters_mm=diameters)

    @property
    def box_sizes(self) -> np.ndarray:
        """The longer side of each box in pixels, shape (N,)."""
        return np.maximum(self.boxes[:, 2] - self.boxes[:, 0], self.boxes[:, 3] - self.boxes[:, 1])

    @property
    def maturity(self) -> list[str]:
        return [MATURITIES[index] for index in self.classes.tolist()]

    @property
    def counts(self) -> dict[str, int]:
        return count_by_maturity(self.classes)

    @property
    def ripe_share(self) -> float | None:
        return compute_mature_fraction(self.counts)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON fields that every command and message uses for an image's detections."""
        boxes, scores = self.boxes.astype(float).round(1).tolist(), self.scores.astype(float).round(4).tolist()
        berries = [
            {"box": box, "maturity": maturity, "score": score}
            for box, maturity, score in zip(boxes, self.maturity, scores, strict=True)
        ]
        if self.diameters_mm is not None:
            for berry, diameter in zip(berries, self.diameters_mm.astype(float).round(1).tolist(), strict=True):
                if diameter > 0:  # not NaN
                    berry["diameter_mm"] = diameter
        flags = {"capped": self.capped, "too_small": self.too_small}
        return {"counts": self.counts, "ripe_share": self.ripe_share, **flags, "berries": berries}
