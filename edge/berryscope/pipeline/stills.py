"""Stream processing for still images, which are independent samples rather than a pass."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path

from berryscope.camera import Camera, Frame
from berryscope.count import TrackedFrame
from berryscope.detections import Detections
from berryscope.pipeline.events import PassSummary
from berryscope.pipeline.plot_side import PlotSide
from berryscope.pipeline.quality_flags import get_frame_flags
from berryscope.pipeline.tracking import locate_untracked
from berryscope.reasons import sort_reasons
from berryscope.storage.log import Origin, Recorder
from berryscope.storage.log.file_origins import get_date_warning, read_origin
from berryscope.storage.log.records import add_counts
from berryscope.storage.log.stills import encode_overlay, write_still

_logger = logging.getLogger(__name__)


class StillProcessor:
    """Replaces `PassStateMachine` for an image or a watched directory. `summary` pools the current plot's stills."""

    def __init__(
        self,
        camera: Camera,
        log: Recorder | None,
        prepare_model: Callable[[], float],
        origin: Origin | None,
        default_date: date | None,
        is_counted: Callable[[str], bool],
    ) -> None:
        """`is_counted` returns whether the log has the current model's result for a file digest."""
        self._camera, self._log, self._prepare_model, self._is_counted = camera, log, prepare_model, is_counted
        self._origin, self._default_date = origin, default_date
        self._digests: set[str] = set()
        self.initialize_pass(PlotSide())

    def initialize_pass(self, plot_side: PlotSide) -> None:
        self._plot_side = plot_side
        self.summary = PassSummary(None, plot_side.plot, plot_side.side, add_counts([]), 0, finished=True)

    def start_pass(self, plot_side: PlotSide) -> list[PassSummary]:
        ended = self.summary
        self.initialize_pass(plot_side)
        return [ended] if ended.frames else []

    def stop_pass(self, finished: bool, void: bool = False) -> list[PassSummary]:
        return self.start_pass(PlotSide())

    def switch_model(self) -> list[PassSummary]:
        self._prepare_model()
        self._digests.clear()  # the new model's result for a file replaces the old one's
        return []

    def process_frame(self, frame: Frame, detections: Detections) -> tuple[TrackedFrame, str | None]:
        """Return the frame's detections and still id. A duplicate of a counted file is neither logged nor summed."""
        tracked = locate_untracked(frame, detections)
        origin = self._origin or self._read_origin(frame.path)
        digest = origin.digests[0] if origin and origin.digests else None
        if digest and self._camera.live and (digest in self._digests or self._is_counted(digest)):
            _logger.info("%s: was counted before, so it is skipped", frame.path)
            return tracked, None
        if digest:
            self._digests.add(digest)
        self.summary = replace(
            self.summary,
            counts=add_counts([self.summary.counts, detections.counts]),
            frames=self.summary.frames + 1,
            partial=sort_reasons([*self.summary.partial, *get_frame_flags(frame, detections)]),
        )
        if not self._log:
            return tracked, None
        return tracked, write_still(
            self._log,
            detections.to_json(),
            frame.flaws,
            encode_overlay(frame.picture, detections),
            plot=self._plot_side.plot,
            side=self._plot_side.side,
            cultivar=self._plot_side.cultivar,
            source=str(frame.path or self._camera.name),
            fingerprint=frame.fingerprint,
            origin=origin,
        )

    def _read_origin(self, file: Path | None) -> Origin | None:
        if not file:
            return None
        try:
            origin = read_origin([file], self._default_date)
        except OSError:  # another program has moved the file since it was read
            return None
        if self._log and (warning := get_date_warning(file, origin, self._default_date)):
            _logger.warning("%s", warning)
        return origin

    def can_undo_to(self, plot_side: PlotSide) -> bool:
        return False

    def handle_outage(self) -> None:
        """No-op: an unreadable file does not affect the others."""

    def add_quality_flag(self, reason: str) -> None:
        """No-op: each still has its own quality flags."""

    def save_snapshot_if_due(self) -> None:
        """No-op: each still is logged immediately."""
