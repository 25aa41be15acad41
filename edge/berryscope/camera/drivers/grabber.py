"""Frame transport from a Python driver's subprocess: `main` runs in the child, `grab_frames` in the parent.

Pixels pass through shared-memory slots. The socket carries each frame's layout, and returns free slot indices.
"""

import ctypes
import json
import mmap
import os
import pickle
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module

import numpy as np

from berryscope.camera.drivers.process import DriverProcess
from berryscope.camera.drivers.raw import RawFrame, RawFrameDecoder
from berryscope.camera.frames import CameraSettings, ShotGenerator

# The empty entry would import from the current directory.
_PROGRAM = f"import sys; sys.path = list(filter(None, sys.path)); from {__name__} import main; main()"
_CLOSE_ON_EXEC = 1
_SLOT_COUNT = 6  # one being filled, one unread and one being converted, and three spare
_SLOT_BYTES = 1 << 28  # only the pages that are written to take memory


def grab_frames(driver: str, address: str, settings: CameraSettings, stop: threading.Event) -> ShotGenerator:
    """Run `capture_frames(address, settings)` of the sibling module `driver` in a subprocess, and yield its shots."""
    # Not os.memfd_create, which conda's builds of Python lack.
    with os.fdopen(ctypes.CDLL(None).memfd_create(b"frames", _CLOSE_ON_EXEC), "r+b") as memory:
        memory.truncate(_SLOT_COUNT * _SLOT_BYTES)
        slots, decoder = mmap.mmap(memory.fileno(), 0), RawFrameDecoder()

        def build_command(descriptor: int) -> list[str]:
            return [sys.executable, "-c", _PROGRAM, str(descriptor), str(memory.fileno())]

        request = json.dumps([driver, address, settings.model_dump()])
        process = DriverProcess(build_command, address, settings.timeout_s, stop, request, pass_fds=[memory.fileno()])
    with closing(process):
        while True:
            slot, size, layout = pickle.loads(process.read(int(process.read(4).view(np.int32)[0])).data)
            data = np.frombuffer(slots, np.uint8, size, slot * _SLOT_BYTES)
            weakref.finalize(data, process.send, bytes([slot]))  # once the frame has been converted or dropped
            yield decoder.to_pending_shot(layout, data)


def main() -> None:
    driver, address, settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        frames = import_module(f"{__package__}.{driver}").capture_frames(address, CameraSettings(**settings))
        with closing(frames):
            _send_frames(frames, socket.socket(fileno=int(sys.argv[1])), mmap.mmap(int(sys.argv[2]), 0))
    except Exception as error:  # drivers raise arbitrary types, and each means a lost camera
        sys.exit(f"ERROR: {' '.join(str(error).split())}")


def _send_frames(frames: Iterator[RawFrame], reader: socket.socket, slots: mmap.mmap) -> None:
    free_slots = list(reversed(range(_SLOT_COUNT)))
    for layout, planes in frames:
        with suppress(BlockingIOError):
            free_slots += reader.recv(_SLOT_COUNT, socket.MSG_DONTWAIT if free_slots else 0)
        slot = free_slots.pop()  # LIFO, so that few slots are ever paged in
        header = pickle.dumps((slot, _move_planes(planes, slots, slot * _SLOT_BYTES), layout))
        reader.sendall(np.int32(len(header)).tobytes() + header)


def _move_planes(planes: list[np.ndarray], slots: mmap.mmap, start: int) -> int:
    """Copy `planes` to offset `start` and return the byte count. Empties the list, so the driver can reuse buffers."""
    size = 0
    while planes:
        plane = planes.pop(0)
        np.copyto(np.ndarray(plane.shape, plane.dtype, slots, start + size), plane)
        size += plane.nbytes
    return size


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
