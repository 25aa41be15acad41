"""The inference stage: which of a camera's frames run through the model, and how they are scheduled."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from berryscope.camera import Camera, Frame, Gap, Intrinsics
from berryscope.detections import Detections
from berryscope.inference.detector import Detector
from berryscope.pipeline.frame_dropping import FrameDropPolicy
from berryscope.pipeline.metrics import PipelineMetrics
from berryscope.pipeline.quality_flags import get_unusable_reason

POLL_INTERVAL_S = 0.1  # the longest that a stage blocks before it checks whether the stream is stopping
_WARM_UP_ITERATIONS = 3
_SKIP_COUNT_LAG = 3  # in frames: two are in the model while a third is counted, so the counter's skip count lags


class InferenceResult(NamedTuple):
    frame: Frame
    detections: Detections
    inference_s: float
    unusable_reason: str | None = None
    """The flaw for which inference was skipped."""


class InferenceStage:
    """Iterate, on one thread, for each frame with its detections, and for outages."""

    def __init__(
        self, camera: Camera, detector: Detector, every_frame: bool, stopping: threading.Event, metrics: PipelineMetrics
    ) -> None:
        self.detector = detector
        """Replacing it takes effect from a live camera's next frame."""
        self.skips_frames = not (every_frame or camera.live or camera.stills)
        self._camera, self._stopping, self._metrics = camera, stopping, metrics
        self._image_shape: tuple[int, ...] = ()
        self._skip_counts: queue.SimpleQueue[int] = queue.SimpleQueue()
        for _ in range(_SKIP_COUNT_LAG):
            self._skip_counts.put(0)

    def __iter__(self) -> Iterator[InferenceResult | Gap]:
        return self._infer_sequentially() if self._camera.live or self._camera.stills else self._infer_pipelined()

    def queue_skip_count(self, skip_count: int) -> None:
        """With `skips_frames`, call once per counted frame with the number of frames that may be skipped.

        Each `skip_count` applies to exactly one later read, so a file's count is deterministic.
        """
        self._skip_counts.put(skip_count)

    def warm_up_detector(self, detector: Detector) -> None:
        """Trigger the back end's compilation for the image size. In mid-row, that pause would lose tracking."""
        for _ in range(_WARM_UP_ITERATIONS if self._image_shape else 0):
            detector.detect(np.zeros(self._image_shape, np.uint8))

    def _infer_sequentially(self) -> Iterator[InferenceResult | Gap]:
        """Run one frame at a time on all cores, for the lowest latency."""
        policy, inference_s = FrameDropPolicy(self._camera), 0.0
        while item := self._poll_camera(partial(policy.read_frame, POLL_INTERVAL_S, inference_s)):
            if isinstance(item, Frame) and not self._camera.stills and item.picture.shape != self._image_shape:
                self._image_shape = item.picture.shape
                self.warm_up_detector(self.detector)
                item = policy.replace_with_newer(item, 0)
            if isinstance(item, Gap):
                yield item
            elif not self._camera.stills and (flaw := get_unusable_reason(item)):
                yield InferenceResult(item, Detections.empty(), 0.0, flaw)
            else:
                started = time.monotonic()
                detections = self.detector.detect(item.picture)
                inference_s = time.monotonic() - started
                yield self._build_result(item, detections, inference_s)

    def _infer_pipelined(self) -> Iterator[InferenceResult]:
        """Keep two frames in flight: a file has no outages, and only its throughput matters."""
        in_flight: deque[tuple[Frame, float]] = deque()

        def iter_images(frames: Iterable[Frame]) -> Iterator[np.ndarray]:
            for frame in frames:
                in_flight.append((frame, time.monotonic()))
                yield frame.picture

        for flaw, frames in groupby(self._iter_file_frames(), get_unusable_reason):
            if flaw:
                yield from (InferenceResult(frame, Detections.empty(), 0.0, flaw) for frame in frames)
                continue
            for detections in self.detector.detect_all(iter_images(frames)):
                frame, started = in_flight.popleft()
                yield self._build_result(frame, detections, time.monotonic() - started)

    def _iter_file_frames(self) -> Iterator[Frame]:
        read_item = partial(self._camera.read, POLL_INTERVAL_S)
        while isinstance(frame := self._poll_camera(partial(read_item, skip=self._get_skip_count())), Frame):
            yield frame

    def _get_skip_count(self) -> int:
        while self.skips_frames and not self._stopping.is_set():
            with suppress(queue.Empty):
                return self._skip_counts.get(timeout=POLL_INTERVAL_S)
        return 0

    def _poll_camera(self, read_item: Callable[[], Frame | Gap | None]) -> Frame | Gap | None:
        """Retry `read_item` until it returns an item. Returns None at the end of the stream."""
        while not self._stopping.is_set():
            self._metrics.record_heartbeat("inference")
            if item := read_item():
                return item
            if self._camera.ended:
                break
        return None

    def _build_result(self, frame: Frame, detections: Detections, inference_s: float) -> InferenceResult:
        if detections.diameters_mm is not None and not self.detector.profile.is_scale_valid(frame.sensor_mode):
            detections = replace(detections, diameters_mm=None)
        # The source's own intrinsics describe its images, which may be rectified. A field of view is only nominal.
        lens = self.detector.profile.lens if frame.intrinsics is None or self._camera.settings.fov_deg else None
        if lens and (intrinsics := lens.scale_intrinsics(frame.picture.shape[1], len(frame.picture))):
            frame = replace(frame, intrinsics=Intrinsics(*intrinsics), distortion=lens.distortion)
        return InferenceResult(frame, detections, inference_s)
