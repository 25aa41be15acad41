"""`berryscope report`"""

from pathlib import Path
from typing import Annotated

import typer

from berryscope.apps.cli.console import create_app
from berryscope.apps.cli.selection import (
    DeviceFilterOption,
    LogOption,
    PlotFilterOption,
    SinceOption,
    TimezoneOption,
    UntilOption,
    build_selection,
    parse_timezone,
)
from berryscope.errors import BerryscopeError
from berryscope.system import paths
from berryscope.system.files import write_atomically

app = create_app()


@app.command()
def report(
    log: LogOption = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")] = Path("report.html"),
    ready_at: Annotated[
        float, typer.Option(metavar="PERCENT", max=100, help="The ripe percentage at which a plot is ready.")
    ] = 60,
    stale_after: Annotated[
        int, typer.Option(metavar="DAYS", min=0, help="Days after which a plot's last survey is stale.")
    ] = 10,
    plot_list: Annotated[Path | None, typer.Option(help="A plot list, with cultivars.")] = None,
    id_column: Annotated[str | None, typer.Option(help="The plot list's id column. Default: by header.")] = None,
    kilograms: Annotated[
        Path | None, typer.Option(help="A file from `calibrate kilograms --out`. Default: in the log directory.")
    ] = None,
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Field report",
    since: SinceOption = None,
    until: UntilOption = None,
    devices: DeviceFilterOption = None,
    plots: PlotFilterOption = None,
    zone_name: TimezoneOption = None,
) -> None:
    """Write one HTML page about a device's or a fleet's log: what to pick, where, and how much."""
    from berryscope.analysis.report.data import ReportSettings
    from berryscope.analysis.report.page import render_report
    from berryscope.analysis.yield_model import YIELD_MODEL_FILE_NAME, YieldModel
    from berryscope.storage.log.plot_list import read_plot_list
    from berryscope.storage.log.store import open_store

    if not ready_at >= 1:
        raise BerryscopeError(f"--ready-at {ready_at:g}: expected a percentage from 1 to 100; for 0.6 pass 60")
    log_directory, zone = log or paths.get_default_log_directory(), parse_timezone(zone_name)
    listed = read_plot_list(plot_list, id_column) if plot_list else None
    model_path = kilograms or log_directory / YIELD_MODEL_FILE_NAME
    model = YieldModel.load(model_path) if kilograms or model_path.exists() else None
    with open_store(log_directory) as store, store.transaction(write=False):
        path = store.resolve_output_path(output)
        selection = build_selection(store, since, until, devices, plots, zone)
        page = render_report(store, ReportSettings(title, ready_at, stale_after, selection, zone, listed, model))
    write_atomically(path, page.encode())
    print(f"Wrote {output}.")
