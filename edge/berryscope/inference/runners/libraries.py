"""Importing onnxruntime and OpenVINO with their telemetry, which is on by default, disabled."""

import os
import sys
from importlib import import_module
from types import ModuleType

from berryscope.inference.runners.onnxruntime_checks import require_safe_to_import

_OPENVINO_CONVERTER = "openvino.tools.ovc"


def import_onnxruntime() -> ModuleType:
    require_safe_to_import()
    # Read at load time, so `disable_telemetry_events` alone would come too late.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino() -> ModuleType:
    """Import OpenVINO without its optional model converter, which sends a telemetry event on import."""
    if "openvino" in sys.modules:
        return import_module("openvino")
    sys.modules[_OPENVINO_CONVERTER] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        sys.modules.pop(_OPENVINO_CONVERTER, None)
