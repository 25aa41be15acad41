"""`berryscope log`"""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from berryscope.apps.cli import corrections, selection
from berryscope.apps.cli.console import create_app, print_table
from berryscope.errors import BerryscopeError
from berryscope.system import paths

if TYPE_CHECKING:
    from berryscope.analysis.totals import PlotTotal
    from berryscope.storage.log.plot_list import PlotList

app = create_app()


class ExportFormat(str, Enum):
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"
    GEOJSON = "geojson"
    TOTALS = "totals"
    WIDE = "fieldbook-wide"
    LONG = "fieldbook-long"
    BRAPI = "brapi"
    SQLITE = "sqlite"


class ImageRole(str, Enum):
    CLIP = "clip"
    UNANNOTATED = "clean"
    OVERLAY = "overlay"
    ORIGINAL = "original"


_FORMAT_BY_SUFFIX = {f".{name}": ExportFormat(name) for name in ("jsonl", "parquet", "geojson", "sqlite")}
_MAX_PLOTS_PER_NOTE = 5
_PLOT_TOTAL_FORMATS = (ExportFormat.TOTALS, ExportFormat.WIDE, ExportFormat.LONG, ExportFormat.BRAPI)
_SPREADSHEET_FORMATS = (ExportFormat.CSV, ExportFormat.TOTALS, ExportFormat.WIDE, ExportFormat.LONG)


@app.callback(no_args_is_help=True)
def log() -> None:
    """List, correct and export the contents of a field log."""


app.command("list")(corrections.list_observations)
app.command("void")(corrections.void_observations)
app.command("restore")(corrections.restore_observations)
app.command("move")(corrections.move_observations)
app.command("redate")(corrections.redate_observations)


@app.command("pictures")
def list_images(
    log_directory: selection.LogOption = None,
    role: Annotated[ImageRole, typer.Option(case_sensitive=False, help="Type of file to list.")] = ImageRole.CLIP,
    since: selection.SinceOption = None,
    until: selection.UntilOption = None,
    devices: selection.DeviceFilterOption = None,
    plots: selection.PlotFilterOption = None,
    timezone: selection.TimezoneOption = None,
) -> None:
    """List the log's media files: clips, unannotated (clean) frames, overlays or original stills."""
    from berryscope.storage.log.saved_images import list_saved_images
    from berryscope.storage.log.store import open_store

    zone = selection.parse_timezone(timezone)
    with open_store(log_directory or paths.get_default_log_directory()) as store, store.transaction(write=False):
        filters = selection.build_selection(store, since, until, devices, plots, zone)
        images = list_saved_images(store, role.value, filters, zone)
    rows = [(f"{image.time.astimezone(zone):%Y-%m-%d %H:%M}", image.plot, image.device, image.path) for image in images]
    if rows:
        print_table(("Captured", "Plot", "Device", "File"), rows)
    else:
        print(f"There are no such files. Only --role {role.value} was listed.", file=sys.stderr)


