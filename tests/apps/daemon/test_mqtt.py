import re
import shutil
import signal
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from berryscope.apps.daemon.config import MqttSection
from berryscope.apps.daemon.mqtt import MqttBridge, MqttConnection
from berryscope.errors import BerryscopeError
from berryscope.pipeline import stream
from tests.support.broker import PASSWORD, TOPIC, Broker, Subscriber
from tests.support.cameras import wait_until
from tests.support.certificates import create_self_signed_certificate
from tests.support.daemon import DaemonProcess
from tests.support.fake_stream import GroundTruthDetector, make_video_camera, simulate_scenes


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as running:
        yield running


def test_subscriber_receives_frames_sends_commands_and_gets_last_will(tmp_path, broker):
    with Subscriber(broker) as robot:
        robot.send_command(command="start_pass", plot="last week's", retain=True)
        with DaemonProcess(tmp_path, mqtt=broker.settings, clips={}) as daemon:
            assert robot.wait_for_message("available") == "online"
            frame = robot.wait_for_message("frame", lambda frame: frame["picks"])
            assert (frame["version"], frame["so_far"]["plot"]) == (1, None)
            assert frame["captured_at"].endswith("Z") and frame["id"].startswith(frame["device"])
            best = frame["berries"][frame["picks"][0]["berry"]]
            assert (best["maturity"], best["track_id"]) == ("mature", frame["picks"][0]["track_id"])
            robot.wait_for_message("health", lambda health: health["camera"]["state"] == "up")

            robot.send_command(command="start_pass", plott="A1")
            assert "plott" in robot.wait_for_message("error")["reason"]
            robot.send_command(command="start_pass", plot=17, side="left")
            robot.wait_for_message("frame", lambda frame: frame["so_far"]["plot"] == "17")
            robot.send_command(command="save_clip")
            assert Path(robot.wait_for_message("clip")["file"]).stat().st_size
            daemon.process.send_signal(signal.SIGUSR1)
            wait_until(lambda: daemon.stderr.count("Saved a clip") == 2)
            robot.send_command(command="end_pass")
            assert robot.wait_for_message("summary", lambda summary: summary["plot"] == "17")["finished"]

            daemon.stop(signal.SIGKILL)
            assert robot.wait_for_message("available") == "offline"
    assert PASSWORD not in daemon.stderr + str(daemon.health)


def test_frozen_broker_drops_frames_without_blocking_or_queue_growth(tmp_path, broker):
    scenes = simulate_scenes(1)
    result, _ = stream(make_video_camera(scenes), detector=GroundTruthDetector(scenes))
    with closing(MqttBridge(MqttSection(**broker.settings), "device", None, tmp_path, None)) as mqtt:
        wait_until(lambda: not mqtt.problem)
        broker.freeze()

        def drops_every_frame():
            before = mqtt.dropped_count
            for _ in range(200):
                mqtt.publish_event(result)
            return mqtt.dropped_count - before == 200

        wait_until(drops_every_frame)
        assert len(mqtt._client._out_packet) <= 6


def test_wrong_password_is_reported_as_login_failure(broker):
    with closing(MqttConnection(MqttSection(**broker.settings | {"password": "wrong"}))) as connection:
        connection.open()
        wait_until(lambda: "check username and password" in connection.problem)


def test_daemons_on_one_device_use_distinct_client_ids(tmp_path, broker):
    settings = MqttSection(**broker.settings)
    identities = [(None, tmp_path / "one"), (None, tmp_path / "other"), ("left", tmp_path), ("right", tmp_path)]
    with Subscriber(broker) as robot, ExitStack() as stack:
        daemons = [
            stack.enter_context(closing(MqttBridge(settings, "device", *identity, None))) for identity in identities
        ]
        for topic in ("left/available", "right/available"):
            wait_until(lambda topic=topic: f"{TOPIC}/{topic}" in [message.topic for message in robot.received])
        wait_until(lambda: len(robot.get_messages("available")) >= 2)

        assert robot.get_messages("available") == ["online", "online"]
        assert len({daemon._client._client_id for daemon in daemons}) == 4


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_client_certificate_connects_and_tls_errors_name_the_setting(tmp_path):
    certificate, key = create_self_signed_certificate(tmp_path, "broker", "IP:127.0.0.1")
    other_certificate, other_key = create_self_signed_certificate(tmp_path, "stranger", "IP:127.0.0.1")
    options = [f"certfile {certificate}", f"keyfile {key}", f"cafile {certificate}"]
    with Broker(tmp_path, *options, "require_certificate true") as broker:
        for files, expected_error in (
            ({"ca_file": certificate, "cert_file": certificate, "key_file": key}, None),
            ({"ca_file": certificate}, "requires a client certificate"),
            ({"ca_file": certificate, "cert_file": other_certificate, "key_file": other_key}, "trusts cert_file"),
            ({}, "set tls = true"),
        ):
            with closing(MqttConnection(MqttSection(**broker.settings, **files))) as connection:
                connection.open()
                wait_until(lambda: "unreachable" not in (connection.problem or ""))
                assert expected_error in connection.problem if expected_error else connection.is_connected
        with pytest.raises(BerryscopeError, match=r"stranger\.key.*unencrypted private key"):
            MqttConnection(MqttSection(**broker.settings, cert_file=certificate, key_file=other_key))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
@pytest.mark.parametrize(
    ("address", "trusted", "expected_error"),
    [
        ("IP:127.0.0.1", "broker", None),
        ("IP:127.0.0.1", "stranger", "self.signed"),
        ("IP:127.0.0.1", None, "self.signed"),
        ("DNS:another-broker", "broker", "mismatch"),
    ],
)
def test_tls_requires_trusted_ca_and_matching_host(tmp_path, address, trusted, expected_error):
    certificate, key = create_self_signed_certificate(tmp_path, "broker", address)
    create_self_signed_certificate(tmp_path, "stranger", address)
    with Broker(tmp_path, f"certfile {certificate}", f"keyfile {key}") as broker:
        settings = MqttSection(**broker.settings, tls=True, ca_file=trusted and tmp_path / f"{trusted}.pem")
        with closing(MqttConnection(settings)) as connection:
            connection.open()
            wait_until(lambda: connection.is_connected or "certificate" in (connection.problem or ""))

            assert connection.is_connected == (expected_error is None)
            assert expected_error is None or re.search(f"untrusted certificate .*{expected_error}", connection.problem)
