"""`berryscope ros`"""

import typer

from berryscope.apps.cli.console import create_app
from berryscope.apps.cli.options import (
    CameraNameOption,
    ConfigOption,
    DetectorOption,
    PlotOption,
    SideOption,
    SourceOption,
)
from berryscope.apps.cli.selection import LogOption
from berryscope.apps.cli.terminal_runner import print_passes, run_in_terminal

app = create_app()


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def ros(
    context: typer.Context,
    config: ConfigOption = None,
    camera: CameraNameOption = None,
    source: SourceOption = None,
    log: LogOption = None,
    plot: PlotOption = None,
    side: SideOption = None,
    model: DetectorOption = None,
) -> None:
    """Run the daemon as a ROS 2 node that publishes 2D and 3D detections.

    Without --source it subscribes to image, depth and camera_info. Pass --ros-args and its arguments last.
    """
    if context.args and context.args[0] != "--ros-args":
        context.fail(f"No such option: {context.args[0]}")

    from berryscope.apps.daemon.config import load_config
    from berryscope.apps.ros.node import open_ros_node

    settings = load_config(config).with_options(source, camera, log, bundle=model)
    with open_ros_node(settings, context.args, plot, side) as daemon:
        run_in_terminal(daemon, False, lambda summaries: print_passes(daemon, summaries))
