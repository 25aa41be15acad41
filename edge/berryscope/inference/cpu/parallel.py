"""Two images in parallel, each on half of the CPU cores.

Cores that share one image synchronize after every layer, and all stall when the video decoder or the tracker preempts
one. Separate workers have higher throughput, at a higher latency per image.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.detections import Detections
from berryscope.inference.backends import open_runner
from berryscope.inference.cpu.pipeline import CpuPipeline
from berryscope.recipe import Pipeline
from berryscope.system.cores import get_core_count

WORKER_COUNT = 2


class ParallelCpuPipeline:
    """A round-robin `Pipeline` with the config, backend and precision of `base`."""

    def __init__(self, bundle: Bundle, base: Pipeline) -> None:
        self.config, self.backend, self.precision = base.config, base.backend, base.precision
        threads = get_core_count() // WORKER_COUNT
        runners = [open_runner(bundle, "detector", base.backend, base.precision, threads) for _ in range(WORKER_COUNT)]
        pipelines = [CpuPipeline(runner, base.config, threads) for runner in runners]
        self._workers = [(pipeline, ThreadPoolExecutor(1, "worker")) for pipeline in pipelines]
        self._round_robin = cycle(self._workers)

    def submit(self, bgr: np.ndarray) -> Callable[[], Detections]:
        pipeline, executor = next(self._round_robin)
        future = executor.submit(pipeline.submit, bgr.copy())
        return lambda: future.result()()

    def close(self) -> None:
        for pipeline, executor in self._workers:
            executor.shutdown()
            pipeline.close()
