"""Mirrors the current pass into the field log: records, sample images and the counter's snapshot."""

import time
from collections.abc import Iterable

from berryscope.camera import Frame
from berryscope.count import CountedBerries, FrameFeatures, PassCounter, TrackedFrame
from berryscope.count.signature import SignatureBuilder
from berryscope.pipeline.pass_accumulator import MIN_DISPLACEMENT, PassAccumulator
from berryscope.pipeline.samples import FrameSampler
from berryscope.pipeline.settings import PassSettings
from berryscope.storage.log import Recorder

_SNAPSHOT_INTERVAL_S, _SNAPSHOT_INTERVAL_FRAMES = 1.0, 15


class PassWriter:
    def __init__(self, recorder: Recorder, settings: PassSettings, is_resumable: bool) -> None:
        """Snapshots are saved only if `is_resumable`: a file restarts from its first frame."""
        self.recorder, self.sampler, self._is_resumable = recorder, FrameSampler(recorder, settings), is_resumable
        self._snapshot_time, self._snapshot_displacement = time.monotonic(), 0.0
        self._unsaved_frame_count, self._has_unsaved_berries = 0, False
        self._signature: SignatureBuilder | None = None

    def write_frame(
        self, current: PassAccumulator, frame: Frame, features: FrameFeatures, tracked: TrackedFrame, threshold: float
    ) -> str | None:
        """Log a tracked frame of `current`, and return its record's id. `threshold` is the detector's."""
        detections = features.detections
        if current.frame_count == 1 and not current.has_earlier_frames:
            self._signature = SignatureBuilder()
        if self._signature:
            self._signature.add_frame(features.measurements, tracked.track_ids)
        self._unsaved_frame_count += 1
        self.write_flags(current)
        self.write_berries(tracked.counted)
        self.recorder.set_distance(current.totals.distance_m)
        self.sampler.add_frame(frame, detections, tracked.berries, threshold)
        return self.recorder.append_frame(
            tracked.berries.counts, frame.number, frame.flaws, frame.dropped, detections.capped, frame.captured_at
        )

    def write_flags(self, current: PassAccumulator) -> None:
        """Log the permanent flags immediately, so that they survive a crash."""
        self.recorder.add_incomplete_reasons(*current.flags.permanent)

    def write_berries(self, counted: CountedBerries) -> None:
        if len(counted):
            self.recorder.append_berries(counted.counts, counted.diameters_mm)
            self._has_unsaved_berries = True
            if self._signature:
                self._signature.add_berries(counted)

    def write_end(self, closed: PassAccumulator, is_void: bool, reasons: Iterable[str]) -> None:
        """A pass that spans a restart or an undone plot change has no signature, as no one map holds all of it."""
        signature, self._signature = self._signature, None
        if signature and not is_void and signature.frame_count == closed.frame_count and not closed.has_earlier_frames:
            duration_s = round(max(closed.duration_s, 0), 3)
            self.recorder.end_pass(partial=reasons, duration=duration_s, signature=signature.to_text())
        else:
            self.recorder.end_pass(is_void, reasons)

    def write_segment(self, current: PassAccumulator, segment: PassAccumulator) -> None:
        """Log the berries of a `segment` that was merged into `current`."""
        self.write_flags(current)
        self.recorder.append_berries(segment.totals.counts)
        self.recorder.set_distance(current.totals.distance_m)

    def save_snapshot_if_due(self, counter: PassCounter) -> None:
        age_s = time.monotonic() - self._snapshot_time
        is_stale = age_s > _SNAPSHOT_INTERVAL_S or self._unsaved_frame_count >= _SNAPSHOT_INTERVAL_FRAMES
        has_moved = counter.max_displacement - self._snapshot_displacement > MIN_DISPLACEMENT
        if is_stale and (self._has_unsaved_berries or has_moved):
            self.save_snapshot(counter)

    def save_snapshot(self, counter: PassCounter) -> None:
        """With the snapshot, a restart relocalizes the camera and knows which berries are already logged."""
        if self._is_resumable:
            self.recorder.save_pass_state(counter.snapshot())
        self._snapshot_time, self._snapshot_displacement = time.monotonic(), counter.max_displacement
        self._unsaved_frame_count, self._has_unsaved_berries = 0, False
