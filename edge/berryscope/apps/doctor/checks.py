"""The checks of `berryscope doctor`. Each returns a status message, returns None if skipped, or raises."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from berryscope.apps.daemon.config import Config, load_config
from berryscope.apps.daemon.health import describe_overheating, get_free_bytes, read_temperature_c
from berryscope.apps.daemon.status import query_daemons
from berryscope.apps.service import layout
from berryscope.bundles.bundle import Bundle
from berryscope.bundles.shipped import DEFAULT_MODELS
from berryscope.camera import FLAWS, Frame, open_camera
from berryscope.deploy.keys import TrustedKeys
from berryscope.deploy.updater import ModelUpdater
from berryscope.errors import BerryscopeError, format_user_error
from berryscope.inference.backends import list_installed_backends
from berryscope.inference.detector import Detector
from berryscope.inference.runners.onnxruntime_checks import is_onnxruntime_aborting, require_single_build
from berryscope.pipeline.gps import GpsReceiver
from berryscope.storage.log import count_backlog, count_unsynced_quarantined
from berryscope.storage.log.device import Clock
from berryscope.storage.log.retention import MEGABYTE
from berryscope.storage.log.store import DATABASE_FILE
from berryscope.system import paths

_CONNECT_TIMEOUT_S = 5.0
_CAMERA_START_TIMEOUT_S = 30.0
_JETSON_RELEASE = Path("/etc/nv_tegra_release")


class Finding(NamedTuple):
    check: str
    state: Literal["ok", "note", "problem"]
    message: str


class _CheckWarning(Exception):
    """A finding that is reported as a note, not as a problem."""


def run_checks(config_file: Path | None, apply_overrides: Callable[[Config], Config]) -> Iterator[Finding]:
    """Yield a finding per check. Connects only to configured hosts, and never opens a running daemon's camera."""
    try:
        config = apply_overrides(load_config(config_file))
        yield Finding("configuration", "ok", str(config_file or "no file, so the defaults apply"))
    except (BerryscopeError, OSError) as error:
        config = apply_overrides(Config())
        yield Finding("configuration", "problem", format_user_error(error) or str(error))
    for check in (
        _check_libraries,
        _check_model,
        _check_delivery,
        _check_log,
        _check_daemon_or_camera,
        _check_page,
        _check_broker,
        _check_gps,
        _check_temperature,
        _check_clock,
        _check_service,
    ):
        name = check.__name__.removeprefix("_check_").replace("_", " ")  # the "check" value in --json
        try:
            if message := check(config):
                yield Finding(name, "ok", message)
        except _CheckWarning as warning:
            yield Finding(name, "note", str(warning))
        except (BerryscopeError, OSError, ImportError) as error:
            yield Finding(name, "problem", format_user_error(error) or str(error))


def _get_log_directory(config: Config) -> Path:
    return config.log.folder or paths.get_default_log_directory()


def _check_libraries(config: Config) -> str:
    if find_spec("picamera2"):
        result = subprocess.run([sys.executable, "-c", "import picamera2"], capture_output=True, text=True, timeout=120)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            if "numpy" in result.stderr and not np.__version__.startswith("1."):
                raise BerryscopeError(
                    f"picamera2 was built for numpy 1, and numpy {np.__version__} is installed ({cause}); "
                    f"run: {sys.executable} -m pip install -r {layout.NUMPY_1_CONSTRAINTS}"
                )
            raise BerryscopeError(f"picamera2 failed to import ({cause}); run: sudo apt reinstall python3-picamera2")
    require_single_build()
    if _JETSON_RELEASE.exists() and "tensorrt" not in list_installed_backends():
        raise BerryscopeError(
            "this Jetson's GPU is unused, as TensorRT or pycuda is missing; make the virtual environment with "
            '--system-site-packages and, in the source directory, run: pip install ".[cuda]"'
        )
    if is_onnxruntime_aborting():
        raise _CheckWarning(
            "onnxruntime would abort while cores are switched off, so only TensorRT engines run in this power mode"
        )
    return f"Python {sys.version.split()[0]}, numpy {np.__version__}, OpenCV {import_module('cv2').__version__}"


def _check_model(config: Config) -> str:
    model = config.model
    bundle = Bundle.open_for_task(model.bundle)
    bundle.verify_hashes()
    with Detector(bundle, model.backend, model.precision) as detector:
        detector.detect(np.zeros((64, 64, 3), np.uint8))
        message = f"{bundle.label} on {detector.backend} ({detector.precision})"
    if not model.backend and detector.backend != (fastest := list_installed_backends()[0]):
        Detector(bundle, fastest, model.precision).close()  # raises the reason why it was skipped
    return message


def _check_delivery(config: Config) -> str | None:
    if not (keys := TrustedKeys().list_ids()):
        return None
    for updater in map(ModelUpdater, DEFAULT_MODELS):
        if problem := updater.status.problem:
            raise BerryscopeError(problem)
        if updater.is_pending:
            raise _CheckWarning(f"{updater.status.label} has been fetched, and waits for the parity check")
    if config.model.bundle:
        raise _CheckWarning("[model] bundle is set, so the daemon ignores delivered models; remove it to use them")
    if config.model.min_score is not None:
        raise _CheckWarning("[model] min_score is set and overrides each delivered model's threshold; remove it")
    return f"accepts models signed with the key {' or '.join(keys)}"


