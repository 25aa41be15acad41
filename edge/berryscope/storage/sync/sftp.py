"""The SFTP sync target, on paramiko.

fsspec's SFTP trusts any host key, never times out, and needs a rename extension that only some servers have.
"""

import logging
import posixpath
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from berryscope.errors import BerryscopeError
from berryscope.storage.sync.network import TIMEOUT_SECONDS, NetworkTarget
from berryscope.system.passwords import escape_password

KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts")

# Without a handler, paramiko's thread prints a traceback for each error that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class SftpTarget(NetworkTarget):
    max_workers = 1  # paramiko's client is for one thread.

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._created_directories: set[str] = set()
        self._client = paramiko.SSHClient()
        try:
            with self._translate_errors():
                self._connect(url)
        except BaseException:
            self.close()
            raise

    def _connect(self, url: str) -> None:
        parts = urlsplit(escape_password(url))
        if not parts.hostname:
            raise BerryscopeError(f"{self.label}: names no server; write it as sftp://USER@HOST/PATH")
        username, password = (text and unquote(text) for text in (parts.username, parts.password))
        port, known = parts.port or 22, _KnownHosts()
        self._client.set_missing_host_key_policy(known)
        self._client.connect(
            parts.hostname,
            port,
            username,
            password,
            timeout=TIMEOUT_SECONDS,
            allow_agent=not password,  # An agent's keys would exhaust the authentication attempts.
            transport_factory=lambda *args, **options: known.prefer_key_types(
                parts.hostname if port == 22 else f"[{parts.hostname}]:{port}", paramiko.Transport(*args, **options)
            ),
        )
        # `open_sftp` would wait for ever for the server's greeting.
        channel = self._client.get_transport().open_session(timeout=TIMEOUT_SECONDS)
        channel.settimeout(TIMEOUT_SECONDS)
        channel.invoke_subsystem("sftp")
        self._sftp = paramiko.SFTPClient(channel)
        self._root = unquote(parts.path) or self._sftp.normalize(".")

    def list_entries(self, directory: str) -> list[tuple[str, bool]]:
        with self._translate_errors():
            try:
                entries = self._sftp.listdir_attr(self._resolve_path(directory))
            except FileNotFoundError:
                return []
        return [(entry.filename, stat.S_ISDIR(entry.st_mode or 0)) for entry in entries]

    def read_file(self, name: str, limit: int) -> bytes:
        with self._translate_errors(), self._sftp.open(self._resolve_path(name), "rb") as file:
            size = min(file.stat().st_size, limit + 1)
            return b"".join(file.readv([(0, size)])) if size else b""

    def put_file(self, name: str, content: bytes) -> None:
        directory, file_name = posixpath.split(path := self._resolve_path(name))
        partial = posixpath.join(directory, f".{file_name}.partial")
        with self._translate_errors():
            self._make_directory(directory)
            with self._sftp.open(partial, "wb") as file:
                file.set_pipelined()  # It keeps a slow link busy, but hides the server's write errors.
                file.write(content)
            if self._sftp.stat(partial).st_size != len(content):
                self._sftp.remove(partial)
                raise BerryscopeError(f"{self.label}: stored only part of {name}; free some space on the server")
            self._replace_file(partial, path)

    def _make_directory(self, directory: str) -> None:
        """Create `directory` and missing parents. Checks bottom-up, since the account may not access its ancestors."""
        if directory not in self._created_directories:
            try:
                self._sftp.stat(directory)
            except FileNotFoundError:
                if (parent := posixpath.dirname(directory)) != directory:
                    self._make_directory(parent)
                try:
                    self._sftp.mkdir(directory)
                except OSError:
                    if not self._path_exists(directory):  # Another device may have been first.
                        raise
            self._created_directories.add(directory)

    def _path_exists(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._sftp.stat(path))
        return False

    def _replace_file(self, old: str, new: str) -> None:
        try:
            self._sftp.posix_rename(old, new)
        except OSError:  # It is OpenSSH's extension. The standard rename refuses to replace a file.
            if self._path_exists(new):
                self._sftp.remove(new)
            self._sftp.rename(old, new)

    def close(self) -> None:
        self._client.close()


class _KnownHosts(paramiko.MissingHostKeyPolicy):
    """Checks a server's key as `ssh` does.

    paramiko's own check fails on a file with one `@cert-authority` or `@revoked` line, and knows only a host's first
    key of each type, so that it refuses a server whose key was renewed.
    """

    def __init__(self) -> None:
        self._entries: list[HostKeyEntry] = []
        self._revoked: list[paramiko.PKey] = []
        for path in filter(Path.exists, (Path(name).expanduser() for name in KNOWN_HOSTS)):
            for line in path.read_text(errors="replace").splitlines():
                self._add_line(line.split())

    def _add_line(self, fields: list[str]) -> None:
        marker = fields.pop(0) if fields and fields[0].startswith(("@", "#")) else None
        with suppress(InvalidHostKey, paramiko.SSHException, ValueError):
            entry = HostKeyEntry.from_line(" ".join(fields)) if marker in (None, "@revoked") else None
            if entry and marker:
                self._revoked.append(entry.key)
            elif entry:
                self._entries.append(entry)

    def _get_host_keys(self, host: str) -> list[paramiko.PKey]:
        def matches_host(name: str) -> bool:
            return name == (paramiko.HostKeys.hash_host(host, name) if name.startswith("|1|") else host)

        return [entry.key for entry in self._entries if any(map(matches_host, entry.hostnames))]

    def prefer_key_types(self, host: str, transport: paramiko.Transport) -> paramiko.Transport:
        """Negotiate the host key types that are known for `host` first."""
        known = {key.get_name() for key in self._get_host_keys(host)}
        if "ssh-rsa" in known:
            known |= {"rsa-sha2-512", "rsa-sha2-256"}
        options = transport.get_security_options()
        options.key_types = sorted(options.key_types, key=lambda kind: kind not in known)
        return transport

    def missing_host_key(self, client: Any, hostname: str, key: paramiko.PKey) -> None:
        known = self._get_host_keys(hostname)
        if key in self._revoked or (known and key not in known):
            raise BerryscopeError(
                f"{hostname}: this server's key is revoked, or isn't the one that is known for it; "
                "ask who runs the server before you change known_hosts"
            )
        if not known:
            raise BerryscopeError(
                f"{hostname}: this server's key isn't known; connect once with `ssh` as this user, "
                f"or add the key to {KNOWN_HOSTS[0]}"
            )
