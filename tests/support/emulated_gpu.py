"""A fake `pycuda.driver` that runs the real kernel source, compiled by g++.

Like a GPU, it defers queued work until something synchronizes. Like pycuda, it requires a current context.
"""

import ctypes
import struct
import subprocess
import tempfile
import threading
from collections import deque
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_LAUNCHERS = """
EMULATE(halve_image, false) EMULATE(enhance_tiles, true) EMULATE(decode_boxes, false)
EMULATE(rank_boxes, true) EMULATE(apply_nms, true)
"""
_POISON = 0xA5


class Error(Exception):
    pass


device_attribute = SimpleNamespace(MULTIPROCESSOR_COUNT=16)
event_flags = SimpleNamespace(DISABLE_TIMING=2)
host_alloc_flags = SimpleNamespace(DEVICEMAP=2)
calls = []
"""The allocations, copies to the host, kernel launches and graph launches that the host has requested."""

_thread = threading.local()
streams = {}


def _record_call(name=None, allowed_while_recording=True):
    if not getattr(_thread, "depth", 0):
        raise Error("no currently active context")
    if not allowed_while_recording and any(stream.recording is not None for stream in streams.values()):
        raise Error("operation not permitted when stream is capturing")
    if name:
        calls.append(name)


def init():
    pass


def get_driver_version():
    return 12060


class Device:
    def __init__(self, ordinal):
        assert ordinal == 0

    def name(self):
        return "Emulated GPU"

    def compute_capability(self):
        return 8, 7

    def get_attribute(self, attribute):
        assert attribute == device_attribute.MULTIPROCESSOR_COUNT
        return 1

    def retain_primary_context(self):
        return Context()


class Context:
    def push(self):
        _thread.depth = getattr(_thread, "depth", 0) + 1

    def pop(self):
        _record_call()
        _thread.depth -= 1

    @staticmethod
    def synchronize():
        for stream in list(streams.values()):
            stream.synchronize()


class Stream:
    def __init__(self, flags=0):
        _record_call()
        self.handle, self.queue, self.recording = id(self), deque(), None
        streams[self.handle] = self

    def enqueue(self, work):
        _record_call()
        (self.queue if self.recording is None else self.recording).append(work)

    def wait_for_event(self, event):
        self.enqueue(event.wait)

    def synchronize(self):
        _record_call(allowed_while_recording=False)
        while self.queue:
            self.queue.popleft()()


class Event:
    def __init__(self, flags=0):
        _record_call()
        self.wait = lambda: None

    def record(self, stream):
        reached = []
        stream.enqueue(lambda: reached.append(True))

        def wait():
            while not reached:
                stream.queue.popleft()()

        self.wait = wait

    def synchronize(self):
        _record_call(allowed_while_recording=False)
        self.wait()


class _Allocation:
    def __init__(self, size):
        _record_call("allocate", allowed_while_recording=False)
        self.bytes = np.full(size, _POISON, np.uint8)

    def __int__(self):
        return self.bytes.ctypes.data

    get_device_pointer = __int__


mem_alloc = _Allocation


def pagelocked_empty(shape, dtype, mem_flags=0):
    allocation = _Allocation(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    allocation.__array_interface__ = allocation.bytes.view(dtype).reshape(shape).__array_interface__
    return np.asarray(allocation)


def to_device(content):
    content = np.frombuffer(memoryview(content).tobytes(), np.uint8)
    allocation = mem_alloc(content.size)
    allocation.bytes[:] = content
    return allocation


def memcpy_htod_async(target, source, stream):
    assert source.flags.c_contiguous
    stream.enqueue(lambda: ctypes.memmove(int(target), source.ctypes.data, source.nbytes))


def memcpy_dtoh_async(target, source, stream):
    _record_call(f"download {target.nbytes}")
    stream.enqueue(lambda: ctypes.memmove(target.ctypes.data, int(source), target.nbytes))


def memcpy_dtod_async(target, source, size, stream):
    stream.enqueue(lambda: ctypes.memmove(int(target), int(source), size))


def memset_d32_async(target, value, count, stream):
    assert value == 0
    stream.enqueue(lambda: ctypes.memset(target, 0, 4 * count))


def module_from_buffer(source):
    """Accept kernel source in place of a cubin."""
    _record_call()
    library = _compile_source(source)
    return SimpleNamespace(get_function=lambda name: _Function(getattr(library, f"launch_{name}")))


@cache
def _compile_source(source):
    header = Path(__file__).with_suffix(".hpp").read_bytes()
    with tempfile.TemporaryDirectory() as directory:
        command = ["g++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-w", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run(
            [*command, "-o", f"{directory}/kernels.so"], input=header + source + _LAUNCHERS.encode(), check=True
        )
        return ctypes.CDLL(f"{directory}/kernels.so")


class _Function:
    def __init__(self, launch):
        self._launch = launch

    def prepare(self, argument_types):
        self._format = argument_types
        return self

    def prepared_async_call(self, grid, block, stream, *arguments):
        _record_call("kernel")
        grid, packed = (*grid, 1)[:3], struct.pack(self._format, *arguments)
        if min(grid) < 1 or max(grid[1:]) > 65535:
            raise Error("cuLaunchKernel failed: invalid argument")

        def run():
            assert self._launch(packed, *grid, block[0]) == len(packed)

        stream.enqueue(run)


class GraphLibrary:
    """The calls of libcuda that record and replay graphs."""

    def __init__(self):
        self._graphs = [None]

    def cuStreamBeginCapture_v2(self, stream, mode):
        _record_call()
        streams[stream.value].recording = []

    def cuStreamEndCapture(self, stream, graph):
        graph._obj.value = len(self._graphs)
        self._graphs.append(streams[stream.value].recording)
        streams[stream.value].recording = None

    def cuGraphInstantiateWithFlags(self, replay, graph, flags):
        replay._obj.value = len(self._graphs)
        self._graphs.append(self._graphs[graph.value])

    def cuGraphLaunch(self, replay, stream):
        _record_call("graph")
        streams[stream.value].queue.extend(self._graphs[replay.value])

    def cuGraphDestroy(self, graph):
        self._graphs[graph.value] = None

    cuGraphExecDestroy = cuGraphDestroy
