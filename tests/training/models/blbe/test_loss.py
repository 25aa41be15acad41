"""The sign of the detection loss's gradient on each anchor's score."""

import pytest
import torch

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES
from berryscope_training.data.augmentation.mosaic import COMPLETE, LABELED, UNKNOWN
from berryscope_training.data.training_dataset import Batch
from berryscope_training.models.blbe.loss import DetectionLoss

SPEC = ModelSpec(name="test", task="detect", architecture="blbe-n", classes=MATURITIES)
LABELED_ANCHOR, UNLABELED_ANCHOR = 1 * 8 + 1, 6 * 8 + 6
"""Indices on the finest level of a 64 x 64 image."""


def build_predictions(logits):
    """Return 16 px boxes on the finest level, with the mature-class `logits` by anchor index."""
    raw = torch.tensor([1.0] * 4 + [-9.0] * 3).repeat(1, 84, 1)
    for anchor, logit in logits.items():
        raw[0, anchor, 6] = logit
    return raw


def compute_score_updates(logits, outer_coverage=UNKNOWN, teacher_logits=None, confidence=1.0):
    """Return the negative gradient of each anchor's mature-class logit."""
    coverage = torch.full((1, 16, 16), outer_coverage)
    coverage[0, 1:5, 1:5] = LABELED
    labels = torch.tensor([[[4.0, 4, 20, 20], [0, 0, 0, 0]]]), torch.tensor([[2, 0]]), torch.tensor([[confidence, 0]])
    batch = Batch(torch.zeros(1, 64, 64, 3), None, coverage, *labels, None, None)
    raw = build_predictions(logits).requires_grad_()
    DetectionLoss(SPEC, "alpha-eiou")(raw, batch, teacher_logits and build_predictions(teacher_logits)).sum().backward()
    return -raw.grad[0, :, 6]


def test_target_score_follows_label_confidence():
    assert compute_score_updates({LABELED_ANCHOR: 0.0})[LABELED_ANCHOR] > 0
    assert compute_score_updates({LABELED_ANCHOR: 0.0}, confidence=0.2)[LABELED_ANCHOR] < 0


def test_confident_unlabeled_anchor_is_ignored():
    assert compute_score_updates({UNLABELED_ANCHOR: 3.0})[UNLABELED_ANCHOR] == 0
    assert compute_score_updates({UNLABELED_ANCHOR: -1.0})[UNLABELED_ANCHOR] < 0
    assert compute_score_updates({UNLABELED_ANCHOR: 3.0}, outer_coverage=COMPLETE)[UNLABELED_ANCHOR] < 0


def test_teacher_applies_to_unlabeled_regions_but_not_backgrounds():
    assert compute_score_updates({UNLABELED_ANCHOR: 0.0}, teacher_logits={UNLABELED_ANCHOR: 2.0})[UNLABELED_ANCHOR] > 0
    assert compute_score_updates({UNLABELED_ANCHOR: 2.0}, teacher_logits={UNLABELED_ANCHOR: 2.0})[
        UNLABELED_ANCHOR
    ] == pytest.approx(0, abs=1e-6)
    assert (
        compute_score_updates({UNLABELED_ANCHOR: 0.0}, outer_coverage=COMPLETE, teacher_logits={UNLABELED_ANCHOR: 2.0})[
            UNLABELED_ANCHOR
        ]
        < 0
    )
