"""Selection of the training, validation and calibration samples of a run."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.pictures import find_pictures, read_upright_size
from berryscope_training.datasets import (
    Dataset,
    Sample,
    load_dataset,
    load_samples,
    parse_class_map,
    split_by_source_photo,
)
from berryscope_training.engine.options import TrainOptions

_MIN_BACKGROUNDS_FOR_HOLDOUT = 50
_MIN_CALIBRATION_BERRIES = 1000
"""A threshold fitted to only a few images miscounts by a quarter."""


def select_training_data(options: TrainOptions) -> Dataset:
    class_map = parse_class_map(options.class_map)
    if options.hold_out:
        train, val = split_by_source_photo(
            load_samples(options.data, class_map, "train"), options.hold_out, options.seed
        )
        warnings = []
    else:
        dataset = load_dataset(options.data, class_map, seed=options.seed)
        train, val, warnings = dataset.train, dataset.val, list(dataset.notes)
    for name, samples in (("training", train), ("held-out", val)):
        if not any(len(sample.boxes) for sample in samples):
            raise BerryscopeError(f"the {name} images have no labelled berry; label some, or try another --seed")
    if calibration_samples := select_calibration_samples(train, val, options.seed):
        warnings.append(
            f"few berries are held out, so {len(calibration_samples)} training images are added to fit the threshold"
        )
    for warning in warnings:
        logging.getLogger(__name__).warning("note: %s", warning)

    if options.also:
        val_photos, extra_samples = (
            {sample.source_photo for sample in val},
            load_samples(options.also, class_map, "train"),
        )
        train += [sample for sample in extra_samples if sample.source_photo not in val_photos]
    return Dataset(train, val, calibration_samples=calibration_samples)


def load_unlabeled_samples(paths: Sequence[Path], option_name: str) -> list[Sample]:
    """Return a sample without boxes for each image under `paths`. `option_name` is for the error message."""
    files, boxes, classes = find_pictures(paths), np.zeros((0, 4), np.float32), np.zeros(0, np.int64)
    if paths and not files:
        raise BerryscopeError(f"{paths[0]}: contains no images; pass images or a directory of them to {option_name}")
    return [Sample(file, *read_upright_size(file), boxes, classes, source_photo=file.stem) for file in files]


def load_background_samples(paths: Sequence[Path], seed: int = 0) -> tuple[list[Sample], list[Sample]]:
    """Return berry-free images to train on, and others to count false positives on if there are enough."""
    samples = load_unlabeled_samples(paths, "--berry-free")
    can_hold_out = len({sample.source_photo for sample in samples}) >= _MIN_BACKGROUNDS_FOR_HOLDOUT
    return split_by_source_photo(samples, 0.1, seed) if can_hold_out else (samples, [])


def select_calibration_samples(train: list[Sample], val: list[Sample], seed: int = 0) -> tuple[Sample, ...]:
    """Return training samples that bring `val` up to the berry count needed to fit a threshold."""
    selected, berry_count = [], sum(len(sample.boxes) for sample in val)
    for sample in random.Random(seed).sample(train, len(train)):
        if berry_count >= _MIN_CALIBRATION_BERRIES:
            break
        selected.append(sample)
        berry_count += len(sample.boxes)
    return tuple(selected)
