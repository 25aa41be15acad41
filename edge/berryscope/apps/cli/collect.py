"""`berryscope collect`"""

import sys
from dataclasses import asdict

import typer

from berryscope.apps.cli.console import create_app, print_error, print_json, show_progress
from berryscope.apps.cli.options import JsonOption
from berryscope.apps.cli.selection import LogOption
from berryscope.apps.cli.sync import UrlArgument, format_count
from berryscope.system import paths

app = create_app()


@app.command()
def collect(url: UrlArgument, log: LogOption = None, as_json: JsonOption = False) -> None:
    """Merge the batches that devices synced to a USB drive or store into one log, and list missing records."""
    from berryscope.storage import sync

    log_directory = log or paths.get_default_log_directory()
    with show_progress("Collecting") as progress:
        result = sync.collect_batches(url, log_directory, progress)
    if as_json:
        print_json(asdict(result))
    else:
        records, images = format_count(result.records, "new record"), format_count(result.pictures, "new picture")
        print(f"Merged {records} and {images} into {log_directory}.")
        print(f"Devices on {result.target}: {', '.join(result.devices) or 'none yet'}.")
        for missing in result.missing:
            remedy = "" if missing.is_damaged else "; collect the device's other sticks, or sync it with --again"
            print(f"gap: {missing}{remedy}")
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    for skipped in result.skipped:
        print_error(f"skipped {skipped}")
    raise typer.Exit(bool(result.skipped))
