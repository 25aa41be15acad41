"""Raspberry Pi cameras, through picamera2."""

from collections.abc import Iterator, Mapping
from typing import Any

from berryscope.camera.drivers.modes import ReadoutMode, select_widest_mode
from berryscope.camera.drivers.raw import FrameLayout, RawFrame, monotonic_to_unix
from berryscope.camera.frames import CameraSettings
from berryscope.errors import BerryscopeError
from berryscope.profile import SensorMode

_CONTINUOUS_FOCUS = 2
_AUTOMATIC = 0
_MARGIN = 1.05


def capture_frames(index: str, settings: CameraSettings) -> Iterator[RawFrame]:
    from picamera2 import MappedArray, Picamera2

    if int(index or 0) >= len(Picamera2.global_camera_info()):
        raise BerryscopeError("no such camera; check the ribbon cable, and try `rpicam-hello --list-cameras`")
    with Picamera2(int(index or 0)) as camera:
        mode = _configure_camera(camera, settings)
        exposure = _ExposureLimiter(camera, round(1000 * settings.max_exposure_ms))
        camera.start()
        while True:
            request = camera.capture_request()
            metadata = request.get_metadata()
            exposure.update(metadata)
            captured_at = monotonic_to_unix(metadata.get("SensorTimestamp", 0) / 1e9)
            with MappedArray(request, "main") as buffer:
                height, width = buffer.array.shape[:2]
                yield RawFrame(FrameLayout("bgr24", width, height, None, captured_at, mode), [buffer.array])
            request.release()


def _configure_camera(camera: Any, settings: CameraSettings) -> SensorMode | None:
    main = {"format": "RGB888", "size": (settings.width, settings.height)}  # RGB888 has the byte order B, G, R
    controls: dict[str, float] = {}
    if "AfMode" in camera.camera_controls:  # its lens would otherwise stay focused far behind the berries
        controls["AfMode"] = _CONTINUOUS_FOCUS
    sensor_modes = [mode for mode in camera.sensor_modes if "crop_limits" in mode]
    if not sensor_modes:  # a USB camera
        camera.configure(camera.create_video_configuration(main=main, controls=controls))
        return None
    modes = [ReadoutMode(tuple(mode["size"]), tuple(mode["crop_limits"][2:]), mode["fps"]) for mode in sensor_modes]
    best = select_widest_mode(modes, settings)
    sensor = {"output_size": modes[best].size, "bit_depth": sensor_modes[best]["bit_depth"]}
    controls["FrameRate"] = min(settings.fps, modes[best].fps)
    camera.configure(camera.create_video_configuration(main=main, sensor=sensor, controls=controls))
    return modes[best].to_sensor_mode(settings)


class _ExposureLimiter:
    """Caps the exposure time, which libcamera cannot: in shade it exposes for most of a frame, which blurs.

    In low light the exposure is fixed at `limit_us`, and libcamera adjusts only the gain.
    """

    def __init__(self, camera: Any, limit_us: int) -> None:
        self._camera, self._limit_us = camera, limit_us
        self._min_gain = camera.camera_controls.get("AnalogueGain", (1.0,))[0]
        self._is_fixed = False

    def update(self, metadata: Mapping[str, float]) -> None:
        exposure_us, gain = metadata.get("ExposureTime", 0), metadata.get("AnalogueGain", self._min_gain)
        if not self._is_fixed and exposure_us > _MARGIN * self._limit_us:
            self._set_exposure(self._limit_us)
        # A control takes effect a few frames later.
        elif self._is_fixed and exposure_us <= _MARGIN * self._limit_us and gain <= 1.01 * self._min_gain:
            self._set_exposure(_AUTOMATIC)

    def _set_exposure(self, exposure_us: int) -> None:
        self._camera.set_controls({"ExposureTime": exposure_us})
        self._is_fixed = exposure_us != _AUTOMATIC
