"""The state machine that owns a pass: start, plot change, undo, outage, restart, discard and end.

Berries are always tracked, by one tracker at a time, and counted only while a pass is current.

| State        | Event                                                   | Next state                                  |
|--------------|---------------------------------------------------------|---------------------------------------------|
| Steady       | A pass starts, and no named plot is current             | Steady, in a new pass on a new map          |
| Any          | The plot or side changes from a named plot              | Provisional, in a new pass                  |
| Provisional  | A plot that was just left is named again (undo)         | Steady, in its pass. Later ones are voided  |
| Provisional  | `slip_seconds` have elapsed, and the camera has moved   | Steady                                      |
| Resuming     | The first frame arrives                                 | Steady. Flagged if not on the snapshot      |
| Relocalizing | A frame is on the interrupted pass's snapshot           | Resuming, in that pass                      |
| Relocalizing | Another plot is named, a berry is logged, or it expires | Steady                                      |
| Any          | The pass is suspended                                   | Suspended, with no current pass             |
| Suspended    | Resuming is requested, and a frame is on the snapshot   | Resuming, in that pass                      |
| Suspended    | A pass starts, or `resume_minutes` have elapsed         | Steady                                      |
| Any          | The pass is ended or discarded                          | Steady, with no current pass                |

After a restart in mid-pass a stream begins in Resuming, or in Relocalizing if the clock can't be trusted. A handheld
rig begins in Suspended.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from berryscope.camera import Camera, Frame
from berryscope.count import FrameFeatures, PassCounter, TrackedFrame, matches_snapshot
from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.pipeline.events import PassSummary
from berryscope.pipeline.pass_accumulator import PassAccumulator
from berryscope.pipeline.pass_writer import PassWriter
from berryscope.pipeline.plot_side import PlotSide
from berryscope.pipeline.settings import PassSettings
from berryscope.pipeline.tracking import Tracker
from berryscope.reasons import sort_reasons
from berryscope.storage.log import OpenPass, Origin, Recorder
from berryscope.storage.log.records import add_counts

_RELOCALIZATION_TIMEOUT_S = 300.0
_MAX_REPLAY_FRAMES = 1000  # bounds the memory of a ReplayBuffer, and the duration of an undo
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplayBuffer:
    """What is needed to undo a change to a new map, on which the berries in view were counted again."""

    tracker: Tracker  # the previous pass's, suspended
    segment: PassAccumulator
    frames: list[FrameFeatures] = field(default_factory=list)  # all since the change, also those of later passes

    def replay_frames(self, voided: list[PassAccumulator]) -> PassAccumulator:
        """Count the frames of the `voided` passes on the previous map, and return them as a segment."""
        counter = self.tracker.counter
        for features in self.frames:
            counter.track_frame(features)
        counter.finish()
        self.segment.update_totals(counter)
        self.segment.frame_count += sum(ended.frame_count for ended in voided)
        self.segment.flags.permanent.update(*(ended.flags.permanent - {"lost_tracking"} for ended in voided))
        if counter.lost_tracking:
            self.segment.flags.permanent.add("lost_tracking")
        return self.segment


class PlotChange(NamedTuple):
    previous: PassAccumulator
    replay: ReplayBuffer | None
    """None along the row, where the next pass continues on the same map."""


class Steady(NamedTuple):
    """No decision is pending."""


class Provisional(NamedTuple):
    """The current pass directly followed another, so recently that the operator may still undo the change."""

    changes: list[PlotChange]  # oldest first, and never empty


class Resuming(NamedTuple):
    """A pass continues after a restart, and its first frame has not arrived yet."""

    snapshot: bytes


class Relocalizing(NamedTuple):
    """A pass was interrupted, but the clock can't tell a minute ago from a night ago. A new one may be current."""

    interrupted: OpenPass
    deadline: float


