"""The ROS node: subscriptions and publishers around a daemon. docs/reference/ros.md lists the topics."""

import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from berryscope.apps.daemon.config import Config
from berryscope.apps.daemon.run import Daemon
from berryscope.apps.ros.messages import TOPICS, MessageBuilder
from berryscope.camera import Frame, PushedCamera
from berryscope.camera.ros_messages import DepthSynchronizer, to_pending_shot
from berryscope.errors import BerryscopeError
from berryscope.pipeline import CameraGap, Event, FrameResult

try:
    import rclpy
    from rclpy.executors import ExternalShutdownException, SingleThreadedExecutor
    from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
    from rclpy.signals import SignalHandlerOptions
except ImportError as error:
    raise BerryscopeError(
        f"ROS 2 can't be imported ({error}); source its setup.bash, and install Berryscope for the Python that ROS uses"
    ) from error

_EVENT_QUEUE_DEPTH = 100


@contextmanager
def open_ros_node(config: Config, ros_arguments: list[str], plot: str | None, side: str | None) -> Iterator[Daemon]:
    """Yield an unstarted daemon that reads the node's image topics, unless `config` sets a camera source."""
    rclpy.init(args=["berryscope", *ros_arguments], signal_handler_options=SignalHandlerOptions.NO)
    executor = SingleThreadedExecutor()
    spin_thread = threading.Thread(target=_spin_executor, args=(executor,), name="ros", daemon=True)
    try:
        node = rclpy.create_node("berryscope", namespace=_to_namespace(config.camera.name))
        bridge = _RosBridge(node, config, plot, side)
        executor.add_node(bridge.node)
        spin_thread.start()
        yield bridge.daemon
    finally:
        executor.shutdown()
        rclpy.try_shutdown()
        if spin_thread.is_alive():
            spin_thread.join()


