import json
import time

import pytest

from tests.support.broker import TOPIC, Broker, Subscriber
from tests.support.cameras import wait_until
from tests.support.daemon import SMALL_CAMERA, DaemonProcess

IDENTITY = [0, 0, 0, 1]


def test_picking_loop_over_mqtt_with_fixed_and_streamed_pose(tmp_path):
    hand_eye = {"robot_frame": "base", "camera_translation_m": [0, 0, 1], "camera_quaternion_xyzw": IDENTITY}

    def start_daemon(name, picking):
        (tmp_path / name).mkdir()
        camera = SMALL_CAMERA | {"name": name, "fps": 4}
        return DaemonProcess(tmp_path / name, camera=camera, mqtt=broker.settings, picking=picking)

    def publish_tool_pose():
        for offset_s in (-60, 60):  # equal poses are interpolated over any interval
            pose = {"frame": "tool", "time": time.time() + offset_s, "translation_m": [2, 0, 0]}
            robot.publish_payload("pose", json.dumps(pose | {"quaternion_xyzw": IDENTITY}))

    with (
        Broker(tmp_path) as broker,
        Subscriber(broker) as robot,
        start_daemon("mast", hand_eye),
        start_daemon("wrist", hand_eye | {"mount_frame": "tool"}) as wrist,
    ):
        assert robot.wait_for_message("wrist/frame")["picks"] == []
        wrist.wait_for_health(lambda health: "picking" in [problem["part"] for problem in health["problems"]])
        robot.publish_payload("pose", '{"frame": "tool"}')
        assert "invalid pose: time" in robot.wait_for_message("wrist/error")["reason"]
        publish_tool_pose()
        pick = robot.wait_for_message("wrist/frame", lambda frame: frame["picks"])["picks"][0]
        x, y, z = pick["xyz_m"]
        assert pick["robot_xyz_m"] == pytest.approx([x + 2, y, z + 1], abs=0.001)

        berry = {"camera": "wrist", "track_id": pick["track_id"], "robot_xyz_m": pick["robot_xyz_m"]}
        robot.send_command(command="failed", request_id=1, **berry)
        robot.send_command(command="pause", request_id="two")
        for name in ("mast", "wrist"):
            wait_until(lambda name=name: len(robot.get_messages(f"{name}/ack")) == 2)
            acks = [(ack["request_id"], ack["command"], ack["ok"]) for ack in robot.get_messages(f"{name}/ack")]
            assert acks == [(1, "failed", True), ("two", "pause", True)]
        wait_until(lambda: robot.get_messages("mast/frame")[-1]["paused"])
        messages = list(robot.received)
        last_ack = max(index for index, message in enumerate(messages) if message.topic == f"{TOPIC}/mast/ack")
        frames = [json.loads(item.payload) for item in messages[last_ack:] if item.topic == f"{TOPIC}/mast/frame"]
        assert not any(frame["picks"] for frame in frames)

        robot.publish_payload("mast/command", '{"command": "resume", "request_id": 3}')
        assert robot.wait_for_message("mast/ack", lambda ack: ack["request_id"] == 3)["ok"]
        robot.publish_payload("mast/command", '{"command": "picked", "request_id": 4, "track_id": 999999}')
        assert "unknown berry" in robot.wait_for_message("mast/ack", lambda ack: ack["request_id"] == 4)["reason"]
        robot.publish_payload("mast/command", "pause")
        assert "JSON object" in robot.wait_for_message("mast/ack")["reason"]
        assert len(robot.get_messages("wrist/ack")) == 2
