"""JSON commands and poses for a running daemon, received over MQTT or ROS."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.pipeline import Stream, TransformBuffer
from berryscope.pipeline.commands import build_ack, execute_command
from berryscope.pipeline.events import build_message

_MAX_COMMAND_BYTES = 4096
_MAX_PENDING_COMMANDS = 100
_logger = logging.getLogger(__name__)

ReplyCallback = Callable[[dict[str, Any]], object]


class _PoseMessage(BaseModel):
    model_config = ConfigDict(extra="forbid")

    frame: str = Field(max_length=200)
    time: float | AwareDatetime
    translation_m: list[float]
    quaternion_xyzw: list[float]


def add_json_pose(transforms: TransformBuffer, robot_frame: str | None, payload: bytes) -> None:
    """Add the JSON `payload`, which is a frame's pose in `robot_frame`, to `transforms`."""
    try:
        pose = _PoseMessage.model_validate_json(payload)
    except ValidationError as error:
        raise BerryscopeError(f"invalid pose: {format_validation_error(error)}") from None
    time = pose.time.timestamp() if isinstance(pose.time, datetime) else pose.time
    transforms.add_pose(robot_frame or "", pose.frame, time, pose.translation_m, pose.quaternion_xyzw)


class CommandExecutor:
    """Runs commands in order on a worker thread, so that saving a clip never blocks a network thread on disk I/O."""

    def __init__(self, camera: str | None) -> None:
        self.stream: Stream | None = None
        self.publish_lock = threading.Lock()
        """Held while a frame is published, so that no `ack` overtakes a frame that predates its command."""
        self._camera = camera
        self._executor = ThreadPoolExecutor(1, "commands")
        self._free_slots = threading.Semaphore(_MAX_PENDING_COMMANDS)

    def submit(self, payload: bytes, reply: ReplyCallback = lambda _: None, is_broadcast: bool = False) -> None:
        """Queue a JSON `payload`. `reply` receives its `ack`, after any `clip` or `error` message."""
        try:
            fields = from_json(payload, allow_inf_nan=False) if len(payload) <= _MAX_COMMAND_BYTES else None
        except ValueError:
            fields = None
        if not isinstance(fields, dict):
            fields, reason = {}, f"expected a JSON object of at most {_MAX_COMMAND_BYTES} bytes"
        elif not self.stream:
            reason = "the daemon is still starting; wait for its first health message"
        elif not self._free_slots.acquire(blocking=False):
            reason = f"{_MAX_PENDING_COMMANDS} commands are pending; send them more slowly"
        else:
            self._executor.submit(self._execute_command, self.stream, fields, reply, is_broadcast)
            return
        self._send_ack(build_ack(self._camera, fields, reason), reply)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _execute_command(
        self, stream: Stream, fields: dict[str, Any], reply: ReplyCallback, is_broadcast: bool
    ) -> None:
        ack = execute_command(stream, fields, is_broadcast)
        self._free_slots.release()
        with self.publish_lock:
            self._send_ack(ack, reply)

    def _send_ack(self, ack: dict[str, Any], reply: ReplyCallback) -> None:
        if not ack["ok"]:
            _logger.warning("Rejected a command: %r", ack["reason"])
            reply(build_message("error", camera=self._camera, reason=ack["reason"]))
        elif "file" in ack:
            _logger.info("Saved a clip: %s", ack["file"])
            reply(build_message("clip", camera=self._camera, file=ack["file"]))
        reply(ack)
