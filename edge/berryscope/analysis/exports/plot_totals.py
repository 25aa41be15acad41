"""Plot totals as a CSV table, in Field Book's export layouts, and as BrAPI observations."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Any, TextIO

from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.totals import PlotTotal
from berryscope.analysis.trait_statistics import PLOT_TRAITS, compute_plot_traits
from berryscope.storage.log.plot_list import Plot, PlotList
from berryscope.tables.names import natural_sort_key, normalize_name
from berryscope.tables.spreadsheets import write_csv

# New columns go last, for programs that read them by position.
_LEADING_TRAITS = PLOT_TRAITS[: PLOT_TRAITS.index("berries_per_metre")]
_TOTALS_COLUMNS = (
    *("id", "plot", "date", "passes", "finished", "stills", *_LEADING_TRAITS, "devices", "time_trusted"),
    *("partial", "cultivar", "sides", "missing_sides", "metres", "berries_per_metre", "models", "dated_by"),
    "mature_before_harvest",
)
_WIDE_COLUMNS = ("berryscope_date", *_LEADING_TRAITS, "berryscope_id", "berries_per_metre", "berryscope_partial")
_LONG_COLUMNS = ("trait", "value", "timestamp", "person", "number", "berryscope_id", "berryscope_partial")


def write_totals_csv(stream: TextIO, totals: Sequence[PlotTotal]) -> None:
    """Write one row per plot and survey round."""
    surveyed_sides = {side for total in totals for side in total.sides}

    def build_row(total: PlotTotal) -> list[object]:
        status = get_plot_status(total)
        # A side that all rows lack is not flagged: the farm surveys one side, and the rows are comparable.
        reasons = total.incomplete_reasons if surveyed_sides.isdisjoint(status.missing_sides) else status.reasons
        cells = {
            **compute_plot_traits(total),
            **{name: getattr(total, name) for name in ("plot", "cultivar", "time_trusted", "dated_by")},
            **{name: " ".join(getattr(total, name)) for name in ("devices", "models")},
            "id": total.used_observations[0].id,
            "date": total.day,
            "passes": total.pass_count,
            "finished": total.is_complete,
            "stills": total.still_count,
            "sides": " ".join(filter(None, total.sides)),
            "missing_sides": " ".join(status.missing_sides),
            "metres": total.distance_m and round(total.distance_m, 2),
            "partial": " ".join(reasons),
            "mature_before_harvest": total.pre_harvest and round(total.pre_harvest.graded_counts["mature"], 2),
        }
        return list(map(cells.get, _TOTALS_COLUMNS))

    write_csv(stream, _TOTALS_COLUMNS, map(build_row, totals))


def _build_plot_columns(
    totals: Sequence[PlotTotal], plot_list: PlotList | None
) -> tuple[list[str], dict[str, list[str]]]:
    """Return the leading headers, and their cells by normalized plot name: listed plots in order, then the others."""
    listed = plot_list.plots if plot_list else []
    # The plot list may be an earlier export.
    details = [column for column in listed[0].details if column not in _WIDE_COLUMNS] if listed else []
    plots = {normalize_name(plot.id): plot for plot in listed}
    for name in sorted({total.plot for total in totals if total.plot}, key=lambda name: (natural_sort_key(name), name)):
        plots.setdefault(normalize_name(name), Plot(name, {}))
    cells = {key: [plot.id, *(plot.details.get(column, "") for column in details)] for key, plot in plots.items()}
    return [plot_list.id_column if plot_list else "plot_id", *details], cells


def write_fieldbook_wide(stream: TextIO, totals: Sequence[PlotTotal], plot_list: PlotList | None) -> None:
    """Write one row per plot, from its latest total, with one column per trait."""
    columns, cells = _build_plot_columns(totals, plot_list)
    latest = {normalize_name(total.plot): total for total in totals if total.plot}

    def build_row(key: str) -> list[object]:
        values: dict[str, object] = {}
        if total := latest.get(key):
            values |= {**compute_plot_traits(total), "berryscope_partial": _join_reasons(total)}
            values |= {"berryscope_date": total.day, "berryscope_id": total.used_observations[0].id}
        return [*cells[key], *map(values.get, _WIDE_COLUMNS)]

    write_csv(stream, [*columns, *_WIDE_COLUMNS], map(build_row, cells))


def write_fieldbook_long(stream: TextIO, totals: Sequence[PlotTotal], plot_list: PlotList | None) -> None:
    """Write one row per value. `number` counts a trait's repeats in a plot, as in Field Book's own export."""
    columns, cells = _build_plot_columns(totals, plot_list)
    repeats = Counter[tuple[str, str]]()

    def iter_rows() -> Iterator[list[object]]:
        for total in totals:
            if not total.plot:
                continue
            key, first, person = normalize_name(total.plot), total.used_observations[0], " ".join(total.devices)
            timestamp, reasons = first.time.isoformat(sep=" ", timespec="milliseconds"), _join_reasons(total)
            for trait, value in compute_plot_traits(total).items():
                number = repeats[key, trait] = repeats[key, trait] + 1
                yield [*cells[key], trait, value, timestamp, person, number, f"{first.id}:{trait}", reasons]

    write_csv(stream, [*columns, *_LONG_COLUMNS], iter_rows())


def _join_reasons(total: PlotTotal) -> str:
    return " ".join(get_plot_status(total).reasons)


def write_brapi_json(stream: TextIO, totals: Sequence[PlotTotal]) -> None:
    """Write BrAPI v2 observations without a server's ids, which `berryscope brapi send` adds."""
    traits = ((total, compute_plot_traits(total)) for total in totals if total.plot)
    observations = (observation for pair in traits for observation in build_brapi_observations(*pair).values())
    stream.write("[")
    for index, observation in enumerate(observations):
        stream.write(("," if index else "") + "\n" + json.dumps(observation))
    stream.write("\n]\n")


def get_observation_time(total: PlotTotal) -> datetime:
    return total.used_observations[0].time.astimezone(timezone.utc).replace(microsecond=0)


def build_brapi_observations(total: PlotTotal, values: dict[str, float]) -> dict[str, dict[str, Any]]:
    """Return one BrAPI observation of `total` for each trait in `values`, by trait."""
    reasons = _join_reasons(total)
    references = [{"referenceId": item.id, "referenceSource": "berryscope"} for item in total.used_observations]
    common: dict[str, Any] = {
        "observationTimeStamp": get_observation_time(total).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "collector": " ".join(total.devices),
        "externalReferences": references,
        "additionalInfo": {"date": total.day.isoformat(), **({"partial": reasons} if reasons else {})},
    }
    if position := total.position:
        point = {"type": "Point", "coordinates": [position["lon"], position["lat"]]}
        common["geoCoordinates"] = {"type": "Feature", "geometry": point}
    unit = {"observationUnitDbId": total.plot, "observationUnitName": total.plot}
    return {trait: unit | {"observationVariableName": trait, "value": str(values[trait])} | common for trait in values}
