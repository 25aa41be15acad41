from dataclasses import replace
from itertools import islice

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, roi_align

from berryscope_training.data.augmentation.config import AugmentationConfig
from berryscope_training.data.image_store import ImageStore, TrainingImage
from berryscope_training.data.training_dataset import Batch, TrainingDataset
from berryscope_training.models.boxes import compute_iou, decode_deltas, encode_deltas
from berryscope_training.models.hppem.config import HPPEM_CONFIGS
from berryscope_training.models.hppem.losses import CascadeLoss, crop_mask_targets
from berryscope_training.models.hppem.pyramid import STRIDES, PyramidLayout, flatten_levels
from tests.support.hppem import IMAGE_SIZE, build_spec, build_untrained_checkpoint, write_labeled_sample

pytestmark = pytest.mark.usefixtures("few_proposals")


def sample_boxes(count, image_size):
    corners = torch.rand(count, 2, 2).sort(1).values * (image_size - 2)
    return corners.flatten(1) + torch.tensor([0, 0, 2, 2])


def sample_batch(sample, batch_size=2, background_probability=0):
    torch.manual_seed(0)
    directory, spec = sample.path.parent, build_spec()
    augmentation = AugmentationConfig(
        downscale_probability=0,
        background_probability=background_probability,
        copy_paste_probability=0,
        lighting_probability=0,
        color_cast_probability=0,
        video_artifact_probability=0,
    )
    store = ImageStore(
        [TrainingImage(sample), TrainingImage(write_labeled_sample(directory, 9, 0))], spec.classes, directory
    )
    return Batch.from_crops(list(islice(TrainingDataset(store, spec, IMAGE_SIZE, augmentation), batch_size)))


def test_parameter_counts():
    with torch.device("meta"):
        paper, edge = (
            build_untrained_checkpoint("hppem", ("immature", "mature")).network,
            build_untrained_checkpoint().network,
        )
    assert sum(parameter.numel() for parameter in paper.parameters()) == 80_855_242
    assert sum(2 * parameter.numel() for parameter in edge.parameters()) < 15e6


@pytest.mark.parametrize("name", HPPEM_CONFIGS)
def test_roi_align_matches_torchvision(name):
    torch.manual_seed(0)
    config, image_size = HPPEM_CONFIGS[name], 800
    levels = [torch.randn(2, 3, -(-image_size // stride), -(-image_size // stride)) for stride in STRIDES]
    boxes = torch.cat(
        [sample_boxes(40, image_size), torch.tensor([[0.0, 0, 30, 20], [770, 780, image_size, image_size]])]
    ).view(2, -1, 4)
    aligned = PyramidLayout(config, image_size).roi_align(flatten_levels(levels), boxes, 7).permute(0, 3, 1, 2)
    for row, box in enumerate(boxes.flatten(0, 1)):
        level = int(((box[2:] - box[:2]).prod().sqrt() / config.finest_box).log2().clamp(0, 3))
        features = levels[level][row // boxes.shape[1]][None]
        expected = roi_align(features, [box[None]], 7, 1 / STRIDES[level], config.bin_samples, aligned=True)
        torch.testing.assert_close(aligned[row], expected[0], atol=1e-3, rtol=0)


@given(st.integers(0, 1000))
def test_delta_round_trip_and_iou(seed):
    torch.manual_seed(seed)
    boxes, targets = sample_boxes(9, 100), sample_boxes(9, 100)
    torch.testing.assert_close(
        decode_deltas(encode_deltas(targets, boxes, 0.1), boxes, 0.1), targets, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(compute_iou(boxes[:, None], targets), box_iou(boxes, targets))


def test_mask_features_flow_from_stage_to_stage():
    network = build_untrained_checkpoint().network
    table, _ = network.extract_features(torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE))
    network.extract_mask_features(table, sample_boxes(3, IMAGE_SIZE)[None], stages=3)[-1].sum().backward()
    assert all(head.convolutions[0].weight.grad.abs().sum() > 0 for head in network.mask_heads)


def test_mask_heads_train_on_refined_boxes(tmp_path, monkeypatch):
    network, refined, mask_regions = build_untrained_checkpoint().network, [], []
    refine, mask_features = network.refine_boxes, network.extract_mask_features
    monkeypatch.setattr(network, "refine_boxes", lambda *arguments: refined.append(refine(*arguments)) or refined[-1])
    monkeypatch.setattr(
        network,
        "extract_mask_features",
        lambda *arguments: mask_regions.append(arguments[1]) or mask_features(*arguments),
    )
    CascadeLoss(network, IMAGE_SIZE)(sample_batch(write_labeled_sample(tmp_path, 0)))
    assert len(mask_regions) == 3
    for (_, _, boxes), regions in zip(refined, mask_regions, strict=True):
        assert (regions[:, :, None] == boxes[:, None]).all(-1).any(-1).all()


@pytest.mark.parametrize("berries", [False, True])
def test_mixed_precision_gradients_are_finite_with_and_without_labels(tmp_path, berries):
    network = build_untrained_checkpoint().network
    with torch.autocast("cpu", torch.bfloat16):
        losses = CascadeLoss(network, IMAGE_SIZE)(
            sample_batch(write_labeled_sample(tmp_path, 0), background_probability=not berries)
        )
    losses = torch.stack(list(losses.values()))
    losses.sum().backward()
    assert (losses > 0).tolist() == [True, berries, True, berries, berries]
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_mask_targets_follow_geometric_augmentation(tmp_path):
    corners = np.array([[20, 20], [70, 25], [25, 60]], np.float32)
    sample = replace(
        write_labeled_sample(tmp_path, 0),
        boxes=np.array([[20.0, 20, 70, 60]]),
        classes=np.array([2]),
        polygons=[[corners]],
    )
    cv2.imwrite(
        str(sample.path),
        cv2.fillPoly(np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8), [corners.astype(int)], (255, 90, 0)),
    )
    batch = sample_batch(sample, batch_size=24)
    images = batch.images.permute(0, 3, 1, 2)
    is_label = batch.boxes[..., 2] > 0
    crops = roi_align(
        images.float(), [boxes[rows] for boxes, rows in zip(batch.boxes, is_label, strict=True)], 28, aligned=True
    )
    targets = crop_mask_targets(batch.masks, batch.mask_boxes, batch.boxes)[is_label.flatten()]
    assert len(targets) > 10
    assert ((crops[:, 0] > 127) == (targets > 0.5)).float().mean((1, 2)).min() > 0.85
