from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berryscope.count import PassCounter
from berryscope.detections import Detections
from berryscope.simulator import film, generate_positions, hesitate, true_counts
from tests.support.passes import (
    BLACK_IMAGE,
    THRESHOLD,
    WIDTH,
    add_detector_errors,
    count_berries,
    feed_frames,
    make_row,
    run_counter,
    simulate_detections,
    sum_counts,
)


def test_pass_counts_each_berry_once_by_voted_maturity(simulated_pass):
    frames, expected_counts = simulated_pass
    counter = PassCounter(THRESHOLD)
    reports = [counter.update(*frame).counted for frame in frames]
    running_counts = counter.counts
    reports.append(counter.finish())
    assert counter.counts == running_counts == sum((Counter(report.counts) for report in reports), Counter())
    assert counter.counts == pytest.approx(expected_counts, rel=0.06, abs=3)
    ids = np.concatenate([report.track_ids for report in reports])
    assert len(set(ids)) == len(ids)
    assert len(reports[-1]) < 0.5 * len(ids)  # most were reported before finish()
    assert len(counter.finish()) == 0
    assert counter.linked
    assert not counter.lost_tracking


def simulate_arm_motion():
    return (make_row().view(8 * index, index / 15, closer_m=0.1 - 0.2 * abs(index / 12 % 2 - 1)) for index in range(60))


@pytest.mark.parametrize(
    "scenes",
    [
        lambda: film(make_row(parallax=0.62, shake=2), generate_positions(24, speed=80), fps=10),
        lambda: film(make_row(turn=35, shake=2), generate_positions(40, speed=30)),
        lambda: film(make_row(sway=12, shake=1), hesitate(1800, speed=40, back_up=1200, pause=10)),
        lambda: film(make_row(parallax=0), [*range(0, 900, 45), *range(900, 0, -45)] * 2),
        simulate_arm_motion,
    ],
    ids=["slow device", "oblique", "backing up in wind", "back and forth along a flat row", "arm"],
)
def test_counts_and_track_ids_are_stable_under_camera_motion(scenes):
    scenes, counter, rng = list(scenes()), PassCounter(THRESHOLD), np.random.default_rng(0)
    last_ids, id_switches = {}, []
    for scene in scenes:
        kept = rng.random(len(scene.ids)) > 0.1
        boxes = scene.berries.boxes + rng.normal(0, 0.7, scene.berries.boxes.shape).astype(np.float32)
        tracked = counter.update(scene.picture, replace(scene.berries, boxes=boxes)[kept])
        track_ids = dict(zip(scene.ids[kept], tracked.track_ids, strict=True))
        id_switches += [last_ids[berry] != track for berry, track in track_ids.items() if berry in last_ids]
        last_ids |= track_ids
    assert sum_counts(counter.counts) == pytest.approx(sum_counts(true_counts(scenes)), rel=0.08)
    assert np.mean(id_switches) < 0.025
    assert not counter.lost_tracking


def test_stationary_camera_does_not_accumulate_false_positives():
    scene, rng = make_row().view(0), np.random.default_rng(0)
    frames = [(scene.picture, add_detector_errors(scene, rng, false_positive_rate=3)) for _ in range(400)]
    assert count_berries(frames) == pytest.approx(len(scene.berries), abs=3)


@pytest.mark.parametrize(("known_count", "new_count"), [(0, 1), (0, 5), (20, 3), (0, 30)])
@pytest.mark.parametrize("trailing_frame_count", [0, 100])
def test_stationary_camera_counts_berries_that_appear_late(known_count, new_count, trailing_frame_count):
    scene = make_row().view(0)
    before, after = ((scene.picture, scene.berries[:count]) for count in (known_count, known_count + new_count))
    assert count_berries([before] * 90 + [after] * 15 + [before] * trailing_frame_count) == known_count + new_count


@pytest.mark.parametrize(("threshold", "max_score"), [(0.8, 0.95), (0.25, 0.26), (0.01, 1)])
@pytest.mark.parametrize("frame_count", [3, 8, 40])
def test_repeated_frame_counts_all_detections_at_any_threshold(threshold, max_score, frame_count):
    scene, counter = make_row().view(0), PassCounter(threshold)
    scores = np.linspace(threshold, max_score, len(scene.berries), dtype=np.float32)
    feed_frames(counter, [(scene.picture, replace(scene.berries, scores=scores))] * frame_count)
    assert sum_counts(counter.counts) == len(scene.berries)


