import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest

from berryscope.apps.daemon.config import Config
from berryscope.camera.transforms import build_matrix
from berryscope.simulator import Row, film, generate_positions
from tests.support.cameras import wait_until
from tests.support.command import run_berryscope
from tests.support.fake_stream import GroundTruthDetector
from tests.support.ros import FakeRosGraph, make_camera_messages, make_message, make_tf_message

SCENES = list(film(Row(width=480, height=320, berry_pixels=24, parallax=0.3), generate_positions(4, 10), depth=True))


def test_node_publishes_2d_and_3d_detections_for_each_image(tmp_path, monkeypatch):
    graph = FakeRosGraph(monkeypatch)
    monkeypatch.setattr("berryscope.apps.daemon.run.Detector", lambda *_: GroundTruthDetector(SCENES))
    config = Config().with_options(None, "left-arm").with_overrides("log", folder=tmp_path)
    published = {name: graph.published[f"/left_arm/{name}"] for name in ("berries", "picks", "berries_3d", "picks_3d")}

    def publish_inputs(daemon):
        try:
            for number, scene in enumerate(SCENES, 1):
                for topic, message in make_camera_messages(scene, time.time_ns(), "left_optical").items():
                    graph.publish(f"/left_arm/{topic}", message)
                wait_until(lambda number=number: len(graph.published["/left_arm/clusters_3d"]) == number)
            graph.publish("/left_arm/command", make_message("std_msgs/String", data='{"command": "end_pass"}'))
            wait_until(lambda: len(graph.published["/left_arm/events"]) == 2)
        finally:
            daemon.stream.stop()

    node = import_module("berryscope.apps.ros.node")
    with node.open_ros_node(config, [], "R7", None) as daemon, daemon, ThreadPoolExecutor() as pool:
        publisher = pool.submit(publish_inputs, daemon)
        daemon.run(lambda event: None)
        publisher.result()

    truth, images = SCENES[-1], graph.published["/left_arm/image"]
    boxes_2d, picks, boxes_3d, picks_3d = (messages[-1].detections for messages in published.values())
    assert all(
        [item.header for item in messages] == [image.header for image in images] for messages in published.values()
    )
    centers = np.array([(item.bbox.center.position.x, item.bbox.center.position.y) for item in boxes_2d])
    sizes = np.array([(item.bbox.size_x, item.bbox.size_y) for item in boxes_2d])
    assert np.c_[centers - sizes / 2, centers + sizes / 2] == pytest.approx(truth.berries.boxes, abs=0.01)
    positions = np.array([[getattr(item.bbox.center.position, axis) for axis in "xyz"] for item in boxes_3d])
    assert np.median(np.linalg.norm(positions - truth.xyz_m, axis=1)) < 0.005
    assert np.median([item.bbox.size.x for item in boxes_3d]) == pytest.approx(0.014, rel=0.3)
    assert [item.id for item in boxes_2d] == [item.id for item in boxes_3d] and len(
        {item.id for item in boxes_2d}
    ) == len(boxes_2d)
    assert [item.id for item in picks] == [item.id for item in picks_3d]
    assert {item.results[0].hypothesis.class_id for item in picks} == {"mature"}
    cluster = graph.published["/left_arm/clusters_3d"][-1].detections[0]
    assert cluster.results[0].hypothesis.class_id == "mature"
    assert sum(result.hypothesis.score for result in cluster.results) == pytest.approx(1)
    assert [item.data for item in graph.published["/left_arm/camera_up"]] == [False, True]
    events = [json.loads(message.data) for message in graph.published["/left_arm/events"]]
    summary = next(event for event in events if event["type"] == "summary")
    assert (summary["type"], summary["plot"], summary["camera"]) == ("summary", "R7", "left-arm")
    assert "ros" not in [thread.name for thread in threading.enumerate()]


def test_node_publishes_picks_in_robot_frame_from_tf_and_acknowledges_broadcast(tmp_path, monkeypatch):
    graph = FakeRosGraph(monkeypatch)
    monkeypatch.setattr("berryscope.apps.daemon.run.Detector", lambda *_: GroundTruthDetector(SCENES))
    config = Config().with_options(None, "wrist", tmp_path).with_overrides("picking", robot_frame="base")

    def publish_scene(number):
        stamp_ns = (number + 1) * 10**8  # simulation time
        graph.publish("/tf", make_tf_message("base", "tool", stamp_ns, (0, 0, 0.5)))
        for topic, message in make_camera_messages(SCENES[number], stamp_ns, "optical").items():
            graph.publish(f"/wrist/{topic}", message)
        wait_until(lambda: len(graph.published["/wrist/frame"]) > number)
        return json.loads(graph.published["/wrist/frame"][-1].data)["picks"]

    def run_robot(daemon):
        try:
            graph.publish("/tf_static", make_tf_message("tool", "optical", 0, (0, 0, 0), (-0.5, 0.5, -0.5, 0.5)))
            pick = publish_scene(0)[0]
            command = {"command": "picked", "request_id": "a", "camera": "wrist", "track_id": pick["track_id"]}
            graph.publish("/berryscope/all/command", make_message("std_msgs/String", data=json.dumps(command)))
            wait_until(lambda: graph.published["/wrist/events"])
            publish_scene(1)
            return pick
        finally:
            daemon.stream.stop()

    node = import_module("berryscope.apps.ros.node")
    with node.open_ros_node(config, [], None, None) as daemon, daemon, ThreadPoolExecutor() as pool:
        robot = pool.submit(run_robot, daemon)
        daemon.run(lambda event: None)
        pick = robot.result()

    (before, after), (x, y, z) = graph.published["/wrist/picks_3d"], pick["xyz_m"]
    position, rotation = before.detections[0].bbox.center.position, before.detections[0].bbox.center.orientation
    assert before.header.frame_id == "base"
    assert [position.x, position.y, position.z] == pytest.approx([z, -x, 0.5 - y], abs=0.001)
    z_axis = build_matrix((0, 0, 0), (rotation.x, rotation.y, rotation.z, rotation.w))[:3, 2]
    assert z_axis == pytest.approx(pick["robot_approach"], abs=0.002)
    ack = json.loads(graph.published["/wrist/events"][0].data)
    assert (ack["type"], ack["request_id"], ack["ok"]) == ("ack", "a", True)
    assert after.detections and str(pick["track_id"]) not in [item.id for item in after.detections]


def test_command_without_ros_prints_remedy():
    result = run_berryscope("ros", "--ros-args", "-r", "image:=/color", check=False)

    assert result.returncode == 1 and "source its setup.bash" in result.stderr
