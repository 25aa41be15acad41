"""Start one camera's node: ros2 launch ros/berryscope.launch.py camera:=left image:=/left/color/image_raw"""

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess, OpaqueFunction

OPTIONS = {
    "camera": "The camera's name, which is also the node's namespace",
    "config": "A TOML configuration file",
    "source": "A camera to read directly, instead of the topics",
    "model": "A detector: a bundle directory or a shipped model",
}
TOPICS = {
    "image": "The topic of the color images",
    "depth": "The topic of the aligned depth images",
    "camera_info": "The topic of the color camera's intrinsics",
}
PARAMETERS = {
    "compressed": "true if the images are sensor_msgs/CompressedImage",
    "reliable": "true to subscribe reliably",
    "frame_id": "The frame of the detections, with source",
}


def create_process(context: LaunchContext) -> list[ExecuteProcess]:
    """Return the node's process. Empty launch arguments are omitted, so that the configuration applies."""
    values = context.launch_configurations
    command = [values["executable"], "ros", *(f"--{name}={values[name]}" for name in OPTIONS if values[name])]
    command.append("--ros-args")
    for flag, names in (("--remap", TOPICS), ("--param", PARAMETERS)):
        command += [part for name in names if values[name] for part in (flag, f"{name}:={values[name]}")]
    return [ExecuteProcess(cmd=command, output="screen", sigterm_timeout="10")]


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription(
        [
            DeclareLaunchArgument("executable", default_value="berryscope", description="Berryscope's command"),
            *(
                DeclareLaunchArgument(name, default_value="", description=description)
                for name, description in (OPTIONS | TOPICS | PARAMETERS).items()
            ),
            OpaqueFunction(function=create_process),
        ]
    )
