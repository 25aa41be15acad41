import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berryscope.camera import Camera, Shot
from berryscope.count import PassCounter
from berryscope.errors import BerryscopeError
from berryscope.pipeline import CameraGap, PassSettings, PassSummary, stream
from berryscope.simulator import true_counts
from berryscope.storage.log import FieldLog
from berryscope.storage.log.device import Clock
from tests.support.cameras import wait_until
from tests.support.daemon import read_records_of_kind
from tests.support.fake_stream import (
    FakeCamera,
    GroundTruthDetector,
    feed_scenes,
    make_video_camera,
    read_plot_days,
    read_plot_totals,
    simulate_scenes,
)

SCENES = simulate_scenes(60)
EXPECTED_TOTAL = sum(true_counts(SCENES).values())


def open_live_stream(log, **options):
    return stream(FakeCamera(), detector=GroundTruthDetector(SCENES), log=log, **options)


def feed_plots(pipeline, *segments, side="left"):
    """Each segment is a plot name to start and the scenes to feed after it. Returns the last result."""
    for plot, scenes in segments:
        pipeline.start_pass(plot, side)
        if scenes:
            last = feed_scenes(pipeline, scenes)
    return last


def test_restart_in_mid_plot_resumes_pass_without_double_counting(tmp_path):
    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        before = feed_scenes(pipeline, SCENES[:30]).so_far
        pipeline.stop(resumable=True)
    with open_live_stream(tmp_path) as pipeline:
        resumed = pipeline.running_summary
        assert (resumed.id, resumed.plot, resumed.counts) == (before.id, "A1", before.counts)
        feed_scenes(pipeline, SCENES[29:])

    assert len(read_records_of_kind(tmp_path, "pass_start")) == 1
    assert read_plot_totals(tmp_path) == {"A1": pytest.approx(EXPECTED_TOTAL, abs=3)}
    assert read_plot_days(tmp_path)[0].incomplete_reasons == ()


def test_pass_voided_while_interrupted_is_not_resumed(tmp_path):
    with open_live_stream(tmp_path, plot="A1") as pipeline:
        interrupted = feed_scenes(pipeline, SCENES[:5]).so_far
        pipeline.stop(resumable=True)
    with FieldLog(tmp_path) as log:
        log.append_correction(interrupted.id, void=True)
    with open_live_stream(tmp_path, plot="A1") as pipeline:
        assert pipeline.running_summary.id != interrupted.id


def test_camera_motion_during_restart_flags_pass_with_gap(tmp_path):
    with open_live_stream(tmp_path, plot="A1") as pipeline:
        feed_scenes(pipeline, SCENES[:10])
        pipeline.stop(resumable=True)
    with open_live_stream(tmp_path) as pipeline:
        feed_scenes(pipeline, SCENES[50:])

    assert read_plot_days(tmp_path)[0].incomplete_reasons == ("gap",)


@pytest.mark.parametrize("crash_index", [17, 33, 48])
def test_restart_after_crash_resumes_pass(tmp_path, crash_index):
    with open_live_stream(tmp_path / "log", plot="A1") as pipeline:
        feed_scenes(pipeline, SCENES[:crash_index])
        assert pipeline.log.flush()
        shutil.copytree(tmp_path / "log", tmp_path / "crashed")
    with open_live_stream(tmp_path / "crashed", plot="A1") as pipeline:
        feed_scenes(pipeline, SCENES[crash_index:])

    assert read_plot_totals(tmp_path / "crashed") == {"A1": pytest.approx(EXPECTED_TOTAL, abs=4)}


@pytest.mark.parametrize(
    "options",
    [{"plot": "A2"}, {"plot": "A1", "side": "right"}, {"plot": "A1", "passes": PassSettings(resume_minutes=0)}],
)
def test_other_plot_or_side_or_expired_pass_starts_new_pass(tmp_path, options):
    with open_live_stream(tmp_path, plot="A1") as pipeline:
        before = feed_scenes(pipeline, SCENES[:5]).so_far
        pipeline.stop(resumable=True)
    with open_live_stream(tmp_path, **options) as pipeline:
        assert pipeline.running_summary.id != before.id
        assert not any(pipeline.running_summary.counts.values())


@pytest.fixture
def interrupted_pass(tmp_path, monkeypatch):
    """Power off in mid-plot on a device without a real-time clock. Returns the open pass's summary."""
    monkeypatch.setattr(Clock, "is_synchronized", lambda self: False)
    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        before = feed_scenes(pipeline, SCENES[:15]).so_far
        pipeline.stop(resumable=True)
    monkeypatch.setattr(Clock, "get_kernel_boot_id", lambda self: "next-boot")
    return before


