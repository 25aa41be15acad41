"""Sensor mode selection. By default libcamera and Argus select by size, and small modes are often crops."""

from collections.abc import Sequence
from typing import NamedTuple

from berryscope.camera.frames import CameraSettings
from berryscope.profile import SensorMode

_MIN_RELATIVE_WIDTH = 0.99


class ReadoutMode(NamedTuple):
    size: tuple[int, int]
    area: tuple[int, int]
    """(width, height) of the region that is read out, in sensor pixels."""
    fps: float

    def to_sensor_mode(self, settings: CameraSettings) -> SensorMode:
        """Return the mode with its area cropped to the aspect ratio of `settings`."""
        scale = min(self.area[0] / settings.width, self.area[1] / settings.height)
        return SensorMode(size=self.size, area=(round(scale * settings.width), round(scale * settings.height)))


def select_widest_mode(modes: Sequence[ReadoutMode], settings: CameraSettings) -> int:
    """Return the index of the best mode: widest view, then enough resolution, then enough fps, then fewest pixels."""
    widths = [mode.to_sensor_mode(settings).area[0] for mode in modes]

    def score_mode(index: int) -> tuple[bool, float, float, int]:
        (width, height), _, fps = modes[index]
        resolution_ratio = min(1, width / settings.width, height / settings.height)
        is_widest = widths[index] >= _MIN_RELATIVE_WIDTH * max(widths)
        return is_widest, resolution_ratio, min(round(fps), settings.fps), -width * height

    return max(range(len(modes)), key=score_mode)
