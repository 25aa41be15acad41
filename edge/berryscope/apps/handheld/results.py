"""The field log's contents as JSON for the page: survey progress, plots, and each plot's passes and stills."""

import io
import secrets
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, timezone
from typing import Any, Literal

import numpy as np

from berryscope.analysis.exports.plot_totals import write_totals_csv
from berryscope.analysis.live_totals import get_live_totals
from berryscope.analysis.totals import PlotTotal, index_by_segment
from berryscope.apps.handheld.plots import PlotSelector
from berryscope.apps.handheld.quality_flags import describe_quality_flags
from berryscope.apps.handheld.rounds import find_round_start, list_start_options
from berryscope.apps.handheld.search import search_plots
from berryscope.apps.handheld.status_json import build_status_json
from berryscope.errors import BerryscopeError
from berryscope.storage.log import FieldLog, Observation
from berryscope.tables.names import normalize_name

PAGE_SIZE = 1000

Json = dict[str, Any]


class RoundSnapshot:
    """Plot statuses and progress in the current survey round, computed from one version of the totals."""

    def __init__(self, totals: list[PlotTotal], plots: PlotSelector, today: date, one_side: bool) -> None:
        self.revision = secrets.token_hex(4)
        self.totals, self._plots = totals, plots
        work_days = {observation.day for total in totals for observation in total.observations}
        self.since = find_round_start(work_days, today, plots.choices)
        self.start_options = list_start_options(work_days, today)
        by_plot = defaultdict(list)
        for total in totals:
            recent = [observation for observation in total.observations if observation.day >= self.since]
            if total.plot and recent:
                is_whole = len(recent) == len(total.observations)
                by_plot[total.plot].append(total if is_whole else replace(total, observations=recent))
        self._status_by_plot = {normalize_name(plot): build_status_json(by_plot[plot], one_side) for plot in by_plot}
        self._empty_status = build_status_json([], one_side)
        self.unlisted = [plot for plot in by_plot if not plots.is_listed(plot)]
        counted = [plot for plot in by_plot if plots.is_listed(plot) or not plots.entries]
        counts = Counter(self.get_status(plot) for plot in counted)
        self.progress = {
            "listed": len(plots.entries),
            "done": counts["done"],
            "unfinished": counts["unfinished"],
            "since": self.since.isoformat(),
        }

    def get_status(self, plot: str) -> str:
        return str(self._status_by_plot.get(normalize_name(plot), self._empty_status)["status"])

    def describe_plot(self, plot: str) -> Json:
        is_unlisted = bool(self._plots.entries) and not self._plots.is_listed(plot)
        name, details = self._plots.get_canonical_name(plot), self._plots.get_entry(plot).details
        names = {"id": name, "details": details, "is_unlisted": is_unlisted}
        return names | self._status_by_plot.get(normalize_name(plot), self._empty_status)