@pytest.mark.parametrize("options", [{}, {"plot": "A1", "side": "left"}, {"passes": PassSettings(start="manual")}])
def test_untrusted_clock_resumes_pass_after_relocalization(tmp_path, interrupted_pass, options):
    with open_live_stream(tmp_path, **options) as pipeline:
        assert feed_scenes(pipeline, SCENES[14:]).so_far.id == interrupted_pass.id

    assert read_plot_totals(tmp_path) == {"A1": pytest.approx(EXPECTED_TOTAL, abs=3)}


def test_untrusted_clock_does_not_resume_pass_at_other_position(tmp_path, interrupted_pass):
    with open_live_stream(tmp_path, passes=PassSettings(start="manual")) as pipeline:
        assert feed_scenes(pipeline, SCENES[45:]).so_far.id is None
    assert read_plot_totals(tmp_path) == {"A1": sum(interrupted_pass.counts.values())}

    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        assert feed_scenes(pipeline, SCENES[::-1]).so_far.id != interrupted_pass.id
    assert read_plot_totals(tmp_path) == {"A1": pytest.approx(EXPECTED_TOTAL, abs=3)}


def test_skipped_plot_is_void_instead_of_zero(tmp_path):
    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        feed_plots(pipeline, ("A1", SCENES[:20]), ("A2", SCENES[20:22]), ("A3", SCENES[22:]), ("A4", SCENES[-1:]))

    assert list(totals := read_plot_totals(tmp_path)) == ["A1", "A3"]
    assert sum(totals.values()) == pytest.approx(EXPECTED_TOTAL, abs=3)


def test_berries_of_wrong_initial_plot_move_to_next_plot(tmp_path):
    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        feed_plots(pipeline, ("A1", SCENES[:2]), ("A2", SCENES[2:]))

    assert read_plot_totals(tmp_path) == {"A2": pytest.approx(EXPECTED_TOTAL, abs=3)}


@pytest.mark.parametrize(
    "wrong_plots", [[("A2", SCENES[15:18])], [("A2", SCENES[15:45])], [("A2", SCENES[15:30]), ("A3", SCENES[30:45])]]
)
def test_undo_along_row_merges_into_one_pass(tmp_path, wrong_plots):
    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        first = feed_plots(pipeline, ("A1", SCENES[:15]), *wrong_plots)
        assert pipeline.can_undo_to(" a1", "Left") and not pipeline.can_undo_to("A4", "left")
        last = feed_plots(pipeline, (" a1", SCENES[first.frame.number + 1 :]))

    (day,) = read_plot_days(tmp_path)
    assert (day.plot, day.pass_count, day.incomplete_reasons, last.so_far.frames) == ("A1", 1, (), 60)
    assert sum(day.counts.values()) == sum(last.so_far.counts.values()) == pytest.approx(EXPECTED_TOTAL, abs=3)
    assert day.distance_m == pytest.approx(last.so_far.metres, abs=0.01)


@pytest.mark.parametrize("wrong_plot_side", [("A0", "left"), ("A1", "right")])
def test_undo_of_change_to_preceding_plot_or_other_side_counts_berries_once(tmp_path, wrong_plot_side):
    with open_live_stream(tmp_path, plot="A0", side="left", passes=PassSettings(slip_seconds=1)) as pipeline:
        before = sum(feed_scenes(pipeline, SCENES[:15]).so_far.counts.values())
        feed_plots(pipeline, ("A1", SCENES[15:35]))
        feed_plots(pipeline, (wrong_plot_side[0], SCENES[35:47]), side=wrong_plot_side[1])
        feed_plots(pipeline, ("A1", SCENES[47:]))

    assert read_plot_totals(tmp_path) == {"A0": before, "A1": pytest.approx(EXPECTED_TOTAL - before, abs=3)}


