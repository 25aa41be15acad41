"""The image store, and the crops that the training dataset yields."""

import multiprocessing
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES, Detections
from berryscope.pictures import write_picture
from berryscope.preprocess.enhance import Enhancer
from berryscope.simulator import still
from berryscope_training.data.augmentation.config import DEFAULT_AUGMENTATION, AugmentationConfig
from berryscope_training.data.augmentation.mosaic import COMPLETE, LABELED, PADDING, UNKNOWN
from berryscope_training.data.augmentation.photometric import adjust_exposure, apply_photometric_augmentation
from berryscope_training.data.image_store import ImageStore, TrainingImage
from berryscope_training.data.training_dataset import COVERAGE_STRIDE, TrainingDataset
from berryscope_training.datasets import Sample

UNENHANCED_SPEC = ModelSpec(name="test", task="detect", architecture="blbe-n", classes=MATURITIES, enhance=None)
BOXES = [(20, 30, 80, 70), (200, 40, 240, 120), (300, 220, 350, 270)]
WITHOUT_COPY_PASTE = replace(DEFAULT_AUGMENTATION, copy_paste_probability=0)


def write_rectangles(directory, width=400, height=300, boxes=BOXES):
    """Each berry is a rectangle in the color channel that its class indexes."""
    image = np.zeros((height, width, 3), np.uint8)
    for channel, (x0, y0, x1, y1) in enumerate(boxes):
        image[y0:y1, x0:x1, channel] = 255
    write_picture(directory / "berries.png", image)
    return TrainingImage(Sample(directory / "berries.png", width, height, np.float32(boxes), np.arange(len(boxes))))


def write_background(directory):
    write_picture(directory / "wall.png", np.full((300, 300, 3), 40, np.uint8))
    sample = Sample(directory / "wall.png", 300, 300, np.zeros((0, 4), np.float32), np.zeros(0, int))
    return TrainingImage(sample, is_fully_labeled=True)


def build_dataset(images, spec=UNENHANCED_SPEC, **settings):
    directory = images[0].sample.path.parent
    store = ImageStore([*images, write_background(directory)], spec.classes, directory)
    torch.manual_seed(0)
    return TrainingDataset(store, spec, 128, for_teacher=True, **settings)


def sample_crops(images, count, *arguments, **settings):
    return list(islice(build_dataset(images, *arguments, **settings), count))


def iter_labels(crop):
    return zip(crop.boxes[:-1].round().long().tolist(), crop.classes.tolist(), strict=False)


