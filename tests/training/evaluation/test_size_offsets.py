"""The score threshold and size offsets that are fitted after training."""

import numpy as np
import pytest

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES, Detections
from berryscope.inference.decode.sizes import apply_size_logit_offsets
from berryscope.pictures import write_picture
from berryscope_training.datasets import Sample
from berryscope_training.evaluation.size_offsets import fit_threshold_and_size_offsets

SPEC = ModelSpec(name="test", task="detect", architecture="blbe-n", classes=MATURITIES)


def build_boxes(count, size):
    return np.float32([[0, 0, size, size]] * count)


def fit_fake_model(directory, berry_pixels):
    """Fit a model whose logits fall by 1 when the image is halved."""

    def detect(image):
        logits = np.linspace(3, -3, 200) + np.log2(len(image) / 64)
        return Detections(
            build_boxes(200, berry_pixels * len(image) / 64), 1 / (1 + np.exp(-logits)), np.zeros(200, int)
        )

    write_picture(directory / "a.png", np.zeros((64, 64, 3), np.uint8))
    sample = Sample(directory / "a.png", 64, 64, build_boxes(100, berry_pixels), np.zeros(100, int))
    return *fit_threshold_and_size_offsets(SPEC, [sample], detect), detect


def test_halved_image_counts_nearly_as_many_berries(tmp_path):
    spec, (detections,), detect = fit_fake_model(tmp_path, 48)
    halved = apply_size_logit_offsets(detect(np.zeros((32, 32, 3))), spec)
    assert np.count_nonzero(detections.scores >= spec.score_threshold) == 100
    assert np.count_nonzero(halved.scores >= spec.score_threshold) == pytest.approx(95, abs=2)


def test_dataset_of_small_berries_gets_no_offset(tmp_path):
    assert fit_fake_model(tmp_path, 18)[0].size_shifts == ()
