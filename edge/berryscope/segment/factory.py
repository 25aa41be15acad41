"""Opening a `Detector` or a `Segmenter`, by the bundle's task."""

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.inference.detector import Detector
from berryscope.inference.model import Model
from berryscope.segment.segmenter import Segmenter


def open_uncalibrated_model(
    bundle: Bundle, backend: str | None, precision: Precision | None, min_score: float
) -> Model:
    """Open `bundle` for evaluation, without the device's calibration, which does not apply to other cameras' images."""
    model_class = Detector if bundle.manifest.task == "detect" else Segmenter
    return model_class(bundle, backend, precision, min_score, profile=None)
