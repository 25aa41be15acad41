"""`berryscope sync`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from berryscope.apps.cli.console import create_app, print_error, print_json, show_progress
from berryscope.apps.cli.options import JsonOption
from berryscope.apps.cli.selection import LogOption
from berryscope.errors import BerryscopeError
from berryscope.system import paths

app = create_app()

UrlArgument = Annotated[
    str,
    typer.Argument(envvar="BERRYSCOPE_SYNC_URL", help="Drive or directory, s3://BUCKET/PATH or sftp://USER@HOST/PATH."),
]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@app.command()
def sync(
    url: UrlArgument,
    log: LogOption = None,
    prepare: Annotated[bool, typer.Option("--prepare", help="Only mark the drive as a sync target.")] = False,
    if_prepared: Annotated[bool, typer.Option("--if-prepared", help="Skip a drive that is not marked.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Also resend data that was sent or replicated.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Upload the log's records and images to a USB drive, S3 or SFTP, and install signed models from there."""
    from berryscope.storage.sync.directory import is_prepared, prepare_directory

    if prepare:
        prepare_directory(drive := _get_drive_path(url))
        hint = "A stick named BERRYSCOPE now syncs when it is plugged into a device."
        return typer.echo(f"{drive} is prepared. {hint}", err=as_json)
    from berryscope.apps.cli.model_updates import update_models
    from berryscope.deploy.keys import TrustedKeys
    from berryscope.storage.log.store import LogNotFoundError

    try:
        errors = sync_log(url, log or paths.get_default_log_directory(), if_prepared, again, as_json)
    except LogNotFoundError:
        if log or not TrustedKeys().list_ids():
            raise
        errors = []  # a new device syncs only to fetch its model
        typer.echo("This device has no field log yet, so nothing is sent.", err=as_json)
    if not if_prepared or is_prepared(_get_drive_path(url)):
        errors += update_models(url, as_json)
    for message in errors:
        print_error(message)
    raise typer.Exit(bool(errors))


def _get_drive_path(url: str) -> Path:
    from berryscope.storage.sync.urls import parse_local_directory

    if not (drive := parse_local_directory(url)):
        raise BerryscopeError("--prepare and --if-prepared apply only to drives and directories, not to network stores")
    return drive


def sync_log(url: str, log: Path, if_prepared: bool = False, again: bool = False, as_json: bool = False) -> list[str]:
    """Upload the log in `log` to `url`, print a summary, and return the error messages."""
    from berryscope.storage.sync import send_log
    from berryscope.storage.sync.directory import is_prepared

    if if_prepared and not is_prepared(drive := _get_drive_path(url)):
        typer.echo(f"{drive} is not prepared, and was left alone.", err=as_json)
        return []
    with show_progress("Sending") as progress:
        sent = send_log(url, log, again, progress)
    if as_json:
        print_json(asdict(sent))
    else:
        records, images = format_count(sent.records, "record"), format_count(sent.pictures, "picture")
        print(f"Sent {records} and {images} to {sent.target}.")
        if sent.confirmed:
            print(f"The office's receipts confirm {format_count(sent.confirmed, 'file')}.")
        if sent.not_yet_safe:
            print(f"Kept on this device until the office confirms them: {format_count(sent.not_yet_safe, 'record')}.")
    return sent.problems
