"""Model updates on a device, in two steps: fetch a signed bundle, then check its parity and activate it.

The steps are separate so that a drive can be removed while an engine builds. Each can be interrupted and repeated.
"""

import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock
from pydantic import BaseModel, ValidationError

from berryscope.bundles.bundle import MANIFEST_FILE, Bundle
from berryscope.bundles.manifest import Task
from berryscope.deploy import releases
from berryscope.deploy.installed import InstalledModels, list_installed_directories
from berryscope.deploy.keys import TrustedKeys
from berryscope.deploy.releases import ModelRelease, SignedRelease
from berryscope.errors import BerryscopeError
from berryscope.storage.log.device import get_device_name
from berryscope.storage.sync.target import SyncTarget
from berryscope.system import paths
from berryscope.system.files import compute_sha256, write_atomically
from berryscope.system.locks import create_file_lock

MAX_INSTALL_ATTEMPTS = 5
"""An engine build can fail transiently, as in a power cut, but must not be retried at every sync indefinitely."""


class UpdateStatus(BaseModel):
    """The stored state of the newest release that this device has fetched."""

    serial: int = 0
    label: str = ""
    state: Literal["waiting", "taken", "refused"] = "taken"
    attempts: int = 0
    problem: str | None = None
    history: list[ModelRelease] = []
    """The verified releases from all targets, so that an old drive cannot bring a withdrawn model back."""


