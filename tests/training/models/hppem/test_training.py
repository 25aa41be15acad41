from dataclasses import replace

import numpy as np
import pytest
import torch

from berryscope.bundles.bundle import Bundle
from berryscope.errors import BerryscopeError
from berryscope.pictures import read_picture
from berryscope.segment import Segmenter
from berryscope_export.source import ExportSource
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.data.augmentation.config import AugmentationConfig
from berryscope_training.datasets import Dataset
from berryscope_training.engine.options import TrainOptions
from berryscope_training.engine.recipes import hppem
from berryscope_training.engine.train import train
from berryscope_training.evaluation import evaluate_predictions
from berryscope_training.evaluation.masks import compute_mask_overlaps
from berryscope_training.models.torch_runner import open_checkpoint
from tests.support.hppem import build_untrained_checkpoint, write_labeled_sample

pytestmark = pytest.mark.usefixtures("few_proposals")


@pytest.fixture(scope="module")
def directory(tmp_path_factory, few_proposals):
    directory = tmp_path_factory.mktemp("hppem")
    build_untrained_checkpoint().save(directory / "start.safetensors")
    return directory


@pytest.fixture(scope="module")
def dataset(directory):
    samples = [write_labeled_sample(directory, seed) for seed in range(2)]
    return Dataset(samples, samples)


def build_options(directory, out, **changes):
    fields = {"batch": 2, "epochs": 2, "device": "cpu", "start_from": directory / "start.safetensors", **changes}
    return TrainOptions("hppem-edge", out, **fields)


@pytest.fixture(scope="module")
def overfitted_checkpoint(directory, dataset):
    plain = AugmentationConfig(
        downscale_probability=0,
        upscale_probability=0,
        background_probability=0,
        copy_paste_probability=0,
        lighting_probability=0,
        color_cast_probability=0,
        video_artifact_probability=0,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hppem, "CLOSE_UP_AUGMENTATION", plain)
        return train(dataset, build_options(directory, directory / "run", epochs=150, learning_rate=1e-3))


def export_segmenter(checkpoint_file, directory, **settings):
    source = ExportSource.from_checkpoint(checkpoint_file)
    bundle = Bundle.write(directory, source.spec, {role: {"fp32": graph} for role, graph in source.graphs.items()})
    return Segmenter(bundle, **settings)


def assert_same_berries(actual, expected):
    assert len(actual.berries) == len(expected.berries) > 0
    rows = np.abs(actual.berries.boxes[:, None] - expected.berries.boxes).max(2).argmin(1)
    np.testing.assert_allclose(actual.berries.boxes, expected.berries.boxes[rows], atol=0.05)
    np.testing.assert_allclose(actual.berries.scores, expected.berries.scores[rows], atol=1e-3)
    assert actual.berries.counts == expected.berries.counts
    overlaps = compute_mask_overlaps(actual.masks, [expected.masks[row] for row in rows])
    assert overlaps.iou[overlaps.detection_indices == overlaps.target_indices].min() > 0.95


def test_overfits_two_images(overfitted_checkpoint, dataset):
    model = open_checkpoint(Checkpoint.load(overfitted_checkpoint), 0.01, "cpu")
    results = [model.segment(read_picture(sample.path)) for sample in dataset.val]
    metrics = evaluate_predictions(
        dataset.val, [result.berries for result in results], 0.5, [result.masks for result in results]
    ).to_metrics()
    assert min(metrics["mAP50"], metrics["mask_mAP50"]) > 0.85


@pytest.mark.parametrize("backend", ["onnxruntime", None])
def test_onnx_matches_torch(overfitted_checkpoint, dataset, tmp_path, backend):
    image = read_picture(dataset.val[0].path)
    expected = open_checkpoint(Checkpoint.load(overfitted_checkpoint), 0.1, "cpu").segment(image)
    assert_same_berries(
        export_segmenter(overfitted_checkpoint, tmp_path, backend=backend, min_score=0.1).segment(image), expected
    )


def test_full_size_hppem_exports(dataset, tmp_path):
    checkpoint, image = build_untrained_checkpoint("hppem", ("immature", "mature")), read_picture(dataset.val[0].path)
    checkpoint.save(tmp_path / "model.safetensors")
    actual = export_segmenter(tmp_path / "model.safetensors", tmp_path, backend="onnxruntime", min_score=0.01).segment(
        image
    )
    assert_same_berries(actual, open_checkpoint(checkpoint, 0.01, "cpu").segment(image))


def test_distributed_training_with_two_classes_and_small_crops(directory, dataset, tmp_path):
    with_empty = Dataset([*dataset.train, write_labeled_sample(tmp_path, 9, berry_count=0)], dataset.val)
    trained = Checkpoint.load(
        train(with_empty, build_options(directory, tmp_path, device="cpu,cpu", classes=2, crop=64))
    )
    assert trained.spec.classes == ("immature", "mature")
    assert not torch.equal(trained.network.norms[0].bias, build_untrained_checkpoint().network.norms[0].bias)


def test_invalid_input_reports_cause(directory, dataset, tmp_path):
    boxes_only = [replace(sample, polygons=None) for sample in dataset.train]
    with pytest.raises(BerryscopeError, match="berryscope label masks"):
        train(Dataset(boxes_only, boxes_only), build_options(directory, tmp_path))
    with pytest.raises(BerryscopeError, match="no checkpoint"):
        train(dataset, build_options(directory, tmp_path, resume=True))
    with pytest.raises(BerryscopeError, match="backbone can't be loaded"):
        train(dataset, build_options(directory, tmp_path, start_from=None, backbone=dataset.train[0].path))
