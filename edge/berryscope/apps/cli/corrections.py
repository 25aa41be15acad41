"""`berryscope log list`, and the correction commands `void`, `restore`, `move` and `redate`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berryscope.apps.cli import selection
from berryscope.apps.cli.console import print_json, print_table
from berryscope.apps.cli.options import JsonOption
from berryscope.apps.cli.selection import LogOption, TimezoneOption, parse_date_or_datetime, parse_timezone
from berryscope.errors import BerryscopeError
from berryscope.system import paths

if TYPE_CHECKING:
    from berryscope.storage.log import Observation

IdsArgument = Annotated[list[str], typer.Argument(metavar="ID...", help="IDs from `berryscope log list`.")]
_COLUMNS = ("Id", "Kind", "Captured", "Plot", "Side", "Berries", "Ripe", "Metres", "Device", "State", "Source")
_BOOT_ID_PREFIX_LENGTH = 6


def list_observations(
    log_directory: LogOption = None,
    since: selection.SinceOption = None,
    until: selection.UntilOption = None,
    devices: selection.DeviceFilterOption = None,
    plots: selection.PlotFilterOption = None,
    timezone: TimezoneOption = None,
    only_ids: Annotated[bool, typer.Option("--ids", help="Print only the IDs that can be corrected.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List passes and stills, and whether each is used in the totals."""
    from berryscope.analysis import totals
    from berryscope.storage.log.store import open_store

    zone = parse_timezone(timezone)
    with open_store(log_directory or paths.get_default_log_directory()) as store, store.transaction(write=False):
        filters = selection.build_selection(store, since, until, devices, plots, zone)
        with_states = totals.assign_usage_states(totals.read_observations(store, zone=zone))
        selection.warn_about_corruption(store)
    selected = [(item, state) for item, state in with_states if filters.matches(item.device, item.plot, item.time)]
    if only_ids:
        sys.stdout.writelines(f"{observation.id}\n" for observation, _ in selected if not observation.replaced)
    elif as_json:
        for observation, state in selected:
            print_json(observation.to_json() | {"state": state})
    elif selected:
        _print_observations(selected, zone)
    else:
        print("There are no such passes or stills.", file=sys.stderr)


def void_observations(ids: IdsArgument, log_directory: LogOption = None, timezone: TimezoneOption = None) -> None:
    """Exclude passes or stills from all totals, pages and exports. `restore` undoes this."""
    _apply_correction(ids, log_directory, parse_timezone(timezone), void=True)


def restore_observations(ids: IdsArgument, log_directory: LogOption = None, timezone: TimezoneOption = None) -> None:
    """Include voided passes or stills again."""
    _apply_correction(ids, log_directory, parse_timezone(timezone), void=False)


def move_observations(
    ids: IdsArgument,
    plot: Annotated[str | None, typer.Option(help="New plot.")] = None,
    side: Annotated[str | None, typer.Option(help='New side, or "" for none.')] = None,
    cultivar: Annotated[str | None, typer.Option(help="New cultivar.")] = None,
    log_directory: LogOption = None,
    timezone: TimezoneOption = None,
) -> None:
    """Reassign passes or stills to another plot, side or cultivar."""
    if plot is None and side is None and cultivar is None:
        raise BerryscopeError("log move: no change specified; pass --plot, --side or --cultivar")
    _apply_correction(ids, log_directory, parse_timezone(timezone), plot=plot, side=side, cultivar=cultivar)


def redate_observations(
    ids: IdsArgument,
    day: Annotated[str, typer.Option("--date", help="Capture date or time: 2027-07-01, 2027-07-01T06:00.")],
    log_directory: LogOption = None,
    timezone: TimezoneOption = None,
) -> None:
    """Correct the capture date of passes or stills."""
    _apply_correction(ids, log_directory, parse_timezone(timezone), captured=parse_date_or_datetime("--date", day))


