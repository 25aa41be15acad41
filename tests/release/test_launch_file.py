"""The ROS 2 launch file, with a fake `launch` package."""

import runpy
import sys
from types import SimpleNamespace

import typer

from berryscope.apps.cli import build_app
from tests.support.checkout import CHECKOUT


def test_launch_file_builds_valid_command(monkeypatch):
    defaults = {}
    actions = SimpleNamespace(
        DeclareLaunchArgument=lambda name, default_value, description: defaults.update({name: default_value}),
        OpaqueFunction=lambda function: function,
        ExecuteProcess=lambda cmd, **options: cmd,
    )
    monkeypatch.setitem(sys.modules, "launch", SimpleNamespace(LaunchContext=object, LaunchDescription=list))
    monkeypatch.setitem(sys.modules, "launch.actions", actions)
    *_, create_process = runpy.run_path(str(CHECKOUT / "ros/berryscope.launch.py"))["generate_launch_description"]()
    options = {"camera": "left", "config": "my robot.toml", "source": "csi", "model": "blbe-n"}
    arguments = defaults | options | {"image": "/left/image", "reliable": "true"}

    [[executable, name, *command_line]] = create_process(SimpleNamespace(launch_configurations=arguments))

    context = typer.main.get_command(build_app()).get_command(None, name).make_context(name, command_line)
    assert executable == "berryscope" and {key: str(context.params[key]) for key in options} == options
    assert context.args == ["--ros-args", "--remap", "image:=/left/image", "--param", "reliable:=true"]
