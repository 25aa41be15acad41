"""Capture, inference and counting, each on a thread of its own, joined by bounded queues."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from berryscope.camera import DamagedFile, Gap
from berryscope.errors import BerryscopeError
from berryscope.inference.detector import Detector
from berryscope.pipeline.counting import CountingStage, StreamConfig
from berryscope.pipeline.event_queue import EventQueue
from berryscope.pipeline.events import Event, FrameResult, PassSummary
from berryscope.pipeline.inference import POLL_INTERVAL_S, InferenceResult, InferenceStage
from berryscope.pipeline.metrics import PipelineMetrics
from berryscope.pipeline.passes import PassStateMachine, Suspended
from berryscope.pipeline.plot_side import PlotSide

_INFERENCE_JOIN_TIMEOUT_S = 30.0


class Stream:
    """Iterate for frame results, outages and summaries; the last event is always a summary. See `stream()`.

    A live camera is counted at the pipeline's own rate, and a slow reader gets the newest result. A file waits for its
    reader. The stream closes its camera and its `resources`.
    """

    def __init__(self, config: StreamConfig, detector: Detector, every_frame: bool) -> None:
        self.camera, self.camera_name, self.log = config.camera, config.camera.label, config.log
        self._clip_buffer, self.planner = config.clip_buffer, config.planner
        self.warnings: list[str] = []
        """Messages for the user on how the source is read and dated."""
        self.metrics = PipelineMetrics()
        self.resources = ExitStack()
        self._stopping = threading.Event()
        self._finish_pass = self._entered = self._is_counting_closed = self._closed = False
        self._error: Exception | None = None
        self._inference = InferenceStage(self.camera, detector, every_frame, self._stopping, self.metrics)
        self._inference_results: queue.Queue[InferenceResult | Gap | None] = queue.Queue(maxsize=1)
        self._counting = CountingStage(config, self._inference, self._emit_event)
        self._counting_lock = threading.Lock()
        self._events = EventQueue(newest_only=self.camera.live and not self.camera.stills)
        self._inference_thread = threading.Thread(target=self._run_inference, name="inference", daemon=True)
        self._counting_thread = threading.Thread(target=self._run_counting, name="counting", daemon=True)
        self._inference_thread.start()
        self._counting_thread.start()

    def __iter__(self) -> Iterator[Event]:
        try:
            yield from map(self.apply_commands, iter(self._events.get, None))
            error, self._error = self._error, None
            if error:
                raise error
        finally:
            if not self._entered:
                self.close()

    def __enter__(self) -> Stream:
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def detector(self) -> Detector:
        return self._inference.detector

    @property
    def next_detector(self) -> Detector | None:
        return self._counting.next_detector

    @property
    def running_summary(self) -> PassSummary:
        """The current pass. It takes no lock, so health checks work while the pipeline hangs."""
        return self._counting.running_summary

    def apply_commands(self, event: Event) -> Event:
        """Return `event` without the picks that were withdrawn while it was queued."""
        if not isinstance(event, FrameResult):
            return event
        return replace(event, ranking=self.planner.apply_commands(event.ranking))

    def start_pass(self, plot: str | None = None, side: str | None = None, cultivar: str | None = None) -> None:
        """End the current pass and start another. To repeat the same plot and side, call `end_pass` first."""
        plot_side = PlotSide.from_names(plot, side, cultivar)
        self._change_pass(lambda: self._counting.passes.start_pass(plot_side))

    def can_undo_to(self, plot: str | None, side: str | None) -> bool:
        """Whether `start_pass(plot, side)` would undo a plot change, rather than start a repeat."""
        with self._counting_lock:
            return self._counting.passes.can_undo_to(PlotSide.from_names(plot, side))

    def end_pass(self) -> PassSummary | None:
        """Finish the pass. Until the next one, berries are tracked and reported, but not counted."""
        return self._change_pass(lambda: self._counting.passes.stop_pass(finished=True))

    def discard_pass(self) -> PassSummary | None:
        """End the pass as void, which excludes it from all totals."""
        return self._change_pass(lambda: self._counting.passes.stop_pass(finished=True, void=True))

    @property
    def suspended(self) -> Suspended | None:
        """The interrupted pass that waits for `request_resume`, on a handheld rig."""
        return passes.suspended if isinstance(passes := self._counting.passes, PassStateMachine) else None

    def suspend_pass(self, void: bool) -> None:
        """Stop counting without finishing the pass. `void` marks only its summary; the caller logs the correction."""
        if isinstance(passes := self._counting.passes, PassStateMachine):
            self._change_pass(lambda: passes.suspend_pass(void))

    def request_resume(self, is_requested: bool = True) -> None:
        """Resume the suspended pass at the first frame that shows where it stopped, or withdraw that request."""
        with self._counting_lock:
            if isinstance(self._counting.passes, PassStateMachine):
                self._counting.passes.request_resume(is_requested)

    def change_detector(self, detector: Detector) -> None:
        """Switch to `detector` between passes, or at once while no plot is named. The caller closes it."""
        if not self.camera.live:
            raise BerryscopeError(f"{self.camera.name}: a file is counted with one model; open another stream")
        self._inference.warm_up_detector(detector)
        with self._counting_lock:
            is_same = (detector.provenance, detector.min_score) == (self.detector.provenance, self.detector.min_score)
            self._counting.next_detector = None if is_same else detector  # equal after a rollback within one pass

    def uses_detector(self, detector: Detector) -> bool:
        with self._counting_lock:
            return detector in (self.detector, self.next_detector)

    def save_clip(self) -> Path:
        """Save the last `clip_seconds` of unannotated frames in the log as a video, and return its path."""
        recorder = self._counting.recorder
        if not (self._clip_buffer and recorder and self.log):
            raise BerryscopeError("no frames are kept for clips; add a [clips] section, or pass clip_seconds and log")
        if self._closed:
            raise BerryscopeError("the stream is closed, and its frames are gone; save the clip in the `with` block")
        clip = self._clip_buffer.build_clip()
        if not (path := recorder.append_clip(clip.mp4, clip.seconds)) or not self.log.flush() or not path.exists():
            raise BerryscopeError(f"{self.log.directory}: has no space for the clip; sync the log or free some space")
        return path

    def stop(self, resumable: bool = False) -> None:
        """Log what was counted, and end the events, without waiting for a camera or a model that hangs.

        A live pass is finished unless `resumable`. A file's pass is finished only by the end of the file.
        """
        if not self._stopping.is_set():
            self._finish_pass |= self.camera.live and not resumable
            self._stopping.set()
        if not self.camera.ended:
            self.camera.close()
        self._counting_thread.join()

    def close(self) -> None:
        self.stop()
        # Python can crash if it exits while a thread is inside a model.
        self._inference_thread.join(_INFERENCE_JOIN_TIMEOUT_S)
        self._closed = True
        self.resources.close()

    def _change_pass(self, change: Callable[[], list[PassSummary]]) -> PassSummary | None:
        with self._counting_lock:
            if self._is_counting_closed:
                raise BerryscopeError("the stream has ended, so its pass can't change; open a new one")
            return self._counting.publish_summaries(change())

    def _emit_event(self, event: Event) -> None:
        self.metrics.record_event(event)
        self._events.put(event)

    def _run_inference(self) -> None:
        try:
            for item in self._inference:
                self._put_inference_result(item)
        except Exception as error:  # raised again for the reader, after the frames before it
            self._error = error
        self._put_inference_result(None)

    def _put_inference_result(self, item: InferenceResult | Gap | None) -> None:
        while not self._stopping.is_set():
            with suppress(queue.Full):
                return self._inference_results.put(item, timeout=POLL_INTERVAL_S)

    def _run_counting(self) -> None:
        try:
            try:
                while self._process_next_item():
                    self.metrics.record_heartbeat("counting")
            finally:
                with self._counting_lock:
                    self._is_counting_closed = True
                    self._counting.close(self._finish_pass, isinstance(self._error, DamagedFile))
        except Exception as error:
            self._error = error
        self._stopping.set()
        self._events.close()

    def _process_next_item(self) -> bool:
        """Return False at the end of the stream."""
        with self._counting_lock:
            self._counting.run_periodic_tasks()
        if self._stopping.is_set():
            return False
        if not self._events.wait_for_capacity(POLL_INTERVAL_S):
            return True
        try:
            item = self._inference_results.get(timeout=POLL_INTERVAL_S)
        except queue.Empty:
            return True
        if item is None:
            self._finish_pass |= not (self._error or self._stopping.is_set())
            return False
        with self._counting_lock:
            self._counting.process_item(item)
        return True