def _apply_correction(ids: Sequence[str], log_directory: Path | None, zone: tzinfo | None, **change: Any) -> None:
    """Log a correction for each ID. All IDs are validated before the first is written."""
    from berryscope.analysis import totals
    from berryscope.storage.log import FieldLog
    from berryscope.storage.log.store import open_store

    log_directory = log_directory or paths.get_default_log_directory()
    with open_store(log_directory) as store, store.transaction(write=False):
        targets = _resolve_ids(ids, totals.read_observations(store), log_directory)
    # A recount inherits the replaced observation's corrections, so voiding that one would void the recount too.
    if replaced := next((observation for observation in targets if observation.replaced), None):
        raise BerryscopeError(
            f"{_shorten_id(replaced.id)}: was replaced by a retake or a recount; correct the newer one instead"
        )
    full_ids = {observation.id for observation in targets}
    with FieldLog(log_directory) as log:
        for observation_id in sorted(full_ids):
            log.append_correction(observation_id, **change)
    with open_store(log_directory) as store, store.transaction(write=False):
        with_states = totals.assign_usage_states(totals.read_observations(store, zone=zone))
    _print_observations([(item, state) for item, state in with_states if item.id in full_ids], zone)


def _resolve_ids(ids: Sequence[str], observations: Sequence[Observation], log_directory: Path) -> list[Observation]:
    """Return the observation for each full or shortened ID in `ids`. Any segment's ID matches."""
    observations_by_id: dict[str, list[Observation]] = {}
    for observation in observations:
        for segment_id in observation.segment_ids:
            observations_by_id.setdefault(_shorten_id(segment_id), []).append(observation)
            observations_by_id[segment_id] = [observation]
    targets = []
    for text in ids:
        matches = observations_by_id.get(text.strip().lower(), [])
        if not matches:
            raise BerryscopeError(f"{text}: no such pass or still in {log_directory}; see `berryscope log list`")
        if len(matches) > 1:
            raise BerryscopeError(f"{text}: could be {' or '.join(match.id for match in matches)}; pass the full ID")
        targets += matches
    return targets


def _shorten_id(record_id: str) -> str:
    boot, _, seq = record_id.partition(":")[2].partition(":")
    return f"{boot[:_BOOT_ID_PREFIX_LENGTH]}:{seq}"


def _print_observations(selected: Sequence[tuple[Observation, str]], zone: tzinfo | None) -> None:
    rows = [_format_row(observation, state, zone) for observation, state in selected]
    visible = [index for index in range(len(_COLUMNS)) if any(row[index] is not None for row in rows)]
    print_table([_COLUMNS[index] for index in visible], ([row[index] for index in visible] for row in rows))


def _format_row(observation: Observation, state: str, zone: tzinfo | None) -> tuple[object, ...]:
    from berryscope.reasons import describe_reasons

    labels = [
        state,
        observation.partial and f"partial: {describe_reasons(observation.partial)}",
        observation.corrected and not observation.void and "corrected",
        not observation.time_trusted and "the clock was not set",
        observation.dated_by == "modified" and "dated by the file's modification time",
    ]
    captured = f"{_get_local_time(observation, zone):%Y-%m-%d %H:%M}"
    return (
        *(_shorten_id(observation.id), observation.kind, captured),
        *(observation.plot, observation.side, observation.total),
        None if observation.ripe_share is None else f"{observation.ripe_share:.0%}",
        None if observation.metres is None else f"{observation.metres:.1f}",
        f"{observation.device} {observation.camera}" if observation.camera else observation.device,
        "; ".join(label for label in labels if label),
        Path(observation.source).name if observation.source and observation.digests else None,
    )


def _get_local_time(observation: Observation, zone: tzinfo | None) -> datetime:
    """Return the capture time in the file's own UTC offset if it has one, otherwise in `zone`."""
    return observation.time if observation.time.utcoffset() else observation.time.astimezone(zone)
