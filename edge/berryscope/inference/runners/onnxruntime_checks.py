"""Detecting two kinds of unusable onnxruntime installation without importing it."""

import os
import platform
import subprocess
import sys
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from berryscope.errors import BerryscopeError

PLACEHOLDER = "berryscope-placeholder"
_CPU_SYSFS = Path("/sys/devices/system/cpu")
_FIXED_VERSION = (1, 27)
_PROBE = "import onnxruntime.datasets as d, onnxruntime as o; o.InferenceSession(d.get_example('sigmoid.onnx'))"


def require_safe_to_import() -> None:
    if is_onnxruntime_aborting():
        raise BerryscopeError(
            "onnxruntime before 1.27 aborts on this Arm device while some of its cores are switched off; on a Jetson, "
            "build a TensorRT engine with `sudo berryscope service install` or `berryscope model install`, "
            "or choose a power mode with all cores (nvpmodel)"
        )


@cache
def is_onnxruntime_aborting() -> bool:
    """Test in a subprocess whether onnxruntime aborts on offline Arm cores, which no exception handler survives.

    A fixed release cannot be required: 1.23 is the last for JetPack 6's Python 3.10.
    """
    if platform.machine() != "aarch64" or not _has_offline_cores():
        return False
    releases = [tuple(map(int, version.split(".")[:2])) for version in get_installed_builds().values()]
    if all(release >= _FIXED_VERSION for release in releases):
        return False
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    return subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, env=environment).returncode < 0


def require_single_build() -> None:
    """Raise if both the CPU and GPU packages are installed: each provides `onnxruntime`, so one hides the other."""
    if len(get_installed_builds()) > 1:
        pip = f"{sys.executable} -m pip"
        raise BerryscopeError(
            "onnxruntime and onnxruntime-gpu are both installed, and one hides the other; "
            f"run: {pip} uninstall -y onnxruntime onnxruntime-gpu && {pip} install onnxruntime-gpu"
        )


def get_installed_builds() -> dict[str, str]:
    """Return package -> version, without the placeholder by which `service install` keeps out the CPU build."""
    packages = ((name, next(iter(distributions(name=name)), None)) for name in ("onnxruntime", "onnxruntime-gpu"))
    return {
        name: package.version for name, package in packages if package and package.read_text("INSTALLER") != PLACEHOLDER
    }


def _has_offline_cores() -> bool:
    core_lists = [_CPU_SYSFS / name for name in ("present", "online")]
    return all(path.exists() for path in core_lists) and core_lists[0].read_text() != core_lists[1].read_text()
