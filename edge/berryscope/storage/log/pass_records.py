"""Builds an `Observation` from the records of a pass or still."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from enum import Enum
from typing import Any

from berryscope.reasons import REASONS, sort_reasons
from berryscope.storage.log.observation import CLUSTER_TRAITS, Observation, parse_capture_fields
from berryscope.storage.log.records import Record
from berryscope.storage.log.timeline import Timeline


class PassProgress(Enum):
    STARTED = "nothing is counted yet"
    COUNTING = "in progress, or interrupted"
    ENDED = "has a count, and may still be resumed"
    EMPTY = "ended without a count"


@dataclass
class PassRecords:
    """The records of one pass, added in any order. The `last` `berries` or `pass_end` record determines its state."""

    start: Record | None = None
    last: Record | None = None
    """It carries the cumulative counts, so earlier records are not needed."""
    inferred_reasons: set[str] = field(default_factory=set)
    """From `version1.infer_reasons`, for a pass that logged none."""
    gaps: list[Record] = field(default_factory=list)

    def add_record(self, record: Record) -> None:
        if record["kind"] == "pass_start":
            self.start = record
        elif record["kind"] == "gap":
            self.gaps.append(record)
        elif self.last is None or _get_progress_key(record) > _get_progress_key(self.last):
            self.last = record

    @property
    def state(self) -> PassProgress:
        if self.last is None:
            return PassProgress.STARTED
        if self.last["kind"] == "berries":
            return PassProgress.COUNTING
        return PassProgress.ENDED if self.last["counts"] else PassProgress.EMPTY

    @property
    def is_version_1(self) -> bool:
        return self.last is not None and "step" not in self.last

    @property
    def seconds(self) -> float | None:
        start, last = self.start, self.last
        return last["elapsed"] - start["elapsed"] if start and last and start["boot"] == last["boot"] else None

    def to_observation(self, timeline: Timeline, zone: tzinfo | None) -> Observation | None:
        state, last = self.state, self.last
        if last is None or state is PassProgress.EMPTY:
            return None
        start, reasons = self.start or last, {*last.get("partial", ()), *self.inferred_reasons}
        if state is PassProgress.COUNTING:
            reasons.add("cut_short")
        fields = _extract_common_fields(start, timeline, zone)
        if not fields["time_trusted"] and "captured" not in start and timeline.resolve_time(last)[1]:
            fields |= _extract_time_fields(last, timeline, zone)
        return Observation(
            **fields,
            id=last["pass_id"],
            kind="pass",
            segment_ids=(last["pass_id"],),
            counts=last["counts"] if state is PassProgress.ENDED else last["pass_counts"],
            model=last["model"],
            position=start.get("position") or last.get("position"),
            end_position=last.get("position"),
            metres=last.get("metres"),
            seconds=self.seconds,
            duration_s=last.get("duration"),
            signature=last.get("signature"),
            partial=sort_reasons(reasons),
            finished=state is PassProgress.ENDED,
        )


def _get_progress_key(record: Record) -> tuple[int, float, bool, str]:
    """Return a record's order in its pass. Version 1 has no steps: totals only grew, and an empty end was final."""
    counts = record.get("pass_counts") or record["counts"]
    total = sum(counts.values()) if counts else float("inf")
    return record.get("step", 0), total, record["kind"] == "pass_end", record["id"]


def get_still_reasons(result: Mapping[str, Any]) -> tuple[str, ...]:
    flags = [flag for flag in ("capped", "too_small") if result.get(flag)]
    flaws = [flaw for flaw in result.get("flaws") or () if flaw in REASONS]
    return sort_reasons([*flags, *flaws, *result.get("partial", ())])


def build_still_observation(still: Record, timeline: Timeline, zone: tzinfo | None) -> Observation:
    return Observation(
        **_extract_common_fields(still, timeline, zone),
        id=still["id"],
        kind="still",
        segment_ids=(still["id"],),
        counts=still["counts"],
        model=still["model"],
        position=still.get("position"),
        partial=get_still_reasons(still),
        clusters=still.get("clusters", []),
    )


def extract_cluster_traits(clusters: Iterable[Record]) -> list[Record]:
    """Return each cluster's traits, skipping single berries (mostly occluded clusters) unless the user named them."""
    included = (cluster for cluster in clusters if cluster.get("count") != 1 or cluster.get("cluster"))
    return [{trait: cluster.get(trait) for trait in CLUSTER_TRAITS} for cluster in included]


def _extract_common_fields(record: Record, timeline: Timeline, zone: tzinfo | None) -> dict[str, Any]:
    fields = {name: record.get(name) for name in ("device", "camera", "plot", "side", "cultivar", "source", "log_id")}
    if digests := record.get("digests"):
        fields |= {
            "digests": tuple(digests),
            "logical_timestamp": (record.get("rank", 0), record["boot"], record["seq"]),
        }
    return fields | {"import_run_id": record.get("reading")} | _extract_time_fields(record, timeline, zone)


def _extract_time_fields(record: Record, timeline: Timeline, zone: tzinfo | None) -> dict[str, Any]:
    if captured := record.get("captured"):
        return parse_capture_fields(captured, record.get("dated_by", "given"), zone, record["kind"] != "still")
    time, is_trusted = timeline.resolve_time(record)
    return {"time": time, "day": time.astimezone(zone).date(), "time_trusted": is_trusted}
