"""Runs a camera's frames through detection, counting and the log, as a stream of events."""

from berryscope.camera.transforms import TransformBuffer
from berryscope.pipeline.commands import send_command
from berryscope.pipeline.events import CameraGap, Event, FrameResult, PassSummary
from berryscope.pipeline.factory import stream
from berryscope.pipeline.settings import PassSettings, PickingSettings
from berryscope.pipeline.stages import Stream

__all__ = [
    "CameraGap",
    "Event",
    "FrameResult",
    "PassSettings",
    "PassSummary",
    "PickingSettings",
    "Stream",
    "TransformBuffer",
    "send_command",
    "stream",
]
