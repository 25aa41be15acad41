"""Matches a table of harvest weights to the survey before each harvest, to fit the yield model."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

from berryscope.analysis.harvest_status import (
    PlotHistory,
    build_plot_histories,
    get_grading_models,
    get_modal_side_count,
)
from berryscope.analysis.repeats import MIN_BERRY_COUNT
from berryscope.analysis.totals import PlotTotal
from berryscope.analysis.yield_model import MIN_WEIGHINGS, Weighing, YieldModel
from berryscope.errors import BerryscopeError
from berryscope.tables.names import normalize_name
from berryscope.tables.spreadsheets import HEADER_ALIASES, TableRow, read_table
from berryscope_calibration.weight_columns import (
    KILOGRAMS_BY_UNIT,
    select_date_column,
    select_weight_columns,
    split_header,
)

MAX_SURVEY_AGE_DAYS = 3
_MAX_KILOGRAMS = 1e6
_WEIGHT_HEADERS = [
    f"{label} {unit}" for unit in KILOGRAMS_BY_UNIT for label in ("", "weight", "net", "net weight", "yield")
]
_LOCATION_WORDS = {"block", "field", "site", "farm"}
_ROUND_WORDS = {"round", "pick", "picked", "picking", "harvest", "week", "month", "year", "season"}


class HarvestWeight(NamedTuple):
    plot: str
    day: date | None
    kilograms: float


def read_harvest_weights(path: Path) -> tuple[list[HarvestWeight], list[str]]:
    """Return the weights in `path`, summed by plot and day (as for trays), and a warning per skipped row."""
    required = {"plot": (*HEADER_ALIASES["plot"], "row", "block")}
    table = read_table(path, required, {"kg": _WEIGHT_HEADERS, "date": ()})  # the aliases help to find the header row
    table = read_table(path, required, {header: () for header in table.headers if split_header(header)})
    factors, date_header = select_weight_columns(table), select_date_column(table)
    # Rows of one plot that differ in these columns are not trays of one harvest.
    key_words = _LOCATION_WORDS if date_header else _LOCATION_WORDS | _ROUND_WORDS
    key_headers = [
        header
        for header in table.headers
        if split_header(header) & key_words
        and not split_header(header) & {*KILOGRAMS_BY_UNIT, "notes", "crew", "by", "time"}
    ]
    harvests: dict[tuple[str, date | None], tuple[HarvestWeight, TableRow]] = {}
    warnings = []
    for row in table:
        if not any(row.parse_float(header) for header, factor in factors.items() if factor > 0):
            warnings.append(f"{row.location}: has no weight, and is left out")
            continue
        harvest = _parse_harvest(row, factors, date_header)
        key = normalize_name(harvest.plot), harvest.day
        total, first_row = harvests.get(key, (harvest._replace(kilograms=0), row))
        for header in key_headers:
            if normalize_name(row.get_text(header)) not in ("", normalize_name(first_row.get_text(header))):
                raise BerryscopeError(
                    f"{row.location}: repeats plot {harvest.plot} with another {header!r}; "
                    "give each plot a unique name under 'plot', and each harvest a 'date'"
                )
        harvests[key] = total._replace(kilograms=total.kilograms + harvest.kilograms), first_row
    return [harvest for harvest, _ in harvests.values()], warnings


def _parse_harvest(row: TableRow, factors: Mapping[str, float], date_header: str | None) -> HarvestWeight:
    tare_headers = [header for header, factor in factors.items() if factor < 0]
    for column in filter(None, ("plot", date_header, *tare_headers)):
        if not (row.get_text(column) if column == "plot" else row.get_optional_text(column)):
            raise BerryscopeError(f"{row.location}: has no {column}; fill it in on every row")
    kilograms = sum(factor * (row.parse_float(header) or 0) for header, factor in factors.items())
    if not 1e-3 <= kilograms <= _MAX_KILOGRAMS:
        raise BerryscopeError(f"{row.location}: {kilograms:g} kg is out of range; correct it or delete the row")
    return HarvestWeight(row.get_text("plot"), row.parse_date(date_header or ""), kilograms)


def fit_yield_model(harvests: Sequence[HarvestWeight], totals: Sequence[PlotTotal]) -> tuple[YieldModel, list[str]]:
    """Fit kilograms on the mature counts in `totals`. Returns the model, and a warning per skipped harvest."""
    warnings: list[str] = []
    pairs = list(_match_surveys(harvests, totals, warnings))
    side_count = get_modal_side_count(survey for _, survey in pairs)
    weighings = []
    for harvest, survey in pairs:
        if len(survey.sides) == side_count:
            weighings.append(_build_weighing(harvest, survey))
        else:
            reason = f"{len(survey.sides)} of its sides were counted, and {side_count} of the others'"
            warnings.append(_format_skip_warning(harvest, reason))
    if len(weighings) < MIN_WEIGHINGS:
        raise BerryscopeError(
            f"{len(weighings)} weighings have a matching count, and at least {MIN_WEIGHINGS} are needed"
            f"{''.join(f'; {warning}' for warning in warnings[:5])}; walk a few plots, then pick and weigh them"
        )
    dated = [(harvest.plot, harvest.day) for harvest in harvests if harvest.day]
    return YieldModel(sides=side_count, weighings=weighings, harvests=dated), warnings


def _build_weighing(harvest: HarvestWeight, survey: PlotTotal) -> Weighing:
    return Weighing(
        plot=survey.plot or harvest.plot,
        day=harvest.day or survey.day,
        kilograms=harvest.kilograms,
        ripe=survey.graded_counts["mature"],
        counted=survey.day,
        cultivar=survey.cultivar,
        models=get_grading_models(survey),
    )


def _match_surveys(
    harvests: Sequence[HarvestWeight], totals: Sequence[PlotTotal], warnings: list[str]
) -> Iterator[tuple[HarvestWeight, PlotTotal]]:
    plots = {normalize_name(history.plot): history for history in build_plot_histories(totals)}
    harvest_by_survey: dict[tuple[str | None, date], HarvestWeight] = {}
    for harvest in sorted(harvests, key=lambda harvest: harvest.day or date.min):
        history = plots.get(normalize_name(harvest.plot))
        survey = _find_preceding_survey(harvest, history) if history else "the log has no such plot"
        if isinstance(survey, str):
            warnings.append(_format_skip_warning(harvest, survey))
        elif (first := harvest_by_survey.setdefault((survey.plot, survey.day), harvest)) is not harvest:
            warnings.append(_format_skip_warning(harvest, f"it wasn't walked again after its pick of {first.day}"))
        else:
            yield harvest, survey


def _find_preceding_survey(harvest: HarvestWeight, history: PlotHistory) -> PlotTotal | str:
    """Return the last complete survey in `history` before `harvest`, or the reason why there is none."""
    if harvest.day is None:
        totals = [total.pre_harvest or total for total in history.totals if total.pass_count]
        if len(totals) > 1:
            raise BerryscopeError(f"{harvest.plot}: was walked on {len(totals)} days; add a 'date' column")
    else:
        surveys = history.list_surveys_before(harvest.day)
        totals = [total for total in surveys if (harvest.day - total.day).days <= MAX_SURVEY_AGE_DAYS]
    if not totals:
        return f"it wasn't walked in the {MAX_SURVEY_AGE_DAYS} days before the pick"
    survey = next((total for total in reversed(totals) if not history.get_incomplete_count_reason(total)), totals[-1])
    if reason := history.get_incomplete_count_reason(survey):
        return reason
    if survey.graded_counts["mature"] < MIN_BERRY_COUNT:
        return f"fewer than {MIN_BERRY_COUNT} ripe berries were counted"
    return survey


def _format_skip_warning(harvest: HarvestWeight, reason: str) -> str:
    return f"{harvest.plot}{f' on {harvest.day}' if harvest.day else ''} is left out: {reason}"