@pytest.mark.parametrize(
    "wrong_passes",
    [
        [("A1", "right", 2), ("A2", "right", 10)],
        [("A1", "right", 15), ("A2", "right", 10)],
        [("A1", "right", 15), ("A2", "right", 5), ("A1", "right", 5)],
        [("A2", "left", 2), ("A2", "right", 2), ("A3", "right", 2), ("A4", "left", 4)],
    ],
)
def test_undo_of_several_side_and_plot_changes_counts_berries_once(tmp_path, wrong_passes):
    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        feed_scenes(pipeline, SCENES[: (start := 20)])
        for plot, side, frame_count in wrong_passes:
            feed_plots(pipeline, (plot, SCENES[start : (start := start + frame_count)]), side=side)
        last = feed_plots(pipeline, ("A1", SCENES[start:]))

    assert read_plot_totals(tmp_path) == {"A1": pytest.approx(EXPECTED_TOTAL, abs=3)}
    assert last.so_far.frames == len(SCENES)


@settings(max_examples=6)
@given(st.dictionaries(st.integers(1, 39), st.sampled_from(["A1", "A2", "A3", "A4"]), max_size=6))
def test_any_sequence_of_plot_changes_counts_each_berry_in_one_pass(plot_changes):
    with open_live_stream(None, plot="A1", side="left") as pipeline:
        events, passes = iter(pipeline), {}
        for number, scene in enumerate(SCENES[:40]):
            if (plot := plot_changes.get(number)) and (
                plot >= pipeline.running_summary.plot or pipeline.can_undo_to(plot, "left")
            ):
                pipeline.start_pass(plot, "left")
            pipeline.camera.push_item(scene)
            while isinstance(event := next(events), PassSummary):
                passes[event.id] = event
        pipeline.stop()
        passes |= {event.id: event for event in events}

    counted = [summary for summary in passes.values() if not summary.void]
    last = sum(event.so_far.counts.values()) if passes[event.so_far.id].void else 0
    assert len({summary.plot for summary in counted}) == len(counted)
    assert sum(sum(summary.counts.values()) for summary in counted) + last == pytest.approx(
        sum(true_counts(SCENES[:40]).values()), abs=4
    )


def test_single_view_pass_does_not_replace_complete_pass(tmp_path):
    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        feed_scenes(pipeline, SCENES)
        complete = pipeline.end_pass()
        short_passes = []
        for side, scenes in (("left", []), ("left", SCENES[-1:]), ("right", SCENES[-1:])):
            pipeline.start_pass("A1", side)
            if scenes:
                feed_scenes(pipeline, scenes)
            short_passes.append(pipeline.end_pass())

    (day,) = read_plot_days(tmp_path)
    assert (complete.partial, [(summary.void, summary.partial) for summary in short_passes]) == (
        (),
        [(True, ()), (False, ("cut_short",)), (False, ("cut_short",))],
    )
    assert (day.sides["left"].counts, day.sides["left"].incomplete_reasons) == (complete.counts, ())
    assert "cut_short" in day.sides["right"].incomplete_reasons


def test_discarded_pass_is_excluded_from_totals(tmp_path):
    with open_live_stream(tmp_path, plot="A1") as pipeline:
        feed_scenes(pipeline, SCENES[:10])
        assert pipeline.discard_pass().void

    assert read_plot_totals(tmp_path) == {}


def test_outage_flag_survives_restart(tmp_path):
    with open_live_stream(tmp_path, plot="A1") as pipeline:
        feed_scenes(pipeline, SCENES[:20])
        pipeline.camera.push_item(BerryscopeError("unplugged"))
        assert isinstance(next(iter(pipeline)), CameraGap)
        assert pipeline.running_summary.partial == ("gap",)
        pipeline.stop(resumable=True)
    with open_live_stream(tmp_path) as pipeline:
        feed_scenes(pipeline, SCENES[19:22])
        summary = pipeline.end_pass()

    assert (summary.finished, summary.to_json()["partial"]) == (True, ["gap"])
    assert read_plot_days(tmp_path)[0].incomplete_reasons == ("gap",)


def test_outage_before_first_frame_does_not_flag_new_or_resumed_pass(tmp_path):
    for scenes in (SCENES[:10], SCENES[9:14]):
        with open_live_stream(tmp_path, plot="A1") as pipeline:
            pipeline.camera.push_item(BerryscopeError("connection refused"))
            assert isinstance(next(iter(pipeline)), CameraGap)
            assert feed_scenes(pipeline, scenes).so_far.partial == ()
            pipeline.stop(resumable=True)

    assert len(read_records_of_kind(tmp_path, "pass_start")) == 1


def test_pass_started_during_outage_is_partial_or_void(tmp_path):
    with open_live_stream(tmp_path, plot="A1") as pipeline:
        pipeline.camera.push_item(BerryscopeError("unplugged"))
        next(iter(pipeline))
        pipeline.end_pass()
        pipeline.start_pass("A2")
        feed_scenes(pipeline, SCENES[:10])

    assert [(day.plot, day.incomplete_reasons) for day in read_plot_days(tmp_path)] == [("A2", ("gap",))]


