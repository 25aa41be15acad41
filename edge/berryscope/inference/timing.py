"""Detector latency by stage."""

from collections import defaultdict
from time import perf_counter

import numpy as np

from berryscope.inference.detector import Detector

END_TO_END = "end_to_end"
WARM_UP_RUNS = 5


def time_stages(detector: Detector, bgr: np.ndarray, runs: int) -> dict[str, dict[str, float]]:
    """Return stage -> p50 and p95 latency in ms over `runs` runs. Without pipeline `timings`, only the total."""
    for _ in range(WARM_UP_RUNS):
        detector.detect(bgr)
    seconds = defaultdict(list)
    for _ in range(runs):
        start = perf_counter()
        detector.detect(bgr)
        total = perf_counter() - start
        for stage, duration in {**getattr(detector.pipeline, "timings", {}), END_TO_END: total}.items():
            seconds[stage].append(duration)
    return {
        stage: {f"p{q}_ms": round(float(np.percentile(durations, q)) * 1000, 3) for q in (50, 95)}
        for stage, durations in seconds.items()
    }
