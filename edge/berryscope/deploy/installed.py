"""The models installed on a device. One symlink per task names the active one, so a switch is an atomic rename."""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from berryscope.bundles.bundle import MANIFEST_FILE, Bundle
from berryscope.bundles.manifest import Task
from berryscope.bundles.shipped import DEFAULT_MODELS, SHIPPED_DIRECTORY, SHIPPED_NAMES
from berryscope.errors import BerryscopeError
from berryscope.system import paths
from berryscope.system.files import fsync_path, write_atomically
from berryscope.system.locks import create_file_lock


class InstalledModels:
    def __init__(self, task: Task) -> None:
        self.task, self._link = task, paths.get_active_model_link(task)
        self._directory = self._link.parent
        self._history_path = self._directory / f"history-{task}.json"
        self._rollbacks_path = self._directory / f"rolled-back-{task}.json"
        self._withdrawals_path = self._directory / f"withdrawn-{task}.json"

    @property
    def active(self) -> Path:
        return self._directory / self._link.readlink() if self._link.is_symlink() else self.shipped

    @property
    def shipped(self) -> Path:
        return SHIPPED_DIRECTORY / DEFAULT_MODELS[self.task]

    def get_history(self) -> list[Path]:
        """Return the bundle directories from the shipped model to the active one, which `roll_back` walks backwards."""
        active, withdrawn = self.active, self.get_withdrawn_labels()
        history = [self.shipped, *(self._directory / name for name in _read_labels(self._history_path))]
        earlier = history[: history.index(active)] if active in history else [self.shipped]
        return [*(path for path in earlier if path.exists() and path.name not in withdrawn), active]

    def get_withdrawn_labels(self) -> list[str]:
        return _read_labels(self._withdrawals_path)

    def set_withdrawn_labels(self, labels: Collection[str]) -> None:
        _write_labels(self._withdrawals_path, sorted(labels))

    def get_rolled_back_labels(self) -> list[str]:
        """Return the labels rolled back on this device. Updates skip them; `install_bundle` clears the entry."""
        return _read_labels(self._rollbacks_path)

    def install_bundle(self, bundle: Bundle, rewind: bool = False) -> Bundle:
        """Copy `bundle`, then activate it. A power cut before the last step leaves the old model active.

        With `rewind`, a bundle that is in the history replaces its successors there, so `roll_back` skips them.
        """
        with self._create_lock():
            copy = self._copy_bundle(bundle)
            labels = [directory.name for directory in self.get_history()[1:]]
            earlier = [label for label in labels if label != bundle.label]
            _write_labels(self._history_path, [*earlier, bundle.label])
            self._activate_bundle(self._directory / bundle.label)
            if rewind and bundle.label in (labels := [Bundle.open(self.shipped).label, *labels]):
                _write_labels(self._history_path, [*labels[1 : labels.index(bundle.label)], bundle.label])
            if bundle.label in (rolled_back := self.get_rolled_back_labels()):
                _write_labels(self._rollbacks_path, [label for label in rolled_back if label != bundle.label])
        return copy

    def roll_back(self) -> Bundle:
        with self._create_lock():
            bundle = self.find_previous()
            if self.active.name not in self.get_withdrawn_labels():
                _write_labels(self._rollbacks_path, [*self.get_rolled_back_labels(), self.active.name])
            self._activate_bundle(bundle.directory)
        return bundle

    def find_previous(self) -> Bundle:
        """Return the most recent earlier model whose hashes verify."""
        for directory in reversed(self.get_history()[:-1]):
            with suppress(BerryscopeError):
                bundle = Bundle.open(directory)
                bundle.verify_hashes()
                return bundle
        raise BerryscopeError(
            f"there is no earlier model to {self.task} with than {self.active.name}; see `berryscope model list`"
        )

    def delete_superseded(self, pinned_labels: Collection[str]) -> list[str]:
        """Delete bundles and their engines, and return their labels.

        Keeps `pinned_labels`, the active model, its predecessor, and the newest other bundle, since after a rollback
        or withdrawal a daemon runs that one until its pass ends.
        """
        with self._create_lock():
            in_use, unused = self.get_history()[-2:], []
            for path in list_installed_directories():
                with suppress(BerryscopeError):
                    bundle = Bundle.open(path)
                    if bundle.manifest.task == self.task and bundle.label == path.name and path not in in_use:
                        unused.append(bundle)
            unused.sort(key=lambda bundle: (bundle.directory / MANIFEST_FILE).stat().st_mtime_ns)
            superseded = [bundle for bundle in unused[:-1] if bundle.label not in pinned_labels]
            shipped_digests = [Bundle.open(SHIPPED_DIRECTORY / name).digest for name in SHIPPED_NAMES]
            for bundle in superseded:
                shutil.rmtree(self._directory / bundle.label, ignore_errors=True)
                if bundle.digest not in shipped_digests:  # a shipped model shares the engines of its installed copy
                    shutil.rmtree(paths.get_engine_directory(bundle.digest), ignore_errors=True)
        return [bundle.label for bundle in superseded]

    def _create_lock(self) -> BaseFileLock:
        self._directory.mkdir(parents=True, exist_ok=True)
        return create_file_lock(self._directory / ".lock")

    def _copy_bundle(self, bundle: Bundle) -> Bundle:
        """Write the manifest last, so that a partial copy is never a valid bundle."""
        target = self._directory / bundle.label
        for name in bundle.manifest.files:
            write_atomically(target / name, bundle.read(name))
        write_atomically(target / MANIFEST_FILE, (bundle.directory / MANIFEST_FILE).read_bytes())
        fsync_path(self._directory)
        if (copy := Bundle.open(target)).digest != bundle.digest:
            raise BerryscopeError(f"{bundle.directory}: changed while it was being installed; install it again")
        return copy

    def _activate_bundle(self, directory: Path) -> None:
        if directory == self.shipped.resolve():
            self._link.unlink()
        else:
            new_link = self._link.with_name(f".{self._link.name}.partial")
            new_link.unlink(missing_ok=True)
            new_link.symlink_to(directory.name, target_is_directory=True)
            new_link.replace(self._link)
        fsync_path(self._directory)


