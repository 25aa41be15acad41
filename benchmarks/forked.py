"""Runs real `berryscope` commands from a fork server that has already done the imports."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from berryscope.apps.cli import main
from berryscope.inference.runners.libraries import import_onnxruntime

_PRELOADED_MODULES = (
    "apps.cli.run",
    "apps.cli.import_",
    "apps.cli.import_output",
    "apps.daemon.run",
    "camera.bag",
    "preprocess.jit.compiler",
    "storage.sync",
)
_LIBRARIES = ("av", "pillow_heif", "llvmlite.binding", "rich.progress", "segno")
_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload([__name__, *(f"berryscope.{name}" for name in _PRELOADED_MODULES), *_LIBRARIES])
import_onnxruntime()  # Not preloaded by name, which would leave its telemetry on.
_STATUS_LOCK = threading.Lock()
"""Starting a process reads the exit status of those that have ended, and a status can be read only once."""


class CommandRun(NamedTuple):
    lines: list[tuple[float, dict]]
    """Each JSON line of output, with the seconds from it to the end of the process."""
    was_killed: bool
    start_s: float | None
    """Seconds until the first line that matched `is_work`."""


def run_until(
    arguments: list[object], is_work: Callable[[dict], bool], start_s: float, run_s: float | None
) -> CommandRun:
    """Kill the command `run_s` after the first line that matches `is_work`, or after `start_s` if none came."""
    with tempfile.NamedTemporaryFile("r") as errors:
        argv = [*map(str, arguments), "--json"]
        status, run = _run_command(argv, errors.name, is_work, start_s, run_s)
        if status not in (0, -signal.SIGKILL):
            raise SystemExit(f"berryscope {' '.join(argv)} failed with status {status}: {errors.read()}")
    return run


def _run_command(
    argv: list[str], errors: str, is_work: Callable[[dict], bool], start_s: float, run_s: float | None
) -> tuple[int | None, CommandRun]:
    receiver, sender = _FORK_CONTEXT.Pipe(duplex=False)
    process = _FORK_CONTEXT.Process(target=_exec_command, args=(argv, sender, errors))
    with sender, _STATUS_LOCK:
        process.start()
    receiver.recv()  # It leads its own process group now.
    started, lines, has_started = time.monotonic(), [], threading.Event()

    def read_output() -> None:
        with receiver, open(receiver.fileno(), "rb", closefd=False) as output:
            for line in output:
                if line.endswith(b"\n"):
                    lines.append((time.monotonic(), json.loads(line)))
                    if is_work(lines[-1][1]):
                        has_started.set()
        has_started.set()

    reader = threading.Thread(target=read_output)
    reader.start()
    startup_s = time.monotonic() - started if has_started.wait(start_s) else None
    wait([process.sentinel], 0 if startup_s is None else run_s)
    ended = time.monotonic()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    wait([process.sentinel])
    with _STATUS_LOCK:
        process.join()
    reader.join()
    return process.exitcode, CommandRun(
        [(ended - timestamp, line) for timestamp, line in lines], process.exitcode != 0, startup_s
    )


def _exec_command(argv: list[str], output: Connection, errors: str) -> None:
    os.setpgid(0, 0)
    output.send(None)
    sys.stdout = os.fdopen(os.dup(output.fileno()), "w")
    os.dup2(os.open(errors, os.O_WRONLY), sys.stderr.fileno())
    sys.argv[1:] = argv
    main()