def test_labels_follow_pixels_through_scaling_and_flips(tmp_path):
    sizes = []
    for crop in sample_crops([write_rectangles(tmp_path)], 150, augmentation=WITHOUT_COPY_PASTE):
        for (x0, y0, x1, y1), channel in iter_labels(crop):
            assert crop.teacher_images[y0 + 1 : y1 - 1, x0 + 1 : x1 - 1, channel].float().mean() > 225
            assert crop.label_coverage[(y0 + y1) // 2 // COVERAGE_STRIDE, (x0 + x1) // 2 // COVERAGE_STRIDE] == LABELED
            sizes.append(max(x1 - x0, y1 - y0))
    assert np.percentile(sizes, 20) < 30 and np.percentile(sizes, 90) > 60


def test_only_backgrounds_and_padding_count_as_berry_free(tmp_path):
    crops = sample_crops([write_rectangles(tmp_path)], 60, augmentation=WITHOUT_COPY_PASTE)
    coverage = torch.stack([crop.label_coverage for crop in crops])
    grays = torch.stack([crop.teacher_images[2::COVERAGE_STRIDE, 2::COVERAGE_STRIDE].amin(-1) for crop in crops])
    values = {kind: grays[coverage == kind].unique().tolist() for kind in (UNKNOWN, COMPLETE, PADDING)}
    assert values == {UNKNOWN: [0], COMPLETE: [40], PADDING: [114]}


def test_copy_paste_keeps_labels_and_replaces_background(tmp_path):
    augmentation, pasted_count = replace(DEFAULT_AUGMENTATION, copy_paste_probability=1), 0
    for crop in sample_crops([write_rectangles(tmp_path)], 30, augmentation=augmentation):
        assert not (crop.label_coverage == UNKNOWN).any()
        for (x0, y0, x1, y1), channel in iter_labels(crop):
            assert crop.teacher_images[(y0 + y1) // 2, (x0 + x1) // 2].argmax() == channel
            pasted_count += 1
    assert pasted_count > 20


def test_close_up_is_stored_downscaled(tmp_path):
    store = ImageStore([write_rectangles(tmp_path, 2000, 1000, [(400, 100, 1200, 900)])], MATURITIES, tmp_path)
    (image,) = store.images
    assert store.get_pixels(image)[100, 160].tolist() == [255, 0, 0]
    assert (image.width, image.boxes.tolist()) == (400, [pytest.approx([80, 20, 240, 180])])


def test_spawned_process_maps_the_store(tmp_path):
    store = ImageStore([write_rectangles(tmp_path)], MATURITIES, tmp_path)
    process = multiprocessing.get_context("spawn").Process(target=store.get_pixels, args=store.images)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_killed_process_leaves_no_store_file(tmp_path):
    (directory := tmp_path / "run").mkdir()
    script = """
import os, pathlib, signal, sys, numpy
from berryscope_training.data.image_store import ImageStore, Sample, TrainingImage
sample = Sample(pathlib.Path(sys.argv[1]), 300, 300, numpy.zeros((0, 4)), numpy.zeros(0, int))
store = ImageStore([TrainingImage(sample)], ["immature"], pathlib.Path(sys.argv[2]))
os.kill(os.getpid(), signal.SIGKILL)
"""
    process = subprocess.run([sys.executable, "-c", script, write_background(tmp_path).sample.path, directory])
    assert (process.returncode, list(directory.iterdir())) == (-signal.SIGKILL, [])


def test_crops_are_enhanced_as_in_inference_and_composites_only_on_berries(tmp_path):
    scene = still(256, 256, 12, 30, 1)
    write_picture(tmp_path / "a.png", scene.picture)
    images = [TrainingImage(Sample(tmp_path / "a.png", 256, 256, scene.berries.boxes, scene.berries.classes))]
    specs = UNENHANCED_SPEC, ModelSpec(**UNENHANCED_SPEC.model_dump(exclude={"enhance"}))
    pairs = list(zip(*(sample_crops(images, 8, spec) for spec in specs), strict=True))
    for plain, enhanced in pairs:
        expected = Enhancer(specs[1].enhance)(plain.images.numpy())
        assert (plain.label_coverage == PADDING).any() or np.array_equal(enhanced.images.numpy(), expected)
    assert not all((plain.label_coverage == PADDING).any() for plain, _ in pairs)

    pairs = zip(*(sample_crops(images, 20, spec, composites=True) for spec in specs), strict=True)
    # Only a composite is the same with and without enhancement.
    assert 2 < sum(torch.equal(plain.images, enhanced.images) for plain, enhanced in pairs) < 14


def test_two_stops_multiply_linear_light_by_four_and_clip():
    assert adjust_exposure(np.uint8([[[0] * 3, [64] * 3, [200] * 3]]), 2.0)[0, :, 0].tolist() == [0, 125, 255]


def sample_mean_colors(color, config):
    image, random = np.full((64, 64, 3), color, np.uint8), np.random.default_rng(0)
    return np.array([apply_photometric_augmentation(image, config, random).mean((0, 1)) for _ in range(300)])


def test_photometric_augmentation_varies_brightness_and_keeps_blue_berries_blue():
    means = sample_mean_colors((130, 80, 60), DEFAULT_AUGMENTATION)
    assert (means[:, 0] > means[:, 2]).all()
    assert means.mean(1).min() < 50 and means.mean(1).max() > 170


def test_color_casts_cover_channel_gains_of_12_percent():
    config = AugmentationConfig(lighting_probability=0, color_cast_probability=1, video_artifact_probability=0)
    blue, green, red = sample_mean_colors((110, 110, 110), config).T
    assert (red / blue).min() < 0.88 / 1.12 and (red / blue).max() > 1.12 / 0.88
    assert (green / np.sqrt(red * blue)).min() < 0.88


def test_background_patches_favor_hard_negatives(tmp_path):
    image = np.zeros((900, 900, 3), np.uint8)
    image[800:830, 50:80, 0] = 255
    write_picture(tmp_path / "cap.png", image)
    sample = replace(write_background(tmp_path).sample, path=tmp_path / "cap.png", width=900, height=900)
    cap, hit_counts = Detections(np.float32([[50, 800, 80, 830]]), np.float32([0.6]), np.zeros(1, int)), []
    for hard_negatives in (Detections.empty(), cap):
        images = [write_rectangles(tmp_path), TrainingImage(sample, True, hard_negatives=hard_negatives)]
        crops = sample_crops(images, 40, augmentation=replace(WITHOUT_COPY_PASTE, background_probability=1))
        hit_counts.append(sum(bool(crop.teacher_images.max() == 255) for crop in crops))
    assert hit_counts[0] < 8 and hit_counts[1] > 16
