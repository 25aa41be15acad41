"""The model signing key, and the public keys that a device trusts: Ed25519, in OpenSSH's file formats."""

import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from berryscope.errors import BerryscopeError
from berryscope.system import paths
from berryscope.system.files import compute_sha256, fsync_path, write_atomically

_MAX_KEY_BYTES = 20_000


def compute_key_id(key: Ed25519PublicKey) -> str:
    return compute_sha256(key.public_bytes_raw())[:16]


def generate_key_pair(path: Path) -> Path:
    """Write a new private key to `path` and its public key to `path`.pub, and return the latter."""
    public_path = path.with_name(f"{path.name}.pub")
    if existing := [file for file in (path, public_path) if file.exists()]:
        raise BerryscopeError(f"{existing[0]}: exists, and rigs may trust it; keep using it, or choose another name")
    key = Ed25519PrivateKey.generate()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    fsync_path(path)
    write_atomically(public_path, _format_public_key(key.public_key()))
    return public_path


def read_private_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_ssh_private_key(_read_key_file(path), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise BerryscopeError(
            f"{path}: is not an Ed25519 private key without a passphrase; "
            "pass the file that `berryscope model keygen` wrote, not the one that ends in .pub"
        )
    return key


def read_public_key(path: Path) -> Ed25519PublicKey:
    text = _read_key_file(path)
    if b"PRIVATE KEY" in text:
        raise BerryscopeError(f"{path}: is the private key, which must stay in the office; pass {path.name}.pub")
    try:
        key = serialization.load_ssh_public_key(text)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise BerryscopeError(
            f"{path}: is not an Ed25519 public key; pass the .pub file that `berryscope model keygen` wrote"
        )
    return key


class TrustedKeys:
    """The trusted public keys: one file per key id, under `home`."""

    def __init__(self, home: Path | None = None) -> None:
        self.directory = (home or paths.get_home_directory()) / "trusted-keys"

    def list_ids(self) -> list[str]:
        return sorted(path.stem for path in self.directory.glob("*.pub"))

    def find_key(self, key_id: str) -> Ed25519PublicKey | None:
        return read_public_key(self.directory / f"{key_id}.pub") if key_id in self.list_ids() else None

    def add(self, key: Ed25519PublicKey) -> str:
        write_atomically(self.directory / f"{compute_key_id(key)}.pub", _format_public_key(key))
        return compute_key_id(key)

    def remove_key(self, key_id: str) -> None:
        if key_id not in self.list_ids():
            raise BerryscopeError(f"{key_id}: is not a trusted key; these are: {', '.join(self.list_ids()) or 'none'}")
        (self.directory / f"{key_id}.pub").unlink()
        fsync_path(self.directory)


def _format_public_key(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + f" berryscope-{compute_key_id(key)}\n".encode()


def _read_key_file(path: Path) -> bytes:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_MAX_KEY_BYTES).strip().encode() + b"\n"
