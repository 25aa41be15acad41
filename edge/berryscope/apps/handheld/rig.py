"""The controller behind the page's actions."""

from __future__ import annotations

import threading
from contextlib import suppress
from datetime import date
from typing import TYPE_CHECKING, Any, Literal

from berryscope.apps.handheld.corrections import ConflictAction, invert_changes, plan_corrections
from berryscope.apps.handheld.plots import PlotSelector
from berryscope.apps.handheld.quality_flags import describe_quality_flags
from berryscope.apps.handheld.results import Json, ResultsView
from berryscope.apps.handheld.settings import PageSection
from berryscope.apps.handheld.shutter import Shutter, flush_or_raise
from berryscope.apps.handheld.viewfinder import Viewfinder
from berryscope.errors import BerryscopeError
from berryscope.pipeline import CameraGap, Event, FrameResult, PassSummary, Stream
from berryscope.storage.log import FieldLog
from berryscope.tables.names import normalize_name
from berryscope.tables.spreadsheets import FILE_TOO_LARGE_MESSAGE, MAX_FILE_BYTES

if TYPE_CHECKING:
    from berryscope.phenotype import Phenotyper

_PER_FRAME_HEALTH_PARTS = ("pictures", "tracking", "size")
"""Health problems that the page omits, because it already shows them as per-frame quality flags."""