def _check_log(config: Config) -> str:
    directory = _get_log_directory(config).absolute()
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BerryscopeError(f"{nearest}: is not a writable directory; use sudo, or choose another log")
    if unsynced := count_unsynced_quarantined(directory) if directory.exists() else {}:
        raise BerryscopeError(
            f"{', '.join(map(str, unsynced))}: was quarantined as corrupt, and {sum(unsynced.values()):,} of its "
            "records have not been synced; keep it, and run a sync to upload them"
        )
    free_mb = get_free_bytes(directory) // MEGABYTE
    if free_mb < config.log.keep_free_mb:
        raise BerryscopeError(f"{directory}: only {free_mb} MB are free, so no images are saved; sync or free space")
    backlog_count = count_backlog(directory) if (directory / DATABASE_FILE).exists() else 0
    return f"{directory}: {free_mb:,} MB free, {backlog_count:,} records not yet replicated"


def _check_daemon_or_camera(config: Config) -> str | None:
    if reports := query_daemons(_get_log_directory(config), config.camera.name):
        if problems := [problem["message"] for report in reports for problem in report["problems"]]:
            raise BerryscopeError(". ".join(dict.fromkeys(problems)))
        rates = [(report["fps"], report["camera"]["source"]) for report in reports]
        return "; ".join(f"a daemon runs at {fps} frames/s on {source}" for fps, source in rates)
    if not config.camera.source:
        return None
    with open_camera(config.camera.source, config.camera.settings) as camera:
        item = camera.read(1 if camera.stills else _CAMERA_START_TIMEOUT_S + config.camera.timeout_s)
    if item is None and camera.stills:
        return f"{camera.name}: is watched, and contains no image yet"
    if not isinstance(item, Frame):
        raise BerryscopeError(item.reason if item else f"{camera.name}: returned no frame; check its cable and power")
    if item.flaws:
        raise _CheckWarning(f"{camera.name}: {FLAWS[item.flaws[0]]}")
    return f"{camera.name}: returns {item.picture.shape[1]} x {item.picture.shape[0]} frames"


def _check_page(config: Config) -> str | None:
    if not (page := config.page):
        return None
    import_module("berryscope.apps.handheld.server")
    from berryscope.apps.handheld.address import is_loopback
    from berryscope.apps.handheld.plots import read_plot_entries

    status = f"{len(read_plot_entries(page.plots, page.id_column))} plots listed" if page.plots else "no plot list"
    if page.stills == "hppem":
        Bundle.open_for_task(page.hppem_bundle, "segment").verify_hashes()
    if is_loopback(page.host):
        raise _CheckWarning(f'{status}; the page is on loopback only; for a phone, set host = "0.0.0.0" under [page]')
    return f"{status}; `berryscope status --qr` shows the code for a phone"


def _check_broker(config: Config) -> str | None:
    """Connect with a separate client ID and no last will, so that subscribers do not mistake it for the daemon."""
    if not config.mqtt:
        return None
    from berryscope.apps.daemon.mqtt import MqttConnection

    with closing(MqttConnection(config.mqtt)) as connection:
        connection.open()
        _wait_until_healthy(connection)
    return f"{config.mqtt.host} accepted the connection"


def _check_gps(config: Config) -> str | None:
    if not config.gps:
        return None
    with closing(GpsReceiver(config.gps.host, config.gps.port)) as gps:
        _wait_until_healthy(gps)
    return "has a fix"


def _wait_until_healthy(component: Any) -> None:
    deadline = time.monotonic() + _CONNECT_TIMEOUT_S
    while problem := component.problem:
        if time.monotonic() > deadline:
            raise BerryscopeError(problem)
        time.sleep(0.05)


def _check_temperature(config: Config) -> str | None:
    if problem := describe_overheating(temperature := read_temperature_c()):
        raise BerryscopeError(problem)
    return None if temperature is None else f"{temperature} °C"


def _check_clock(config: Config) -> str:
    if not Clock().is_synchronized():
        raise _CheckWarning("not synchronised, so record times are flagged; point chrony at NTP or gpsd")
    return "synchronised"


def _check_service(config: Config) -> str | None:
    if not (layout.UNITS / layout.DAEMON).exists() or not shutil.which("systemctl"):
        return None
    daemons = [layout.DAEMON, *map(layout.get_camera_unit, layout.find_camera_configs(layout.CONFIG))]
    units = [layout.ENGINES, *daemons, layout.SYNC]
    states = subprocess.run(["systemctl", "is-active", *units], capture_output=True, text=True).stdout.split()
    if states[:1] == ["activating"]:
        raise _CheckWarning("TensorRT engines are being built, and the daemon starts after that")
    for unit, state in zip(units, states or ["unknown"] * len(units), strict=True):
        if state == "failed" or (unit in daemons and state != "active"):
            raise BerryscopeError(f"{unit} is {state}; see `journalctl -u {unit}`, then: sudo systemctl restart {unit}")
    return "active"
