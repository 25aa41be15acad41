"""One interface for all frame sources. docs/reference/cameras.md lists them."""

from berryscope.camera.chapters import chapters_of, join_chapters
from berryscope.camera.frames import CameraSettings, DamagedFile, Frame, Gap, Intrinsics, PendingShot, Shot
from berryscope.camera.pushed import PushedCamera
from berryscope.camera.sources import get_calibration_name, is_watched_directory, load_camera_profile, open_camera
from berryscope.camera.stream import Camera
from berryscope.pictures.quality import FLAWS

__all__ = [
    "FLAWS",
    "Camera",
    "CameraSettings",
    "DamagedFile",
    "Frame",
    "Gap",
    "Intrinsics",
    "PendingShot",
    "PushedCamera",
    "Shot",
    "chapters_of",
    "get_calibration_name",
    "is_watched_directory",
    "join_chapters",
    "load_camera_profile",
    "open_camera",
]
