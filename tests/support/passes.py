"""Simulated passes with detector errors added to their ground truth."""

from dataclasses import replace
from functools import cache

import numpy as np

from berryscope.count import PassCounter
from berryscope.detections import Detections
from berryscope.simulator import Row, film, generate_positions, true_counts

THRESHOLD = 0.25
WIDTH, HEIGHT = 640, 360
BLACK_IMAGE = np.zeros((HEIGHT, WIDTH, 3), np.uint8)


def add_detector_errors(scene, rng, miss_rate=0.12, misclassification_rate=0.15, false_positive_rate=1.0):
    berries = scene.berries[rng.random(len(scene.berries)) >= miss_rate]
    size = np.median(berries.boxes[:, 2:] - berries.boxes[:, :2]) if len(berries) else 20
    classes = np.where(rng.random(len(berries)) < misclassification_rate, (berries.classes + 1) % 3, berries.classes)
    corners = rng.uniform(0, np.subtract(scene.picture.shape[1::-1], size), (rng.poisson(false_positive_rate), 2))
    boxes = [berries.boxes + rng.normal(0, 0.04 * size, berries.boxes.shape), np.hstack([corners, corners + size])]
    scores = [rng.uniform(0.4, 0.9, len(berries)), rng.uniform(THRESHOLD, 0.5, len(corners))]
    return Detections(
        np.vstack(boxes).astype(np.float32),
        np.concatenate(scores).astype(np.float32),
        np.concatenate([classes, np.zeros(len(corners), np.intp)]),
    )


@cache
def make_row(**options):
    """Return a row whose berries are 0.24 to 0.47 m away. A position of 1000 is 0.5 m along it."""
    return Row(width=WIDTH, height=HEIGHT, berry_pixels=28, **{"sway": 2, **options})


def select_berries(scene, selection):
    """Return `scene` with only the berries that `selection` indexes."""
    columns = {name: getattr(scene, name)[selection] for name in ("berries", "ids", "xyz_m", "behind")}
    return replace(scene, **columns)


def simulate_detections(scenes):
    """Return frames as (image, detections, number), and their true counts."""
    scenes, rng = list(scenes), np.random.default_rng(0)
    frames = [(scene.picture, add_detector_errors(scene, rng), number) for number, scene in enumerate(scenes)]
    return frames, true_counts(scenes)


def make_pass(positions=None, **options):
    positions = generate_positions(100, speed=16) if positions is None else positions
    return simulate_detections(film(make_row(**options), positions))


def sum_counts(counts):
    return sum(counts.values())


def feed_frames(counter, frames):
    return sum(len(counter.update(*frame).counted) for frame in frames)


def run_counter(frames):
    """Return a counter that has processed `frames` and finished."""
    counter = PassCounter(THRESHOLD)
    reported = feed_frames(counter, frames) + len(counter.finish())
    assert reported == sum_counts(counter.counts)
    return counter


def count_berries(frames):
    return sum_counts(run_counter(frames).counts)
