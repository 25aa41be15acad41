"""`berryscope service`"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from berryscope.apps.cli.console import create_app, print_error
from berryscope.apps.cli.options import ConfigOption, SourceOption
from berryscope.errors import BerryscopeError

app = create_app()


@app.callback()
def service() -> None:
    """Run the daemon at boot, as a systemd service."""


@app.command()
def install(
    config: Annotated[Path | None, typer.Option(help="TOML configuration file. Default: the installed one.")] = None,
    source: SourceOption = None,
    camera: Annotated[
        str | None, typer.Option(help="Add or update an additional camera of this name, with its own daemon.")
    ] = None,
    trust: Annotated[
        Path | None, typer.Option(help="Accept models signed by this key: the .pub file from `model keygen`.")
    ] = None,
    wheels: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Install offline from this wheel directory.")
    ] = None,
    package: Annotated[
        str | None, typer.Option(help="Berryscope source directory, wheel or git URL. Default: this copy's origin.")
    ] = None,
    extra: Annotated[list[str] | None, typer.Option(help="Additional package extra to install; repeatable.")] = None,
    python: Annotated[Path, typer.Option(help="Interpreter with picamera2 or TensorRT.")] = Path("/usr/bin/python3"),
    root: Annotated[Path, typer.Option(help="Install into a mounted disk image, and start nothing.")] = Path("/"),
) -> None:
    """Install or upgrade the daemon, its sync timer and its USB trigger, and start them. Requires root."""
    from berryscope.apps.service.install import InstallOptions, install_service

    install_service(InstallOptions(root, python, config, source, camera, package, wheels, extra or [], trust), print)


@app.command(hidden=True)
def sync(
    config: ConfigOption = None,
    stick: Annotated[Path | None, typer.Option(help="Sync to this mounted USB drive instead, if prepared.")] = None,
) -> None:
    """Sync the configured logs to the configured store and fetch signed models. The sync timer runs this."""
    from berryscope.apps.cli.model_updates import fetch_models
    from berryscope.apps.cli.sync import sync_log
    from berryscope.apps.service.configs import load_configs
    from berryscope.storage.sync.directory import is_prepared
    from berryscope.system import paths

    if stick and not is_prepared(stick):
        print(f"{stick} is not prepared, and was left alone.")
        return
    configs = load_configs(config)
    logs_by_url: dict[str, set[Path]] = {}
    for camera_config in configs.values():
        store = camera_config.sync or configs[None].sync
        if url := str(stick) if stick else store.url if store else None:
            logs_by_url.setdefault(url, set()).add(camera_config.log.folder or paths.get_default_log_directory())
    if not logs_by_url:
        print("The configuration has no [sync] section, so nothing is sent.")
    steps = [partial(sync_log, url, log) for url, logs in logs_by_url.items() for log in sorted(logs)]
    _run_steps_and_exit([*steps, *(partial(fetch_models, url, config=config) for url in logs_by_url)])


@app.command(hidden=True)
def take_models(config: ConfigOption = None) -> None:
    """Run the parity check on a fetched model and activate it. The service runs this after each sync."""
    from berryscope.apps.cli.model_updates import install_fetched_models
    from berryscope.apps.service.configs import load_configs
    from berryscope.apps.service.models import prepare_fetched_bundle

    prepare = partial(prepare_fetched_bundle, load_configs(config).values())
    _run_steps_and_exit([partial(install_fetched_models, prepare, config=config)])


@app.command(hidden=True)
def engines(config: ConfigOption = None) -> None:
    """Build and parity-check missing TensorRT engines. The service runs this before the daemon starts."""
    from berryscope.inference.backends import list_installed_backends

    if "tensorrt" not in list_installed_backends():  # runs at every boot of a Pi, so return before the slow imports
        print("This device has no TensorRT, and needs no engines.")
        return
    from berryscope.apps.cli.console import show_steps
    from berryscope.apps.service.configs import load_configs
    from berryscope.apps.service.models import build_missing_engines

    with show_steps("Checking the engines") as report:
        for result in build_missing_engines(load_configs(config).values(), report):
            print(f"{result.model_name} passed the parity check: {result.summary}")
    print("The engines are ready.")


def _run_steps_and_exit(steps: list[Callable[[], list[str]]]) -> None:
    """Run every step even if one fails, print the errors that they return or raise, and exit with 1 if any."""
    errors = []
    for step in steps:
        try:
            errors += step()
        except BerryscopeError as error:
            errors.append(str(error))
    for message in dict.fromkeys(errors):
        print_error(message)
    raise typer.Exit(bool(errors))
