"""Small HPPEM networks and labeled images for them."""

import numpy as np
import torch

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES
from berryscope.pictures import write_picture
from berryscope.simulator import still
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.datasets import Sample
from berryscope_training.models.hppem.network import build_network

IMAGE_SIZE = 96


def build_spec(architecture="hppem-edge", classes=MATURITIES, size=IMAGE_SIZE):
    return ModelSpec(
        name="tiny", task="segment", architecture=architecture, classes=classes, input_size=size, enhance=None
    )


def build_untrained_checkpoint(*arguments, **settings):
    spec = build_spec(*arguments, **settings)
    torch.manual_seed(0)
    return Checkpoint(spec, build_network(spec).eval())


def write_labeled_sample(directory, seed, berry_count=4, size=IMAGE_SIZE):
    scene, path = still(size, size, berry_count, 28, seed, outlines=True), directory / f"photo{seed}.png"
    write_picture(path, scene.picture)
    polygons = [[outline] for outline in scene.outlines]
    return Sample(path, size, size, scene.berries.boxes, scene.berries.classes.astype(np.int64), polygons, path.stem)
