"""Tracking across frames that are blurred, have no berries or do not overlap."""

import cv2
import numpy as np
import pytest

from berryscope.count import PassCounter
from berryscope.detections import Detections
from berryscope.simulator import film
from tests.support.passes import (
    BLACK_IMAGE,
    THRESHOLD,
    feed_frames,
    make_pass,
    make_row,
    run_counter,
    select_berries,
    simulate_detections,
    sum_counts,
)


def test_blurred_frames_do_not_lose_tracking(simulated_pass):
    frames, expected_counts = simulated_pass
    counter = run_counter(
        (cv2.blur(image, (41, 1)), Detections.empty(), index) if 6 <= index % 12 < 10 else (image, detections, index)
        for image, detections, index in frames
    )
    assert sum_counts(counter.counts) == pytest.approx(sum_counts(expected_counts), rel=0.08)
    assert not counter.lost_tracking


def test_missed_detections_do_not_lose_tracking(simulated_pass):
    (frames, expected_counts), rng = simulated_pass, np.random.default_rng(0)
    counter = run_counter((image, detections[rng.random(len(detections)) < 0.5]) for image, detections, _ in frames)
    assert sum_counts(counter.counts) == pytest.approx(sum_counts(expected_counts), rel=0.2)
    assert not counter.lost_tracking


def test_coasting_keeps_track_ids_through_featureless_frames():
    scenes, counter, ids = list(film(make_row(), range(0, 200, 10))), PassCounter(THRESHOLD), set()
    visible_ids = sorted(set(scenes[0].ids) & set(scenes[-1].ids))[:3]
    for number, scene in enumerate(scenes):
        frame = (
            (BLACK_IMAGE, Detections.empty())
            if 8 <= number < 15
            else (scene.picture, scene.berries[np.isin(scene.ids, visible_ids)])
        )
        ids.update(counter.update(*frame).track_ids)
    assert len(ids) == sum_counts(counter.counts) == 3


def test_coasting_for_one_view_width_loses_tracking(simulated_pass):
    frames, counter = simulated_pass[0], PassCounter(THRESHOLD)
    feed_frames(counter, frames[:20] + [(BLACK_IMAGE, Detections.empty(), number) for number in range(20, 75)])
    assert counter.lost_tracking
    assert not counter.linked


@pytest.mark.parametrize("resume_frame", [50, 62, 75, 5])
def test_camera_is_relocalized_after_outage(simulated_pass, resume_frame):
    frames, expected_counts = simulated_pass
    counter = run_counter(
        frames[:50] + [(image, detections, index + 500) for image, detections, index in frames[resume_frame:]]
    )
    assert sum_counts(counter.counts) == pytest.approx(sum_counts(expected_counts), rel=0.07)
    assert counter.metres == pytest.approx(1.4, rel=0.1)
    assert not counter.lost_tracking


def test_jump_loses_tracking_immediately_and_loop_closure_prevents_recount():
    frames, expected_counts = make_pass([*range(0, 600, 30), *range(1800, 2300, 40), *range(2300, 0, -40)])
    counter = PassCounter(THRESHOLD)
    linked = [counter.update(*frame).linked for frame in frames]
    assert linked.index(False) == 20
    assert linked[-1]
    assert counter.lost_tracking
    assert sum_counts(counter.counts) == pytest.approx(sum_counts(expected_counts), rel=0.08)


def test_random_matches_after_jump_do_not_hide_lost_tracking():
    scenes = list(film(make_row(seed=4), range(0, 2120, 40)))
    scenes = [*scenes[:10], *scenes[45:52], *scenes[52:0:-2]]
    counter = PassCounter(THRESHOLD)
    for scene in scenes:
        counter.update(scene.picture, scene.berries, intrinsics=scene.intrinsics)
    assert counter.lost_tracking
    assert sum_counts(counter.counts) == pytest.approx(len({i for scene in scenes for i in scene.ids}), rel=0.1)


@pytest.mark.parametrize(
    ("density", "has_robot_arm"), [(1, False), (0.07, False), (1, True)], ids=["full", "sparse", "arm"]
)
def test_non_overlapping_frames_return_flagged_estimate(density, has_robot_arm):
    scenes = [make_row(density=density, seed=seed).view(0) for seed in (0, 1, 2)]
    scenes += [make_row(density=density, seed=index % 3).view(2000 * index) for index in range(3, 12)]
    for scene in scenes if has_robot_arm else ():
        scene.picture[240:] = scenes[0].picture[240:]
    counter = run_counter((scene.picture, scene.berries) for scene in scenes)
    assert counter.lost_tracking
    assert not counter.linked
    assert counter.frames_to_skip(fps=60) == 0
    assert 0.3 < sum_counts(counter.counts) / sum(len(scene.berries) for scene in scenes) < 0.7
    assert counter.metres > 2


def test_backing_up_over_section_without_fruit_does_not_recount():
    positions, scenes = [*range(0, 2400, 36), *range(2400, 200, -44)], []
    for position, scene in zip(positions, film(make_row(seed=3), positions), strict=True):
        berry_positions = scene.xyz_m[:, 0] / make_row().metres_per_pixel + position
        scenes.append(select_berries(scene, (berry_positions < 600) | (berry_positions > 2000)))
    frames, expected_counts = simulate_detections(scenes)
    counter = run_counter(frames)
    assert sum_counts(counter.counts) == pytest.approx(sum_counts(expected_counts), rel=0.1)
    assert not counter.lost_tracking
