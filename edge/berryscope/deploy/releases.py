"""Signed model releases, and their paths on a sync target. docs/reference/bundles.md specifies the format.

The signature covers the release, which contains the manifest's hash; the manifest contains every other file's hash.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from berryscope.bundles.bundle import MANIFEST_FILE
from berryscope.bundles.manifest import Task
from berryscope.bundles.shipped import DEFAULT_MODELS
from berryscope.deploy.keys import compute_key_id
from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.storage.sync.target import SyncTarget

MODELS_DIRECTORY = "models"
BLOBS_DIRECTORY = f"{MODELS_DIRECTORY}/by-hash"
MAX_RELEASE_BYTES = 10_000
MAX_HISTORY_LENGTH = 1000
MAX_BLOB_BYTES = 1 << 30
PUBLISH_AGAIN = "publish it again with `berryscope model publish`"
_SIGNATURE_PREFIXES = {1: b"Berryscope model offer\n", 2: b"Berryscope model release 2\n"}
"""Domain separation by format version: 0.2 ignores unknown fields, so a staged release must not verify there."""


def get_release_path(task: Task) -> str:
    """Return the path of the current release for all rigs, the only file that 0.2 reads and writes."""
    return f"{MODELS_DIRECTORY}/{task}.json"


def get_history_path(task: Task) -> str:
    return f"{MODELS_DIRECTORY}/{task}.history.jsonl"


def get_blob_path(digest: str) -> str:
    """Return the content-addressed path for `digest`, so that bundles share identical files."""
    return f"{BLOBS_DIRECTORY}/{digest}"


def scan_target(target: SyncTarget) -> tuple[list[Task], list[str]]:
    """Return the tasks that `target` has a release for, and the unsigned bundles in its models directory."""
    entries = {f"{MODELS_DIRECTORY}/{name}": is_dir for name, is_dir in target.list_entries(MODELS_DIRECTORY)}
    directories = [path for path, is_dir in entries.items() if is_dir and path != BLOBS_DIRECTORY]
    unsigned = [path for path in directories if (MANIFEST_FILE, False) in target.list_entries(path)]
    tasks = [task for task in DEFAULT_MODELS if entries.keys() & {get_release_path(task), get_history_path(task)}]
    return tasks, unsigned


class ModelRelease(BaseModel):
    model_config = ConfigDict(frozen=True)

    task: Task
    label: str
    digest: str = Field(pattern=r"^[0-9a-f]{64}$")
    serial: int
    """A device accepts only a serial above its last one, so an old drive cannot downgrade its model."""
    rigs: tuple[str, ...] = ()
    """The device names or host names that it is staged to. Empty means all rigs."""
    is_withdrawal: bool = False

    def sign(self, key: Ed25519PrivateKey) -> SignedRelease:
        version = 2 if self.rigs or self.is_withdrawal else 1
        text = self.model_dump_json(exclude_defaults=True)
        signature = key.sign(_SIGNATURE_PREFIXES[version] + text.encode()).hex()
        return SignedRelease(
            format_version=version, offer=text, key=compute_key_id(key.public_key()), signature=signature
        )


class SignedRelease(BaseModel):
    format_version: Literal[1, 2] = 1
    offer: str
    """A `ModelRelease` as JSON text, so that the signed bytes are unambiguous."""
    key: str = Field(pattern=r"^[0-9a-f]{16}$")
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")

    @classmethod
    def parse(cls, content: bytes, task: Task, source: str) -> SignedRelease:
        try:
            signed = cls.model_validate_json(content)
            if signed.release.task != task:
                raise BerryscopeError(f"{source}: is rejected, as it was renamed; {PUBLISH_AGAIN}")
        except ValidationError as error:
            raise BerryscopeError(
                f"{source}: is rejected, as it is not a signed release that this version reads "
                f"({format_validation_error(error)}); {PUBLISH_AGAIN}"
            ) from error
        return signed

    @property
    def release(self) -> ModelRelease:
        """The content, which is not authenticated until `verify` returns."""
        return ModelRelease.model_validate_json(self.offer)

    def verify(self, find_key: Callable[[str], Ed25519PublicKey | None], source: str) -> None:
        if (key := find_key(self.key)) is None:
            raise BerryscopeError(
                f"{source}: is rejected, as this device does not trust the key {self.key}; "
                "if that is the office's key, run: berryscope model trust KEY.pub"
            )
        try:
            key.verify(bytes.fromhex(self.signature), _SIGNATURE_PREFIXES[self.format_version] + self.offer.encode())
        except InvalidSignature as error:
            raise BerryscopeError(f"{source}: is rejected, as its signature does not match; {PUBLISH_AGAIN}") from error

    def to_json_line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


def read_releases(target: SyncTarget, task: Task, skip_corrupt: bool = False) -> list[SignedRelease]:
    """Return the unverified releases of `task` on `target`: the one in `get_release_path`, then the history."""
    present = {f"{MODELS_DIRECTORY}/{name}" for name, _ in target.list_entries(MODELS_DIRECTORY)}
    documents, signed_releases = [], []
    if (path := get_release_path(task)) in present:
        documents.append((path, target.read_file(path, MAX_RELEASE_BYTES)))
    if (path := get_history_path(task)) in present:
        documents += [
            (path, line) for line in target.read_file(path, MAX_HISTORY_LENGTH * MAX_RELEASE_BYTES).splitlines()
        ]
    for path, content in documents:
        try:
            signed_releases.append(SignedRelease.parse(content, task, f"{target.label}/{path}"))
        except BerryscopeError:
            if not skip_corrupt:
                raise
    return signed_releases


def sort_releases(releases: Iterable[ModelRelease]) -> list[ModelRelease]:
    """Return the newest `MAX_HISTORY_LENGTH`, oldest first. Of two with one serial, the later argument is kept."""
    by_serial = {release.serial: release for release in releases}
    return [by_serial[serial] for serial in sorted(by_serial)[-MAX_HISTORY_LENGTH:]]


def resolve_rollout(releases: Iterable[ModelRelease], device: str | None) -> tuple[ModelRelease | None, set[str]]:
    """Return the release that `device` should run, and the labels withdrawn from it. None is a rig in no stage."""
    current: list[ModelRelease] = []
    withdrawn: set[str] = set()
    for release in sort_releases(releases):
        if release.is_withdrawal:
            withdrawn.add(release.label)
        elif not release.rigs:
            fleet_labels = [earlier.label for earlier in current if not earlier.rigs]
            if release.label in fleet_labels:  # publishing an earlier model again withdraws its successors
                withdrawn.update(fleet_labels[fleet_labels.index(release.label) :])
        elif not (device and any(matches_rig(name, device) for name in release.rigs)):
            continue
        if not release.is_withdrawal:
            withdrawn.discard(release.label)
        current = [earlier for earlier in (*current, release) if earlier.label not in withdrawn]
    return (current[-1] if current else None), withdrawn


def matches_rig(name: str, device: str) -> bool:
    """Return whether `name` is the device name `device`, or its host name."""
    return name in (device, re.sub(r"-[0-9a-f]{6}$", "", device))