def test_count_is_invariant_to_score_scale(simulated_pass):
    frames, counter = simulated_pass[0][:50], PassCounter(THRESHOLD**0.1)
    feed_frames(counter, [(image, replace(berries, scores=berries.scores**0.1), n) for image, berries, n in frames])
    assert sum_counts(counter.counts) == count_berries(frames)


@pytest.mark.parametrize("step", [64, 160, 320])
def test_low_frame_rate_preserves_count(step):
    scenes = list(film(make_row(parallax=0), range(0, 961, step)))
    counter = run_counter((scene.picture, scene.berries) for scene in scenes)
    assert sum_counts(counter.counts) == pytest.approx(len({i for scene in scenes for i in scene.ids}), rel=0.04)
    assert not counter.lost_tracking


def test_ambiguous_matches_at_low_frame_rate_set_lost_tracking():
    rng = np.random.default_rng(0)
    frames = []
    for scene in film(make_row(parallax=0), range(0, 1000, 80)):
        offsets = np.tile(rng.normal(0, 6, (len(scene.ids), 2)), 2) * (rng.random((len(scene.ids), 1)) < 0.3)
        frames.append((scene.picture, replace(scene.berries, boxes=(scene.berries.boxes + offsets).astype(np.float32))))
    counter = PassCounter(THRESHOLD)
    assert all(counter.update(*frame).linked for frame in frames)
    assert counter.lost_tracking


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_count_is_invariant_to_image_rotation(simulated_pass, quarter_turns):
    def rotate_frame(image, detections, number):
        for _ in range(quarter_turns):
            x0, y0, x1, y1 = detections.boxes.T
            width = image.shape[1]
            detections = replace(detections, boxes=np.column_stack([y0, width - x1, y1, width - x0]))
            image = cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE)
        return image, detections, number

    upright, rotated = run_counter(simulated_pass[0]), run_counter(rotate_frame(*frame) for frame in simulated_pass[0])
    assert sum_counts(rotated.counts) == pytest.approx(sum_counts(upright.counts), rel=0.02)
    assert rotated.metres == pytest.approx(upright.metres, rel=0.03)


@settings(max_examples=8)
@given(st.lists(st.integers(1, 7), min_size=10, max_size=10))
def test_dropped_frames_do_not_change_count(simulated_pass, steps):
    frames, expected_counts = simulated_pass
    kept = [frames[index] for index in np.cumsum([0, 1, 1, *steps * 10]) if index < 97] + frames[97:]
    assert count_berries(kept) == pytest.approx(sum_counts(expected_counts), rel=0.1)


def test_frame_skipping_at_low_speed_preserves_count(simulated_pass):
    frames, _ = simulated_pass
    counter, number, processed_count = PassCounter(THRESHOLD), 0, 0
    while number < len(frames):
        counter.update(*frames[number])
        number, processed_count = number + 1 + counter.frames_to_skip(fps=30), processed_count + 1
    assert processed_count < 0.6 * len(frames)
    assert sum_counts(counter.counts) == pytest.approx(count_berries(frames), rel=0.04)
    assert counter.frames_to_skip(fps=10) == 0
    assert run_counter((image, berries) for image, berries, _ in frames[::4]).frames_to_skip(fps=30) == 0


def test_motion_is_estimated_from_boxes_in_textureless_images(simulated_pass):
    frames, expected_counts = simulated_pass
    assert count_berries((BLACK_IMAGE, *frame[1:]) for frame in frames) == pytest.approx(
        sum_counts(expected_counts), rel=0.08
    )


def test_resolution_change_preserves_count(simulated_pass):
    frames, _ = simulated_pass
    upscaled_frames = [
        (cv2.resize(image, None, fx=2, fy=2), replace(detections, boxes=2 * detections.boxes), index)
        for image, detections, index in frames[50:]
    ]
    assert count_berries(frames[:50] + upscaled_frames) == pytest.approx(count_berries(frames), rel=0.02)


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_very_short_videos_are_counted(length):
    scenes = list(film(make_row(), generate_positions(length, speed=8)))
    assert count_berries((scene.picture, scene.berries) for scene in scenes) == pytest.approx(
        len(scenes[0].berries), rel=0.1
    )


