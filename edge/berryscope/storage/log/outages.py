"""Camera outages, read from `gap` and `gap_end` records."""

from dataclasses import dataclass
from datetime import datetime

from berryscope.storage.log.corrections import sort_corrections
from berryscope.storage.log.queries import SELECT_ALL, Selection, iter_events
from berryscope.storage.log.store import Store
from berryscope.storage.log.timeline import Timeline


@dataclass(frozen=True)
class CameraOutage:
    device: str
    camera: str | None
    plot: str | None
    time: datetime
    seconds: float | None
    """None if the device stopped, or was last synced, before the camera recovered."""
    reason: str


def list_camera_outages(store: Store, selection: Selection = SELECT_ALL) -> list[CameraOutage]:
    """Return the selected outages, newest first, with plot corrections applied."""
    timeline = Timeline()
    for record in (*iter_events(store, "boot"), *iter_events(store, "clock")):
        timeline.add_record(record)
    durations_s = {end["of"]: end["seconds"] for end in iter_events(store, "gap_end")}
    moves = sort_corrections(record for record in iter_events(store, "correction") if "plot" in record["change"])
    corrected_plots = {move["of"]: move["change"]["plot"] for move in moves}
    outages = (
        CameraOutage(
            outage["device"],
            outage.get("camera"),
            corrected_plots.get(outage["pass_id"], outage["plot"]),
            timeline.resolve_time(outage)[0],
            durations_s.get(outage["id"]),
            outage["reason"],
        )
        for outage in iter_events(store, "gap")
    )
    selected = (outage for outage in outages if selection.matches(outage.device, outage.plot, outage.time))
    return sorted(selected, key=lambda outage: outage.time, reverse=True)
