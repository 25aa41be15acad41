"""The device's name and clocks."""

import ctypes
import re
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from berryscope.system.files import compute_sha256

# The board's serial number comes first because, unlike the machine id, it isn't copied with an SD image.
_SERIAL_FILES = (Path("/proc/device-tree/serial-number"), Path("/etc/machine-id"))
_KERNEL_BOOT_FILE = Path("/proc/sys/kernel/random/boot_id")
_TIME_ERROR = 5
_TIMEX_BYTES = 256


def get_device_name() -> str:
    host = re.sub(r"[^a-z0-9]+", "-", socket.gethostname().partition(".")[0].lower()).strip("-")[:40] or "device"
    for path in _SERIAL_FILES:
        with suppress(OSError):
            return f"{host}-{compute_sha256(path.read_bytes())[:6]}"
    return host


class Clock:
    def get_wall_time(self) -> float:
        return time.time()

    def get_monotonic_time(self) -> float:
        """Return monotonic seconds, including time spent suspended."""
        return time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.monotonic()

    def get_kernel_boot_id(self) -> str | None:
        """Return an id that changes at each power-on, when a clock without a battery loses time."""
        return _KERNEL_BOOT_FILE.read_text().strip() if _KERNEL_BOOT_FILE.exists() else None

    def is_synchronized(self) -> bool:
        """Whether NTP or GPS has set the kernel clock. True outside Linux: laptop clocks have batteries."""
        if sys.platform != "linux":
            return True
        read_only_request = ctypes.create_string_buffer(_TIMEX_BYTES)
        return 0 <= ctypes.CDLL(None).adjtimex(read_only_request) < _TIME_ERROR