def test_false_positives_and_empty_frames_are_not_counted():
    rng = np.random.default_rng(0)
    scenes = film(make_row(density=0), generate_positions(60, speed=16))
    counter = run_counter((scene.picture, add_detector_errors(scene, rng)) for scene in scenes)
    assert sum_counts(counter.counts) <= 3
    assert not counter.lost_tracking
    assert count_berries([(BLACK_IMAGE, Detections.empty())] * 3) == count_berries([]) == 0


def test_background_row_is_not_counted():
    scenes, counter = (
        list(film(make_row(next_row_m=1.4, parallax=0.4), generate_positions(30, speed=30))),
        PassCounter(THRESHOLD),
    )
    for scene in scenes:
        tracked = counter.update(scene.picture, scene.berries)
    assert scene.behind.sum() > 30
    assert np.mean(tracked.behind == scene.behind) > 0.97
    assert counter.metres == pytest.approx(0.87, rel=0.2)  # 0.44 m of travel, and a view as wide
    assert sum_counts(counter.counts) == pytest.approx(sum_counts(true_counts(scenes)), rel=0.06)


def test_distant_row_is_counted():
    scene = make_row().view(0)
    counter = PassCounter(THRESHOLD)
    for _ in range(15):
        tracked = counter.update(scene.picture, scene.berries, intrinsics=(3000, 3000, 320, 180))
    assert tracked.xyz_m[:, 2].min() > 1.2
    assert sum_counts(counter.counts) >= 0.95 * len(scene.berries)


def test_row_length_is_distance_plus_one_view_and_ignores_backing_up(simulated_pass):
    frames, _ = simulated_pass
    view_m = WIDTH / make_row().intrinsics[0] * np.median(make_row().view(1584).xyz_m[:, 2])
    forward_length_m = run_counter(frames).metres
    assert forward_length_m == pytest.approx(1584 * make_row().metres_per_pixel + view_m, rel=0.2)
    assert run_counter(frame[:2] for frame in frames + frames[::-1]).metres == pytest.approx(forward_length_m, rel=0.06)


def test_diameters_are_averaged_per_track():
    scene, counter = make_row().view(0), PassCounter(THRESHOLD)
    for diameter in (13, 15):
        counter.update(scene.picture, replace(scene.berries, diameters_mm=np.full(len(scene.berries), diameter)))
    assert set(counter.finish().diameters_mm.round(1)) == {14}


@pytest.mark.parametrize("speed", [0, 90])
def test_map_size_is_bounded(monkeypatch, speed):
    monkeypatch.setattr("berryscope.count.counter.MAX_OUT_OF_VIEW_TRACKS", 100)
    frames, _ = simulate_detections(
        film(make_row(), generate_positions(200, speed)) if speed else [make_row().view(0)] * 200
    )
    counter, sizes = PassCounter(THRESHOLD), []
    for frame in frames:
        feed_frames(counter, [frame])
        sizes.append(len(counter._map.tracks))
    assert max(sizes[100:]) < 1.25 * max(sizes[:100])


@given(st.lists(st.lists(st.tuples(*[st.integers(0, 60)] * 4), max_size=12), max_size=20))
def test_arbitrary_boxes_get_distinct_tracks_and_consistent_counts(boxes_per_frame):
    counter, reported = PassCounter(THRESHOLD), 0
    for boxes in boxes_per_frame:
        boxes = np.sort(np.array(boxes, np.float32).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        berries = Detections(boxes, np.full(len(boxes), 0.8, np.float32), np.arange(len(boxes)) % 3)
        with np.errstate(all="raise"):
            tracked = counter.update(BLACK_IMAGE[:60, :60], berries, intrinsics=(50, 50, 30, 30))
        assert len(set(tracked.track_ids)) == len(boxes)
        assert np.isfinite(tracked.xyz_m).all()
        reported += len(tracked.counted)
    assert reported + len(counter.finish()) == sum_counts(counter.counts) <= sum(map(len, boxes_per_frame))
    assert np.isfinite(counter.metres)
