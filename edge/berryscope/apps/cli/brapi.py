"""`berryscope brapi`"""

from __future__ import annotations

import json
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from berryscope.apps.cli.console import create_app, print_note
from berryscope.apps.cli.selection import (
    LogOption,
    PlotFilterOption,
    SinceOption,
    TimezoneOption,
    UntilOption,
    build_selection,
    parse_timezone,
    warn_about_corruption,
)
from berryscope.errors import BerryscopeError
from berryscope.system import paths
from berryscope.system.files import write_atomically

if TYPE_CHECKING:
    from berryscope.analysis.totals import PlotTotal

app = create_app()

ServerArgument = Annotated[str, Argument(metavar="URL", help="The server URL. The token is read from BRAPI_TOKEN.")]
StudyOption = Annotated[str, Option(metavar="ID", help="The study's id on the server. In Breedbase, the trial's.")]


class MatchField(str, Enum):
    NAME = "name"
    NUMBER = "number"
    ID = "id"


@app.callback(no_args_is_help=True)
def brapi() -> None:
    """Download plots from, and upload results to, a BrAPI v2 server such as Breedbase."""


@app.command("plots")
def write_plots(
    url: ServerArgument,
    study: StudyOption,
    output: Annotated[Path, Option("--output", "-o", help="The plot list to write.")] = Path("plots.csv"),
) -> None:
    """Write a study's plots as a plot list, for a rig and for the report."""
    from berryscope.analysis.brapi.client import BrapiClient
    from berryscope.tables.spreadsheets import format_csv

    if output.exists():
        raise BerryscopeError(f"{output}: already exists; delete it, or choose another --output")
    units = BrapiClient(url).fetch_units(study)
    plots = [unit for unit in units if unit.is_plot] or units  # a study may also list plants
    rows = [
        [unit.name or unit.id, unit.id, unit.number, unit.germplasm_name]
        + (
            [unit.position.position_coordinate_y, unit.position.position_coordinate_x]
            if unit.position
            else [None, None]
        )
        for unit in plots
    ]
    columns = ("plot_id", "ObservationUnitDbId", "plot_number", "germplasm", "row", "column")
    write_atomically(output, format_csv(columns, rows).encode("utf-8-sig"))
    print(f"Wrote {len(rows)} plots to {output}.")


@app.command("send")
def send_observations(
    url: ServerArgument,
    study: StudyOption,
    log: LogOption = None,
    pairs: Annotated[
        list[str] | None,
        Option("--variable", metavar="TRAIT=VARIABLE", help="A trait's variable, by name or id. Repeatable."),
    ] = None,
    match: Annotated[MatchField | None, Option(help="How to match plots. Default: best fit.")] = None,
    partial: Annotated[bool, Option("--partial", help="Also send incomplete and one-sided totals.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write new observations as JSON; send nothing.")
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    plots: PlotFilterOption = None,
    zone_name: TimezoneOption = None,
) -> None:
    """Send each plot's results by day. Sending again adds only what is new, and corrects what has changed."""
    from berryscope.analysis.brapi.client import BrapiClient
    from berryscope.analysis.brapi.matching import match_plots, match_traits
    from berryscope.analysis.brapi.upload import plan_upload
    from berryscope.analysis.totals import read_plot_totals
    from berryscope.storage.log.store import open_store

    client, zone = BrapiClient(url), parse_timezone(zone_name)
    with open_store(log or paths.get_default_log_directory()) as store, store.transaction(write=False):
        output = output and store.resolve_output_path(output)
        selection = build_selection(store, since, until, None, plots, zone)
        totals = _select_sendable(read_plot_totals(store, selection, zone), partial)
        warn_about_corruption(store)
    study_units = client.fetch_units(study)
    names = {total.plot for total in totals if total.plot}
    units = match_plots(names, study_units, match.value if match else None)
    _print_list_note("not sent, as the study has no such plot", sorted(names - units.keys()))
    variables = match_traits(client.fetch_variables(), pairs or [])
    for trait, variable in variables.items():
        print(f"{trait} goes to {variable.name} ({variable.id}).")

    matched = [total for total in totals if total.plot in units]
    plan = plan_upload(matched, study, units, variables, client.fetch_observations(study), zone)
    if not (since or until or plots):
        unit_names = {unit.id: unit.name for unit in study_units}
        orphaned = [f"{unit_names.get(stored.unit or '')} on {day} (id {stored.id})" for day, stored in plan.orphaned]
        _print_list_note(
            "sent earlier, but now void, moved or partial, so delete them on the server", orphaned, len(orphaned)
        )
    new = [observation for observations in plan.new.values() for observation in observations]
    changed = sum(map(len, plan.changed.values()))
    if output:
        write_atomically(output, json.dumps(new, indent=1).encode())
        print(f"Sent nothing. Wrote {len(new)} new observations to {output}; {changed} more would be corrected.")
    else:
        plan.send_requests(client)
        # A server may accept a request and store only part of it.
        stored = client.fetch_observations(study) if plan.pending_count else None
        if stored is not None and (lost := plan_upload(matched, study, units, variables, stored, zone).pending_count):
            raise BerryscopeError(
                f"{client.url}: reported no error, but {lost} of the {plan.pending_count} observations sent are "
                "missing or different there; check the study's variables and the token's permissions"
            )
        print(f"Sent {len(new)} new observations and corrected {changed}; {plan.unchanged_count} were there already.")


def _select_sendable(totals: Sequence[PlotTotal], with_partial: bool) -> list[PlotTotal]:
    """Exclude unreliable totals, because a breeding database displays values without their flags."""
    from berryscope.analysis.date_validation import partition_misdated
    from berryscope.analysis.plot_status import get_plot_status
    from berryscope.reasons import describe_reasons

    totals, misdated = partition_misdated(totals)
    _print_list_note("not sent, as the date is implausible", [f"{total.plot} on {total.day}" for total in misdated])
    _print_list_note("not sent, as they have no plot", [str(total.day) for total in totals if not total.plot])
    candidates = [(total, () if with_partial else get_plot_status(total).reasons) for total in totals if total.plot]
    incomplete = [f"{total.plot} on {total.day} ({describe_reasons(codes)})" for total, codes in candidates if codes]
    _print_list_note("not sent without --partial", incomplete)
    if sendable := [total for total, codes in candidates if not codes]:
        return sendable
    raise BerryscopeError("the log has no complete results with a plot to send; check --log and the filters")


def _print_list_note(message: str, items: Sequence[str], max_items: int = 10) -> None:
    from berryscope.tables.names import format_truncated_list

    if items:
        print_note(f"{message}: {format_truncated_list(items, max_items)}")
