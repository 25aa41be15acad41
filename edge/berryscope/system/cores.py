"""CPU core count, instruction sets, and a thread pool for short jobs."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
_MAX_THREADS = 4  # more would only contend for the GIL


def get_core_count() -> int:
    """Return the number of cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_count(cores: int | None = None) -> int:
    return min(cores or get_core_count(), _MAX_THREADS)


@cache
def get_cpu_features() -> frozenset[str]:
    """Return the instruction set flags in /proc/cpuinfo; empty on systems other than Linux."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return frozenset(next((line.split() for line in lines if line.startswith(("flags", "Features"))), ()))
    return frozenset()


def run_in_parallel(function: Callable[[Item], None], items: Sequence[Item], threads: int) -> None:
    """Call `function` on each item from up to `threads` threads, the caller's included. It should release the GIL."""
    remaining = iter(items)

    def process_items() -> None:
        for item in remaining:
            function(item)

    futures = [_get_thread_pool(os.getpid()).submit(process_items) for _ in range(min(len(items), threads) - 1)]
    process_items()
    for future in futures:
        if not future.cancel():
            future.result()


@cache
def _get_thread_pool(_process_id: int) -> ThreadPoolExecutor:
    """Return this process's pool. It is cached by PID because threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_THREADS - 1, "berryscope-core")
