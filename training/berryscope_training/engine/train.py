"""From a dataset to a trained checkpoint with its score threshold, for either model family."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from berryscope.bundles.checkpoint_paths import CHECKPOINT_FILE
from berryscope_training.checkpoint import Checkpoint, read_spec
from berryscope_training.data.image_store import ImageStore, TrainingImage
from berryscope_training.data.simulated import write_simulated_samples, write_synthetic_negatives
from berryscope_training.data.training_dataset import TrainingDataset
from berryscope_training.datasets import Dataset, Sample
from berryscope_training.engine.data_selection import load_background_samples, load_unlabeled_samples
from berryscope_training.engine.initialization import check_run_is_resumable, select_devices
from berryscope_training.engine.mining import mine_hard_negatives, pseudo_label_images
from berryscope_training.engine.options import RESUME_FILE, TrainOptions
from berryscope_training.engine.score_calibration import calibrate_checkpoint, validate_checkpoint
from berryscope_training.engine.trainer import TrainConfig, TrainingRecipe, fit_model
from berryscope_training.models.lineage import attach_lineage

_MIN_EPOCHS, _MAX_EPOCHS = 20, 500
_MAX_SYNTHETIC_NEGATIVES = 100
_FINE_TUNING_MULTIPLIER = 0.2
"""Applies to the epochs and the learning rate."""
_SMALL_DATASET_PIXELS, _LARGE_DATASET_PIXELS = 1e8, 8e8
"""Fine-tuning on fewer pixels than a large dataset has lowers the learning rate further, against forgetting."""


def train(dataset: Dataset, options: TrainOptions) -> Path:
    """Train on `dataset.train`, fit the score threshold on `dataset.val`, and return the checkpoint's path."""
    family = import_module(f"berryscope_training.engine.recipes.{options.family}")
    devices = select_devices(options.device)
    if options.resume:
        check_run_is_resumable(options.out)
    torch.manual_seed(options.seed)
    initial: Checkpoint = family.build_initial_checkpoint(dataset.train, options)
    backgrounds, val_backgrounds = load_background_samples(options.berry_free, options.seed)
    unlabeled = load_unlabeled_samples(options.unlabeled, "--unlabeled")
    parents = [read_spec(path) for path in (options.start_from, options.teacher) if path]
    image_paths = [sample.path for sample in (*dataset.train, *backgrounds, *unlabeled)]
    spec = attach_lineage(initial.spec, parents, image_paths, [options.licence, *dataset.licences])
    initial = replace(initial, spec=spec)
    recipe: TrainingRecipe = family.build_recipe(initial, options, on_gpu=devices[0] != "cpu")

    options.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as directory:
        images = _collect_images(dataset.train, backgrounds, unlabeled, options, devices[0], Path(directory))
        store = ImageStore(images, spec.classes, options.out)
    with closing(store):
        crops = TrainingDataset(
            store, spec, recipe.crop_size, recipe.augmentation, bool(options.teacher), options.composites
        )
        epochs, learning_rate = _compute_schedule(recipe, crops, is_fine_tuning=bool(options.start_from))
        batch_size = options.batch or recipe.batch_size * len(devices)
        config = TrainConfig(
            initial,
            replace(recipe, learning_rate=options.learning_rate or learning_rate, batch_size=batch_size),
            crops,
            options.out,
            devices,
            epochs=None if options.minutes else options.epochs or epochs,
            seconds=options.minutes and 60 * options.minutes,
            workers=options.workers,
            seed=options.seed,
            resume=options.resume,
            compile=options.compile,
            validate=partial(validate_checkpoint, val_samples=dataset.val),
        )
        trained = fit_model(config)
    calibrate_checkpoint(trained, dataset, devices[0], val_backgrounds).save(options.out / CHECKPOINT_FILE)
    (options.out / RESUME_FILE).unlink()
    return options.out / CHECKPOINT_FILE


def _collect_images(
    labeled: list[Sample],
    backgrounds: list[Sample],
    unlabeled: list[Sample],
    options: TrainOptions,
    device: str,
    directory: Path,
) -> list[TrainingImage]:
    """Return all training images. The synthetic ones are written to `directory`."""
    images = [TrainingImage(sample, is_fully_labeled=not len(sample.boxes)) for sample in labeled]
    fully_labeled = write_synthetic_negatives(min(len(labeled), _MAX_SYNTHETIC_NEGATIVES), directory)
    fully_labeled += write_simulated_samples(options.simulated, directory)
    if options.start_from:
        images += mine_hard_negatives(backgrounds, Checkpoint.load(options.start_from), device)
    else:
        fully_labeled += backgrounds
    if options.teacher and unlabeled:
        images += pseudo_label_images(unlabeled, Checkpoint.load(options.teacher), device)
    return images + [TrainingImage(sample, is_fully_labeled=True) for sample in fully_labeled]


def _compute_schedule(recipe: TrainingRecipe, crops: TrainingDataset, is_fine_tuning: bool) -> tuple[int, float]:
    """Return the default epoch count and learning rate."""
    pixel_count = crops.epoch_length * crops.crop_size**2
    epochs, learning_rate = min(recipe.pixel_budget / pixel_count, _MAX_EPOCHS), recipe.learning_rate
    if is_fine_tuning:
        dataset_fraction = min(max(pixel_count, _SMALL_DATASET_PIXELS) / _LARGE_DATASET_PIXELS, 1)
        epochs *= _FINE_TUNING_MULTIPLIER
        learning_rate *= _FINE_TUNING_MULTIPLIER * dataset_fraction
    return max(math.ceil(epochs), _MIN_EPOCHS), learning_rate
