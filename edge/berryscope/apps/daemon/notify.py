"""Status notifications to systemd, using the sd_notify(3) protocol."""

import os
import socket
from contextlib import suppress


def notify_systemd(*assignments: str) -> None:
    """Send `assignments` such as "READY=1" without blocking. No-op outside a `Type=notify` unit."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # the abstract namespace
        address = "\0" + address[1:]
    lines = (" ".join(assignment.splitlines()) for assignment in assignments)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
        notify_socket.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, address)
