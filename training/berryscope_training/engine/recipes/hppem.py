"""Initial weights and hyperparameters of HPPEM."""

from collections.abc import Sequence
from typing import cast

from berryscope.errors import BerryscopeError
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.data.augmentation.config import CLOSE_UP_AUGMENTATION
from berryscope_training.datasets import Sample
from berryscope_training.engine.initialization import build_initial_spec, copy_matching_weights, load_start_checkpoint
from berryscope_training.engine.options import TrainOptions
from berryscope_training.engine.trainer import TrainingRecipe
from berryscope_training.models.hppem.config import HPPEM_CONFIGS
from berryscope_training.models.hppem.losses import CascadeLoss
from berryscope_training.models.hppem.network import Hppem, build_network
from berryscope_training.models.hppem.pyramid import STRIDES
from berryscope_training.models.pretrained import load_pretrained_backbone

_BERRY_PIXELS = (12, 300)
_PIXEL_BUDGET = 60_000 * 640**2
_CPU_CROP_SIZE = 320


def build_initial_checkpoint(samples: Sequence[Sample], options: TrainOptions) -> Checkpoint:
    if not any(parts for sample in samples for parts in sample.polygons or []):
        raise BerryscopeError(
            f"{options.architecture} learns from masks, and the training labels have none; "
            "pass polygon labels, or make them from boxes with `berryscope label masks`"
        )
    start, config = load_start_checkpoint(options), HPPEM_CONFIGS[options.architecture]
    input_size = start.spec.input_size if start else config.input_size
    spec = build_initial_spec(
        options, task="segment", input_size=input_size, enhance=None, strides=STRIDES, berry_pixels=_BERRY_PIXELS
    )
    network = build_network(spec)
    if start:
        copy_matching_weights(network, start)
    elif not options.resume:
        pretrained = load_pretrained_backbone(config.backbone, options.backbone, features_only=True)
        network.backbone.load_state_dict(pretrained.state_dict())
    return Checkpoint(spec, network)


def build_recipe(initial: Checkpoint, options: TrainOptions, on_gpu: bool) -> TrainingRecipe:
    network = cast(Hppem, initial.network)
    crop_size = options.crop or (network.input_size if on_gpu else min(network.input_size, _CPU_CROP_SIZE))
    return TrainingRecipe(
        CascadeLoss(network, crop_size),
        crop_size=crop_size,
        batch_size=network.config.batch_size if on_gpu else min(network.config.batch_size, 8),
        learning_rate=network.config.learning_rate,
        pixel_budget=_PIXEL_BUDGET,
        pretrained_lr_multiplier=("backbone.", 0.4),
        augmentation=CLOSE_UP_AUGMENTATION,
    )
