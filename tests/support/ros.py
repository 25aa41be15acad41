"""ROS 2 without an installation: the real message definitions through rosbags, and a fake rclpy transport.

Every message crosses it as CDR bytes, as it would cross DDS. rosbags has the standard packages. The fields of
vision_msgs are those of its release 4 (github.com/ros-perception/vision_msgs), which Humble and later ship.
"""

import queue
import sys
from collections import defaultdict
from types import ModuleType, SimpleNamespace

import numpy as np
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

VISION_MSGS = {
    "Point2D": "float64 x\nfloat64 y",
    "Pose2D": "vision_msgs/Point2D position\nfloat64 theta",
    "BoundingBox2D": "vision_msgs/Pose2D center\nfloat64 size_x\nfloat64 size_y",
    "BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
    "ObjectHypothesis": "string class_id\nfloat64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose",
    "Detection2D": "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox2D bbox\nstring id",
    "Detection3D": "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox3D bbox\nstring id",
    "Detection2DArray": "std_msgs/Header header\nDetection2D[] detections",
    "Detection3DArray": "std_msgs/Header header\nDetection3D[] detections",
}
STORE = get_typestore(Stores.ROS2_HUMBLE)
for name, fields in VISION_MSGS.items():
    STORE.register(get_types_from_msg(fields, f"vision_msgs/msg/{name}"))


def make_message(kind, **fields):
    return STORE.types[kind.replace("/", "/msg/")](**fields)


def make_tf_message(parent, frame, nanoseconds, translation_m, quaternion_xyzw=(0, 0, 0, 1)):
    stamp = make_message("builtin_interfaces/Time", sec=nanoseconds // 10**9, nanosec=nanoseconds % 10**9)
    transform = make_message(
        "geometry_msgs/Transform",
        translation=STORE.types["geometry_msgs/msg/Vector3"](*translation_m),
        rotation=STORE.types["geometry_msgs/msg/Quaternion"](*quaternion_xyzw),
    )
    header = make_message("std_msgs/Header", stamp=stamp, frame_id=parent)
    stamped = make_message("geometry_msgs/TransformStamped", header=header, child_frame_id=frame, transform=transform)
    return make_message("tf2_msgs/TFMessage", transforms=[stamped])


def make_camera_messages(scene, nanoseconds, frame_id):
    """Return the messages for `scene` by topic, as a RealSense node publishes them."""
    stamp = make_message("builtin_interfaces/Time", sec=nanoseconds // 10**9, nanosec=nanoseconds % 10**9)
    height, width = scene.picture.shape[:2]
    common = {
        "header": make_message("std_msgs/Header", stamp=stamp, frame_id=frame_id),
        "height": height,
        "width": width,
    }

    def make_image(pixels, encoding):
        data = np.ascontiguousarray(pixels).view(np.uint8).ravel()
        return make_message(
            "sensor_msgs/Image", **common, encoding=encoding, is_bigendian=0, step=data.size // height, data=data
        )

    fx, fy, cx, cy = scene.intrinsics
    k = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    roi = make_message("sensor_msgs/RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False)
    matrices = {"d": np.zeros(5), "k": k.ravel(), "r": np.eye(3).ravel(), "p": np.c_[k, np.zeros(3)].ravel()}
    return {
        "camera_info": make_message(
            "sensor_msgs/CameraInfo",
            **common,
            distortion_model="plumb_bob",
            **matrices,
            binning_x=0,
            binning_y=0,
            roi=roi,
        ),
        "depth": make_image(np.rint(1000 * scene.depth).astype(np.uint16), "16UC1"),
        "image": make_image(scene.picture[..., ::-1], "rgb8"),
    }


class FakeRosGraph:
    """Installs itself as rclpy. `published` maps each topic to its messages."""

    def __init__(self, monkeypatch):
        self.published = defaultdict(list)
        self._callbacks, self._work = {}, queue.Queue()
        policies = SimpleNamespace(TRANSIENT_LOCAL=1, RELIABLE=1, BEST_EFFORT=2)
        executor = SimpleNamespace(add_node=id, spin=self._spin_executor, shutdown=lambda: self._work.put(None))
        modules = {
            "rclpy": {"init": dict, "try_shutdown": dict, "create_node": self._create_node},
            "rclpy.executors": {"SingleThreadedExecutor": lambda: executor, "ExternalShutdownException": EOFError},
            "rclpy.qos": {"QoSProfile": dict, "DurabilityPolicy": policies, "ReliabilityPolicy": policies},
            "rclpy.signals": {"SignalHandlerOptions": SimpleNamespace(NO=0)},
        }
        for kind, message in STORE.types.items():
            modules.setdefault(".".join(kind.split("/")[:2]), {})[kind.split("/")[2]] = message
        for name, members in modules.items():
            vars(module := ModuleType(name)).update(members)
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.delitem(sys.modules, "berryscope.apps.ros.node", raising=False)

    def publish(self, topic, message):
        received = STORE.deserialize_cdr(STORE.serialize_cdr(message, message.__msgtype__), message.__msgtype__)
        self.published[topic].append(received)
        if topic in self._callbacks:
            kind, callback = self._callbacks[topic]
            assert isinstance(received, kind)
            self._work.put(lambda: callback(received))

    def _spin_executor(self):
        for work in iter(self._work.get, None):
            work()

    def _create_node(self, _name, namespace):
        def resolve_topic(topic):
            if topic.startswith("/"):
                return topic
            return f"/{namespace}/{topic}" if namespace else f"/{topic}"

        def create_publisher(kind, topic, _qos):
            def publish(message):
                assert isinstance(message, kind)
                self.publish(resolve_topic(topic), message)

            return SimpleNamespace(publish=publish, get_subscription_count=lambda: 1)

        return SimpleNamespace(
            declare_parameter=lambda _name, value: SimpleNamespace(value=value),
            resolve_topic_name=resolve_topic,
            create_publisher=create_publisher,
            create_subscription=lambda kind, topic, callback, _qos: self._callbacks.update(
                {resolve_topic(topic): (kind, callback)}
            ),
        )