def test_frozen_camera_is_outage_and_yields_no_count_for_next_plot(tmp_path):
    def feed_frozen_frames(pipeline, frame_count):
        for _ in range(frame_count):
            pipeline.camera.push_item(SCENES[19])
            wait_until(pipeline.camera.is_drained)

    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        feed_scenes(pipeline, SCENES[:20])
        feed_frozen_frames(pipeline, 40)
        wait_until(lambda: pipeline.metrics.outage)
        assert pipeline.metrics.outage.cause == "frozen"
        pipeline.end_pass()
        pipeline.start_pass("A2", "left")
        feed_frozen_frames(pipeline, 3)
        wait_until(lambda: pipeline.running_summary.partial)

    (day,) = read_plot_days(tmp_path)
    assert (day.plot, day.incomplete_reasons) == ("A1", ("frozen",))
    assert sum(day.counts.values()) == pytest.approx(sum(true_counts(SCENES[:20]).values()), rel=0.15)


@pytest.mark.parametrize(
    ("before", "after", "expected_flags"),
    [([], [], ()), (SCENES[:19], SCENES[20:30], ()), (SCENES[:19], SCENES[28:30], ("frozen",))],
    ids=["motionless", "pause", "freeze"],
)
def test_repeated_frames_flag_pass_only_if_camera_moved_meanwhile(before, after, expected_flags):
    camera = make_video_camera([*before, *[SCENES[19]] * 40, *after])
    with stream(camera, detector=GroundTruthDetector(SCENES)) as pipeline:
        *_, summary = pipeline
    assert summary.partial == expected_flags
    assert sum(summary.counts.values()) >= len(SCENES[19].berries)


@pytest.mark.parametrize(("covered_count", "expected_flags"), [(2, ()), (12, ("covered",))])
def test_lens_occlusion_flags_pass_only_if_it_persists(covered_count, expected_flags):
    rng = np.random.default_rng(0)
    images = [scene.picture for scene in SCENES]
    images[20 : 20 + covered_count] = rng.integers(2, 9, (covered_count, *images[0].shape), np.uint8)
    camera = Camera("video", lambda stop: (Shot(image, n / 15) for n, image in enumerate(images)), live=False)

    *frames, summary = stream(camera, detector=GroundTruthDetector(SCENES))

    assert len(frames) == 60 and (frames[20].spoiled[0], len(frames[20].berries)) == ("covered", 0)
    assert (
        tuple(reason for reason in summary.partial if reason != "lost_tracking" or not expected_flags) == expected_flags
    )


def test_corrupt_snapshot_resumes_pass_with_lost_tracking(tmp_path):
    with open_live_stream(tmp_path, plot="A1") as pipeline:
        before = feed_scenes(pipeline, SCENES[:10]).so_far
        pipeline.stop(resumable=True)
    with FieldLog(tmp_path) as log:
        log.continue_pass(log.find_unfinished_pass("fake"))
        log.save_pass_state(b"corrupt")
    with open_live_stream(tmp_path) as pipeline:
        after = feed_scenes(pipeline, SCENES[40:]).so_far

    assert (after.id, after.partial) == (before.id, ("lost_tracking",))
    assert sum(after.counts.values()) == pytest.approx(
        sum(before.counts.values()) + sum(true_counts(SCENES[40:]).values()), abs=3
    )


@pytest.mark.parametrize("name", ["video", "its copy"])
def test_replayed_video_replaces_interrupted_pass(tmp_path, name):
    for event in stream(make_video_camera(SCENES), detector=GroundTruthDetector(SCENES), log=tmp_path, plot="A1"):
        if event.frame.number == 25:
            break
    *_, summary = stream(make_video_camera(SCENES, name), detector=GroundTruthDetector(SCENES), log=tmp_path, plot="A1")

    assert (
        read_plot_totals(tmp_path)
        == {"A1": sum(summary.counts.values())}
        == {"A1": pytest.approx(EXPECTED_TOTAL, abs=3)}
    )


