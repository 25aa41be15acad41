import json
import os
import threading
import time
from types import SimpleNamespace

import pytest

import berryscope
from berryscope.camera import Camera, CameraSettings, DamagedFile, Frame, Shot
from berryscope.errors import BerryscopeError
from berryscope.pictures import write_picture
from berryscope.pipeline import CameraGap, FrameResult, PassSummary, stream
from berryscope.pipeline.frame_dropping import FrameDropPolicy
from berryscope.simulator import true_counts
from berryscope.storage.log import FieldLog
from tests.support.cameras import wait_until
from tests.support.daemon import read_records_of_kind
from tests.support.fake_stream import FakeCamera, GroundTruthDetector, make_video_camera, simulate_scenes

SCENES = simulate_scenes(40)


def test_video_yields_every_frame_then_summary(tmp_path):
    *frames, summary = stream(
        make_video_camera(SCENES), detector=GroundTruthDetector(SCENES), log=tmp_path, plot=" A1 ", side="Left"
    )

    assert [result.frame.number for result in frames] == list(range(40))
    assert (summary.plot, summary.side, summary.frames, summary.finished) == ("A1", "left", 40, True)
    assert summary.counts == pytest.approx(true_counts(SCENES), abs=2)
    assert read_records_of_kind(tmp_path, "pass_end")[0]["counts"] == summary.counts
    assert [record["id"] for record in read_records_of_kind(tmp_path, "frame")] == [
        result.record_id for result in frames
    ]
    assert [record["role"] for record in read_records_of_kind(tmp_path, "picture")] == ["overlay", "clean"]


def test_stream_runs_with_only_a_source(berryscope_home):
    events = list(berryscope.stream("simulator:5", camera=CameraSettings(width=480, height=320)))

    assert [type(event) for event in events] == [FrameResult] * 5 + [PassSummary]
    message = json.loads(json.dumps(events[2].to_json()))
    assert message["berries"] and len({berry["track_id"] for berry in message["berries"]}) == len(message["berries"])
    assert all(message["berries"][pick["berry"]]["maturity"] == "mature" for pick in message["picks"])
    assert not (berryscope_home / "log").exists()


def test_slow_reader_of_live_camera_gets_newest_frame_and_full_count():
    camera = FakeCamera()
    with stream(camera, detector=GroundTruthDetector(SCENES)) as pipeline:
        for frame_count, scene in enumerate(SCENES, 1):
            camera.push_item(scene)
            wait_until(lambda frame_count=frame_count: pipeline.metrics.frame_count == frame_count)
        pipeline.stop()
        newest, summary = pipeline

    assert newest.frame.number == 39
    assert summary.counts == pytest.approx(true_counts(SCENES), abs=2)


def test_slow_detector_skips_to_newest_frame():
    camera, detector = FakeCamera(), GroundTruthDetector(SCENES)
    with stream(camera, detector=detector) as pipeline:
        detector.is_responsive.clear()
        for scene in SCENES[:10]:
            camera.push_item(scene)
        camera.push_item(BerryscopeError("all were shown"))
        wait_until(lambda: camera._in_gap)
        detector.is_responsive.set()
        wait_until(lambda: pipeline.metrics.outage_count)

        assert pipeline.metrics.frame_count <= 2
        assert pipeline.metrics.frame_count + pipeline.metrics.dropped_count == 10


@pytest.mark.parametrize(("inference_s", "expected_number", "dropped"), [(110, 2, 1), (20, 1, 0), (1000, 1, 0)])
def test_only_slightly_slower_detector_waits_for_next_frame(inference_s, expected_number, dropped):
    captured = [time.monotonic() - 190 + 100 * number for number in range(3)]
    unread = [
        Frame(SCENES[0].picture, number, timestamp, timestamp, timestamp) for number, timestamp in enumerate(captured)
    ]
    policy = FrameDropPolicy(SimpleNamespace(stills=False, read=lambda timeout: unread.pop(0)))
    policy.read_frame(1, inference_s)

    frame = policy.read_frame(1, inference_s)

    assert (frame.number, frame.dropped) == (expected_number, dropped)


def test_unread_video_applies_backpressure():
    decoded = []

    def generate_endless_shots(stop):
        while True:
            decoded.append(1)
            yield Shot(SCENES[0].picture)

    with stream(Camera("video", generate_endless_shots, live=False), detector=GroundTruthDetector(SCENES)) as pipeline:
        for read_count, _ in zip(range(1, 40), pipeline, strict=False):
            wait_until(lambda read_count=read_count: pipeline.metrics.frame_count > read_count)
            assert len(decoded) <= read_count + 10


