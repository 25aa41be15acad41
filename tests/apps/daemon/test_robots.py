"""Robot integration: 3D positions, multiple cameras, clips and sampled frames."""

import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from berryscope.camera import Camera, CameraSettings, Shot, open_camera
from berryscope.errors import BerryscopeError
from berryscope.pipeline import PassSettings, stream
from berryscope.simulator import Row, film, generate_positions, true_counts
from berryscope.storage.log import FieldLog, LogSettings
from tests.support.daemon import read_records_of_kind
from tests.support.fake_stream import (
    FakeCamera,
    GroundTruthDetector,
    feed_scenes,
    make_video_camera,
    read_plot_totals,
    simulate_scenes,
)

SCENES = simulate_scenes(60)
SMALL = {"width": 480, "height": 320, "berry_pixels": 24}
DEPTH_SCENES = list(film(Row(**SMALL, parallax=0.3, sway=1), generate_positions(12, 20), depth=True))


def collect_messages(scenes, depth=True, settings=None):
    def generate_frames(stop):
        for number, scene in enumerate(scenes):
            geometry = {"depth": scene.depth, "intrinsics": scene.intrinsics} if depth else {}
            yield Shot(scene.picture, number / 15, captured_at=1_800_000_000 + number / 15, **geometry)

    *frames, summary = stream(
        Camera("arm", generate_frames, live=False, settings=settings), detector=GroundTruthDetector(scenes)
    )
    return [frame.to_json() for frame in frames], summary.to_json()


@pytest.fixture(scope="module")
def depth_messages():
    return collect_messages(DEPTH_SCENES)


def test_messages_include_measured_positions_sensor_time_and_density(depth_messages):
    (*_, frame), summary = depth_messages

    measured = np.array([berry["depth"] == "measured" for berry in frame["berries"]])
    errors = np.linalg.norm([berry["xyz_m"] for berry in frame["berries"]] - DEPTH_SCENES[-1].xyz_m, axis=1)
    assert measured.mean() > 0.8 and np.median(errors[measured]) < 0.005
    assert all(pick["xyz_m"] == frame["berries"][pick["berry"]]["xyz_m"] for pick in frame["picks"])
    assert frame["captured_at"] == "2027-01-15T08:00:00.733Z"
    assert summary["metres"] == pytest.approx((11 * 20 + 480) * Row(**SMALL).metres_per_pixel, rel=0.3)
    assert summary["berries_per_metre"] == pytest.approx(sum(summary["counts"].values()) / summary["metres"], rel=0.02)


def test_positions_without_depth_are_estimated_from_fov_or_omitted():
    (*_, frame), _ = collect_messages(DEPTH_SCENES, depth=False, settings=CameraSettings(fov_deg=68))
    ((plain,), _) = collect_messages(DEPTH_SCENES[:1], depth=False)

    truth = DEPTH_SCENES[-1].xyz_m
    errors = np.linalg.norm([berry["xyz_m"] for berry in frame["berries"]] - truth, axis=1)
    assert {berry["depth"] for berry in frame["berries"]} == {"estimated"}
    assert np.median(errors / truth[:, 2]) < 0.2
    assert not any("xyz_m" in item for name in ("berries", "picks", "clusters") for item in plain[name])


def test_background_row_is_excluded_from_picks_and_clusters():
    frames, _ = collect_messages(list(film(Row(**SMALL, next_row_m=2), generate_positions(8, 12), depth=True)))

    background = [(frame, index) for frame in frames for index, berry in enumerate(frame["berries"]) if berry["behind"]]
    assert any(frame["berries"][index]["maturity"] == "mature" for frame, index in background)
    for frame, index in background:
        assert frame["berries"][index]["cluster_id"] is None and index not in [pick["berry"] for pick in frame["picks"]]


def test_clusters_have_stable_ids_ripe_fraction_and_position(depth_messages):
    frames, _ = depth_messages

    ids = [
        {berry["track_id"]: berry["cluster_id"] for berry in item["berries"] if berry["cluster_id"]} for item in frames
    ]
    is_stable = [
        before[track] == after[track] for before, after in pairwise(ids) for track in before.keys() & after.keys()
    ]
    assert len(is_stable) > 100 and np.mean(is_stable) > 0.97
    for cluster in frames[-1]["clusters"]:
        berries = [frames[-1]["berries"][index] for index in cluster["berries"]]
        assert {berry["cluster_id"] for berry in berries} == {cluster["id"]}
        assert cluster["ripe_share"] == pytest.approx(np.mean([berry["maturity"] == "mature" for berry in berries]))
        positions = [berry["xyz_m"] for berry in berries if berry["depth"] == cluster["depth"]]
        assert cluster["xyz_m"] == pytest.approx(np.mean(positions, axis=0).tolist(), abs=0.001)


