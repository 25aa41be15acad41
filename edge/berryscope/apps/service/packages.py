"""The service's virtual environment, which inherits the system's picamera2 and TensorRT."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from berryscope.apps.service.layout import NUMPY_1_CONSTRAINTS
from berryscope.errors import BerryscopeError
from berryscope.inference.runners.onnxruntime_checks import PLACEHOLDER

_SYSTEM_PROBE = """
import importlib.metadata, importlib.util, json, sys
modules = [name for name in ("numpy", "picamera2", "tensorrt") if importlib.util.find_spec(name)]
print(json.dumps([modules, importlib.metadata.version("numpy") if "numpy" in modules else None, sys.version_info[1]]))
"""
_ONNXRUNTIME_PROBE = """
import importlib.metadata as m, json, sysconfig
dists = {name: next(iter(m.distributions(name=name)), None) for name in ("onnxruntime", "onnxruntime-gpu")}
builds = {name: [dist.version, str(dist.locate_file(""))] for name, dist in dists.items() if dist}
print(json.dumps([builds, sysconfig.get_path("purelib")]))
"""


@dataclass(frozen=True)
class SystemPython:
    path: Path
    modules: list[str]
    numpy_version: str | None
    minor_version: int

    @classmethod
    def from_interpreter(cls, path: Path) -> SystemPython:
        return cls(path, *json.loads(run_command(path, "-s", "-c", _SYSTEM_PROBE, capture=True)))

    @property
    def needs_numpy_1(self) -> bool:
        """Whether picamera2 or JetPack 6 (Python 3.10) was built against numpy 1, which a recent OpenCV would replace.

        JetPack 7 also ships numpy 1, but nothing that Berryscope imports from it requires that.
        """
        is_jetpack_6 = "tensorrt" in self.modules and self.minor_version == 10
        return (is_jetpack_6 or "picamera2" in self.modules) and (self.numpy_version or "").startswith("1.")


def run_command(*command: str | Path, capture: bool = False, remedy: str = "see its message above") -> str:
    arguments = [str(argument) for argument in command]
    environment = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/local/cuda/bin"}  # for pycuda
    process = subprocess.run(
        arguments, stdout=subprocess.PIPE if capture else None, text=True, env=environment, umask=0o022
    )
    if process.returncode:
        raise BerryscopeError(f"`{shlex.join(arguments[:4])} ...` failed; {remedy}")
    return process.stdout or ""


def is_running_from(environment: Path) -> bool:
    return Path(sys.prefix).resolve() == environment.resolve()


def find_package(package: str | None, wheels: Path | None, environment: Path) -> str | None:
    """Return the URL to install Berryscope from, or None if the service's copy is running and no source is passed.

    Never the bare package name, which would fetch an unrelated package from the index.
    """
    if package:
        return package if "://" in package else Path(package).resolve(strict=True).as_uri()
    if wheels:
        wheel_paths = sorted(wheels.glob("berryscope-*.whl"))
        if len(wheel_paths) != 1:
            raise BerryscopeError(
                f"{wheels}: expected 1 Berryscope wheel, found {len(wheel_paths)}; "
                f'empty it and, in the source directory, run: pip wheel ".[field]" --wheel-dir {wheels}'
            )
        return wheel_paths[0].resolve().as_uri()
    if is_running_from(environment):
        return None
    origin = json.loads(distribution("berryscope").read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    url = urlsplit(origin.get("url", ""))
    if not url.scheme or (url.scheme == "file" and not Path(url2pathname(url.path)).exists()):
        raise BerryscopeError("the origin of this Berryscope is unknown; pass --package DIRECTORY-OR-WHEEL or --wheels")
    return url.geturl()


def install_packages(
    environment: Path, system: SystemPython, package: str, wheels: Path | None, extras: Iterable[str]
) -> None:
    venv_remedy = "install venv: sudo apt install python3-venv"
    run_command(system.path, "-m", "venv", "--system-site-packages", environment, remedy=venv_remedy)
    _keep_onnxruntime_gpu(environment)
    pip: list[str | Path] = [environment / "bin/python", "-m", "pip", "install", "--disable-pip-version-check"]
    if wheels:
        pip += ["--no-index", "--find-links", wheels.resolve()]
    if system.needs_numpy_1:
        pip += ["--constraint", NUMPY_1_CONSTRAINTS]
    extras = {"field", *extras, *(["cuda"] if "tensorrt" in system.modules else [])}
    run_command(*pip, f"berryscope[{','.join(sorted(extras))}] @ {package}")
    run_command(*pip, "--force-reinstall", "--no-deps", f"berryscope @ {package}")  # the version may be unchanged


def _keep_onnxruntime_gpu(environment: Path) -> None:
    """Write an empty onnxruntime dist-info, so that pip does not install the CPU build over onnxruntime-gpu."""
    python = environment / "bin/python"
    builds, site_packages = json.loads(run_command(python, "-s", "-c", _ONNXRUNTIME_PROBE, capture=True))
    if "onnxruntime-gpu" not in builds:
        return
    version, gpu_directory = builds["onnxruntime-gpu"]
    if "onnxruntime" in builds:
        if builds["onnxruntime"][1] == gpu_directory:
            return  # the placeholder exists, or the builds already conflict, which `doctor` reports
        run_command(python, "-m", "pip", "uninstall", "--yes", "onnxruntime")
    dist_info = Path(site_packages) / f"onnxruntime-{version}.dist-info"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {version}\n",
        "INSTALLER": PLACEHOLDER,
        "RECORD": "".join(f"{dist_info.name}/{name},,\n" for name in ("METADATA", "INSTALLER", "RECORD")),
    }
    dist_info.mkdir(exist_ok=True)
    dist_info.chmod(0o755)
    for name, text in files.items():
        (dist_info / name).write_text(text)
        (dist_info / name).chmod(0o644)
