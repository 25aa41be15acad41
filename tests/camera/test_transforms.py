import math

import numpy as np
import pytest

from berryscope.camera.transforms import TransformBuffer
from berryscope.errors import BerryscopeError
from berryscope.pipeline import PickingSettings, stream
from berryscope.simulator import Row, film, generate_positions
from tests.support.fake_stream import GroundTruthDetector

pytest.importorskip("rosbags")
from rosbags import rosbag2

from tests.support.ros import STORE, make_camera_messages, make_tf_message

IDENTITY, QUARTER_TURN = (0, 0, 0, 1), (0, 0, math.sqrt(0.5), math.sqrt(0.5))


@pytest.mark.parametrize("sign", [1, -1])
def test_transform_is_interpolated_and_chained_through_common_ancestor(sign):
    transforms = TransformBuffer()
    transforms.add_pose("world", "/base", None, (1, 0, 0), IDENTITY)
    transforms.add_pose("world", "tool", 5.2, (3, 0, 0), sign * np.array(QUARTER_TURN))
    transforms.add_pose("world", "tool", 5.0, (1, 0, 0), IDENTITY)
    transforms.add_pose("tool", "camera", None, (math.sqrt(2), 0, 0), IDENTITY)

    assert transforms.get_transform("base", "camera", 5.1)[:3, 3] == pytest.approx([2, 1, 0])


def test_long_interval_is_interpolated_only_if_frame_did_not_move():
    transforms = TransformBuffer()
    for time, x_m in ((0, 1), (2, 1), (4, 2)):
        transforms.add_pose("base", "tool", time, (x_m, 0, 0), IDENTITY)

    assert transforms.get_transform("base", "tool", 1)[0, 3] == 1
    for time in (-1, 3, 4.1):
        with pytest.raises(BerryscopeError, match="nearest pose of tool"):
            transforms.get_transform("base", "tool", time)


@pytest.mark.parametrize(
    "pose", [(0, (0, 0), IDENTITY), (0, (0, 0, 0), (0, 0, 0, 0)), (math.nan, (0, 0, 0), IDENTITY)], ids=str
)
def test_invalid_pose_is_rejected(pose):
    with pytest.raises(BerryscopeError, match="invalid pose of tool"):
        TransformBuffer().add_pose("base", "tool", *pose)


@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
def test_bag_positions_are_transformed_by_its_tf(tmp_path, storage):
    row, start_ns, frame_ns = Row(width=480, height=320, berry_pixels=24, sway=0), 5 * 10**9, 10**8
    scenes, step_m = list(film(row, generate_positions(5, 20), depth=True)), 20 * row.metres_per_pixel
    messages = []
    for number in range(-1, len(scenes)):  # each pose is stamped between two images, and recorded late
        stamp_ns, translation_m = start_ns + frame_ns * number + frame_ns // 2, ((number + 0.5) * step_m, 0, 0)
        messages.append((stamp_ns + 4 * frame_ns, "/tf", make_tf_message("base", "tool", stamp_ns, translation_m)))
    messages.append((start_ns + frame_ns, "/tf_static", make_tf_message("tool", "optical", 0, (0, 0.5, 0))))
    for number, scene in enumerate(scenes):
        stamp_ns = start_ns + frame_ns * number
        by_topic = make_camera_messages(scene, stamp_ns, "optical")
        messages += [(stamp_ns, f"/camera/{topic}", message) for topic, message in by_topic.items()]
    with rosbag2.Writer(tmp_path / "bag", version=9, storage_plugin=rosbag2.StoragePlugin[storage]) as writer:
        types = {topic: message.__msgtype__ for _, topic, message in messages}
        connections = {topic: writer.add_connection(topic, kind, typestore=STORE) for topic, kind in types.items()}
        for recorded_ns, topic, message in sorted(messages, key=lambda item: item[0]):
            writer.write(connections[topic], recorded_ns, STORE.serialize_cdr(message, types[topic]))

    *results, _ = stream(
        tmp_path / "bag", detector=GroundTruthDetector(scenes), picking=PickingSettings(robot_frame="base")
    )

    assert len(results) == len(scenes)
    for number, (result, scene) in enumerate(zip(results, scenes, strict=True)):
        errors_m = np.linalg.norm(result.robot_xyz_m - scene.xyz_m - (number * step_m, 0.5, 0), axis=1)
        assert np.median(errors_m) < 0.003
