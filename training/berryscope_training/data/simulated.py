"""Simulated training images: berry-free soil and sky, which labeled photos lack, and the demo's berries."""

from pathlib import Path

import numpy as np

from berryscope.detections import Detections
from berryscope.pictures import write_picture
from berryscope.simulator import Row, backdrop, still
from berryscope_training.data.synthetic_negatives import render_synthetic_negative
from berryscope_training.datasets import Sample

_IMAGE_SIZE, _NEGATIVE_SIZE = 640, 384
_FIRST_SEED = 1_000_000  # far from the seeds of the demo and the tests, which must stay unseen


def write_simulated_samples(count: int, directory: Path) -> list[Sample]:
    samples = []
    for seed in range(_FIRST_SEED, _FIRST_SEED + count):
        image, detections = _render_sample(seed)
        path = directory / f"simulated-{seed}.jpg"
        write_picture(path, image)
        samples.append(
            Sample(
                path, _IMAGE_SIZE, _IMAGE_SIZE, detections.boxes, detections.classes.astype(np.int64), None, path.stem
            )
        )
    return samples


def write_synthetic_negatives(count: int, directory: Path) -> list[Sample]:
    """Write `count` berry-free images of piled objects to `directory`."""
    samples = []
    for seed in range(count):
        path = directory / f"clutter-{seed}.jpg"
        write_picture(path, render_synthetic_negative(_NEGATIVE_SIZE, seed))
        samples.append(
            Sample(path, _NEGATIVE_SIZE, _NEGATIVE_SIZE, np.zeros((0, 4), np.float32), np.zeros(0, np.int64))
        )
    return samples


def _render_sample(seed: int) -> tuple[np.ndarray, Detections]:
    random = np.random.default_rng(seed)
    kind = seed % 4
    if kind < 2:
        return backdrop(_IMAGE_SIZE, _IMAGE_SIZE, seed), Detections.empty()
    if kind == 2:
        scene = Row(seed, _IMAGE_SIZE, _IMAGE_SIZE).view(0, 0)
    else:
        scene = still(_IMAGE_SIZE, _IMAGE_SIZE, int(random.integers(5, 60)), random.uniform(25, 90), seed)
    return scene.picture, scene.berries
