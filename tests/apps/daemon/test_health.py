"""The daemon in this process, with a fake camera."""

import sqlite3
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from berryscope.apps.daemon.config import Config
from berryscope.apps.daemon.health import build_stopped_report
from berryscope.apps.daemon.run import Daemon
from berryscope.apps.daemon.status import query_daemons
from berryscope.errors import BerryscopeError
from berryscope.storage.log.recovery import quarantine_log
from berryscope.system import paths
from tests.support.cameras import wait_until
from tests.support.daemon import read_records_of_kind
from tests.support.fake_stream import FakeCamera, GroundTruthDetector, feed_scenes, simulate_scenes

SCENES = simulate_scenes(60)


@pytest.fixture(autouse=True)
def detectors(monkeypatch):
    """The detectors opened so far, each named after the target of the active-model symlink."""
    opened = []

    def open_installed(*_):
        link = paths.get_active_model_link("detect")
        if (name := link.readlink().name if link.is_symlink() else "shipped") == "corrupt":
            raise BerryscopeError("corrupt: is not a model bundle")
        opened.append(GroundTruthDetector(SCENES, name))
        return opened[-1]

    monkeypatch.setattr("berryscope.apps.daemon.run.Detector", open_installed)
    monkeypatch.setattr("berryscope.apps.daemon.model_watcher._POLL_INTERVAL_S", 0.02)
    return opened


def make_daemon(log, plot="A1", camera=None):
    return Daemon(
        Config().with_options(None, camera).with_overrides("log", folder=log), plot, camera=FakeCamera(camera)
    )


def get_problems(daemon):
    return {problem["part"]: problem for problem in daemon.health.build_report()["problems"]}


def activate_model(name):
    link = paths.get_active_model_link("detect")
    link.parent.mkdir(exist_ok=True)
    link.with_name("next").symlink_to(name)
    link.with_name("next").replace(link)


def test_lost_tracking_sets_bad_health_immediately(tmp_path):
    with make_daemon(tmp_path) as daemon:
        feed_scenes(daemon.stream, SCENES[:5])
        assert "tracking" not in get_problems(daemon)
        feed_scenes(daemon.stream, [SCENES[(29 * number) % 60] for number in range(1, 9)])
        report = query_daemons(tmp_path)[0]

    assert (report["state"], report["problems"][0]["part"]) == ("bad", "tracking")
    assert report["so_far"]["partial"] == ["lost_tracking"]


def test_frozen_camera_sets_bad_health(tmp_path):
    with make_daemon(tmp_path) as daemon:
        feed_scenes(daemon.stream, [*SCENES[4:0:-1], *[SCENES[0]] * 6])
        daemon.stream.camera.seconds += 2
        daemon.stream.camera.push_item(SCENES[0])
        gap = next(iter(daemon.stream))
        report = query_daemons(tmp_path)[0]
        feed_scenes(daemon.stream, SCENES[1:2])
        assert "camera" not in get_problems(daemon)

    assert (gap.to_json()["cause"], report["state"], report["camera"]["state"]) == ("frozen", "bad", "down")
    assert "has frozen; restart the camera" in report["problems"][0]["message"]


def test_health_reports_too_small_detections_with_remedy(tmp_path, detectors):
    with make_daemon(tmp_path) as daemon:
        detectors[0].ground_truth = [replace(berries, too_small=True) for berries in detectors[0].ground_truth]
        feed_scenes(daemon.stream, SCENES[:2])

        assert "move closer" in get_problems(daemon)["size"]["message"]


@contextmanager
def hold_lock(lock):
    """Hold `lock` on another thread."""
    acquired, done = threading.Event(), threading.Event()

    def acquire_and_wait():
        with lock:
            acquired.set()
            done.wait()

    threading.Thread(target=acquire_and_wait).start()
    acquired.wait()
    try:
        yield
    finally:
        done.set()


def test_health_reports_stalled_writer_while_pipeline_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("berryscope.storage.log.background_writer.STALLED_SECONDS", 0.5)
    with make_daemon(tmp_path) as daemon, hold_lock(daemon.log._session.lock):
        daemon.stream.camera.push_item(SCENES[0])
        wait_until(lambda: query_daemons(tmp_path)[0]["state"] == "bad")

        assert get_problems(daemon)["log"]["serious"]


def test_health_reports_unsynced_records_of_corrupt_log(tmp_path):
    with make_daemon(tmp_path / "log") as daemon:
        feed_scenes(daemon.stream, SCENES[:30])
    quarantine_log(tmp_path / "log")

    with make_daemon(tmp_path / "log") as daemon:
        wait_until(lambda: daemon.health.build_report()["log"]["stranded"])
        assert "sync" in " ".join(problem["message"] for problem in daemon.health.build_report()["problems"])
    assert build_stopped_report(tmp_path / "log")["log"]["stranded"] > 30


def test_daemon_starts_with_corrupt_pass_snapshot(tmp_path):
    with make_daemon(tmp_path) as daemon:
        before = feed_scenes(daemon.stream, SCENES[:3]).so_far
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as database, database:
        assert database.execute("UPDATE state SET value = substr(value, 2) WHERE name GLOB 'pass*'").rowcount

    with make_daemon(tmp_path) as daemon:
        assert feed_scenes(daemon.stream, SCENES[3:5]).so_far.id not in (None, before.id)


def test_log_allows_one_daemon_per_camera(tmp_path):
    with make_daemon(tmp_path, "A1", "left"), make_daemon(tmp_path, "B1", "right"):
        plots = {report["camera"]["name"]: report["so_far"]["plot"] for report in query_daemons(tmp_path)}
        assert plots == {"left": "A1", "right": "B1"}
        assert query_daemons(tmp_path, "right")[0]["so_far"]["plot"] == "B1"
        with pytest.raises(BerryscopeError, match="another `berryscope run`"), make_daemon(tmp_path, "C1", "left"):
            pass


def test_model_reloads_between_passes_and_corrupt_model_is_ignored(tmp_path, detectors):
    with make_daemon(tmp_path) as daemon:
        pipeline = daemon.stream
        activate_model("delivered")
        wait_until(lambda: daemon.health.build_report()["next_model"] == "delivered")
        feed_scenes(pipeline, SCENES[:20])
        pipeline.start_pass("A2")
        feed_scenes(pipeline, SCENES[20:40])
        wait_until(lambda: hasattr(detectors[0], "is_closed"))

        activate_model("corrupt")
        wait_until(lambda: "model" in get_problems(daemon))
        pipeline.end_pass()
        assert daemon.health.build_report()["model"] == "delivered"
        paths.get_active_model_link("detect").unlink()
        wait_until(lambda: daemon.health.build_report()["model"] == "shipped" and "model" not in get_problems(daemon))

    logged = {(frame["plot"], frame["model"]) for frame in read_records_of_kind(tmp_path, "frame")}
    assert logged == {("A1", "shipped"), ("A2", "delivered")}
    assert (detectors[0].inference_count, detectors[1].inference_count) == (20, 20)


def test_model_reloads_immediately_without_plot_and_keeps_track_ids(tmp_path):
    with make_daemon(tmp_path, plot=None) as daemon:
        before = feed_scenes(daemon.stream, SCENES[:5])
        activate_model("delivered")
        wait_until(lambda: daemon.health.build_report()["model"] == "delivered")
        after = feed_scenes(daemon.stream, SCENES[5:6])

    assert after.so_far.id != before.so_far.id
    assert len(set(after.track_ids) & set(before.track_ids)) > 0.8 * len(after.track_ids)
