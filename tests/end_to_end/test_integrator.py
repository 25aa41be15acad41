"""RTSP camera -> daemon -> MQTT, with an outage of the camera and of the broker."""

from tests.support.broker import PASSWORD, Broker, Subscriber
from tests.support.cameras import write_video
from tests.support.command import parse_json_lines, run_berryscope
from tests.support.daemon import DaemonProcess
from tests.support.fake_stream import simulate_scenes
from tests.support.rtsp import RtspServer


def test_daemon_recovers_from_camera_and_broker_outages(tmp_path):
    video = write_video(tmp_path / "row.mp4", (scene.picture for scene in simulate_scenes(30)), fps=10)
    with (
        RtspServer(tmp_path, video) as camera,
        Broker(tmp_path) as broker,
        DaemonProcess(tmp_path, "--plot", "R7", camera={"source": camera.url}, mqtt=broker.settings) as daemon,
    ):
        with Subscriber(broker) as robot:
            assert robot.wait_for_message("available") == "online"
            before = robot.wait_for_message(
                "frame", lambda frame: frame["picks"] and any(frame["so_far"]["counts"].values())
            )

            camera.stop()
            health = robot.wait_for_message(
                "health", lambda health: health["camera"]["state"] == "down" and health["frames"]
            )
            assert health["state"] == "bad"
            assert robot.wait_for_message("gap")["reason"]
            assert all(frame["berries"] for frame in robot.get_messages("frame"))
            robot.received.clear()
            camera.start()
            assert robot.wait_for_message("frame")["frame"] > before["frame"]

        broker.stop()
        health = daemon.wait_for_health(lambda health: not health["mqtt"]["connected"])
        assert "mqtt" in [problem["part"] for problem in health["problems"]]
        daemon.wait_for_frames(10)
        broker.start()

        with Subscriber(broker) as robot:
            assert robot.wait_for_message("available") == "online"
            assert robot.wait_for_message("frame")["so_far"]["pass_id"] == before["so_far"]["pass_id"]
            assert daemon.stop() == 0
            summary = robot.wait_for_message("summary")
            assert robot.wait_for_message("available") == "offline"

    exported = run_berryscope("log", "export", "--log", daemon.log, "--format", "jsonl").stdout
    kinds = [record["kind"] for record in parse_json_lines(exported)]
    assert kinds.count("frame") == summary["frames"]
    assert kinds.count("gap") == kinds.count("gap_end") >= 1
    for secret in (camera.password, PASSWORD):
        assert secret not in exported + daemon.stdout + daemon.stderr + str(daemon.health)
