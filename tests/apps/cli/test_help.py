"""What `--help` shows for every command."""

import pytest
import typer
from typer.testing import CliRunner

from berryscope import BerryscopeError
from berryscope.apps.cli import build_app
from berryscope.bundles.bundle import Bundle
from berryscope.bundles.shipped import SHIPPED_NAMES


def render_help(command):
    return CliRunner().invoke(build_app(), [*command.split(), "--help"], catch_exceptions=False).stdout


@pytest.mark.parametrize("command", ["", "detect", "log", "log export", "train", "calibrate threshold", "model list"])
def test_flags_show_no_type(command):
    text = render_help(command)
    assert "--help" in text and "bool" not in text


@pytest.mark.parametrize(
    ("command", "task"),
    [*((name, "detect") for name in ("demo", "detect", "run", "ros", "bench", "import")), ("phenotype", "segment")],
)
def test_only_accepted_models_are_offered(command, task):
    parameters = typer.main.get_command(build_app()).get_command(None, command).params
    [help_text] = [parameter.help for parameter in parameters if "--model" in parameter.opts]
    with pytest.raises(BerryscopeError) as error:
        Bundle.open_for_task("typo", task)
    accepted = [name for name in SHIPPED_NAMES if Bundle.open(name).manifest.task == task]
    for text in (help_text, str(error.value)):
        assert [name for name in SHIPPED_NAMES if name in text] == accepted


def test_systemd_subcommands_are_hidden_but_callable():
    commands = render_help("service").partition("Commands")[2]
    assert "install" in commands and "take-models" not in commands and "engines" not in commands
    assert "--stick" in render_help("service sync")
