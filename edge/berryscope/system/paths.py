"""Default data locations. `BERRYSCOPE_HOME` relocates them all."""

import os
from pathlib import Path

import platformdirs


def get_home_directory() -> Path:
    """Return the directory of installed models, the calibration profile and the default field log."""
    return Path(os.environ.get("BERRYSCOPE_HOME") or platformdirs.user_data_path("berryscope"))


def get_cache_directory() -> Path:
    """Return the directory of engines and compiled kernels, all of which can be rebuilt."""
    return get_home_directory() / "cache"


def get_engine_directory(bundle_digest: str) -> Path:
    return get_cache_directory() / "engines" / bundle_digest[:16]


def get_default_log_directory() -> Path:
    return get_home_directory() / "log"


def get_active_model_link(task: str) -> Path:
    """Return the symlink to the bundle that `berryscope model install` last activated for `task`."""
    return get_home_directory() / "models" / f"active-{task}"