@app.command()
def export(
    log_directory: selection.LogOption = None,
    file_format: Annotated[
        ExportFormat | None, typer.Option("--format", case_sensitive=False, help="Default: by extension, or csv.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Output file. Default: stdout.")] = None,
    since: selection.SinceOption = None,
    until: selection.UntilOption = None,
    devices: selection.DeviceFilterOption = None,
    plots: selection.PlotFilterOption = None,
    kinds: Annotated[list[str] | None, typer.Option("--kind", help="Filter by record kind; repeatable.")] = None,
    superseded: Annotated[
        bool, typer.Option("--superseded", help="Export raw records: uncorrected, with void and replaced ones.")
    ] = False,
    plot_list: Annotated[Path | None, typer.Option(help="Plot list that supplies ID spellings and cultivars.")] = None,
    id_column: Annotated[str | None, typer.Option(help="ID column of the plot list. Default: auto-detected.")] = None,
    timezone: selection.TimezoneOption = None,
) -> None:
    """Export records (csv, jsonl, parquet, geojson), plot totals (totals, fieldbook-*, brapi) or a backup (sqlite)."""
    from berryscope.analysis import totals
    from berryscope.analysis.exports import plot_totals, records
    from berryscope.storage.log import current
    from berryscope.storage.log.plot_list import read_plot_list
    from berryscope.storage.log.records import KINDS
    from berryscope.storage.log.store import open_store

    file_format = file_format or _FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", ExportFormat.CSV)
    if unknown := set(kinds or ()) - set(KINDS):
        raise BerryscopeError(f"--kind {unknown.pop()}: unknown record kind; expected one of {', '.join(KINDS)}")
    if file_format in (ExportFormat.PARQUET, ExportFormat.SQLITE) and not output:
        raise BerryscopeError(f"--format {file_format.value}: is a binary format; pass --output FILE")
    if file_format is ExportFormat.SQLITE and (since or until or devices or plots or kinds):
        raise BerryscopeError("--format sqlite: copies the whole log; omit the filters, or choose another format")
    if file_format in _PLOT_TOTAL_FORMATS and (kinds or superseded):
        raise BerryscopeError(f"--format {file_format.value}: exports totals; omit --kind and --superseded")
    if plot_list and file_format not in _PLOT_TOTAL_FORMATS:
        raise BerryscopeError("--plot-list: applies only to plot totals; add --format totals or fieldbook-wide")
    zone = selection.parse_timezone(timezone)
    plot_index = read_plot_list(plot_list, id_column) if plot_list else None

    with open_store(log_directory or paths.get_default_log_directory()) as store, store.transaction(write=False):
        output = output and store.resolve_output_path(output)
        filters = selection.build_selection(store, since, until, devices, plots, zone)
        default_kinds = records.GEOJSON_KINDS if file_format is ExportFormat.GEOJSON else ()
        lines = current.iter_current_lines(store, filters, kinds or default_kinds, superseded, zone)
        cultivars = plot_index.cultivars if plot_index else None
        results = totals.read_plot_totals(store, filters, zone, cultivars) if file_format in _PLOT_TOTAL_FORMATS else []
        if output and file_format in (ExportFormat.PARQUET, ExportFormat.SQLITE):
            with _replace_atomically(output) as temporary_path:
                if file_format is ExportFormat.SQLITE:
                    records.write_sqlite_backup(temporary_path, store)
                else:
                    records.write_parquet(temporary_path, lines)
        else:
            with _open_text_output(output, for_spreadsheets=file_format in _SPREADSHEET_FORMATS) as stream:
                {
                    ExportFormat.CSV: lambda: records.write_records_csv(stream, lines),
                    ExportFormat.JSONL: lambda: records.write_jsonl(stream, lines),
                    ExportFormat.GEOJSON: lambda: records.write_geojson(stream, lines),
                    ExportFormat.TOTALS: lambda: plot_totals.write_totals_csv(stream, results),
                    ExportFormat.WIDE: lambda: plot_totals.write_fieldbook_wide(stream, results, plot_index),
                    ExportFormat.LONG: lambda: plot_totals.write_fieldbook_long(stream, results, plot_index),
                    ExportFormat.BRAPI: lambda: plot_totals.write_brapi_json(stream, results),
                }[file_format]()
        selection.warn_about_corruption(store)
    for note in _iter_export_notes(results, file_format, plot_index):
        print(f"note: {note}", file=sys.stderr)


def _iter_export_notes(
    results: list[PlotTotal], file_format: ExportFormat, plot_list: PlotList | None
) -> Iterator[str]:
    if file_format is not ExportFormat.TOTALS and any(total.plot is None for total in results):
        yield "passes and stills without a plot are left out; --format totals has them"
    if file_format is ExportFormat.BRAPI:
        yield "these observations lack a server's ids, and Breedbase refuses them; `brapi send -o FILE` has them"
    if plot_list and (unlisted := [total for total in results if total.plot and not plot_list.find_plot(total.plot)]):
        yield f"not in the plot list: {_format_plot_names(unlisted)}; `berryscope log move` reassigns results"
    if undated := [total for total in results if total.dated_by == "modified" or not total.time_trusted]:
        yield (
            f"dated by a file's modification time or by a clock that was not set: {_format_plot_names(undated)}; "
            "`berryscope log redate` corrects a date"
        )


def _format_plot_names(results: list[PlotTotal]) -> str:
    from berryscope.tables.names import format_truncated_list

    names = dict.fromkeys(repr(total.plot) if total.plot else "no plot" for total in results)
    return format_truncated_list(list(names), _MAX_PLOTS_PER_NOTE)


@contextmanager
def _replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, so that a failed export leaves `path` unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    temporary_path.unlink(missing_ok=True)
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise BerryscopeError(f"{path}: {error.strerror}; check the path, its permissions and the disk") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _open_text_output(path: Path | None, for_spreadsheets: bool) -> Iterator[TextIO]:
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        yield sys.stdout
        return
    # Excel reads a file as UTF-8 only if it starts with a byte order mark.
    with (
        _replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig" if for_spreadsheets else "utf-8", newline="") as file,
    ):
        yield file
