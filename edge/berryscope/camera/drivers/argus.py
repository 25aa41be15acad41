"""Jetson CSI cameras, through NVIDIA Argus and its GStreamer element."""

import os
import re
import shutil
import subprocess
import threading
from contextlib import closing, suppress
from pathlib import Path

from berryscope.camera.drivers import gstreamer
from berryscope.camera.drivers.modes import ReadoutMode, select_widest_mode
from berryscope.camera.drivers.process import DriverProcess
from berryscope.camera.frames import CameraSettings, ShotGenerator
from berryscope.errors import BerryscopeError
from berryscope.profile import SensorMode

_MODE = re.compile(r"GST_ARGUS: (\d+) x (\d+) FR = ([\d.]+) fps.*Exposure Range min (\d+)")
_NO_CAMERA = re.compile("No cameras available|Invalid camera device")
_FAILURES_BEFORE_RESTART = 2


class ArgusCamera:
    """A driver that queries the sensor's modes once, and requests a restart of Argus when it hangs."""

    def __init__(self, sensor: int, settings: CameraSettings, name: str) -> None:
        gstreamer.build_launch_command("", name)
        inspector = shutil.which("gst-inspect-1.0")
        if inspector and subprocess.run([inspector, "--exists", "nvarguscamerasrc"], capture_output=True).returncode:
            raise BerryscopeError(
                f"{name}: NVIDIA's GStreamer plug-in nvarguscamerasrc is missing; on a Jetson run "
                "`sudo apt install nvidia-l4t-gstreamer`, and on a Raspberry Pi use the source picamera2"
            )
        self._sensor, self._settings = sensor, settings
        self._configuration: tuple[str, SensorMode] | None = None
        self._failure_count = 0

    def __call__(self, stop: threading.Event) -> ShotGenerator:
        try:
            pipeline, mode = self._configuration = self._configuration or self._build_pipeline(self._list_modes(stop))
            with closing(gstreamer.iter_shots(pipeline, self._settings.timeout_s, stop, mode)) as shots:
                for shot in shots:
                    self._failure_count = 0
                    yield shot
        except BerryscopeError as error:
            if stop.is_set():
                return
            cause = str(error).partition("; ")[0]
            raise BerryscopeError(f"{cause}; {self._handle_failure(cause)}") from error

    def _list_modes(self, stop: threading.Event) -> list[tuple[str, ...]]:
        """Return (width, height, fps, minimum exposure in ns) per mode. Argus prints them only when capture starts."""
        lines: list[str] = []
        command = f"{gstreamer.LAUNCHER} nvarguscamerasrc sensor-id={self._sensor} num-buffers=1 ! fakesink".split()
        timeout_s, close_s = self._settings.timeout_s, gstreamer.ARGUS_CLOSE_TIMEOUT_S
        process = DriverProcess(lambda _: command, "", timeout_s, stop, on_line=lines.append, close_timeout_s=close_s)
        with closing(process):
            process.wait_for(process.has_ended)
            if not (rows := _MODE.findall("".join(lines))):
                raise process.make_error()
        return rows

    def _build_pipeline(self, rows: list[tuple[str, ...]]) -> tuple[str, SensorMode]:
        settings, sensor_width = self._settings, max(int(width) for width, *_ in rows)
        modes = [
            _infer_readout_mode(int(width), int(height), float(fps), sensor_width) for width, height, fps, _ in rows
        ]
        best = select_widest_mode(modes, settings)
        # Argus stretches a mode to any size, so request the mode's aspect ratio, and crop with nvvidconv.
        scale = max(settings.width / modes[best].size[0], settings.height / modes[best].size[1])
        width, height = (2 * round(scale * length / 2 + 0.25) for length in modes[best].size)
        left, top = (width - settings.width) // 4 * 2, (height - settings.height) // 4 * 2
        fps = max(1, round(min(settings.fps, modes[best].fps)))  # Argus rejects fractional or excessive rates
        min_exposure_ns, max_exposure_ns = int(rows[best][3]), round(1e6 * settings.max_exposure_ms)
        pipeline = (
            f"nvarguscamerasrc sensor-id={self._sensor} sensor-mode={best} "
            f"exposuretimerange='{min_exposure_ns} {max(min_exposure_ns, max_exposure_ns)}' "
            f"! video/x-raw(memory:NVMM),format=NV12,width={width},height={height},framerate={fps}/1 "
            f"! nvvidconv left={left} right={left + settings.width} top={top} bottom={top + settings.height} "
            f"! video/x-raw,format=BGRx,width={settings.width},height={settings.height}"
        )
        return pipeline, modes[best].to_sensor_mode(settings)

    def _handle_failure(self, cause: str) -> str:
        if _NO_CAMERA.search(cause):
            return "check the ribbon cable, and that jetson-io.py has set the connector up for this camera"
        # Our service can't restart Argus itself. A systemd path unit does that when this file is written.
        if not (runtime_directory := os.environ.get("RUNTIME_DIRECTORY")):
            return "stop other programs that use the camera, or run `sudo systemctl restart nvargus-daemon`"
        self._failure_count += 1
        if self._failure_count % _FAILURES_BEFORE_RESTART == 0:
            with suppress(OSError):
                Path(runtime_directory.partition(":")[0], "restart-argus").write_text(f"{cause}\n")
        return "Argus will be restarted if this lasts, and if that doesn't help, check the ribbon cable"


def _infer_readout_mode(width: int, height: int, fps: float, sensor_width: int) -> ReadoutMode:
    """Argus does not report crops: assume that a mode of half `sensor_width` is binned, and any other is cropped."""
    binning = 2 if abs(2 * width / sensor_width - 1) < 0.01 else 1
    return ReadoutMode((width, height), (binning * width, binning * height), fps)