class ResultsView:
    def __init__(self, log: FieldLog, plots: PlotSelector, one_side: bool) -> None:
        self._log, self._plots, self._one_side = log, plots, one_side
        self._snapshot, self._cache_key = RoundSnapshot([], plots, date.today(), one_side), tuple[object, ...]()
        self._lock = threading.Lock()

    def get_snapshot(self) -> RoundSnapshot:
        """Return the cached snapshot, rebuilt if the log, the plot list, the round or the date has changed."""
        with self._lock:
            totals = self._snapshot.totals
            with suppress(BerryscopeError):  # an unreadable log is reported in health
                # Reading blocks on the writer, so use the cached totals while that is stalled.
                totals = get_live_totals(self._log.reader) if self._log.health.writable or not totals else totals
            plots, today = self._plots, date.today()
            cache_key = (today, id(plots.entries), plots.choices.round_start, plots.choices.round_chosen_on)
            if totals is not self._snapshot.totals or cache_key != self._cache_key:
                self._snapshot, self._cache_key = RoundSnapshot(totals, plots, today, self._one_side), cache_key
            return self._snapshot

    def list_plots(
        self, query: str, status_filter: Literal["all", "todo", "unfinished"], start: int | None, current: str | None
    ) -> Json:
        """Return `PAGE_SIZE` matching plots from index `start` (default: the page that contains `current`)."""
        snapshot = self.get_snapshot()
        details = {plot: entry.details for plot, entry in self._plots.entries.items()}
        details |= dict.fromkeys(snapshot.unlisted, "")
        matches, exact_match = search_plots(query, details) if query.strip() else (list(details), None)
        statuses = [snapshot.get_status(plot) for plot in matches]
        rows = [plot for plot, status in zip(matches, statuses, strict=True) if status_filter in ("all", status)]
        if start is None:
            start = rows.index(current) // PAGE_SIZE * PAGE_SIZE if not query and current in rows else 0
        is_new = not (exact_match and normalize_name(exact_match) == normalize_name(query))
        return {
            "typed": query,
            "plots": [_compact_plot(snapshot.describe_plot(plot)) for plot in rows[start : start + PAGE_SIZE]],
            "earlier": max(0, start - PAGE_SIZE) if start else None,
            "later": start + PAGE_SIZE if start + PAGE_SIZE < len(rows) else None,
            "meant": exact_match,
            "new_name": query.strip() if is_new else None,
            "tally": {"all": len(matches), "todo": statuses.count("todo"), "unfinished": statuses.count("unfinished")},
            "progress": snapshot.progress,
            "clock": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "round_starts": [day.isoformat() for day in snapshot.start_options],
        }

    def get_plot_items(self, plot: str) -> Json:
        """Return the status of `plot` with its passes and stills, newest first."""
        observations = sorted(self._log.reader.list_observations(plot), key=lambda item: item.time, reverse=True)
        items = self.describe_items([observation for observation in observations if not observation.replaced])
        return {"plot": self.get_snapshot().describe_plot(plot), "items": items}

    def find_observation(self, item_id: str) -> Observation:
        for observation in self._log.reader.list_observations():
            if item_id == observation.id or item_id in observation.segment_ids:
                return observation
        raise BerryscopeError("The rig's log no longer holds this walk or still.")

    def get_item(self, item_id: str) -> Json:
        (item,) = self.describe_items([self.find_observation(item_id)])
        record = self._log.reader.get_record(item_id) if item["kind"] == "still" else None
        item["is_retake"] = bool(record and record["supersedes"])
        if record and "clusters" in record:
            clusters = [cluster for cluster in record["clusters"] if cluster["count"] > 1]
            item["clusters"] = [_describe_cluster(cluster, record) for cluster in clusters]
        return item

    def export_csv(self) -> str:
        """Return all plot totals in the format of `berryscope log export --format totals`."""
        stream = io.StringIO(newline="")
        cultivars = {plot: entry.cultivar for plot, entry in self._plots.entries.items()}
        write_totals_csv(stream, get_live_totals(self._log.reader, None, cultivars))
        return stream.getvalue()

    def describe_items(self, observations: list[Observation]) -> list[Json]:
        snapshot, plots = self.get_snapshot(), {normalize_name(observation.plot or "") for observation in observations}
        totals = [total for total in snapshot.totals if normalize_name(total.plot or "") in plots]
        in_totals = index_by_segment(totals)
        items = []
        for logged in observations:
            flagged, total = in_totals.get(logged.id, (logged, None))
            observation = replace(logged, partial=flagged.partial)
            items.append(
                {
                    **{name: getattr(observation, name) for name in ("id", "kind", "side", "counts", "metres")},
                    "plot": observation.plot and self._plots.get_canonical_name(observation.plot),
                    "day": observation.day.isoformat(),
                    "time": f"{observation.time.astimezone():%H:%M}",
                    "is_in_round": observation.day >= snapshot.since,
                    "is_void": observation.void,
                    "doubts": describe_quality_flags(observation.partial),
                    "unused": _explain_unused(observation, total),
                }
            )
        return items


def _compact_plot(plot: Json) -> Json:
    """Omit the empty sides of an unvisited plot, to keep long lists small on slow Wi-Fi."""
    return {**plot, "sides": []} if plot["status"] == "todo" else plot


def _explain_unused(observation: Observation, total: PlotTotal | None) -> str | None:
    if observation.void:
        return "Discarded: it is in no total."
    if total is None:
        return "Not used: it saw no berries."
    if total.pre_harvest and observation.id in index_by_segment([total.pre_harvest]):
        return "Not used: the plot has been picked since."
    is_used = any(observation.id in used.segment_ids for used in total.used_observations)
    return None if is_used else f"Not used: the plot has a better {'walk' if observation.kind == 'pass' else 'still'}."


def _describe_cluster(cluster: Json, still: Json) -> Json:
    """Return traits, `box` (xyxy) and label `anchor` (the rectangle's top edge center), normalized to [0, 1]."""
    geometry = {}
    if "rectangle" in cluster and "width" in still:
        corners = (np.array(cluster["rectangle"]) / (still["width"], still["height"])).clip(0, 1)
        edge_centers = (corners + np.roll(corners, 1, axis=0)) / 2
        geometry = {
            "box": np.hstack([corners.min(axis=0), corners.max(axis=0)]),
            "anchor": edge_centers[edge_centers[:, 1].argmin()],
        }
    traits = {trait: cluster[trait] for trait in ("count", "maturity", "compactness")}
    return traits | {name: values.round(4).tolist() for name, values in geometry.items()}
