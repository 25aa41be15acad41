"""The subprocess of a live driver.

A driver that hangs or crashes can be killed, which also frees the device. The output of native libraries is captured
here, so that no password reaches the journal.
"""

import os
import re
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.system.passwords import redact_message

_STARTUP_TIMEOUT_S = 10  # loading libraries, waking the sensor and waiting for a keyframe
_POLL_S = 0.05
_CLOSE_TIMEOUT_S = 0.25
_BUFFER_BYTES = 1 << 22
# Our drivers' and gst-launch's errors, and Argus's, which begin with a location in NVIDIA's source.
_ERROR = re.compile(r"(?:ERROR: |WARNING: erroneous pipeline: |(?:ARGUS_ERROR: )?Error generated\. .*?: ?\d+ )(.+)")


class DriverProcess:
    """Runs `command(descriptor)`, which writes to that socket, and kills it `close_timeout_s` after `close`."""

    def __init__(
        self,
        command: Callable[[int], list[str]],
        source: str,
        timeout_s: float,
        stop: threading.Event,
        request: str = "",
        on_line: Callable[[str], None] = lambda line: None,
        pass_fds: Sequence[int] = (),
        close_timeout_s: float | None = None,
    ) -> None:
        self._source, self._timeout_s, self._stop = source, timeout_s, stop
        self._read_timeout_s = timeout_s + _STARTUP_TIMEOUT_S
        self._close_timeout_s = close_timeout_s or _CLOSE_TIMEOUT_S
        self._first_error: str | None = None
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            child_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            self._process = subprocess.Popen(
                command(child_socket.fileno()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[child_socket.fileno(), *pass_fds],
                env={**os.environ, "LC_ALL": "C.UTF-8"},
                errors="replace",
                start_new_session=True,  # so that Ctrl-C is not taken for a lost camera
                restore_signals=False,  # SIGPIPE stays ignored, so a driver whose reader has gone still closes properly
            )
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._reader = threading.Thread(target=self._read_log, args=(request, on_line), name="camera-log", daemon=True)
        self._reader.start()

    def wait_for(self, is_ready: Callable[[float], object]) -> None:
        """Poll `is_ready(timeout_s)` until it is true. Raises BerryscopeError if the driver exits or times out."""
        deadline = time.monotonic() + self._read_timeout_s
        while not is_ready(_POLL_S):
            if self._stop.is_set() or time.monotonic() > deadline:
                raise self.make_error(f"no frame for {self._read_timeout_s:g} s; check the camera's cable and power")
            if self._process.poll() is not None and not is_ready(_POLL_S):
                raise self.make_error()

    def has_ended(self, timeout_s: float) -> bool:
        self._reader.join(timeout_s)
        return not self._reader.is_alive()

    def read(self, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        unfilled = data.data
        while unfilled:
            self.wait_for(lambda seconds: self._readable.poll(1000 * seconds))
            try:
                received = self._socket.recv_into(unfilled)
            except ConnectionResetError:  # the driver exited with unread data
                received = 0
            if not received:
                raise self.make_error()
            unfilled = unfilled[received:]
        self._read_timeout_s = self._timeout_s
        return data

    def send(self, message: bytes) -> None:
        """Send a short `message` without blocking, from any thread. It is dropped if the driver has exited."""
        with suppress(OSError):
            self._socket.send(message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._process.send_signal(signal.SIGINT)
        self._socket.close()
        try:
            self._process.wait(self._close_timeout_s)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def make_error(self, default_cause: str = "the stream ended") -> BerryscopeError:
        """Build the error from the driver's first error line, which causes the later ones, or else `default_cause`."""
        self.has_ended(0 if self._stop.is_set() else _CLOSE_TIMEOUT_S)
        cause = redact_message(self._first_error or default_cause, self._source)[:300].rstrip(".")
        return BerryscopeError(cause if "; " in cause else f"{cause}; {_suggest_remedy(cause)}")

    def _read_log(self, request: str, on_line: Callable[[str], None]) -> None:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError), self._process:
            with suppress(BrokenPipeError):  # the driver may already have exited with an error
                print(request, file=self._process.stdin, flush=True)  # not an argument, which other users could read
            for line in self._process.stdout:
                on_line(line)
                if self._first_error is None and (match := _ERROR.match(line)):
                    self._first_error = match[1].strip()


def _suggest_remedy(cause: str) -> str:
    if "Unauthorized" in cause or "Forbidden" in cause:
        return "check the user name and the password"
    if cause.startswith("no element"):
        return "check its spelling, and install the GStreamer plug-in that has it"
    return "check the source's spelling, and the camera's cable and power"