class _RosBridge:
    def __init__(self, node: Any, config: Config, plot: str | None, side: str | None) -> None:
        self.node, self._builder = node, MessageBuilder(_find_message_type)
        self._frame_id = node.declare_parameter("frame_id", "camera_optical_frame").value
        is_compressed = node.declare_parameter("compressed", False).value
        is_reliable = node.declare_parameter("reliable", False).value
        self._camera_info: Any = None
        camera = None if config.camera.source else self._subscribe_to_camera(config, is_compressed, is_reliable)
        self.daemon = Daemon(config, plot, side, camera=camera)
        self.daemon.listeners.append(self._publish_event)
        self.daemon.health_listeners.append(lambda health: self._publish_json(self._health, health))

        # Reliable publishers are compatible with both reliable and best-effort subscribers.
        latest_only, latched = QoSProfile(depth=1), QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        string_type = _find_message_type("std_msgs/msg/String")
        self._detections = {
            name: node.create_publisher(_find_message_type(type_name), name, latest_only)
            for name, type_name in TOPICS.items()
        }
        self._camera_up = node.create_publisher(_find_message_type("std_msgs/msg/Bool"), "camera_up", latched)
        self._health = node.create_publisher(string_type, "health", latest_only)
        self._events = node.create_publisher(string_type, "events", QoSProfile(depth=_EVENT_QUEUE_DEPTH))
        self._frames = node.create_publisher(string_type, "frame", latest_only)
        queued = QoSProfile(depth=_EVENT_QUEUE_DEPTH)
        for topic, is_broadcast in (("command", False), ("/berryscope/all/command", True)):
            node.create_subscription(string_type, topic, self._make_command_callback(is_broadcast), queued)
        if config.picking.is_pose_streamed:
            tf_type, add_message = _find_message_type("tf2_msgs/msg/TFMessage"), self.daemon.transforms.add_tf_message
            all_latched = QoSProfile(depth=_EVENT_QUEUE_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
            node.create_subscription(tf_type, "/tf", lambda message: add_message(message, False), queued)
            node.create_subscription(tf_type, "/tf_static", lambda message: add_message(message, True), all_latched)
        self._is_up: bool | None = None
        self._publish_camera_state(False)

    def _subscribe_to_camera(self, config: Config, is_compressed: bool, is_reliable: bool) -> PushedCamera:
        camera = PushedCamera(f"ros:{self.node.resolve_topic_name('image')}", config.camera.settings)
        pairing = DepthSynchronizer()

        def push_pairs(pairs: list[tuple[Any, Any]]) -> None:
            for image, depth in pairs:
                self._frame_id = image.header.frame_id
                camera.push(to_pending_shot(image, depth, self._camera_info, topic=camera.name))

        # Best effort is compatible with any publisher, but one lost packet loses the whole image.
        reliability = ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT
        qos, image_type = QoSProfile(depth=2, reliability=reliability), "CompressedImage" if is_compressed else "Image"
        for type_name, name, callback in (
            (image_type, "image", lambda image: push_pairs(pairing.add_image(image))),
            ("Image", "depth", lambda depth: push_pairs(pairing.add_depth(depth))),
            ("CameraInfo", "camera_info", lambda info: setattr(self, "_camera_info", info)),
        ):
            self.node.create_subscription(_find_message_type(f"sensor_msgs/msg/{type_name}"), name, callback, qos)
        return camera

    def _publish_event(self, event: Event) -> None:
        if not isinstance(event, FrameResult):
            if isinstance(event, CameraGap):
                self._publish_camera_state(False)
            return self._publish_json(self._events, event.to_json())
        self._publish_camera_state(True)
        header = self._build_header(event.frame)
        for name, publisher in self._detections.items():
            # rclpy builds messages slowly, so skip topics without subscribers.
            if publisher.get_subscription_count() and (message := self._builder.build_message(name, event, header)):
                publisher.publish(message)
        if self._frames.get_subscription_count():
            self._publish_json(self._frames, event.to_json())

    def _build_header(self, frame: Frame) -> Any:
        """Return a header with the image's exact stamp, which subscribers use to match detections to it."""
        stamp_ns = round(frame.captured_at * 1e9) if frame.stamp_ns is None else frame.stamp_ns
        seconds, nanoseconds = divmod(stamp_ns, 10**9)
        stamp = _find_message_type("builtin_interfaces/msg/Time")(sec=seconds, nanosec=nanoseconds)
        return _find_message_type("std_msgs/msg/Header")(stamp=stamp, frame_id=self._frame_id)

    def _publish_camera_state(self, is_up: bool) -> None:
        if is_up != self._is_up:
            self._is_up = is_up
            self._camera_up.publish(_find_message_type("std_msgs/msg/Bool")(data=is_up))

    def _publish_json(self, publisher: Any, fields: dict[str, Any]) -> None:
        publisher.publish(_find_message_type("std_msgs/msg/String")(data=json.dumps(fields)))

    def _make_command_callback(self, is_broadcast: bool) -> Callable[[Any], None]:
        reply = partial(self._publish_json, self._events)
        return lambda command: self.daemon.commands.submit(command.data.encode(), reply, is_broadcast)


def _spin_executor(executor: Any) -> None:
    with suppress(ExternalShutdownException):
        executor.spin()


def _find_message_type(name: str) -> Any:
    package, _, type_name = name.split("/")
    try:
        return getattr(import_module(f"{package}.msg"), type_name)
    except ModuleNotFoundError as error:
        remedy = f"sudo apt install ros-$ROS_DISTRO-{package.replace('_', '-')}"
        raise BerryscopeError(f"the ROS package {package} is missing; run: {remedy}") from error


def _to_namespace(camera: str | None) -> str | None:
    """Return `camera` as a valid ROS name: letters, digits and single underscores, with no leading digit."""
    return camera and re.sub(r"^(?=\d)", "camera_", re.sub(r"[^A-Za-z0-9]+", "_", camera))
