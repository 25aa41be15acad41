"""The running totals of one pass. No I/O and no tracking: `PassStateMachine` feeds it."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field

from berryscope.camera import Frame
from berryscope.count import PassCounter
from berryscope.detections import Detections
from berryscope.pipeline.events import PassSummary
from berryscope.pipeline.plot_side import PlotSide
from berryscope.pipeline.quality_flags import QualityFlags
from berryscope.reasons import sort_reasons
from berryscope.storage.log import OpenPass
from berryscope.storage.log.records import add_counts

MIN_DISPLACEMENT = 0.25  # in image widths: below it the camera counts as stationary
_MIN_DURATION_S = 2.0
_MIN_DISTANCE_M = 0.1  # replaces MIN_DISPLACEMENT before a restart, as the log stores only the distance


@dataclass(frozen=True)
class PassTotals:
    """The quantities that add up over the segments of a pass."""

    counts: dict[str, int] = field(default_factory=lambda: add_counts([]))
    distance_m: float = 0.0
    displacement: float = 0.0
    """The camera's maximum displacement, in image widths."""

    @property
    def berry_count(self) -> int:
        return sum(self.counts.values())

    def __add__(self, other: PassTotals) -> PassTotals:
        counts = add_counts([self.counts, other.counts])
        return PassTotals(counts, self.distance_m + other.distance_m, self.displacement + other.displacement)


class PassAccumulator:
    """A pass's totals are those of its earlier segments (before a restart, or merged in) plus the counter's."""

    def __init__(self, plot_side: PlotSide, record: OpenPass | None = None) -> None:
        self.plot_side, self.record = plot_side, record
        self.id = record.id if record else secrets.token_hex(8)
        self.totals = self._earlier_totals = PassTotals()
        self.flags = QualityFlags()
        self.frame_count = self._detection_count = 0
        self.duration_s = 0.0
        self.preceding_plots: set[str | None] = set()
        """Keys of the plots whose berries are already marked as counted on this pass's map."""
        self.has_earlier_frames = False  # from before a restart
        self._first_frame_s: float | None = None

    @classmethod
    def from_record(cls, record: OpenPass, counter: PassCounter) -> PassAccumulator:
        """Restore an interrupted pass. `counter` was resumed from its snapshot, and holds most of its length."""
        restored = cls(PlotSide.from_names(record.plot, record.side), record)
        restored.flags.permanent.update(record.reasons)
        if record.observed:
            unsaved_m = max(0.0, (record.metres or 0) - counter.metres)
            displacement = MIN_DISPLACEMENT if (record.metres or 0) >= _MIN_DISTANCE_M else 0.0
            restored._earlier_totals = PassTotals(dict(record.counts), unsaved_m, displacement)
            restored.has_earlier_frames = True
        restored.totals = restored._earlier_totals + PassTotals(distance_m=counter.metres)
        return restored

    @property
    def summary(self) -> PassSummary:
        plot, side, reasons = self.plot_side.plot, self.plot_side.side, sort_reasons(self.flags.active)
        counts, distance_m = self.totals.counts, self.totals.distance_m
        return PassSummary(self.id, plot, side, counts, self.frame_count, partial=reasons, metres=distance_m)

    @property
    def is_stationary(self) -> bool:
        """Whether the camera has shown little beyond the view in which the pass began."""
        return self.totals.displacement < MIN_DISPLACEMENT and self.totals.berry_count <= self._detection_count / 2

    def is_single_view(self, is_handheld: bool) -> bool:
        """Whether the pass has covered one view, not a plot. A mounted camera may be stationary, but not briefly."""
        is_brief = not self.has_earlier_frames and self.duration_s < _MIN_DURATION_S
        return (is_brief or is_handheld) and self.totals.displacement < MIN_DISPLACEMENT

    def add_frame(self, frame: Frame, detections: Detections, counter: PassCounter) -> None:
        """Account for a frame that `counter` has just tracked."""
        self._update_duration(frame)
        self.frame_count, self._detection_count = self.frame_count + 1, len(detections)
        self.flags.add_frame(frame, detections, counter.measured_step < MIN_DISPLACEMENT)
        if counter.lost_tracking:
            self.flags.permanent.add("lost_tracking")
        self.update_totals(counter)

    def add_unusable_frame(self, frame: Frame, reason: str) -> None:
        self._update_duration(frame)
        self.flags.add_unusable_frame(frame, reason)

    def update_totals(self, counter: PassCounter) -> None:
        self.totals = self._earlier_totals + PassTotals(counter.counts, counter.metres, counter.max_displacement)

    def merge_segment(self, segment: PassAccumulator) -> None:
        """Add a stopped `segment` that belongs to this pass. The counter must start from zero for the next frame."""
        self.totals = self._earlier_totals = self.totals + segment.totals
        self.frame_count += segment.frame_count
        self.flags.permanent |= segment.flags.permanent

    def _update_duration(self, frame: Frame) -> None:
        if self._first_frame_s is None:
            self._first_frame_s = frame.seconds
        self.duration_s = frame.seconds - self._first_frame_s
