"""`berryscope licence`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from berryscope.apps.cli.console import create_app
from berryscope.bundles.shipped import DEFAULT_MODELS, SHIPPED_DIRECTORY, SHIPPED_NAMES, format_shipped_names

if TYPE_CHECKING:
    from berryscope.bundles.bundle import Bundle
    from berryscope.bundles.manifest import Task

app = create_app()


@app.command()
def licence(
    model: Annotated[
        str | None, typer.Option(help=f"Only this model: a bundle directory or {format_shipped_names()}.")
    ] = None,
) -> None:
    """Show the licences of the program and of each installed or shipped model. Some forbid commercial use."""
    from berryscope.bundles.bundle import Bundle
    from berryscope.system import paths

    print("Berryscope: AGPL-3.0-only")
    directories = [paths.get_active_model_link(task) for task in DEFAULT_MODELS]
    directories += [SHIPPED_DIRECTORY / name for name in SHIPPED_NAMES]
    for name in [model] if model else [str(directory) for directory in directories if directory.exists()]:
        _print_license(Bundle.open(name))


def print_license_and_exit(model: str | None, task: Task = "detect") -> NoReturn:
    """Print the license of the model that a command would load for `task`, then raise `typer.Exit`."""
    from berryscope.bundles.bundle import Bundle

    _print_license(Bundle.open_for_task(model, task))
    raise typer.Exit


def _print_license(bundle: Bundle) -> None:
    print(f"Model {bundle.label}: {bundle.manifest.licence}")
    if (card := bundle.directory / "MODEL_CARD.md").is_file():
        print(f"  Model card: {card}")
