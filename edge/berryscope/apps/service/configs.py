"""The service's configurations: the main one, and one for each additional camera."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from berryscope.apps.daemon.config import Config, load_config
from berryscope.apps.service import layout
from berryscope.errors import BerryscopeError

Configs = dict[str | None, Config]
"""Keyed by the additional camera's name; None is the main configuration."""


def load_configs(
    main_path: Path | None, installed_at: Path | None = None, replacements: Configs | None = None
) -> Configs:
    """Load `main_path` and the additional cameras' files, except those in `replacements`, which may be invalid.

    Relative paths resolve beside `installed_at`, which differs from `main_path` inside a mounted disk image.
    """
    if main_path is None:
        return {None: Config()}
    configs, location = dict(replacements or {}), installed_at or main_path.absolute()
    files: dict[str | None, Path] = {None: main_path}
    files.update(layout.find_camera_configs(main_path).items())
    for name, file in files.items():
        if name not in configs:
            installed_path = layout.get_camera_config_path(location, name) if name else location
            configs[name] = load_config(file, installed_path.parent)
    return configs


def prepare_config(file: Path | None, source: str | None, installed: Path, target: Path) -> tuple[bytes, Config]:
    """Return the bytes to write to `target` and the parsed config, from `file`, `source` or the `installed` file."""
    if source and (file or installed.exists()):
        raise BerryscopeError(f"{file or installed}: is the configuration; set `source` there, and omit --source")
    if source:
        source = str(Path(source).resolve()) if Path(source).is_dir() else source
        content = f"[camera]\nsource = {json.dumps(source, ensure_ascii=False)}\n".encode()
        return content, Config().with_overrides("camera", source=source)
    if not file and not installed.exists():
        raise BerryscopeError("the service needs a camera; pass --config FILE, or --source, such as picamera2 or csi")
    file = file or installed
    config = load_config(file, target.parent)
    if file != installed and config != load_config(file):
        raise BerryscopeError(f"{file}: has relative paths, and will be copied to {target}; make them absolute")
    if not config.camera.source:
        raise BerryscopeError(f"{file}: sets no camera; add `source` under [camera]")
    return file.read_bytes(), config


def check_camera_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
        raise BerryscopeError(f"--camera {name}: is not valid in a unit name; use up to 40 letters, digits, - and _")


def check_no_conflicts(configs: Mapping[str | None, Config]) -> None:
    """Raise if two configs share a source, camera name or port: the second daemon would restart forever."""
    owners: dict[str, str] = {}
    for camera, config in configs.items():
        owner = f"the camera {camera}" if camera else "the main configuration"
        resources = {
            "the same source": config.camera.source,
            "the same camera name": camera or config.camera.name,
            "the same [page] port": config.page.port if config.page else None,
        }
        for resource, value in resources.items():
            if value and (first_owner := owners.setdefault(f"{resource} {value}", owner)) != owner:
                raise BerryscopeError(f"{owner} and {first_owner} have {resource}; each must be unique")
