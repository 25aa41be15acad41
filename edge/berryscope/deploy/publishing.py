"""Publishing signed bundles to a removable drive or an object store, and withdrawing them."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from berryscope.bundles.bundle import MANIFEST_FILE, Bundle
from berryscope.bundles.manifest import Task
from berryscope.deploy import releases
from berryscope.deploy.fleet import list_rigs
from berryscope.deploy.installed import InstalledModels, open_bundle_by_name
from berryscope.deploy.releases import ModelRelease
from berryscope.deploy.samples import ParitySamples
from berryscope.errors import BerryscopeError
from berryscope.storage.sync.directory import prepare_directory
from berryscope.storage.sync.target import SyncTarget
from berryscope.storage.sync.urls import open_target, parse_local_directory
from berryscope.system import cache, paths

MAX_STAGED_RIGS = 100


def publish_bundle(
    bundle: Bundle, url: str, key: Ed25519PrivateKey, rigs: Sequence[str] = (), warn: Callable[[str], None] = print
) -> ModelRelease:
    """Upload `bundle` to `url`, for `rigs` or else all. The release is written last, once all files verify."""
    if len(rigs) > MAX_STAGED_RIGS:
        raise BerryscopeError(f"--rig: names {len(rigs)} rigs, over the limit of {MAX_STAGED_RIGS}; publish in groups")
    bundle.verify_hashes()
    ParitySamples.from_bundle(bundle)  # without samples, every device's parity check would reject it
    if directory := parse_local_directory(url):
        prepare_directory(directory)
    with open_target(url) as target:
        known_rigs = list_rigs(target) if rigs else []
        devices = tuple(dict.fromkeys(_resolve_rig_name(name, known_rigs, warn) for name in rigs))
        history = _ReleaseHistory(target, bundle.manifest.task, key)
        release = _upload_bundle(target, bundle).model_copy(update={"serial": history.next_serial, "rigs": devices})
        history.append(release)
        if not devices:
            history.write_fleet_release(release)
    return release


def withdraw_model(model: str, url: str, key: Ed25519PrivateKey) -> tuple[ModelRelease, ModelRelease | None]:
    """Withdraw `model`: a published label or name, or a bundle. Returns the withdrawal and the release for all rigs."""
    with open_target(url) as target:
        histories = {task: _ReleaseHistory(target, task, key) for task in releases.scan_target(target)[0]}
        release = _find_release(model, [signed.release for history in histories.values() for signed in history.signed])
        history = histories[release.task]
        withdrawal = release.model_copy(update={"serial": history.next_serial, "rigs": (), "is_withdrawal": True})
        history.append(withdrawal)
        fallback, _ = releases.resolve_rollout([*history.verified, withdrawal], None)
        # 0.2 knows no withdrawal, so it gets the fallback. Later versions ignore that, as it has the same serial.
        if any(signed.format_version == 1 and signed.release.label == release.label for signed in history.signed[:1]):
            offer = fallback or _upload_bundle(target, Bundle.open(InstalledModels(release.task).shipped))
            history.write_fleet_release(offer.model_copy(update={"serial": withdrawal.serial}))
    return withdrawal, fallback


class _ReleaseHistory:
    """The releases of one task on `target`. Those signed with other keys are preserved, but never signed again."""

    def __init__(self, target: SyncTarget, task: Task, key: Ed25519PrivateKey) -> None:
        self._target, self._task, self._key = target, task, key
        self.signed, self.verified = releases.read_releases(target, task, skip_corrupt=True), []
        for signed in self.signed:
            with suppress(BerryscopeError):
                signed.verify(lambda key_id: key.public_key(), target.label)
                self.verified.append(signed.release)
        self.next_serial = _allocate_serial(max((release.serial for release in self.verified), default=0))

    def append(self, release: ModelRelease) -> None:
        lines = {signed.release: signed.to_json_line() for signed in (*self.signed, release.sign(self._key))}
        content = b"".join(lines[entry] for entry in releases.sort_releases(lines))
        self._target.write_verified(releases.get_history_path(self._task), content)

    def write_fleet_release(self, release: ModelRelease) -> None:
        self._target.write_verified(releases.get_release_path(self._task), release.sign(self._key).to_json_line())


def _upload_bundle(target: SyncTarget, bundle: Bundle) -> ModelRelease:
    """Upload the files of `bundle`, and return its release with serial 0."""
    for digest, name in {digest: name for name, digest in bundle.manifest.files.items()}.items():
        target.write_verified(releases.get_blob_path(digest), bundle.read(name))
    target.write_verified(releases.get_blob_path(bundle.digest), (bundle.directory / MANIFEST_FILE).read_bytes())
    return ModelRelease(task=bundle.manifest.task, label=bundle.label, digest=bundle.digest, serial=0)


def _resolve_rig_name(text: str, known_rigs: list[str], warn: Callable[[str], None]) -> str:
    """Return the device name of the one known rig that `text` matches, else `text` in the form of a device name."""
    name = re.sub(r"[^a-z0-9]+", "-", text.partition(".")[0].lower()).strip("-")[:63]
    matches = [rig for rig in known_rigs if releases.matches_rig(name, rig)]
    if len(matches) > 1 or not name:
        raise BerryscopeError(
            f"--rig {text!r}: does not identify one rig; pass one of: {', '.join(matches or known_rigs)}"
        )
    if not matches:
        warn(
            f"no rig named {name} has synced here yet, so check its spelling; known: {', '.join(known_rigs) or 'none'}"
        )
    return matches[0] if matches else name


def _find_release(model: str, published: list[ModelRelease]) -> ModelRelease:
    by_label = {release.label: release for release in published}
    matches = [label for label in by_label if model in (label, label.partition("@")[0])]
    if len(matches) != 1:
        with suppress(BerryscopeError):
            matches = [label for label in by_label if label == open_bundle_by_name(model).label]
    if len(matches) != 1:
        labels = ", ".join(matches or by_label) or "none is published here"
        raise BerryscopeError(f"{model}: does not identify one published model; pass one of: {labels}")
    return by_label[matches[0]]


def _allocate_serial(last_published: int) -> int:
    """Return the Unix time in ms, which orders releases across computers; it increases even if the clock does not."""
    path = paths.get_home_directory() / "last-offer"
    serial = max(time.time_ns() // 1_000_000, int(cache.read_entry(path) or 0) + 1, last_published + 1)
    cache.write_entry(path, str(serial).encode())
    return serial