class Suspended(NamedTuple):
    """A pass was interrupted, and nothing is counted until the operator resumes it or starts another."""

    interrupted: OpenPass
    deadline: float
    is_resume_requested: bool = False


class PassStateMachine:
    """Not thread-safe. Methods that stop passes return their summaries."""

    def __init__(
        self,
        camera: Camera,
        recorder: Recorder | None,
        settings: PassSettings,
        prepare_model: Callable[[], float],
        origin: Origin | None = None,
    ) -> None:
        """`prepare_model` is called between passes, where the model may change, and returns its score threshold."""
        self._camera, self._settings, self._prepare_model, self._origin = camera, settings, prepare_model, origin
        self._writer = PassWriter(recorder, settings, camera.live) if recorder else None
        self._state: Steady | Provisional | Resuming | Relocalizing | Suspended = Steady()
        self._current: PassAccumulator | None = None
        self._is_camera_down = self._is_starting_up = False
        self.tracker = self._create_tracker()

    @property
    def summary(self) -> PassSummary:
        return self._current.summary if self._current else PassSummary(None, None, None, add_counts([]), 0)

    @property
    def suspended(self) -> Suspended | None:
        """Any thread may read it."""
        return state if isinstance(state := self._state, Suspended) else None

    def initialize_pass(self, plot_side: PlotSide) -> None:
        """Resume the pass that a crash or a restart interrupted, or else start one if the settings say so."""
        interrupted = self._find_interrupted_pass(plot_side)
        if interrupted and self._settings.handheld:
            self._enter_suspended(interrupted)
        elif interrupted and self._writer and self._writer.recorder.is_age_known(interrupted):
            self._resume_pass(interrupted)
        else:
            if interrupted and interrupted.state:
                self._state = Relocalizing(interrupted, time.monotonic() + _RELOCALIZATION_TIMEOUT_S)
            if plot_side.plot or self._settings.start != "manual" or not self._camera.live:
                self.start_pass(plot_side)
        self._is_starting_up = True

    def start_pass(self, plot_side: PlotSide) -> list[PassSummary]:
        """Make `plot_side` current. Does nothing if it already is."""
        current = self._current
        if current and current.plot_side == plot_side:
            return []
        self._stop_waiting_for_frame()
        if self.can_undo_to(plot_side):
            return self._undo_plot_changes(plot_side)
        if current and current.plot_side.plot:
            return self._change_plot(current, plot_side)
        stopped = self._close_pass(finished=True)
        self.tracker = self._create_tracker()
        self._open_pass(plot_side)
        if not (isinstance(self._state, Relocalizing) and _can_resume(plot_side, self._state.interrupted)):
            self._state = Steady()
        return stopped

    def stop_pass(self, finished: bool, void: bool = False) -> list[PassSummary]:
        """Stop the current pass. Unless `finished`, it stays open in the log for the next start to resume."""
        if finished:
            self._stop_waiting_for_frame()
        if stopped := self._close_pass(finished, void or (finished and self._is_plot_skipped())):
            self.tracker = self._create_tracker()
        self._state = Steady()
        return stopped

    def suspend_pass(self, void: bool) -> list[PassSummary]:
        """Stop counting, and keep the current pass open in the log for `request_resume`."""
        record, stopped = self._current and self._current.record, self.stop_pass(finished=False, void=void)
        if record and self._writer:
            self._writer.recorder.release_pass()
            self._enter_suspended(record)
        return stopped

    def request_resume(self, is_requested: bool) -> None:
        """Start or stop comparing frames with the suspended pass's snapshot."""
        if state := self.suspended:
            self._state = state._replace(is_resume_requested=is_requested)

    def switch_model(self) -> list[PassSummary]:
        """Apply a pending model, unless a named plot is current. An unnamed pass restarts, as it may never end."""
        current = self._current
        if (current and current.plot_side.plot) or isinstance(self._state, Resuming | Relocalizing):
            return []
        stopped = self._close_pass(finished=True)
        self.tracker.counter.start_next_pass(self._prepare_model())
        if current:
            self._open_pass(current.plot_side)
        self._state = self.suspended or Steady()
        return stopped

    def can_undo_to(self, plot_side: PlotSide) -> bool:
        return any(change.previous.plot_side == plot_side for change in self._changes)

    def process_frame(self, frame: Frame, detections: Detections) -> tuple[TrackedFrame, str | None]:
        """Track and count `detections`. Returns the result, and the id of the frame's record if it was logged."""
        self._is_camera_down = self._is_starting_up = False
        if isinstance(self._state, Relocalizing):
            self._relocalize_camera(self._state, frame, detections)
        elif isinstance(self._state, Suspended):
            self._resume_if_requested(self._state, frame, detections)
        if isinstance(self._state, Resuming) and _is_on_snapshot(self._state.snapshot, frame, detections):
            self._state = Steady()
        self._stop_waiting_for_frame()

        features = FrameFeatures.from_image(
            frame.picture, detections, frame.number, frame.intrinsics, frame.depth, frame.distortion
        )
        counter, record_id = self.tracker.counter, None
        tracked = counter.track_frame(features)
        if self._current:
            self._current.add_frame(frame, detections, counter)
            if self._writer:
                record_id = self._writer.write_frame(self._current, frame, features, tracked, counter.threshold)
        if self._changes:
            for replay in filter(None, (change.replay for change in self._changes)):
                features = features.to_compact()
                replay.frames.append(features)
            self._expire_plot_changes()
        return tracked, record_id

    def skip_unusable_frame(self, frame: Frame, reason: str) -> None:
        self._is_camera_down = self._is_starting_up = False
        if self._current:
            self._current.add_unusable_frame(frame, reason)
            if self._writer:
                self._writer.write_flags(self._current)

    def handle_outage(self) -> None:
        """Flag the current pass, and those that start before the next frame, with "gap".

        A network camera boots more slowly than the device, so a stream's initial pass is exempt until its first frame.
        """
        self._is_camera_down = True
        if not self._is_starting_up:
            self.add_quality_flag("gap")

    def add_quality_flag(self, reason: str) -> None:
        if self._current:
            self._current.flags.permanent.add(reason)
            if self._writer:
                self._writer.write_flags(self._current)

    def save_snapshot_if_due(self) -> None:
        if self._current and self._writer:
            self._writer.save_snapshot_if_due(self.tracker.counter)

    def _create_tracker(self) -> Tracker:
        return Tracker(PassCounter(self._prepare_model()))

    def _stop_waiting_for_frame(self) -> None:
        """Flag a pass whose camera is down, or may have moved during a restart, with "gap"."""
        self._is_starting_up = False
        if self._is_camera_down or isinstance(self._state, Resuming):
            self.add_quality_flag("gap")
        if isinstance(self._state, Resuming):
            self._state = Steady()

    def _open_pass(self, plot_side: PlotSide) -> PassAccumulator:
        record = None
        if self._writer:
            plot, side, cultivar = plot_side.plot, plot_side.side, plot_side.cultivar
            record = self._writer.recorder.start_pass(plot, side, self._camera.name, cultivar, self._origin)
            self._writer.save_snapshot(self.tracker.counter)
        self._current = opened = PassAccumulator(plot_side, record)
        if self._is_camera_down and not self._is_starting_up:
            self.add_quality_flag("gap")
        return opened

    def _close_pass(self, finished: bool, void: bool = False) -> list[PassSummary]:
        """Count the berries still in view, and leave no pass current. Returns its summary, if there was one."""
        closed, self._current = self._current, None
        if not closed:
            return []
        counted = self.tracker.counter.finish()
        closed.update_totals(self.tracker.counter)
        void |= finished and not (closed.frame_count or closed.has_earlier_frames)
        flags = closed.flags.active if finished else closed.flags.active | {"cut_short"}
        if finished and not void and self._is_single_view(closed):
            flags.add("stationary" if self._settings.handheld else "cut_short")
        reasons = sort_reasons(flags)
        if writer := self._writer:
            writer.write_berries(counted)
            if void:
                writer.sampler.discard_candidates()
            writer.sampler.save_candidates()
            if finished:
                writer.write_end(closed, void, reasons)
            else:
                writer.save_snapshot(self.tracker.counter)
        return [replace(closed.summary, finished=finished, void=void, partial=reasons)]

    def _is_single_view(self, accumulator: PassAccumulator) -> bool:
        return self._camera.live and accumulator.is_single_view(bool(self._settings.handheld))

    # Plot changes and their undo

    @property
    def _changes(self) -> list[PlotChange]:
        return self._state.changes if isinstance(self._state, Provisional) else []

    def _change_plot(self, previous: PassAccumulator, plot_side: PlotSide) -> list[PassSummary]:
        """End `previous` and start `plot_side`. A pass that was only skipped is voided, and its berries move on."""
        is_same_side = plot_side.side_key == previous.plot_side.side_key
        is_along_row = is_same_side and plot_side.plot_key not in previous.preceding_plots
        is_wrong_start = is_along_row and self._is_single_view(previous) and not previous.preceding_plots
        is_skipped = self._is_plot_skipped() or is_wrong_start
        stopped = self._close_pass(finished=True, void=is_skipped)

        # On the same map, the berries in view at the boundary stay counted for the previous plot.
        self.tracker.counter.start_next_pass(self._prepare_model(), previous.totals.berry_count if is_skipped else 0)
        replay = None
        if is_along_row:
            counted_plots = set() if is_skipped else {previous.plot_side.plot_key}
            self._open_pass(plot_side).preceding_plots = previous.preceding_plots | counted_plots
            if is_skipped:
                self._merge_segment(previous)
        else:
            replay = ReplayBuffer(self.tracker, PassAccumulator(plot_side))
            if is_skipped:
                replay.segment.merge_segment(previous)
            self.tracker = self._create_tracker()
            self._open_pass(plot_side)

        changes = [*self._changes, PlotChange(previous, replay)]
        if is_skipped:  # it can't be returned to, so the change that led to it, if any, now leads here
            changes[-2:] = [change._replace(replay=change.replay or replay) for change in self._changes[-1:]]
        self._state = Provisional(changes) if changes else Steady()
        return stopped

    def _is_plot_skipped(self) -> bool:
        """Whether the current plot was only named on the way to another. Its count would read as an empty plot."""
        return bool(self._changes and self._current and self._current.preceding_plots and self._current.is_stationary)

    def _undo_plot_changes(self, plot_side: PlotSide) -> list[PassSummary]:
        """Reopen the pass of `plot_side`. Later passes are voided in the log, and their berries merged into it."""
        assert self._current
        index = [change.previous.plot_side for change in self._changes].index(plot_side)
        kept, undone = self._changes[:index], self._changes[index:]
        restored, *voided = *(change.previous for change in undone), self._current
        stopped = [replace(ended.summary, finished=True, void=True) for ended in voided[:-1]]
        for ended in voided[:-1]:
            if self._writer and ended.record:
                self._writer.recorder.void_pass(ended.record)
        stopped += self._close_pass(finished=True, void=True)

        self._current = restored
        if self._writer and restored.record:
            self._writer.recorder.continue_pass(restored.record)
        for position, change in enumerate(undone):
            if change.replay:
                self._merge_segment(change.replay.replay_frames(voided[position:]))
                self.tracker = change.replay.tracker
                break
            self._merge_segment(voided[position])
        self.tracker.counter.start_next_pass(self._prepare_model(), restored.totals.berry_count)
        if self._writer:
            self._writer.save_snapshot(self.tracker.counter)
        self._state = Provisional(kept) if kept else Steady()
        return stopped

    def _merge_segment(self, segment: PassAccumulator) -> None:
        assert self._current
        self._current.merge_segment(segment)
        if self._writer:
            self._writer.write_segment(self._current, segment)

    def _expire_plot_changes(self) -> None:
        assert self._current
        changes, remaining_s = self._changes, self._settings.slip_seconds - self._current.duration_s
        min_count = int(self._is_plot_skipped())  # the last change doesn't expire while the camera is stationary
        while len(changes) > min_count and sum(change.previous.duration_s for change in changes[1:]) >= remaining_s:
            changes = changes[1:]
        while any(change.replay and len(change.replay.frames) >= _MAX_REPLAY_FRAMES for change in changes):
            changes = changes[1:]
        self._state = Provisional(changes) if changes else Steady()

    # Restarts

    def _find_interrupted_pass(self, plot_side: PlotSide) -> OpenPass | None:
        """Return the pass to resume, if any. A file restarts from its first frame, so only a live camera has one."""
        if not (self._writer and self._camera.live):
            return None
        interrupted = self._writer.recorder.find_unfinished_pass(self._camera.name)
        if not interrupted or not _can_resume(plot_side, interrupted):
            return None
        # A negative age is accepted: a Raspberry Pi's clock jumps backward at every boot.
        age = max(datetime.now(timezone.utc) - interrupted.updated, timedelta())
        return interrupted if age < timedelta(minutes=self._settings.resume_minutes) else None

    def _enter_suspended(self, interrupted: OpenPass) -> None:
        self._state = Suspended(interrupted, time.monotonic() + 60 * self._settings.resume_minutes)

    def _resume_if_requested(self, state: Suspended, frame: Frame, detections: Detections) -> None:
        snapshot = state.interrupted.state if state.interrupted.observed else None
        if time.monotonic() > state.deadline:
            self._state = Steady()
        elif state.is_resume_requested and (not snapshot or _is_on_snapshot(snapshot, frame, detections)):
            self._resume_pass(state.interrupted)

    def _relocalize_camera(self, state: Relocalizing, frame: Frame, detections: Detections) -> None:
        """Switch to the interrupted pass if `frame` is on its snapshot, and void the one started in its place."""
        assert self._writer
        record = self._current.record if self._current else None
        if (record and any(record.counts.values())) or time.monotonic() > state.deadline:
            self._state = Steady()
        elif state.interrupted.state and _is_on_snapshot(state.interrupted.state, frame, detections):
            self._writer.sampler.discard_candidates()
            self._writer.recorder.end_pass(is_void=True)
            self._resume_pass(state.interrupted)

    def _resume_pass(self, record: OpenPass) -> None:
        assert self._writer
        threshold, snapshot, berry_count = self._prepare_model(), record.state, sum(record.counts.values())
        try:
            counter = PassCounter(threshold, resume=snapshot, logged=berry_count, same_pass=True)
        except BerryscopeError as error:
            _logger.warning("%s", error)
            counter, snapshot = PassCounter(threshold, logged=berry_count), None
        self._writer.recorder.continue_pass(record)
        self.tracker, self._current = Tracker(counter), PassAccumulator.from_record(record, counter)
        if record.observed and not snapshot:  # the berries in view may be counted twice
            self.add_quality_flag("lost_tracking")
        self._state = Resuming(snapshot) if record.observed and snapshot else Steady()
        _logger.info("Continuing the pass of %s, with %d berries so far", record.plot or self._camera.name, berry_count)


def _is_on_snapshot(snapshot: bytes, frame: Frame, detections: Detections) -> bool:
    return matches_snapshot(snapshot, frame.picture, detections, frame.intrinsics, frame.distortion)


def _can_resume(plot_side: PlotSide, interrupted: OpenPass) -> bool:
    return plot_side in (PlotSide(), PlotSide.from_names(interrupted.plot, interrupted.side))
