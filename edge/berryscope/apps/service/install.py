"""Install the daemon, its units and its configuration. Reinstalling upgrades them and keeps the log."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from berryscope.apps.daemon.config import Config
from berryscope.apps.service import layout
from berryscope.apps.service.configs import Configs, check_camera_name, check_no_conflicts, load_configs, prepare_config
from berryscope.apps.service.packages import SystemPython, find_package, install_packages, is_running_from, run_command
from berryscope.deploy.keys import TrustedKeys, read_public_key
from berryscope.errors import BerryscopeError
from berryscope.storage.sync.urls import parse_local_directory
from berryscope.system.files import write_atomically

SYSTEM_ROOT = Path("/")
_DIAGNOSTICS_HINT = "`sudo berryscope doctor` and `journalctl -u 'berryscope*'` show the cause"


@dataclass(frozen=True)
class InstallOptions:
    """The options of `berryscope service install`."""

    root: Path
    python: Path
    config: Path | None = None
    source: str | None = None
    camera: str | None = None
    package: str | None = None
    wheels: Path | None = None
    extras: Iterable[str] = ()
    trust: Path | None = None


def install_service(options: InstallOptions, print_status: Callable[[str], None] = lambda line: None) -> None:
    """Install under `options.root`. Units are started only if that is /, not a mounted disk image."""
    root = options.root.resolve()
    if not shutil.which("systemctl") or os.geteuid() != 0:
        raise BerryscopeError("the service needs Linux with systemd, and root to install; run this with sudo there")

    def to_root_path(path: Path) -> Path:
        return root / path.relative_to("/")

    target = _get_config_target(options.camera, to_root_path(layout.CONFIG))
    content, config = prepare_config(options.config, options.source, to_root_path(target), target)
    configs = load_configs(to_root_path(layout.CONFIG), layout.CONFIG, {options.camera: config})
    check_no_conflicts(configs)
    files, key = _render_system_files(configs), read_public_key(options.trust) if options.trust else None
    venv = to_root_path(layout.VENV)
    if url := find_package(options.package, options.wheels, venv):
        install_packages(venv, SystemPython.from_interpreter(options.python), url, options.wheels, options.extras)
        if is_running_from(venv):
            _rerun_with_new_release(options)
            return

    previous_umask = os.umask(0o022)
    try:
        for path, text in files.items():
            write_atomically(to_root_path(path), text.encode())
        to_root_path(layout.COMMAND).chmod(0o755)
        if key:
            TrustedKeys(to_root_path(layout.HOME)).add(key)
        to_root_path(target).parent.mkdir(exist_ok=True)
        os.umask(0o077)  # it may contain passwords; systemd-tmpfiles grants the daemon's group access
        write_atomically(to_root_path(target), content)
    finally:
        os.umask(previous_umask)

    camera_units = [layout.get_camera_unit(name) for name in configs if name]
    units = [layout.DAEMON, *camera_units, layout.SYNC_TIMER, layout.ARGUS_WATCH]
    run_command("systemd-sysusers", f"--root={root}", "berryscope.conf")
    run_command("systemd-tmpfiles", f"--root={root}", "--create", "berryscope.conf")
    run_command("systemctl", f"--root={root}", "enable", *units)
    if root == SYSTEM_ROOT:
        start_units(units, print_status)
    print_status(f"Installed. The configuration is {target}.\nCheck on it with: sudo berryscope status")


def start_units(units: list[str], print_status: Callable[[str], None]) -> None:
    """Build the engines as the service user, which proves that it can use the GPU, then restart `units`."""
    run_command("udevadm", "control", "--reload")
    run_command("systemctl", "daemon-reload")
    print_status("Preparing the models. With TensorRT this builds and checks their engines, which can take minutes.")
    remedy = f"no engine passed, so no daemon was started; {_DIAGNOSTICS_HINT}"
    run_command("systemctl", "restart", layout.ENGINES, remedy=remedy)
    run_command("systemctl", "restart", *units, remedy=_DIAGNOSTICS_HINT)


def _rerun_with_new_release(options: InstallOptions) -> None:
    """Rerun the installer: this process is the replaced release, whose units may not suit the new one."""
    values = {name: getattr(options, name) for name in ("root", "config", "source", "camera", "trust")}
    arguments = [f"--{name}={value}" for name, value in values.items() if value]
    python = [sys.executable, "-I"] if sys.flags.isolated else [sys.executable]
    run_command(*python, "-m", "berryscope", "service", "install", *arguments)


def _get_config_target(camera: str | None, main_path: Path) -> Path:
    if camera is None:
        return layout.CONFIG
    check_camera_name(camera)
    if not main_path.exists():
        raise BerryscopeError("--camera adds an additional camera; install the first one without it")
    return layout.get_camera_config_path(layout.CONFIG, camera)


def _render_system_files(configs: Configs) -> dict[Path, str]:
    files = {path: (layout.TEMPLATE_DIRECTORY / name).read_text() for path, name in layout.TEMPLATES_BY_PATH.items()}
    logs = list(dict.fromkeys(config.log.folder for config in configs.values() if config.log.folder))
    files[layout.TMPFILES] += "".join(f"d {_quote_path(log)} 2775 berryscope berryscope\n" for log in logs)
    for unit in (layout.DAEMON, layout.CAMERA_DAEMON, layout.SYNC, layout.USB_SYNC):
        files[layout.UNITS / f"{unit}.d/folders.conf"] = _render_drop_in(logs, configs.values())
    return files


def _render_drop_in(logs: list[Path], configs: Iterable[Config]) -> str:
    """Return a systemd drop-in that makes `logs` and the local sync targets writable inside the sandbox."""
    stores = [parse_local_directory(config.sync.url) for config in configs if config.sync]
    writable = dict.fromkeys(directory for directory in (*logs, *stores) if directory and directory.is_absolute())
    lines = ["# Written by `berryscope service install` from the configuration.", "[Unit]"]
    lines += [f"RequiresMountsFor={_quote_path(log)}" for log in logs]
    lines += ["[Service]", *(f"ReadWritePaths={_quote_path(f'-{directory}')}" for directory in writable)]
    return "\n".join(lines) + "\n"


def _quote_path(path: Path | str) -> str:
    text = str(path)
    if not text.isprintable() or set(text) & set('"\\'):
        raise BerryscopeError(f"{text!r}: has a character that is invalid in a systemd unit; rename the directory")
    return '"' + text.replace("%", "%%") + '"'
