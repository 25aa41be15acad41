import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from berryscope.bundles.manifest import ModelSpec, NmsConfig
from berryscope.detections import MATURITIES
from berryscope.inference.decode.nms import apply_nms
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.models.blbe.class_balance import balance_classes
from berryscope_training.models.blbe.loss import compute_alpha_eiou_loss
from berryscope_training.models.blbe.network import build_network

boxes = st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(15, 40), st.integers(15, 40))


def build_untrained_checkpoint(architecture="blbe-n", **fields):
    spec = ModelSpec(name="test", task="detect", architecture=architecture, classes=MATURITIES, **fields)
    torch.manual_seed(0)
    return Checkpoint(spec, build_network(spec))


def test_blbe_s_matches_paper_size():
    megabytes = 2 * sum(weight.numel() for weight in build_untrained_checkpoint("blbe-s").network.parameters()) / 1e6
    assert megabytes == pytest.approx(12.75, rel=0.05)


@pytest.mark.parametrize("architecture", ["blbe-n", "blbe-s", "blbe-teacher"])
def test_fused_graph_matches_network(architecture):
    checkpoint = build_untrained_checkpoint(architecture)
    image = torch.randint(256, (2, 96, 160, 3), dtype=torch.uint8)
    images = image.permute(0, 3, 1, 2).float()
    with torch.no_grad():
        checkpoint.network(images)  # moves the running statistics away from their neutral start
        expected = checkpoint.network.eval()(images)
    assert expected.shape == (2, 12 * 20 + 6 * 10 + 3 * 5, 7)
    torch.testing.assert_close(checkpoint.build_graphs()["detector"].module(image), expected, atol=1e-4, rtol=1e-4)


def test_alpha_eiou_by_hand():
    # IoU 50 / 150. The enclosing box is 20 x 10, and the centres are (5, 2.5) apart.
    loss = compute_alpha_eiou_loss(torch.tensor([0.0, 0, 10, 10]), torch.tensor([0.0, 0, 20, 5]), 3)
    assert loss.item() == pytest.approx(1 - 1 / 3 + (31.25 / 500 + 100 / 400 + 25 / 100) ** 3)


@given(boxes, boxes)
def test_nms_and_loss_use_same_overlap_measure(first, second):
    pair = np.array([first, second], np.float32)
    measure = 1 - compute_alpha_eiou_loss(*torch.from_numpy(pair), 3).item()
    if abs(measure - 0.5) > 1e-4:
        assert len(apply_nms(pair, NmsConfig())) == (1 if measure > 0.5 else 2)


def test_class_balance_raises_only_underpredicted_class():
    metrics = {"precision_semi_mature": 0.6, "recall_semi_mature": 0.3, "precision_mature": 0.7, "recall_mature": 0.7}
    checkpoint, images = build_untrained_checkpoint(accuracy=metrics), torch.rand(1, 3, 64, 64) * 255
    offset = balance_classes(checkpoint).network.eval()(images) - checkpoint.network.eval()(images)
    np.testing.assert_allclose(offset[0].detach(), np.tile([0, 0, 0, 0, 0, np.log(2) / 2, 0], (84, 1)), atol=1e-5)
