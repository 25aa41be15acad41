"""The `berryscope` command. Each subcommand is a Typer app in its own module, imported lazily."""

import io
import sys
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import entry_points, version
from keyword import iskeyword
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from berryscope.apps.cli.console import print_error
from berryscope.errors import format_user_error

_RUNTIME_COMMANDS = {
    "Photos": ("demo", "detect", "phenotype", "enhance", "licence"),
    "Cameras and devices": ("run", "ros", "status", "service", "doctor", "bench"),
    "Field logs": ("import", "log", "sync", "collect", "report", "brapi"),
}
_PLUGIN_COMMANDS_TITLE = "Models and calibration"
_ENTRY_POINT_GROUP = "berryscope.commands"


def main(*plugin_names: str) -> None:
    """Run the CLI. If `plugin_names` is not empty, expose only those entry-point subcommands."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    try:
        build_app(*plugin_names)()
    except Exception as error:
        if (message := format_user_error(error)) is None:
            raise
        print_error(message)
        sys.exit(1)


def build_app(*plugin_names: str) -> typer.Typer:
    panel_titles = {} if plugin_names else {name: title for title, names in _RUNTIME_COMMANDS.items() for name in names}

    class LazyGroup(TyperGroup):
        def list_commands(self, ctx: Any) -> list[str]:
            return [*panel_titles, *_find_plugin_commands(plugin_names)]

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            if cmd_name in panel_titles:
                subcommand = import_module(f"berryscope.apps.cli.{cmd_name}{'_' * iskeyword(cmd_name)}").app
            elif entry_point := _find_plugin_commands(plugin_names).get(cmd_name):
                subcommand = entry_point.load()
            else:
                for suggestion in get_close_matches(cmd_name, self.list_commands(ctx), n=1):
                    ctx.fail(f"No such command {cmd_name!r}. Did you mean {suggestion!r}?")
                return None
            command: Any = typer.main.get_command(subcommand)
            command.name, command.rich_help_panel = cmd_name, panel_titles.get(cmd_name, _PLUGIN_COMMANDS_TITLE)
            _hide_flag_types(command)
            return command

        def format_help(self, ctx: Any, formatter: Any) -> None:
            _hide_flag_types(self)
            super().format_help(ctx, formatter)

    app = typer.Typer(cls=LazyGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_handle_root_options)
    return app


def _hide_flag_types(command: Any) -> None:
    """Clear each flag's metavar in `command` and its subcommands: Typer prints `<bool>`, as if flags took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_flag_types(subcommand)


def _find_plugin_commands(plugin_names: tuple[str, ...]) -> dict[str, Any]:
    plugins = entry_points(group=_ENTRY_POINT_GROUP)
    return {plugin.name: plugin for plugin in plugins if not plugin_names or plugin.name in plugin_names}


def _print_version(requested: bool) -> None:
    if requested:
        print(f"berryscope {version('berryscope')}")
        raise typer.Exit


def _handle_root_options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Count blueberries and grade their maturity. To begin, run `berryscope demo`."""
