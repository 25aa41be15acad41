"""Videos and images through `run`, `stream` and a watched directory, down to the plot totals."""

import logging
import os
import shutil
from dataclasses import replace
from datetime import date, datetime
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from berryscope.apps.cli import build_app
from berryscope.errors import BerryscopeError
from berryscope.pictures import classify_file, write_picture
from berryscope.pipeline import FrameResult, stream
from berryscope.simulator import Row, film, generate_positions, true_counts
from tests.support.command import parse_json_lines
from tests.support.daemon import read_records_of_kind
from tests.support.fake_stream import GroundTruthDetector, read_plot_days, read_plot_totals, simulate_scenes

SCENES = simulate_scenes(60)
IMAGES = [scene.picture for scene in SCENES]
JUNE, JULY = "2026-06-14T12:00:00Z", "2026-07-05T12:00:00Z"


def write_tagged_video(path, images, creation_time=None, fps=15):
    with av.open(path, "w") as file:
        if creation_time:
            file.metadata.update(creation_time=creation_time, location="+42.4000-086.2000/")
        video = file.add_stream("libx264", Fraction(fps), {"preset": "ultrafast", "crf": "18"})
        video.codec_context.height, video.codec_context.width = images[0].shape[:2]
        for image in images:
            file.mux(video.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        file.mux(video.encode())
    return path


def approx_true_count(scenes):
    return pytest.approx(sum(true_counts(scenes).values()), abs=3)


@pytest.fixture
def detector(monkeypatch):
    ground_truth = GroundTruthDetector(SCENES)
    monkeypatch.setattr("berryscope.apps.daemon.run.Detector", lambda *_: ground_truth)
    return ground_truth


@pytest.fixture
def run_source(tmp_path, detector):
    def run_command(source, *options):
        arguments = ["run", "--source", source, "--log", tmp_path / "log", "--plot", "A1", *options]
        return CliRunner().invoke(build_app(), list(map(str, arguments)))

    return run_command


def test_videos_from_two_dates_produce_separate_totals(tmp_path, run_source):
    june, july = (
        write_tagged_video(tmp_path / "a.mp4", IMAGES[:12], JUNE),
        write_tagged_video(tmp_path / "b.mp4", IMAGES[30:], JULY),
    )

    stdout, summary = run_source(july).stdout, parse_json_lines(run_source(june, "--json").stdout)[-1]

    days = read_plot_days(tmp_path / "log")
    assert [(str(day.day), sum(day.counts.values())) for day in days] == [
        ("2026-06-14", approx_true_count(SCENES[:12])),
        ("2026-07-05", approx_true_count(SCENES[30:])),
    ]
    assert days[0].position == {"lat": 42.4, "lon": -86.2}
    assert (summary["partial"], summary["dated_by"], summary["captured_at"][:10]) == ([], "tags", "2026-06-14")
    assert "2026-07-05" in stdout and "Partial" not in stdout


@pytest.mark.parametrize(
    ("creation_time", "options", "day", "warning"),
    [
        (None, ["--date", "2 July 2026"], date(2026, 7, 2), None),
        (None, [], date(2026, 6, 20), "when it was last modified"),
        (JUNE, ["--date", "2026-07-02"], date(2026, 6, 14), "--date was not used"),
    ],
)
def test_video_date_prefers_metadata_then_option_then_mtime(
    tmp_path, run_source, caplog, creation_time, options, day, warning
):
    video = write_tagged_video(tmp_path / "row.mp4", IMAGES[:4], creation_time)
    os.utime(video, (datetime(2026, 6, 20, 12).timestamp(),) * 2)

    assert run_source(video, *options).exit_code == 0

    assert [total.day for total in read_plot_days(tmp_path / "log")] == [day]
    assert warning in caplog.text if warning else not caplog.text


def test_date_option_is_rejected_for_live_camera(run_source):
    assert "which is for files" in str(run_source("simulator:live", "--date", "2026-07-02").exception)


def test_duplicate_video_counts_once_and_recount_replaces_it(tmp_path):
    video, log = write_tagged_video(tmp_path / "row.mp4", IMAGES[:12], JUNE), tmp_path / "log"
    halving = GroundTruthDetector(SCENES, "halving")
    halving.ground_truth = [scene.berries[scene.ids % 4 == 0] for scene in SCENES]

    for file in (video, shutil.copy(video, tmp_path / "copy.mp4")):
        list(stream(file, detector=GroundTruthDetector(SCENES), log=log, plot="A1"))
    assert [day.pass_count for day in read_plot_days(log)] == [1]
    *_, summary = stream(video, detector=halving, log=log, plot="A1")

    assert read_plot_totals(log) == {"A1": sum(summary.counts.values())} != {"A1": approx_true_count(SCENES[:12])}


def test_change_detector_is_rejected_for_file_source(tmp_path):
    with stream(write_tagged_video(tmp_path / "row.mp4", IMAGES[:4]), detector=GroundTruthDetector(SCENES)) as pipeline:
        with pytest.raises(BerryscopeError, match="one model"):
            pipeline.change_detector(GroundTruthDetector(SCENES, "another"))
        assert pipeline.next_detector is None


def test_any_chapter_processes_whole_recording(tmp_path, run_source, caplog):
    first = write_tagged_video(tmp_path / "GX010001.MP4", IMAGES[:15], JUNE)
    second = write_tagged_video(tmp_path / "GX020001.MP4", IMAGES[15:30], "2026-06-14T12:00:01Z")

    assert [run_source(chapter).exit_code for chapter in (second, first)] == [0, 0]

    assert [(day.pass_count, sum(day.counts.values())) for day in read_plot_days(tmp_path / "log")] == [
        (1, approx_true_count(SCENES[:30]))
    ]
    assert "count as one pass" in caplog.text


@pytest.mark.parametrize(
    ("degrade", "reason", "cause"),
    [
        (lambda image: cv2.cvtColor(image[..., 1], cv2.COLOR_GRAY2BGR), "grey", "had no colour"),
        (np.zeros_like, "covered", "lens was covered"),
    ],
)
def test_grayscale_or_covered_video_is_void_with_reason(tmp_path, run_source, degrade, reason, cause):
    run_source(write_tagged_video(tmp_path / "good.mp4", IMAGES[:10], JUNE))

    result = run_source(
        write_tagged_video(tmp_path / "bad.mp4", [degrade(image) for image in IMAGES[:10]], JUNE), "--json"
    )

    *frames, summary = parse_json_lines(result.stdout)
    assert isinstance(result.exception, BerryscopeError) and cause in str(result.exception)
    assert len(frames) == 10 and not any(frame["berries"] for frame in frames)
    assert (summary["void"], summary["ripe_share"], summary["partial"][0]) == (True, None, reason)
    assert read_plot_totals(tmp_path / "log") == {"A1": approx_true_count(SCENES[:10])}


def test_too_small_detections_flag_pass_with_remedy(tmp_path, run_source, detector, caplog):
    detector.ground_truth = [replace(berries, too_small=True) for berries in detector.ground_truth]

    *frames, summary = parse_json_lines(
        run_source(write_tagged_video(tmp_path / "far.mp4", IMAGES[:5], JUNE), "--json").stdout
    )

    assert all(frame["too_small"] for frame in frames) and summary["partial"] == ["too_small"]
    assert "too small to count well: move closer" in caplog.text
    assert read_plot_days(tmp_path / "log")[0].incomplete_reasons == ("too_small",)


def test_lost_tracking_marks_pass_partial(tmp_path, run_source):
    shuffled = [IMAGES[(29 * number) % 60] for number in range(12)]

    *frames, summary = parse_json_lines(
        run_source(write_tagged_video(tmp_path / "jumpy.mp4", shuffled, JUNE), "--json").stdout
    )

    assert not frames[-1]["linked"] and summary["partial"] == ["lost_tracking"]
    assert read_plot_days(tmp_path / "log")[0].incomplete_reasons == ("lost_tracking",)


def test_frame_skipping_is_deterministic_and_preserves_count(tmp_path):
    scenes = list(film(Row(width=480, height=320, berry_pixels=24, sway=0), generate_positions(90, 5), 60))
    video = write_tagged_video(tmp_path / "slow.mp4", [scene.picture for scene in scenes], fps=60)

    runs = [list(stream(video, detector=GroundTruthDetector(scenes), every_frame=False)) for _ in range(2)]

    first, second = ([event.frame.number for event in events[:-1]] for events in runs)
    assert first == second and first[-1] == 89 and len(first) < 45
    assert sum(runs[0][-1].counts.values()) == pytest.approx(sum(true_counts(scenes).values()), rel=0.1)


def test_annotated_video_has_every_frame_and_is_not_classified_as_input(tmp_path, run_source):
    video, saved = write_tagged_video(tmp_path / "row.mp4", IMAGES[:8]), tmp_path / "out/marked.mp4"

    assert [run_source(video, "--save-video", saved).exit_code for _ in range(2)] == [0, 0]

    with av.open(saved) as file:
        frames = list(file.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([number / 15 for number in range(8)], abs=0.002)
    changed = np.abs(frames[-1].to_ndarray(format="bgr24").astype(int) - IMAGES[7]).max(axis=2) > 60
    assert changed[:20, :100].mean() > 0.3 and 0.01 < changed.mean() < 0.4
    assert classify_file(saved).kind == "other"
    assert "pass another file name" in str(run_source(video, "--save-video", video).exception)
    assert "must end in .mp4" in str(run_source(video, "--save-video", tmp_path / "marked.gif").exception)


def test_image_source_is_logged_as_still(tmp_path, run_source):
    write_picture(photo := tmp_path / "bush.png", IMAGES[0])

    frame, summary = parse_json_lines(run_source(photo, "--json", "--date", "2026-06-28").stdout)

    (day,) = read_plot_days(tmp_path / "log")
    assert (day.day, day.pass_count, day.pooled_still_counts) == (date(2026, 6, 28), 0, SCENES[0].berries.counts)
    assert summary["counts"] == frame["counts"] == SCENES[0].berries.counts


def test_duplicate_image_in_watched_directory_is_logged_once(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    directory, log = tmp_path / "photos", tmp_path / "log"
    write_picture(directory / "bush.png", IMAGES[0])
    for copy, result_count in (("again.png", 2), ("after a restart.png", 2)):
        shutil.copy(directory / "bush.png", directory / copy)
        with stream(directory, detector=GroundTruthDetector(SCENES), log=log, plot="A1") as pipeline:
            frames = (event for event in pipeline if isinstance(event, FrameResult))
            last = [next(frames) for _ in range(result_count)][-1]
        assert last.record_id is None and last.so_far.frames <= 1

    assert len(read_records_of_kind(log, "still")) == 1 and "was counted before" in caplog.text
