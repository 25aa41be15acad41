"""One pass or still: the unit from which plot totals are computed."""

from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from typing import Any

from berryscope.detections import compute_mature_fraction
from berryscope.pictures.tags import localize_utc_time
from berryscope.storage.log.records import Position, Record, format_time

CLUSTER_TRAITS = ("count", "corrected_count", "maturity", "compactness", "diameter_mm")
_MIN_PLAUSIBLE_YEAR = 2005
"""A camera whose clock was never set dates its files to 1970, 1980 or 2000."""
_JSON_FIELDS = (
    *("id", "kind", "device", "camera", "plot", "side", "cultivar", "source", "time_trusted", "dated_by", "counts"),
    *("ripe_share", "metres", "partial", "finished", "model", "position", "void", "replaced", "corrected"),
)


@dataclass(frozen=True, slots=True)
class Observation:
    id: str
    kind: str
    """`pass` or `still`."""
    device: str
    plot: str | None
    side: str | None
    time: datetime
    """The capture time."""
    day: date
    counts: dict[str, int]
    time_trusted: bool = True
    dated_by: str = "clock"
    """`clock` (the device's), the file's `tags`, `name` or `modified` time, `given` (by the user) or `correction`."""
    camera: str | None = None
    cultivar: str | None = None
    source: str | None = None
    model: str | None = None
    position: Position | None = None
    end_position: Position | None = None
    metres: float | None = None
    seconds: float | None = None
    """A pass's duration. None if it spans a restart."""
    duration_s: float | None = None
    """From its first frame to its last, in capture time. `seconds` of a file is the time that counting took."""
    signature: str | None = None
    """From `count.signature`, to recognize its berries in another pass."""
    partial: tuple[str, ...] = ()
    """Why the count is incomplete, as keys of `reasons.REASONS`."""
    finished: bool = True
    clusters: list[Record] = field(default_factory=list)
    digests: tuple[str, ...] = ()
    import_run_id: str | None = None
    logical_timestamp: tuple[int, str, int] = (0, "", 0)
    """Orders results of the same file: higher is newer."""
    log_id: str | None = None
    earlier_values: tuple[Record, ...] = ()
    """The `plot`, `side`, `cultivar` and `day` of every result and correction of its files, if there are several."""
    segment_ids: tuple[str, ...] = ()
    """The ids of all passes merged into this one. A still has only its own."""
    void: bool = False
    replaced: bool = False
    """Superseded by a retake, or by a newer result of the same file."""
    corrected: bool = False

    @property
    def is_current(self) -> bool:
        return not (self.void or self.replaced)

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def ripe_share(self) -> float | None:
        return compute_mature_fraction(self.counts)

    def to_json(self) -> dict[str, Any]:
        time_fields = {"time": format_time(self.time), "day": self.day.isoformat()}
        return {name: getattr(self, name) for name in _JSON_FIELDS} | time_fields | {"partial": list(self.partial)}


def parse_capture_fields(captured: str, dated_by: str, zone: tzinfo | None, is_pass: bool = False) -> dict[str, Any]:
    """Return `Observation` fields for the ISO time `captured`. A local time keeps its day in any `zone`."""
    timestamp = datetime.fromisoformat(captured)
    if timestamp.tzinfo is None:
        day, timestamp = timestamp.date(), timestamp.replace(tzinfo=zone).astimezone(zone)
    elif is_pass and dated_by == "tags" and not timestamp.utcoffset():  # Videos are dated in UTC anywhere.
        day = localize_utc_time(timestamp, zone).date()
    else:
        day = timestamp.date()
    return {"time": timestamp, "day": day, "dated_by": dated_by, "time_trusted": day.year >= _MIN_PLAUSIBLE_YEAR}
