"""`Phenotyper`: from an image to cluster traits."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.phenotype.correction import CountCorrection
from berryscope.phenotype.traits import Phenotype
from berryscope.profile import Profile
from berryscope.segment import Segmenter

_logger = logging.getLogger(__name__)


class Phenotyper:
    """Segments the berries in an image of any size, groups them into clusters and measures each cluster.

    With `single_cluster`, all berries of an image are one cluster. `profile` and `correction` default to the saved
    calibration and count correction. The other parameters are those of `Detector`.
    """

    def __init__(
        self,
        model: str | Path | Bundle | None = None,
        backend: str | None = None,
        precision: Precision | None = None,
        min_score: float | None = None,
        single_cluster: bool = False,
        profile: Profile | Literal["saved"] | None = "saved",
        correction: CountCorrection | Literal["saved"] | None = "saved",
    ) -> None:
        self.single_cluster = single_cluster
        self.correction = CountCorrection.load() if correction == "saved" else correction
        self.segmenter = Segmenter(model, backend, precision, min_score, profile)
        self.provenance = self.segmenter.provenance
        if self.correction and self.correction.model not in (None, self.provenance["model"]):
            _logger.warning(
                "Counts are not corrected: the correction was fitted for %s, but the model is %s; "
                "run `berryscope calibrate counts` again",
                self.correction.model,
                self.provenance["model"],
            )
            self.correction = None

    def measure(self, bgr: np.ndarray, cultivar: str | None = None) -> Phenotype:
        """Measure the clusters in `bgr`, (H, W, 3) uint8. `cultivar` selects the count correction's regression."""
        correct_count = partial(self.correction.correct_count, cultivar=cultivar) if self.correction else None
        return Phenotype.from_segmentation(self.segmenter.segment(bgr), self.single_cluster, correct_count)

    def close(self) -> None:
        self.segmenter.close()

    def __enter__(self) -> Phenotyper:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