def test_berries_at_plot_boundary_count_once(tmp_path):
    with open_live_stream(tmp_path, plot="A1", side="left") as pipeline:
        for plot, first in (("A1", 0), ("A2", 20), ("A3", 40)):
            pipeline.start_pass(plot, "left")
            feed_scenes(pipeline, SCENES[first : first + 20])

    totals = read_plot_totals(tmp_path)
    assert list(totals) == ["A1", "A2", "A3"] and all(totals.values())
    assert sum(totals.values()) == pytest.approx(EXPECTED_TOTAL, abs=3)


def test_repeated_plot_is_recounted_and_sides_add_up(tmp_path):
    with open_live_stream(tmp_path, plot="A1", side="left", passes=PassSettings(slip_seconds=0.5)) as pipeline:
        first = feed_scenes(pipeline, SCENES[:20]).so_far
        pipeline.start_pass("A2", "left")
        feed_scenes(pipeline, SCENES[20:35])
        for side in ("left", "right"):
            pipeline.start_pass("A1", side)
            assert feed_scenes(pipeline, SCENES[:20]).so_far.counts == pytest.approx(first.counts, abs=1)

    assert read_plot_totals(tmp_path)["A1"] == pytest.approx(2 * sum(first.counts.values()), abs=3)


def test_berries_between_passes_are_tracked_but_not_logged(tmp_path):
    with open_live_stream(tmp_path, passes=PassSettings(start="manual")) as pipeline:
        result = feed_scenes(pipeline, SCENES[:10])

    assert len(result.track_ids) == len(result.berries) > 0
    assert result.so_far.id is None
    assert not read_records_of_kind(tmp_path, "frame") and not read_records_of_kind(tmp_path, "berries")
    with pytest.raises(BerryscopeError, match="has ended"):
        pipeline.start_pass("A1")


def test_overlay_is_saved_for_each_sample_interval(tmp_path):
    list(
        stream(
            make_video_camera(SCENES),
            detector=GroundTruthDetector(SCENES),
            log=tmp_path,
            passes=PassSettings(sample_seconds=1.5),
        )
    )

    assert [record["role"] for record in read_records_of_kind(tmp_path, "picture")].count("overlay") == 3


@pytest.mark.parametrize("is_clock_trusted", [True, False])
def test_pass_interrupted_under_earlier_release_resumes(tmp_path, monkeypatch, is_clock_trusted):
    """Commit 57f7ed4 wrote the log on "rig-1", and crashed after 33 frames. It is dated 2099, so it never expires."""
    shutil.copy(Path(__file__).with_name("interrupted-pass-log") / "log.sqlite", tmp_path)
    monkeypatch.setattr("berryscope.storage.log.session.get_device_name", lambda: "rig-1")
    monkeypatch.setattr(Clock, "is_synchronized", lambda self: is_clock_trusted)
    with open_live_stream(tmp_path) as pipeline:
        feed_scenes(pipeline, SCENES[33:])
        summary = pipeline.end_pass()
    with open_live_stream(None) as pipeline:
        feed_scenes(pipeline, SCENES)
        uninterrupted = pipeline.end_pass()

    assert (summary.id, summary.plot, summary.side, summary.partial) == ("rig-1:287dbddfca05b459:2", "A1", "left", ())
    assert summary.counts == uninterrupted.counts
    assert summary.metres == pytest.approx(1.044, abs=0.005)
    assert read_plot_totals(tmp_path) == {"A1": sum(summary.counts.values())}
    assert sum(summary.counts.values()) == pytest.approx(EXPECTED_TOTAL, abs=2)


def test_plot_and_side_changes_track_each_frame_once_without_serializing():
    with (
        mock.patch.object(PassCounter, "track_frame", autospec=True, side_effect=PassCounter.track_frame) as track,
        mock.patch.object(PassCounter, "snapshot") as snapshot,
        open_live_stream(None) as pipeline,
    ):
        feed_plots(pipeline, ("A1", SCENES[:10]), ("A2", SCENES[10:20]))
        feed_plots(pipeline, ("A2", SCENES[20:30]), side="right")

    assert (track.call_count, snapshot.call_count) == (30, 0)


def test_full_replay_buffer_closes_undo_window(monkeypatch):
    monkeypatch.setattr("berryscope.pipeline.passes._MAX_REPLAY_FRAMES", 5)
    with open_live_stream(None, plot="A1", side="left") as pipeline:
        feed_scenes(pipeline, SCENES[:10])
        feed_plots(pipeline, ("A1", SCENES[10:14]), side="right")
        assert pipeline.can_undo_to("A1", "left")
        feed_scenes(pipeline, SCENES[14:15])
        assert not pipeline.can_undo_to("A1", "left")