class RigController:
    """Owns all page state, so that a phone can reload, sleep or be replaced at any time."""

    def __init__(self, page: PageSection, stream: Stream, log: FieldLog, phenotyper: Phenotyper | None) -> None:
        self._stream, self._log, self._plots = stream, log, PlotSelector(page, log.directory)
        self.viewfinder, self.results = Viewfinder(), ResultsView(log, self._plots, page.one_side)
        self._one_side = page.one_side
        self.shutter = Shutter(self.viewfinder, stream, log, phenotyper)
        self._last_still: Json | None = None
        self._problems: list[Json] = []
        self._action_lock = threading.Lock()
        if plot := self.plot:
            self._switch_plot(plot)

    @property
    def phenotyper(self) -> Phenotyper | None:
        return self.shutter.phenotyper

    @phenotyper.setter
    def phenotyper(self, phenotyper: Phenotyper | None) -> None:
        with self._action_lock:  # so that the caller may close the old one
            self.shutter.phenotyper = phenotyper

    @property
    def plot(self) -> str | None:
        """The current plot. A pass started from the CLI, over MQTT or before a restart takes precedence."""
        plot = self._stream.running_summary.plot or self._plots.current
        return plot and self._plots.get_canonical_name(plot)

    def handle_event(self, event: Event) -> None:
        if isinstance(event, FrameResult | CameraGap):
            self.viewfinder.handle_event(event)

    def handle_health(self, report: Json) -> None:
        self._problems = [problem for problem in report["problems"] if problem["part"] not in _PER_FRAME_HEALTH_PARTS]

    def get_state(self, request: str | None = None) -> Json:
        capture = request and self.shutter.get_request_status(request)  # first, so that the totals include its still
        plot, latest = self.plot, self.viewfinder.latest_result
        summary, camera = self._stream.running_summary, self._stream.camera
        snapshot, still = self.results.get_snapshot(), self._last_still
        neighbors = plot and {"previous": self._plots.get_neighbor(plot, -1), "next": self._plots.get_neighbor(plot, 1)}
        return {
            "revision": snapshot.revision,
            "plot": snapshot.describe_plot(plot) | neighbors if plot and neighbors else None,
            "live": latest and {"counts": latest.berries.counts, "doubts": describe_quality_flags(latest.spoiled)},
            "walk": _describe_pass(summary) if summary.id else None,
            "interrupted": self._describe_interrupted_pass(plot),
            "still": still if still and still["plot"] == plot else None,
            "capture": capture,
            "progress": snapshot.progress,
            "one_side": self._one_side,
            "has_shutter": not camera.stills,
            "simulated": camera.name.lower().startswith("simulator"),
            "problems": self._problems,
            "list_limit": {"max_bytes": MAX_FILE_BYTES, "too_large": FILE_TOO_LARGE_MESSAGE},
        }

    def get_overlay(self, item_id: str) -> bytes | None:
        return self.shutter.last_overlay.get(item_id) or self._log.reader.read_overlay(item_id)

    def import_list(self, content: bytes, name: str) -> None:
        with self._action_lock:
            if self._stream.running_summary.id:
                raise BerryscopeError("End the walk before you import a plot list.")
            self._plots.import_list(content, name)
            if self._plots.current:
                self._switch_plot(self._plots.current)

    def start_round(self, since: date) -> None:
        with self._action_lock:
            self._plots.save_choices(round_start=since, round_chosen_on=date.today())

    def select_plot(self, plot: str, pass_action: Literal["end", "carry_on"] | None = None) -> Json:
        """Switch to `plot`. During a pass this may only return a "question"; call again with `pass_action` set."""
        with self._action_lock:
            plot, pass_id = self._plots.get_canonical_name(plot), self._stream.running_summary.id
            if pass_id and pass_action is None and (question := self._get_confirmation(plot)):
                return {"question": question}
            ended = self._stream.end_pass() if pass_id and pass_action == "end" else None
            self._last_still = None
            self._stream.request_resume(False)
            self._switch_plot(plot)
            if ended or not pass_id or self._stream.running_summary.id == pass_id:
                return self._describe_ended_pass(ended)
            previous_pass = self._read_saved_pass(pass_id)
            return {"ended": previous_pass} if previous_pass and not previous_pass["is_void"] else {}

    def start_or_end_pass(self, side: str | None, discard: bool = False) -> Json:
        """Start a pass of `side` on the current plot. If `side` is None, end or `discard` the current pass."""
        with self._action_lock:
            plot, self._last_still = self.plot, None
            if side is None:
                if plot:  # the pass may have been started externally, on another plot
                    self._plots.select_plot(plot)
                return self._discard_pass() if discard else self._describe_ended_pass(self._stream.end_pass())
            if plot is None:
                raise BerryscopeError("Choose a plot first.")
            # A pass without a side is the plot's complete count, so no side is flagged as missing.
            self._stream.start_pass(plot, None if self._one_side else side, self._plots.get_entry(plot).cultivar)
            return {}

    def request_resume(self, is_requested: bool) -> None:
        with self._action_lock:
            if is_requested and not self._describe_interrupted_pass(self.plot):
                raise BerryscopeError("This walk can no longer be resumed. Walk the plot again.")
            self._stream.request_resume(is_requested)

    def capture_still(self, plot: str, replaces: str | None, request: str | None) -> None:
        """Save one still per `request` key. `plot` and `replaces` are validated, as the client may be out of date."""
        self.shutter.pending_requests.add(request or "")
        try:
            with self._action_lock:
                if not (still_id := request and self._log.find_still_by_request(request)):
                    self._check_capture(plot, replaces)
                    still_id = self.shutter.capture_still(
                        self._plots.get_canonical_name(plot), self._plots.get_entry(plot).cultivar, replaces, request
                    )
                flush_or_raise(self._log, "still")
                self._last_still = self.results.get_item(still_id)
        finally:
            self.shutter.pending_requests.discard(request or "")

    def correct_item(self, item_id: str, changes: Json, conflict_action: ConflictAction | None) -> Json:
        """Void, restore or move `item_id`. Returns the corrections that "undo" that, or unresolved "conflicts"."""
        if "plot" in changes:
            changes["plot"] = self._plots.get_canonical_name(changes["plot"])
        with self._action_lock:
            correction = self.results.find_observation(item_id), changes
            corrections, conflicts = plan_corrections(correction, self._log.reader.list_observations(), conflict_action)
            if conflicts:
                return {"conflicts": self.results.describe_items(conflicts)}
            self._stream.request_resume(False)
            for observation, fields in corrections:
                cultivar = self._plots.get_entry(fields["plot"]).cultivar if fields.get("plot") else None
                self._log.append_correction(observation.id, **fields, cultivar=cultivar)
            if self._last_still and self._last_still["id"] == item_id:
                self._last_still = None
            flush_or_raise(self._log, "change")
            return {"undo": [{"id": item[0].id, **invert_changes(item)} for item in corrections]}

    def _discard_pass(self) -> Json:
        """Suspend the current pass and void it by a correction, so that an undo can resume it."""
        summary = self._stream.running_summary
        if not (summary.id and any(summary.counts.values())):
            return self._describe_ended_pass(self._stream.discard_pass())
        self._stream.suspend_pass(void=True)
        self._log.append_correction(summary.id, void=True)
        flush_or_raise(self._log, "change")
        return {"undo": [{"id": summary.id, "void": False}]}

    def _describe_interrupted_pass(self, plot: str | None) -> Json | None:
        """Return the suspended pass, if it belongs to `plot` and has been neither discarded nor moved."""
        state = self._stream.suspended
        if not state or normalize_name(state.interrupted.plot or "") != normalize_name(plot or ""):
            return None
        record = state.interrupted
        with suppress(BerryscopeError):  # a pass has no observation before its first berry
            observation = self.results.find_observation(record.id)
            if observation.void or (observation.plot, observation.side) != (record.plot, record.side):
                return None
        return {"id": record.id, "side": record.side, "counts": record.counts, "is_resuming": state.is_resume_requested}

    def _check_capture(self, plot: str, replaces: str | None) -> None:
        if self._stream.camera.stills:
            raise BerryscopeError("This rig watches a folder. Take the picture with the camera's own shutter.")
        if normalize_name(plot) != normalize_name(self.plot or ""):
            raise BerryscopeError(f"The rig has moved to plot {self.plot}, so nothing was saved. Capture again.")
        observations = self._log.reader.list_observations(plot) if replaces else []
        still_ids = [item.id for item in observations if item.kind == "still" and not item.replaced]
        if replaces and replaces not in still_ids:
            raise BerryscopeError("That still is no longer this plot's, so nothing was replaced.")

    def _get_confirmation(self, plot: str) -> dict[str, str] | None:
        """Return a prompt, unless `plot` is adjacent and has no complete pass of the current side yet."""
        current, side = self.plot or "", self._stream.running_summary.side
        if normalize_name(plot) == normalize_name(current) or self._stream.can_undo_to(plot, side):
            return None
        for side_status in self.results.get_snapshot().describe_plot(plot)["sides"]:
            if side_status["side"] == side and side_status["berries"] is not None and not side_status["doubts"]:
                label = f"The {side} side of {plot}" if side else plot
                text = f"{label} is walked already: {side_status['berries']} berries."
                return {"text": text, "carry_on": f"Walk on, as a repeat of {plot}"}
        if not self._plots.entries or plot in [self._plots.get_neighbor(current, offset) for offset in (-1, 1)]:
            return None
        text = f"You are walking {current}, and {plot} is not next to it."
        return {"text": text, "carry_on": f"Walk on, counting for {plot}"}

    def _switch_plot(self, plot: str) -> None:
        """Select `plot`. If a pass is active, start one of the same side there."""
        summary = self._stream.running_summary
        self._plots.select_plot(plot)
        if summary.id or self._stream.camera.stills:
            self._stream.start_pass(plot, summary.side, self._plots.get_entry(plot).cultivar)

    def _describe_ended_pass(self, ended: PassSummary | None) -> Json:
        return {"ended": self._read_saved_pass(ended.id) or _describe_pass(ended)} if ended and ended.id else {}

    def _read_saved_pass(self, pass_id: str) -> Json | None:
        """Return the pass from the totals, which alone determine its "shorter" flag."""
        flush_or_raise(self._log, "walk")
        with suppress(BerryscopeError):
            return self.results.get_item(pass_id)
        return None


def _describe_pass(summary: PassSummary) -> dict[str, Any]:
    fields = {name: getattr(summary, name) for name in ("id", "plot", "side", "counts", "metres")}
    return {**fields, "is_void": summary.void, "doubts": describe_quality_flags(summary.partial)}
