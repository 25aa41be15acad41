"""Health queries over a Unix socket, which unlike a file works on a full disk and disappears with its daemon."""

import json
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from berryscope.errors import BerryscopeError
from berryscope.system.files import compute_sha256
from berryscope.tables.names import normalize_name

_TIMEOUT_S = 5.0
_SOCKET_TABLE = Path("/proc/net/unix")


def _get_socket_name(log_directory: Path, camera: str | None = None) -> str:
    """Return the daemon's socket name in Linux's abstract namespace, which is local to this machine."""
    name = f"berryscope-{compute_sha256(bytes(log_directory.resolve()))[:32]}"
    return f"{name}-{compute_sha256(normalize_name(camera).encode())[:16]}" if camera else name


@contextmanager
def serve_health(log_directory: Path, camera: str | None, build_report: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Send the JSON of `build_report()` to each client that connects. No-op outside Linux."""
    if sys.platform != "linux":
        yield
        return

    def accept_clients() -> None:
        with suppress(OSError):  # the listener was shut down
            while True:
                client, _ = listener.accept()
                with client, suppress(OSError):
                    client.sendall(json.dumps(build_report()).encode())

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{_get_socket_name(log_directory, camera)}")
        listener.listen()
        threading.Thread(target=accept_clients, name="status", daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def query_daemons(log_directory: Path, camera: str | None = None) -> list[dict[str, Any]]:
    """Return the health message of each daemon on `log_directory` (one per camera), or only that of `camera`."""
    if sys.platform != "linux":
        return []
    names = {prefix := _get_socket_name(log_directory, camera)}
    with suppress(OSError):  # a sandbox may hide the socket table
        names.update(re.findall(rf"@({prefix}-\w+)", _SOCKET_TABLE.read_text(errors="replace")))
    return [report for name in sorted(names) if (report := _query_socket(name, log_directory))]


def _query_socket(name: str, log_directory: Path) -> dict[str, Any] | None:
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(_TIMEOUT_S)
        try:
            client.connect(f"\0{name}")
            return json.load(client.makefile("rb"))
        except ConnectionRefusedError:
            return None
        except (OSError, ValueError) as error:
            raise BerryscopeError(f"{log_directory}: its daemon does not respond ({error}); restart it") from error
