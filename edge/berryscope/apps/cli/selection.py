"""Options that select a field log and filter its records."""

from __future__ import annotations

import sys
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from berryscope.errors import BerryscopeError

if TYPE_CHECKING:
    from berryscope.storage.log.queries import Selection
    from berryscope.storage.log.store import Store

_VALID_YEARS = range(1970, 2100)

LogOption = Annotated[
    Path | None, typer.Option("--log", metavar="DIR", help="Field log directory. Default: this device's log.")
]
SinceOption = Annotated[str | None, typer.Option(metavar="WHEN", help="Start: 2027-07-01 or 2027-07-01T06:00.")]
UntilOption = Annotated[str | None, typer.Option(metavar="WHEN", help="End date (inclusive) or time.")]
DeviceFilterOption = Annotated[
    list[str] | None,
    typer.Option("--device", help="Only records of the rig with this device name; repeatable."),
]
PlotFilterOption = Annotated[list[str] | None, typer.Option("--plot", help="Filter by plot; repeatable.")]
TimezoneOption = Annotated[
    str | None, typer.Option("--timezone", help="Time zone for dates, such as America/Detroit. Default: the local one.")
]


def parse_timezone(name: str | None) -> tzinfo | None:
    try:
        return ZoneInfo(name) if name else None
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise BerryscopeError(f"--timezone {name}: unknown time zone; expected one such as Europe/Warsaw") from error


def build_selection(
    store: Store,
    since: str | None,
    until: str | None,
    devices: list[str] | None,
    plots: list[str] | None,
    zone: tzinfo | None,
) -> Selection:
    from berryscope.storage.log.queries import Selection, iter_events

    devices, plots = [device.lower() for device in devices or []], plots or []
    if devices:
        _check_names_exist("device", devices, {name for (name,) in store.fetch_rows("SELECT device FROM boots")}, store)
    if plots:
        logged = {name for (name,) in store.fetch_rows("SELECT DISTINCT plot FROM contexts")}
        moved_to = {correction["change"].get("plot") for correction in iter_events(store, "correction")}
        _check_names_exist("plot", plots, {name for name in logged | moved_to if name}, store)
    start = _parse_time_bound("--since", since, zone, timedelta())
    end = _parse_time_bound("--until", until, zone, timedelta(days=1))
    if start and end and start >= end:
        raise BerryscopeError(f"--since {since}: is not before --until {until}; swap them")
    return Selection(start, end, devices, plots)


def warn_about_corruption(store: Store) -> None:
    """Print a warning for unrecovered and corrupt records. Call it after reading, which detects corruption."""
    from berryscope.storage.log.missing import find_corrupt_records
    from berryscope.storage.log.recovery import list_unrecovered_logs

    for quarantined in list_unrecovered_logs(store):
        print(f"warning: {quarantined}: its records are not recovered yet; run `sync` or `collect`", file=sys.stderr)
    for corrupt in find_corrupt_records(store):
        print(f"warning: {store.directory}: {corrupt}; all else is here", file=sys.stderr)


def _check_names_exist(kind: str, names: list[str], known: set[str], store: Store) -> None:
    from berryscope.tables.names import normalize_name

    keys = set(map(normalize_name, known))
    for name in names:
        if normalize_name(name) not in keys:
            similar = ", ".join(get_close_matches(name, known, cutoff=0)) or "none"
            raise BerryscopeError(f"--{kind} {name}: is not in {store.directory}; the nearest {kind}s there: {similar}")


def parse_date_or_datetime(option: str, text: str) -> date | datetime:
    """Parse `text` as a date in any unambiguous format, or an ISO datetime. Errors name `option`."""
    from berryscope.tables.dates import parse_date

    if ":" not in text:
        return parse_date(text, option)
    with suppress(ValueError):
        parsed = datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00"))
        if parsed.year in _VALID_YEARS:
            return parsed
    raise BerryscopeError(f"{option} {text}: is not a date; expected 2027-07-01 or 2027-07-01T06:00")


def _parse_time_bound(option: str, text: str | None, zone: tzinfo | None, date_offset: timedelta) -> datetime | None:
    """Parse `text` as an aware datetime. A plain date means its midnight in `zone` plus `date_offset`."""
    if text is None:
        return None
    parsed = parse_date_or_datetime(option, text)
    if not isinstance(parsed, datetime):
        parsed = datetime.combine(parsed, time()) + date_offset
    return parsed.replace(tzinfo=parsed.tzinfo or zone).astimezone()