def _read_labels(path: Path) -> list[str]:
    try:
        return list(map(str, json.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError):
        return []


def _write_labels(path: Path, labels: list[str]) -> None:
    write_atomically(path, json.dumps(labels).encode())


def list_installed_directories() -> list[Path]:
    return sorted(path.parent for path in paths.get_active_model_link("detect").parent.glob(f"*@*/{MANIFEST_FILE}"))


def open_bundle_by_name(model: str) -> Bundle:
    """Open `model`: a directory, a shipped name, or an installed label."""
    return Bundle.open(next((path for path in list_installed_directories() if path.name == model), model))


def describe_models() -> list[dict[str, Any]]:
    """Return the rows of `model list`: each shipped and installed model, with its state and any integrity error."""
    installed = list_installed_directories()
    states: dict[Path, str | None] = {}
    for models in map(InstalledModels, DEFAULT_MODELS):
        states |= {path: "rolled back" for path in installed if path.name in models.get_rolled_back_labels()}
        states |= {path: "withdrawn" for path in installed if path.name in models.get_withdrawn_labels()}
        *earlier, active = models.get_history()
        states |= {**dict.fromkeys(earlier), **dict.fromkeys(earlier[-1:], "previous"), active: "in use"}
    directories = dict.fromkeys([*states, *(SHIPPED_DIRECTORY / name for name in SHIPPED_NAMES), *installed])
    return [_describe_model(directory, states.get(directory)) for directory in directories]


def _describe_model(directory: Path, state: str | None) -> dict[str, Any]:
    row: dict[str, Any] = {"model": directory.name, "state": state}
    row |= dict.fromkeys(("installed", "task", "min_score", "precisions", "licence", "problem"))
    try:
        bundle = Bundle.open(directory)
        manifest = bundle.manifest
        if directory.parent != SHIPPED_DIRECTORY:
            row["installed"] = date.fromtimestamp((directory / MANIFEST_FILE).stat().st_mtime).isoformat()
        row |= {"task": manifest.task, "min_score": manifest.score_threshold, "licence": manifest.licence}
        row["precisions"] = ", ".join(next(iter(manifest.graphs.values()), {}))
        bundle.verify_hashes()
    except BerryscopeError as error:
        row["problem"] = str(error)
    return row
