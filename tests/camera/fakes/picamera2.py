"""A Camera Module 3 facing a blue scene, with picamera2's API, formats, modes and failures.

Files in the directory PI_CAMERA_STATE control it: `loose` hangs it, and `light` holds the exposure in microseconds that
it would need at minimum gain. It writes its current settings to `settings`.
"""

import fcntl
import json
import os
import threading
import time
from collections import deque
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np

_BYTES_OF_BLUE = {"RGB888": (255, 0, 0), "BGR888": (0, 0, 255), "XBGR8888": (0, 0, 255, 255)}
_MIN_GAIN, _MAX_GAIN = 1.12, 16


class Picamera2:
    camera_controls = MappingProxyType({"AfMode": (0, 2, 0), "AnalogueGain": (_MIN_GAIN, _MAX_GAIN, None)})
    sensor_modes = (
        {"bit_depth": 10, "size": (1536, 864), "fps": 120.13, "crop_limits": (768, 432, 3072, 1728)},
        {"bit_depth": 10, "size": (2304, 1296), "fps": 56.03, "crop_limits": (0, 0, 4608, 2592)},
        {"bit_depth": 10, "size": (4608, 2592), "fps": 14.35, "crop_limits": (0, 0, 4608, 2592)},
    )

    @staticmethod
    def global_camera_info():
        return [{"Model": "imx708", "Num": 0}]

    def __init__(self, camera_num=0):
        self.global_camera_info()[camera_num]
        self._state = Path(os.environ["PI_CAMERA_STATE"])
        self._device = (self._state / "device").open("w")
        try:
            fcntl.flock(self._device, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise RuntimeError("Camera __init__ sequence did not complete.") from None
        (self._state / "owner").write_text(str(os.getpid()))
        self._started = self._hung = False
        self._exposure_us, self._pending_exposures = 0, deque([0, 0, 0])  # a control takes effect three frames later

    def create_video_configuration(self, main=None, *, buffer_count=6, controls=None, sensor=None):
        main = {"format": "XBGR8888", "size": (1280, 720), **(main or {})}
        return {"main": main, "controls": controls or {}, "sensor": sensor or {}, "buffer_count": buffer_count}

    def configure(self, camera_config):
        """Without a sensor size, the smallest mode that is large enough wins, however much it crops."""
        self._config, self._free_buffers = camera_config, camera_config["buffer_count"]
        width = camera_config["sensor"].get("output_size", camera_config["main"]["size"])[0]
        self._mode = next(mode for mode in self.sensor_modes if mode["size"][0] >= width)

    def set_controls(self, controls):
        self._exposure_us = controls.get("ExposureTime", self._exposure_us)

    def start(self):
        self._started = True

    def capture_request(self):
        frame_s = 1 / self._config["controls"].get("FrameRate", 30)
        started_ns = time.monotonic_ns()
        time.sleep(frame_s)
        self._block_if(not (self._started and self._free_buffers) or (self._state / "loose").exists())
        self._free_buffers -= 1
        light = self._state / "light"
        needed_us = float((light.exists() and light.read_text()) or 500)
        self._pending_exposures.append(self._exposure_us)
        exposure_us = self._pending_exposures.popleft() or min(needed_us, 1e6 * frame_s)
        gain = _MIN_GAIN * min(_MAX_GAIN, max(1, needed_us / exposure_us))
        metadata = {"SensorTimestamp": started_ns, "ExposureTime": exposure_us, "AnalogueGain": gain}
        (self._state / "next").write_text(json.dumps({**metadata, **self._mode}))
        (self._state / "next").replace(self._state / "settings")
        return SimpleNamespace(config=self._config, get_metadata=lambda: metadata, release=self._release_buffer)

    def close(self):
        self._block_if(self._hung)
        self._device.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _release_buffer(self):
        self._free_buffers += 1

    def _block_if(self, hung):
        self._hung = hung
        if hung:
            threading.Event().wait()


@contextmanager
def MappedArray(request, stream):
    (width, height), pixel = request.config[stream]["size"], _BYTES_OF_BLUE[request.config[stream]["format"]]
    buffer = np.tile(np.uint8(pixel), (height, width + 16, 1))  # rows are padded to a stride
    yield SimpleNamespace(array=buffer[:, :width])
    buffer[:] = 0  # the next frame goes into it