@pytest.mark.parametrize("names", [("left", "right"), (None, None)])
def test_two_streams_on_one_log_keep_separate_plots(tmp_path, names):
    scenes_by_plot = {"A1": SCENES[:30], "B1": SCENES[:44:-1]}
    with (
        FieldLog(tmp_path) as log,
        stream(FakeCamera(names[0]), detector=GroundTruthDetector(SCENES, "one"), log=log, plot="A1") as first,
        stream(FakeCamera(names[1]), detector=GroundTruthDetector(SCENES, "other"), log=log, plot="B1") as second,
    ):
        for step in range(30):
            for pipeline, scenes in zip((first, second), scenes_by_plot.values(), strict=True):
                if step < len(scenes):
                    assert feed_scenes(pipeline, [scenes[step]]).to_json()["camera"] == pipeline.camera_name

    assert read_plot_totals(tmp_path) == {
        plot: pytest.approx(sum(true_counts(scenes).values()), abs=3) for plot, scenes in scenes_by_plot.items()
    }
    logged = {(frame["plot"], frame.get("camera"), frame["model"]) for frame in read_records_of_kind(tmp_path, "frame")}
    assert logged == {("A1", names[0], "one"), ("B1", names[1], "other")}


def test_each_camera_resumes_its_pass_after_restart(tmp_path):
    for name, plot in (("left", "A1"), ("right", "B1")):
        with stream(FakeCamera(name), detector=GroundTruthDetector(SCENES), log=tmp_path, plot=plot) as pipeline:
            feed_scenes(pipeline, SCENES[:3])
            pipeline.stop(resumable=True)

    for name, plot in (("left", "A1"), ("right", "B1")):
        with stream(FakeCamera(name), detector=GroundTruthDetector(SCENES), log=tmp_path) as pipeline:
            assert pipeline.running_summary.plot == plot


def test_clip_contains_latest_unannotated_frames_and_replays(tmp_path):
    with stream(
        make_video_camera(SCENES), detector=GroundTruthDetector(SCENES), log=tmp_path, clip_seconds=1.5
    ) as pipeline:
        for _ in zip(SCENES, pipeline, strict=False):
            pass
        clip = pipeline.save_clip()

    with open_camera(clip) as camera:
        frames = list(camera)
    clip_scenes = SCENES[-len(frames) :]
    assert 23 <= len(frames) <= 38 and frames[-1].seconds == pytest.approx((len(frames) - 1) / 15, abs=0.01)
    assert np.abs(frames[-1].picture.astype(int) - SCENES[-1].picture).mean() < 6
    *_, summary = stream(clip, detector=GroundTruthDetector(SCENES))
    assert summary.counts == pytest.approx(true_counts(clip_scenes), abs=2)
    assert summary.captured_at.timestamp() == pytest.approx(time.time(), abs=600)


def test_save_clip_fails_without_buffer_or_over_quota(tmp_path):
    with (
        FieldLog(tmp_path, LogSettings(quota_mb=1)) as log,
        stream(make_video_camera(SCENES), detector=GroundTruthDetector(SCENES), log=log, clip_seconds=4) as pipeline,
    ):
        for _ in zip(SCENES, pipeline, strict=False):
            pass
        with pytest.raises(BerryscopeError, match="has no space for the clip"):
            for _ in range(5):
                pipeline.save_clip()
    with (
        stream(FakeCamera(), detector=GroundTruthDetector(SCENES)) as pipeline,
        pytest.raises(BerryscopeError, match=r"\[clips\]"),
    ):
        pipeline.save_clip()


def test_frame_sampling_prefers_uncertain_frames_and_skips_duplicates(tmp_path):
    model = GroundTruthDetector(SCENES)
    for number in range(20, 25):
        model.ground_truth[number] = replace(
            model.ground_truth[number], scores=model.ground_truth[number].scores * 0.26
        )

    with stream(FakeCamera(), detector=model, log=tmp_path, passes=PassSettings(start="manual")) as pipeline:
        for plot, scenes in (("A1", SCENES[10:35]), ("A2", SCENES[22:23]), ("A3", SCENES[55:])):
            pipeline.start_pass(plot)
            feed_scenes(pipeline, scenes)
            pipeline.end_pass()

    sampled = [record for record in read_records_of_kind(tmp_path, "picture") if record["role"] == "clean"]
    assert [record["plot"] for record in sampled] == ["A1", "A3"]
    assert sampled[0]["doubt"] > 0.5 > sampled[1]["doubt"]
