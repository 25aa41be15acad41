"""The last stage: inference results and camera outages become log records and events."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import TYPE_CHECKING

import numpy as np

from berryscope.camera import FLAWS, Camera, Gap
from berryscope.count import TrackedFrame
from berryscope.count.depth import measure_diameters_mm
from berryscope.detections import Detections
from berryscope.inference.detector import Detector
from berryscope.pipeline.clusters import NO_CLUSTER
from berryscope.pipeline.events import CameraGap, Event, FrameResult, PassSummary
from berryscope.pipeline.inference import InferenceResult, InferenceStage
from berryscope.pipeline.passes import PassStateMachine
from berryscope.pipeline.picks import PickPlanner
from berryscope.pipeline.plot_side import PlotSide
from berryscope.pipeline.settings import PassSettings
from berryscope.pipeline.stills import StillProcessor
from berryscope.pipeline.tracking import locate_untracked
from berryscope.storage.log import FieldLog, Origin, Position
from berryscope.storage.log.origin import format_capture_time

if TYPE_CHECKING:
    from berryscope.pipeline.clips import ClipBuffer


@dataclass(frozen=True)
class StreamConfig:
    camera: Camera
    log: FieldLog | None
    plot_side: PlotSide
    settings: PassSettings
    get_position: Callable[[], Position | None] | None
    origin: Origin | None
    given_date: date | None
    clip_buffer: ClipBuffer | None
    planner: PickPlanner


class CountingStage:
    """Not thread-safe, except that any thread may read `running_summary` and `next_detector`."""

    def __init__(self, config: StreamConfig, inference: InferenceStage, emit_event: Callable[[Event], None]) -> None:
        camera, origin = config.camera, config.origin
        self._config, self._camera, self._inference, self._emit_event = config, camera, inference, emit_event
        self.recorder = config.log.create_recorder(camera.label, resumable=camera.live) if config.log else None
        self.next_detector: Detector | None = None
        self._unusable_reason: str | None = None
        self._has_depth = False
        self._captured_at: datetime | None = None
        self._dated_by: str | None = None
        if origin and origin.captured:
            self._captured_at = datetime.fromisoformat(format_capture_time(origin.captured))
            self._dated_by = origin.dated_by
        self._prepare_model()
        self.passes = (
            StillProcessor(camera, self.recorder, self._prepare_model, origin, config.given_date, self._is_file_counted)
            if camera.stills
            else PassStateMachine(camera, self.recorder, config.settings, self._prepare_model, origin)
        )
        self.passes.initialize_pass(config.plot_side)
        self.publish_summaries([])

    def publish_summaries(self, stopped: list[PassSummary]) -> PassSummary | None:
        """Refresh `running_summary`, emit the `stopped` passes and return the last. Call after every pass change."""
        *stopped, self.running_summary = map(self._add_source_fields, [*stopped, self.passes.summary])
        for summary in stopped:
            self._emit_event(summary)
        return stopped[-1] if stopped else None

    def run_periodic_tasks(self) -> None:
        self.passes.save_snapshot_if_due()
        if self.next_detector:
            self.publish_summaries(self.passes.switch_model())

    def process_item(self, item: InferenceResult | Gap) -> None:
        if isinstance(item, Gap):
            self._unusable_reason = None
            self.passes.handle_outage()
            return self._start_outage(CameraGap(item.reason, item.started_at, camera=self._camera.label))
        position = self._config.get_position() if self._config.get_position else None
        if self.recorder:
            self.recorder.position = position
        if self._config.clip_buffer:
            self._config.clip_buffer.add_frame(item.frame)
        if item.unusable_reason:
            self._skip_unusable_frame(item, item.unusable_reason, position)
        else:
            self._unusable_reason = None
            if self.recorder:
                self.recorder.end_outage()
            item = item._replace(detections=self._prepare_detections(item))
            self._emit_result(item, *self.passes.process_frame(item.frame, item.detections), position)

    def close(self, finished: bool, is_file_corrupt: bool) -> None:
        """Stop the current pass, and emit the stream's last summary."""
        if is_file_corrupt:
            self.passes.add_quality_flag("damaged_file")
        self.publish_summaries(self.passes.stop_pass(finished) or [self.passes.summary])
        self._config.planner.close()
        if self.recorder:
            self.recorder.close()

    def _prepare_detections(self, item: InferenceResult) -> Detections:
        """Apply the gripper mask, and measure diameters by depth. A calibrated scale holds at only one distance."""
        frame, detections = item.frame, self._config.planner.remove_masked(item.frame, item.detections)
        if frame.depth is None or not frame.intrinsics:
            return replace(detections, diameters_mm=None) if self._has_depth else detections
        self._has_depth = True
        diameters_mm = measure_diameters_mm(frame.picture, detections, frame.intrinsics, frame.depth, frame.distortion)
        return replace(detections, diameters_mm=diameters_mm)

    def _skip_unusable_frame(self, item: InferenceResult, flaw: str, position: Position | None) -> None:
        """A file emits an empty result. A live camera emits an outage, so that no robot infers a bare bush."""
        assert isinstance(self.passes, PassStateMachine)
        self.passes.skip_unusable_frame(item.frame, flaw)
        previous_flaw, self._unusable_reason = self._unusable_reason, flaw
        if not self._camera.live:
            self._emit_result(item, locate_untracked(item.frame, item.detections), None, position)
        elif flaw != previous_flaw:
            reason = f"{self._camera.name}: {FLAWS[flaw]}"
            self._start_outage(CameraGap(reason, item.frame.captured_at, flaw, self._camera.label))
        else:
            self.publish_summaries([])

    def _start_outage(self, outage: CameraGap) -> None:
        if self.recorder:
            self.recorder.end_outage()
            self.recorder.start_outage(outage.reason, outage.started_at)
        self.publish_summaries([])
        self._emit_event(outage)

    def _emit_result(
        self, item: InferenceResult, tracked: TrackedFrame, record_id: str | None, position: Position | None
    ) -> None:
        tracker = self.passes.tracker if isinstance(self.passes, PassStateMachine) else None
        if tracker and self._inference.skips_frames:
            self._inference.queue_skip_count(tracker.counter.frames_to_skip(self._camera.fps))
        tracker = None if item.unusable_reason else tracker
        cluster_ids = tracker.clusters.update(tracked) if tracker else np.full(len(tracked.berries), NO_CLUSTER)
        ranking = self._config.planner.rank_berries(item.frame, item.detections, tracked, tracker)
        self.publish_summaries([])
        result = FrameResult(
            frame=item.frame,
            detections=item.detections,
            berries=tracked.berries,
            track_ids=None if self._camera.stills and self._camera.live else tracked.track_ids,
            xyz_m=tracked.xyz_m,
            depth_measured=tracked.depth_measured,
            behind=tracked.behind,
            linked=tracked.linked,
            cluster_ids=cluster_ids,
            ranking=ranking,
            so_far=self.running_summary,
            position=position,
            record_id=record_id,
            inference_s=item.inference_s,
            age_s=time.monotonic() - item.frame.captured_monotonic,
        )
        self._emit_event(result)

    def _prepare_model(self) -> float:
        """Switch to `next_detector`, if any, and return the score threshold in use. Called between passes."""
        if self.next_detector:
            self._inference.detector, self.next_detector = self.next_detector, None
        if self.recorder:
            self.recorder.provenance = self._inference.detector.provenance
        return self._inference.detector.min_score

    def _is_file_counted(self, digest: str) -> bool:
        log, model = self._config.log, self._inference.detector.provenance["model"]
        return bool(log and log.reader.has_counted(digest, model))

    def _add_source_fields(self, summary: PassSummary) -> PassSummary:
        return replace(summary, camera=self._camera.label, captured_at=self._captured_at, dated_by=self._dated_by)
