"""Counts blueberries and grades their maturity on the device that carries the camera."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from berryscope.detections import Detections
    from berryscope.errors import BerryscopeError
    from berryscope.inference.detector import Detector
    from berryscope.phenotype import Phenotyper
    from berryscope.pipeline import stream

__all__ = ["BerryscopeError", "Detections", "Detector", "Phenotyper", "stream"]

# Imported on first use, so that a command loads only the libraries that it needs.
_MODULE_BY_NAME = {
    "BerryscopeError": "errors",
    "Detections": "detections",
    "Detector": "inference.detector",
    "Phenotyper": "phenotype",
    "stream": "pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'berryscope' has no attribute {name!r}")
    return getattr(import_module(f"berryscope.{_MODULE_BY_NAME[name]}"), name)
