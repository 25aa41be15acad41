"""The service's paths and unit names on a device. They must match the files in systemd/."""

from pathlib import Path

VENV = Path("/opt/berryscope")
CONFIG = Path("/etc/berryscope/config.toml")
HOME = Path("/var/lib/berryscope")
SERVICE_LOG = HOME / "log"
UNITS = Path("/etc/systemd/system")
COMMAND = Path("/usr/local/bin/berryscope")
TMPFILES = Path("/etc/tmpfiles.d/berryscope.conf")

DAEMON, CAMERA_DAEMON = "berryscope.service", "berryscope@.service"
SYNC, USB_SYNC = "berryscope-sync.service", "berryscope-stick@.service"
ENGINES, MODEL = "berryscope-engines.service", "berryscope-model.service"
SYNC_TIMER, ARGUS_WATCH = "berryscope-sync.timer", "berryscope-argus.path"

TEMPLATE_DIRECTORY = Path(__file__).parent / "systemd"
"""The project's systemd/ directory: a symlink in a checkout, a copy in a wheel."""
TEMPLATES_BY_PATH = {
    **{
        UNITS / name: name
        for name in (DAEMON, SYNC, USB_SYNC, ENGINES, MODEL, SYNC_TIMER, ARGUS_WATCH, "berryscope-argus.service")
    },
    UNITS / CAMERA_DAEMON: DAEMON,
    UNITS / f"{CAMERA_DAEMON}.d/camera.conf": "camera.conf",
    Path("/etc/udev/rules.d/90-berryscope-stick.rules"): "90-berryscope-stick.rules",
    Path("/etc/sysusers.d/berryscope.conf"): "sysusers.conf",
    TMPFILES: "tmpfiles.conf",
    COMMAND: "berryscope.sh",
}
"""Installed path -> file name in `TEMPLATE_DIRECTORY`.

Each unit repeats its sandbox settings, because in an upgrade from 0.1 the old installer copies only the files it knows.
"""
NUMPY_1_CONSTRAINTS = TEMPLATE_DIRECTORY / "numpy1-constraints.txt"


def get_camera_config_path(main_config: Path, camera: str) -> Path:
    return main_config.parent / "cameras" / f"{camera}.toml"


def find_camera_configs(main_config: Path) -> dict[str, Path]:
    """Return the config path of each additional camera, by camera name."""
    return {path.stem: path for path in sorted(get_camera_config_path(main_config, "*").parent.glob("*.toml"))}


def get_camera_unit(camera: str) -> str:
    return CAMERA_DAEMON.replace("@", f"@{camera}")