class ModelUpdater:
    def __init__(self, task: Task) -> None:
        self._task, self._installed, self._keys = task, InstalledModels(task), TrustedKeys()
        models = paths.get_active_model_link(task).parent
        self._status_path = models / f"delivery-{task}.json"
        self._incoming = models / "incoming" / task
        self._release_path = self._incoming.with_suffix(".json")  # berryscope-model.service requires one of these
        self._withdrawal_marker = self._incoming.with_suffix(".withdrawn.json")

    @property
    def status(self) -> UpdateStatus:
        try:
            return UpdateStatus.model_validate_json(self._status_path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return UpdateStatus()

    @property
    def is_pending(self) -> bool:
        return self._release_path.exists()

    def fetch_release(self, target: SyncTarget) -> str | None:
        """Download the bundle that this device should run, if it is new. Returns a status message, or None."""
        offers = self._read_trusted_releases(target)
        if releases.sort_releases([*self.status.history, *offers]) != self.status.history:
            with self._create_lock():
                self._record_releases(list(offers))
        offered, _ = releases.resolve_rollout(offers, get_device_name())
        if not (release := self._select_new_release(offers)):
            return self._describe_skipped_release(offered) if offered else None
        with self._create_lock():
            if release != self._select_new_release(offers):  # a concurrent sync fetched it
                return None
            status = UpdateStatus(serial=release.serial, label=release.label, history=self.status.history)
            if release.label in (self._installed.active.name, *self._installed.get_rolled_back_labels()):
                self._finish_update(status)
                return self._describe_skipped_release(release)
            self._release_path.unlink(missing_ok=True)
            self._download_bundle(target, release)
            write_atomically(self._release_path, offers[release].to_json_line())
            self._save_status(status.model_copy(update={"state": "waiting"}))
        return f"Fetched the model {release.label}."

    def revert_withdrawn(self, prepare: Callable[[Bundle], object], on_switch: Callable[[Bundle], object]) -> None:
        """Roll back if the active model is withdrawn, as it still is where no other release could be installed."""
        if self._installed.active.name in self._installed.get_withdrawn_labels():
            from berryscope.deploy.device import roll_back_model

            with self._create_lock():
                if self._installed.active.name in self._installed.get_withdrawn_labels():
                    roll_back_model(self._task, prepare, on_switch)
        self._withdrawal_marker.unlink(missing_ok=True)

    def install_pending(self, prepare: Callable[[Bundle], object]) -> Bundle | None:
        """Call `prepare` (engines and parity check) on the fetched bundle, if any, then activate and return it."""
        from berryscope.deploy.parity import ParityError

        if not self.is_pending:
            return None
        with self._create_lock():
            if not self.is_pending:
                return None
            status = self.status
            status.attempts += 1
            self._save_status(status)  # before the attempt, so that one that crashes counts too
            try:
                if status.attempts > MAX_INSTALL_ATTEMPTS:
                    raise BerryscopeError(f"its install stopped {MAX_INSTALL_ATTEMPTS} times; check memory and power")
                bundle = self._open_pending_bundle()
                prepare(bundle)
                installed = self._installed.install_bundle(bundle, rewind=True)
            except BerryscopeError as error:
                is_final = isinstance(error, ParityError) or status.attempts >= MAX_INSTALL_ATTEMPTS
                outcome = "is rejected" if is_final else "is not installed yet, and will be tried again"
                status.problem = f"the delivered model {status.label} {outcome}: {error}"
                if is_final:
                    self._finish_update(status.model_copy(update={"state": "refused"}))
                else:
                    self._save_status(status)
                raise BerryscopeError(status.problem) from error
            self._finish_update(UpdateStatus(serial=status.serial, label=status.label, history=status.history))
        return installed

    def _describe_skipped_release(self, release: ModelRelease) -> str | None:
        status = self.status
        if release.label in self._installed.get_withdrawn_labels():
            return f"The model {release.label} was withdrawn, and is not installed."
        if release.label == self._installed.active.name:
            return None
        if release.label in self._installed.get_rolled_back_labels():
            return f"The model {release.label} was rolled back here, and is not installed again."
        if release.serial < status.serial:
            return f"The model {release.label} was published before {status.label}, and is not installed."
        return f"Earlier, {status.problem}" if status.state == "refused" else None

    def describe_problem(self) -> str | None:
        """Return why the newest fetched release is not the active model, if it is not."""
        status = self.status
        if status.problem or status.label in ("", self._installed.active.name):
            return status.problem
        if self.is_pending:
            return f"{status.label} has been fetched, and waits for the parity check"
        return f"{status.label} was rolled back or replaced on the rig"

    def _read_trusted_releases(self, target: SyncTarget) -> dict[ModelRelease, SignedRelease]:
        """Only the newest release must verify: older ones may be signed with a key that has been replaced."""
        signed_releases, trusted = releases.read_releases(target, self._task), {}
        newest_serial = max((signed.release.serial for signed in signed_releases), default=0)
        for signed in signed_releases:
            try:
                signed.verify(self._keys.find_key, f"{target.label}: the release of {signed.release.label}")
                trusted[signed.release] = signed
            except BerryscopeError:
                if signed.release.serial == newest_serial:
                    raise
        return trusted

    def _record_releases(self, offers: list[ModelRelease]) -> None:
        status = self.status
        status.history = releases.sort_releases([*status.history, *offers])
        _, withdrawn = releases.resolve_rollout(status.history, get_device_name())
        if self._installed.active.name in withdrawn:
            write_atomically(self._withdrawal_marker, b"{}")
        self._installed.set_withdrawn_labels(withdrawn)
        if status.label in withdrawn:  # cancel its install; with serial 0, any remaining release is new
            self._finish_update(UpdateStatus(history=status.history))
        else:
            self._save_status(status)

    def _select_new_release(self, offers: Collection[ModelRelease]) -> ModelRelease | None:
        status = self.status
        release, _ = releases.resolve_rollout(status.history, get_device_name())
        return release if release and release in offers and release.serial > status.serial else None

    def _download_bundle(self, target: SyncTarget, release: ModelRelease) -> None:
        """Download the bundle's files, except those present from an interrupted sync or in an installed model."""
        local_files = self._index_local_files()

        def download_file(digest: str, name: str) -> bytes:
            if content := _read_if_valid(local_files.get(digest), digest):
                return content
            content = target.read_file(releases.get_blob_path(digest), releases.MAX_BLOB_BYTES)
            if compute_sha256(content) != digest:
                raise BerryscopeError(
                    f"{target.label}: {release.label} is rejected, as {name} is corrupt; {releases.PUBLISH_AGAIN}"
                )
            return content

        write_atomically(self._incoming / MANIFEST_FILE, download_file(release.digest, MANIFEST_FILE))
        bundle = Bundle.open(self._incoming)
        for name, digest in bundle.manifest.files.items():
            path = self._incoming / name
            if not path.resolve().is_relative_to(self._incoming.resolve()):
                raise BerryscopeError(f"{release.label}: is rejected, as its file {name} lies outside the bundle")
            if _read_if_valid(path, digest) is None:
                write_atomically(path, download_file(digest, name))

    def _index_local_files(self) -> dict[str, Path]:
        """Return the files of the shipped and installed models by SHA-256."""
        files: dict[str, Path] = {}
        for directory in (self._installed.shipped, *list_installed_directories()):
            with suppress(BerryscopeError):
                bundle = Bundle.open(directory)
                digests = {**bundle.manifest.files, MANIFEST_FILE: bundle.digest}
                files |= {digest: directory / name for name, digest in digests.items()}
        return files

    def _open_pending_bundle(self) -> Bundle:
        """Open the fetched bundle, and verify its signature again, since its key may have been removed."""
        signed = SignedRelease.parse(self._release_path.read_bytes(), self._task, "its release")
        signed.verify(self._keys.find_key, "its release")
        bundle = Bundle.open_for_task(self._incoming, self._task)
        if bundle.digest != signed.release.digest:
            raise BerryscopeError(f"{bundle.directory}: is not the bundle that was signed; {releases.PUBLISH_AGAIN}")
        bundle.verify_hashes()
        return bundle

    def _finish_update(self, status: UpdateStatus) -> None:
        self._release_path.unlink(missing_ok=True)
        self._save_status(status)
        shutil.rmtree(self._incoming, ignore_errors=True)

    def _save_status(self, status: UpdateStatus) -> None:
        write_atomically(self._status_path, status.model_dump_json().encode())

    def _create_lock(self) -> BaseFileLock:
        self._incoming.parent.mkdir(parents=True, exist_ok=True)
        return create_file_lock(self._incoming.with_suffix(".lock"))


def _read_if_valid(path: Path | None, digest: str) -> bytes | None:
    content = path.read_bytes() if path and path.is_file() else None
    return content if content is not None and compute_sha256(content) == digest else None
