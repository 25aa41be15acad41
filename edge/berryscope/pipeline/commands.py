"""Commands to a running stream and their acknowledgements, which are the same in Python, MQTT and ROS."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from berryscope.errors import format_user_error, format_validation_error
from berryscope.pipeline.events import build_message
from berryscope.pipeline.stages import Stream
from berryscope.tables.names import Name


class _Command(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    version: Literal[1] = 1
    command: Literal["start_pass", "end_pass", "discard_pass", "save_clip", "picked", "failed", "pause", "resume"]
    request_id: Annotated[str, Field(max_length=200)] | None = None
    plot: Name | None = None
    side: Name | None = None
    cultivar: Name | None = None
    track_id: int | None = None
    camera: str | None = None
    """The camera that assigned `track_id`."""
    robot_xyz_m: tuple[float, float, float] | None = None


def send_command(streams: Stream | Iterable[Stream], command: str, **fields: Any) -> list[dict[str, Any]]:
    """Run `command` on each of `streams`, and return their `ack` messages. docs/reference/messages.md has `fields`."""
    targets = [streams] if isinstance(streams, Stream) else list(streams)
    return [execute_command(target, {"command": command, **fields}, len(targets) > 1) for target in targets]


def execute_command(stream: Stream, fields: dict[str, Any], is_broadcast: bool) -> dict[str, Any]:
    """Run the command in `fields`, and return its `ack`. `is_broadcast` is whether other cameras receive it too."""
    try:
        command, results = _Command.model_validate(fields), {}
        match command.command:
            case "start_pass":
                stream.start_pass(command.plot, command.side, command.cultivar)
            case "end_pass":
                stream.end_pass()
            case "discard_pass":
                stream.discard_pass()
            case "save_clip":
                results["file"] = str(stream.save_clip().absolute())
            case "pause" | "resume":
                stream.planner.is_paused = command.command == "pause"
            case "picked" | "failed":
                is_own_track = command.camera == stream.camera_name if command.camera else not is_broadcast
                track_id = command.track_id if is_own_track else None
                stream.planner.exclude_berry(track_id, command.robot_xyz_m, command.command == "picked")
    except ValidationError as error:
        return build_ack(stream.camera_name, fields, format_validation_error(error))
    except Exception as error:  # the sender is waiting, also after a bug
        return build_ack(stream.camera_name, fields, format_user_error(error) or repr(error))
    return build_ack(stream.camera_name, fields, None) | results


def build_ack(camera: str | None, fields: dict[str, Any], reason: str | None) -> dict[str, Any]:
    """Return the `ack` of the command in `fields`, which was rejected if there is a `reason`."""
    echoed = {name: fields.get(name) for name in ("request_id", "command")}
    return build_message("ack", camera=camera, **echoed, ok=reason is None, reason=reason)
