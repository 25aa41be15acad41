import os
import re
import resource
import signal
import socket
import subprocess
import sys

import pytest

from berryscope.apps.daemon.health import read_temperature_c
from berryscope.pictures import read_picture
from tests.support.cameras import TIMEOUT_S, write_video
from tests.support.command import parse_json_lines, run_berryscope
from tests.support.daemon import DaemonProcess, read_records_of_kind
from tests.support.fake_stream import simulate_scenes
from tests.support.rtsp import RtspServer

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("torch onnx flask werkzeug waitress paho fsspec segno ifaddr gpsdclient".split()))
sys.addaudithook(lambda event, _: sys.exit(event) if event in ("socket.connect", "socket.getaddrinfo") else None)
from berryscope.apps.cli import main
main()
"""


def run_without_extras(*arguments, **options):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def count_logged_berries(log):
    return sum(sum(record["counts"].values()) for record in read_records_of_kind(log, "berries"))


def test_demo_counts_simulated_row_without_extras_or_network(tmp_path):
    result = run_without_extras("demo", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    counted, truth = (int(re.search(rf"{row}(\s+(\d+)){{4}}", result.stdout)[2]) for row in ("Counted", "Known truth"))
    assert "simulated" in result.stdout
    assert counted == pytest.approx(truth, rel=0.2)
    assert count_logged_berries(tmp_path / "berryscope-demo/log") == counted
    assert read_picture(tmp_path / "berryscope-demo/overlay.jpg").shape == (720, 1280, 3)


def test_video_json_output_ends_with_summary(tmp_path):
    video = write_video(tmp_path / "row.mp4", (scene.picture for scene in simulate_scenes(12)))

    result = run_without_extras("run", "--source", video, "--log", tmp_path / "log", "--json", "--plot", "A1")

    *frames, summary = parse_json_lines(result.stdout)
    assert result.returncode == 0, result.stderr
    assert [(frame["type"], frame["frame"]) for frame in frames] == [("frame", number) for number in range(12)]
    assert (summary["type"], summary["plot"], summary["finished"]) == ("summary", "A1", True)
    assert sum(summary["counts"].values()) == count_logged_berries(tmp_path / "log") > 0


@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        ([], "pass --source"),
        (["--source", "missing.mp4"], "missing.mp4: no such file or camera"),
        (["--config", "missing.toml"], "missing.toml: No such file"),
        (["--source", "simulator", "--page"], 'pip install ".[field]"'),
    ],
)
def test_missing_input_prints_single_error_line(tmp_path, arguments, expected_hint):
    result = run_without_extras("run", *arguments, cwd=tmp_path)

    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1), result.stderr
    assert expected_hint in result.stderr


def test_second_daemon_is_rejected_and_status_shows_first(tmp_path):
    with DaemonProcess(tmp_path, "--plot", "A1") as daemon:
        daemon.wait_for_frames(3)
        second = run_berryscope("run", "--config", daemon.config, check=False)
        status_output = run_berryscope("status", "--log", daemon.log).stdout
        findings = parse_json_lines(run_berryscope("doctor", "--config", daemon.config, "--json", check=False).stdout)
        daemon.wait_for_frames(1)

    assert second.returncode == 1 and "another `berryscope run`" in second.stderr
    assert all(word in status_output for word in ("frames/s", "Temperature", "MB free", "A1"))
    # On a busy machine, dropped frames may cause a tracking loss.
    assert any(re.search("a daemon runs|tracking is lost", finding["message"]) for finding in findings)
    stopped = run_berryscope("status", "--log", daemon.log, "--json", check=False)
    assert (stopped.returncode, parse_json_lines(stopped.stdout)[0]["state"]) == (1, "stopped")


def test_pass_resumes_after_sigterm_and_sigkill_and_ends_on_sigint(tmp_path):
    with DaemonProcess(tmp_path, "--json", "--plot", "A1") as daemon:
        daemon.wait_for_frames(8)
        assert daemon.stop(signal.SIGTERM) == 0
        first = parse_json_lines(daemon.stdout)[-1]
    assert (first["type"], first["finished"]) == ("summary", False)
    assert sum(first["counts"].values()) == count_logged_berries(daemon.log) > 0
    assert len(read_records_of_kind(daemon.log, "frame")) == first["frames"]

    with DaemonProcess(tmp_path) as daemon:
        daemon.wait_for_frames(8)
    with DaemonProcess(tmp_path, "--json") as daemon:
        daemon.wait_for_frames(2)
        assert daemon.stop(signal.SIGINT) == 0
        last = parse_json_lines(daemon.stdout)[-1]

    assert (last["pass_id"], last["plot"], last["finished"]) == (first["pass_id"], "A1", True)
    assert sum(last["counts"].values()) == count_logged_berries(daemon.log) >= sum(first["counts"].values())
    assert [end["counts"] for end in read_records_of_kind(daemon.log, "pass_end")] == [last["counts"]]


def test_sigterm_exits_with_complete_log_while_camera_hangs(tmp_path):
    video = write_video(tmp_path / "row.mp4", (scene.picture for scene in simulate_scenes(30)), fps=10)
    with RtspServer(tmp_path, video) as server:
        camera = {"source": server.url, "timeout_s": 600}
        with DaemonProcess(tmp_path, "--json", camera=camera) as daemon:
            daemon.wait_for_frames(3)
            server.freeze()
            assert daemon.stop() == 0

    assert len(read_records_of_kind(daemon.log, "frame")) == parse_json_lines(daemon.stdout)[-1]["frames"]


def test_sigterm_exits_while_stdout_is_blocked(tmp_path):
    with DaemonProcess(tmp_path, "--json", stdout=subprocess.PIPE) as daemon, daemon.process.stdout:
        frames = daemon.wait_for_frames(30)["frames"]  # enough output to fill the pipe
        assert daemon.stop() == 0

    assert len(read_records_of_kind(daemon.log, "frame")) >= frames


def test_systemd_receives_ready_watchdog_and_stopping(tmp_path):
    address = f"berryscope-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{address}")
        systemd.settimeout(TIMEOUT_S)
        notifications = iter(lambda: systemd.recv(4096).decode().splitlines(), None)
        with DaemonProcess(tmp_path, env={**os.environ, "NOTIFY_SOCKET": f"@{address}"}) as daemon:
            assert next(notifications) == ["READY=1"]
            assert next(lines for lines in notifications if "WATCHDOG=1" in lines)[0].startswith("STATUS=")
            daemon.process.terminate()
            assert ["STOPPING=1"] in notifications


def test_full_disk_is_reported_and_loses_no_records(tmp_path):
    with DaemonProcess(tmp_path, "--json", stdout=subprocess.DEVNULL) as daemon:
        daemon.wait_for_frames(2)
        _, no_limit = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (8192, no_limit))
        health = daemon.wait_for_health(lambda health: health["state"] == "bad")
        assert health["problems"][0]["part"] == "log"
        daemon.wait_for_frames(5)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (no_limit, no_limit))
        frames = daemon.wait_for_health(lambda health: health["log"]["ok"])["frames"]
        assert daemon.stop() == 0

    assert len(read_records_of_kind(daemon.log, "frame")) >= frames


def test_temperature_is_maximum_of_valid_sensors(tmp_path):
    for number, (kind, reading) in enumerate([("cpu", "61250\n"), ("PMIC-Die", "100000\n"), ("cv0", ""), ("gpu", "5")]):
        (zone := tmp_path / f"thermal_zone{number}").mkdir()
        (zone / "type").write_text(f"{kind}\n")
        (zone / "temp").write_text(reading)

    assert read_temperature_c(tmp_path) == 61.2
    assert read_temperature_c(tmp_path / "none") is None
