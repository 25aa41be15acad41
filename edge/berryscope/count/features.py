"""The counter's input for one frame, in a form that can be buffered without the image."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from berryscope.count.depth import measure_depths
from berryscope.count.measurements import Intrinsics, Measurements
from berryscope.count.phase_correlation import make_thumbnail
from berryscope.detections import Detections
from berryscope.lens import Distortion


class FrameFeatures(NamedTuple):
    image: np.ndarray
    """The BGR image, or its thumbnail."""
    detections: Detections
    measurements: Measurements
    number: int | None
    intrinsics: Intrinsics | None

    @classmethod
    def from_image(
        cls,
        image: np.ndarray,
        detections: Detections,
        number: int | None,
        intrinsics: Intrinsics | None,
        depth: np.ndarray | None,
        distortion: Distortion | None = None,
    ) -> FrameFeatures:
        """The arguments are those of `PassCounter.update`."""
        measurements = Measurements.from_detections(image, detections, intrinsics, distortion)
        if depth is not None:
            depths_m = measure_depths(detections, measurements.sizes, depth, (image.shape[1], image.shape[0]))
            measurements = replace(measurements, depths_m=depths_m)
        return cls(image, detections, measurements, number, intrinsics)

    def to_compact(self) -> FrameFeatures:
        """Replace the image with its thumbnail, which is all that tracking reads."""
        return self._replace(image=make_thumbnail(self.image))
