"""Every shipped model can be fine-tuned."""

import numpy as np
import pytest

from berryscope.bundles.bundle import SHIPPED_NAMES, Bundle
from berryscope.bundles.checkpoint_paths import find_checkpoint
from berryscope.segment.factory import open_uncalibrated_model
from berryscope.simulator import still
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.models.torch_runner import open_checkpoint


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_shipped_checkpoint_matches_its_onnx_graphs(name):
    image = still(256, 256, 10, 36, 0).picture
    with open_uncalibrated_model(Bundle.open(name), "onnxruntime", "fp32", 0.2) as model:
        expected = model.detect(image)
    with open_checkpoint(Checkpoint.load(find_checkpoint(name)), 0.2, "cpu") as model:
        actual = model.detect(image)
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.01)
