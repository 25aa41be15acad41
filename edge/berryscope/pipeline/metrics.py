"""The pipeline's throughput, latency and liveness over the last few seconds."""

import time
from collections import Counter, deque
from statistics import median
from typing import Any, NamedTuple

from berryscope.pipeline.events import CameraGap, Event, FrameResult

_WINDOW_S = 10.0
_PERSISTENCE_WINDOW_S, _PERSISTENCE_FRACTION = 3.0, 0.8
_MAX_SAMPLES = 600


class _FrameSample(NamedTuple):
    timestamp: float
    age_s: float
    inference_s: float
    quality_flags: tuple[str, ...]


class PipelineMetrics:
    """Written by the pipeline's threads, read from any."""

    def __init__(self) -> None:
        self.frame_count = self.dropped_count = self.outage_count = 0
        self.outage: CameraGap | None = None
        self.is_tracking = True
        self._samples: deque[_FrameSample] = deque(maxlen=_MAX_SAMPLES)
        self._heartbeats = dict.fromkeys(("inference", "counting"), time.monotonic())

    def record_heartbeat(self, stage: str) -> None:
        """Record that `stage` has finished a frame, or has found none to process."""
        self._heartbeats[stage] = time.monotonic()

    @property
    def last_progress(self) -> float:
        """The oldest of the stages' latest heartbeats, on the monotonic clock."""
        return min(self._heartbeats.values())

    def record_event(self, event: Event) -> None:
        if isinstance(event, FrameResult):
            self.frame_count += 1
            self.dropped_count += event.frame.dropped
            self.outage, self.is_tracking = None, event.linked
            self._samples.append(_FrameSample(time.monotonic(), event.age_s, event.inference_s, event.spoiled))
        elif isinstance(event, CameraGap):
            self.outage_count += 1
            self.outage = event

    @property
    def persistent_quality_flags(self) -> list[str]:
        """The flags that most frames of the last seconds had."""
        samples = self._select_samples(_PERSISTENCE_WINDOW_S)
        reasons = Counter(reason for sample in samples for reason in sample.quality_flags)
        return [reason for reason, count in reasons.items() if count > _PERSISTENCE_FRACTION * len(samples)]

    def to_json(self) -> dict[str, Any]:
        samples = [] if self.outage else self._select_samples()
        span = time.monotonic() - samples[0].timestamp if samples else 0
        return {
            "frames": self.frame_count,
            "dropped": self.dropped_count,
            "gaps": self.outage_count,
            "fps": round((len(samples) - 1) / span, 1) if span else 0.0,
            "inference_ms": round(1000 * median(sample.inference_s for sample in samples), 1) if samples else None,
            "age_ms": round(1000 * median(sample.age_s for sample in samples), 1) if samples else None,
        }

    def _select_samples(self, seconds: float = _WINDOW_S) -> list[_FrameSample]:
        since = time.monotonic() - seconds
        return [sample for sample in self._samples.copy() if sample.timestamp > since]