def test_camera_outages_are_gaps_and_never_zero_counts(tmp_path):
    camera, event_types = FakeCamera(), []
    with stream(camera, detector=GroundTruthDetector(SCENES), log=tmp_path) as pipeline:
        events = iter(pipeline)
        for scene in SCENES[:20]:
            for item in (scene, BerryscopeError("unplugged")):
                camera.push_item(item)
                event_types.append(type(next(events)))
        assert pipeline.metrics.outage.reason == "fake: unplugged"

    assert event_types == [FrameResult, CameraGap] * 20
    assert len(read_records_of_kind(tmp_path, "gap")) == len(read_records_of_kind(tmp_path, "gap_end")) == 20
    assert [frame["counts"] for frame in read_records_of_kind(tmp_path, "frame")] == [
        scene.berries.counts for scene in SCENES[:20]
    ]
    assert read_records_of_kind(tmp_path, "pass_end")[0]["counts"] == pytest.approx(true_counts(SCENES[:20]), abs=5)
    assert "gap" in read_records_of_kind(tmp_path, "pass_end")[0]["partial"]


def test_stop_completes_log_while_detector_hangs(tmp_path):
    camera, detector = FakeCamera(), GroundTruthDetector(SCENES)
    with FieldLog(tmp_path) as log, stream(camera, detector=detector, log=log) as pipeline:
        events = iter(pipeline)
        for scene in SCENES[:5]:
            camera.push_item(scene)
            next(events)
        detector.is_responsive.clear()
        camera.push_item(SCENES[5])
        pipeline.stop()
        assert log.flush()
        assert read_records_of_kind(tmp_path, "pass_end")[0]["counts"] == next(events).counts
        detector.is_responsive.set()


def test_heartbeat_stalls_for_hung_detector_but_not_for_silent_camera():
    camera, detector = FakeCamera(), GroundTruthDetector(SCENES)
    with stream(camera, detector=detector) as pipeline:
        opened = time.monotonic()
        wait_until(lambda: pipeline.metrics.last_progress > opened)
        detector.is_responsive.clear()
        camera.push_item(SCENES[0])
        wait_until(lambda: time.monotonic() - pipeline.metrics.last_progress > 0.5)
        detector.is_responsive.set()


def test_corrupt_video_raises_after_valid_frames_are_logged(tmp_path):
    def generate_truncated_shots(stop):
        yield from (Shot(scene.picture) for scene in SCENES[:8])
        raise DamagedFile("row.mp4: is cut short")

    events = []
    with pytest.raises(BerryscopeError, match="cut short"):
        for event in stream(
            Camera("row.mp4", generate_truncated_shots, live=False), detector=GroundTruthDetector(SCENES), log=tmp_path
        ):
            events.append(event)

    assert (events[-1].frames, events[-1].finished, events[-1].partial) == (8, False, ("damaged_file", "cut_short"))
    assert sum(sum(record["counts"].values()) for record in read_records_of_kind(tmp_path, "berries")) == sum(
        events[-1].counts.values()
    )


def test_breaking_iteration_releases_log_and_threads(tmp_path):
    before = set(threading.enumerate())
    for _ in stream(make_video_camera(SCENES), detector=GroundTruthDetector(SCENES), log=tmp_path):
        with pytest.raises(BerryscopeError, match="another `berryscope run`"):
            FieldLog(tmp_path, exclusive=True)
        break

    assert FieldLog(tmp_path, exclusive=True).close(60)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_watched_directory_logs_stills_and_skips_them_after_restart(tmp_path):
    directory, log = tmp_path / "photos", tmp_path / "log"
    for number in (0, 30):
        name = os.fsdecode(b"%d caf\xe9.png" % number)  # not valid UTF-8, as on an old camera's card
        write_picture(directory / name, SCENES[number].picture)
        with stream(directory, detector=GroundTruthDetector(SCENES), log=log, plot="A1") as pipeline:
            result = next(iter(pipeline))
        assert (result.frame.path.name, result.track_ids) == (name, None)

    stills = read_records_of_kind(log, "still")
    assert [(still["plot"], still["counts"]) for still in stills] == [("A1", SCENES[n].berries.counts) for n in (0, 30)]
    assert not read_records_of_kind(log, "pass_start")
