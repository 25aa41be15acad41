"""The base class of network sync targets, and the fsspec target for S3 and other protocols."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from berryscope.errors import BerryscopeError
from berryscope.storage.sync.target import SyncTarget
from berryscope.system.passwords import redact_message, redact_source

TIMEOUT_SECONDS = 30
_LOCAL_PROTOCOLS = ("memory", "local", "file")
_S3_PROTOCOLS = ("s3", "s3a")


class NetworkTarget(SyncTarget):
    is_removable = False
    _root: str

    def __init__(self, url: str) -> None:
        self._url, self.label = url, redact_source(url).rstrip("/")

    def _resolve_path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise any file system error as a `BerryscopeError`, unchained because it may contain the password."""
        try:
            yield
        except (BerryscopeError, ModuleNotFoundError):
            raise
        except Exception as error:
            cause = " ".join(redact_message(str(error), self._url).split()) or type(error).__name__
            raise BerryscopeError(
                f"{self.label}: {cause}; check the address, the network and the credentials, then run this again"
            ) from None


class FsspecTarget(NetworkTarget):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._protocol = url.partition("://")[0]
        if self._protocol in _LOCAL_PROTOCOLS or "::" in self._protocol:
            raise BerryscopeError(
                f"{self.label}: is not a network store; pass a directory, s3://BUCKET or sftp://HOST/PATH"
            )
        self._created_directories: set[str] = set()
        if self._protocol not in _S3_PROTOCOLS:  # Not every file system can be shared by threads.
            self.max_workers = 1
        with self._translate_errors():
            self._fs, self._root = self._connect(url)

    def _connect(self, url: str) -> tuple[Any, str]:
        import fsspec

        options: dict[str, Any] = {}
        if self._protocol in _S3_PROTOCOLS:
            import s3fs  # noqa: F401  (imported here so that a missing extra is reported)

            if self.label != url.rstrip("/"):
                raise BerryscopeError(
                    f"{self.label}: S3 takes no keys in its URL; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                )
            # Without keys, the AWS library would query the EC2 metadata service.
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
            # Optional checksums are sent as `aws-chunked`, which many stores reject. Read-back verifies each upload.
            for variable in ("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION"):
                os.environ.setdefault(variable, "when_required")
            # s3fs retries too, and a stalled network sync blocks the sync to a removable drive.
            timeouts = {"connect_timeout": 10, "read_timeout": TIMEOUT_SECONDS, "retries": {"max_attempts": 1}}
            options = {"config_kwargs": timeouts}
        return fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False, **options)

    def list_entries(self, directory: str) -> list[tuple[str, bool]]:
        # fsspec's `find` would report a directory without list permission as empty.
        with self._translate_errors():
            try:
                entries = self._fs.ls(self._resolve_path(directory), detail=True)
            except FileNotFoundError:
                return []
        return [
            (posixpath.basename(entry["name"].rstrip("/")), entry["type"] == "directory")
            for entry in entries
            if entry["name"].rstrip("/") != self._resolve_path(directory)
        ]

    def read_file(self, name: str, limit: int) -> bytes:
        with self._translate_errors():
            size = self._fs.size(self._resolve_path(name))
            return self._fs.cat_file(self._resolve_path(name), start=0, end=min(size, limit + 1)) if size else b""

    def put_file(self, name: str, content: bytes) -> None:
        path = self._resolve_path(name)
        with self._translate_errors():
            if self._protocol in _S3_PROTOCOLS:  # S3 writes are atomic.
                self._fs.pipe_file(path, content)
                return
            directory, file = posixpath.split(path)
            if directory not in self._created_directories:
                self._fs.makedirs(directory, exist_ok=True)
                self._created_directories.add(directory)
            partial = f"{directory}/.{file}.partial"
            self._fs.pipe_file(partial, content)
            self._fs.mv(partial, path)

    def close(self) -> None:
        """fsspec closes a file system's connections when it is no longer used."""
