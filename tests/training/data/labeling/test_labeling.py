import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope.detections import Detections
from berryscope.inference.metrics.matching import compute_box_overlaps
from berryscope.segment import Mask
from berryscope_training.data.labeling.sam import plan_windows
from berryscope_training.data.labeling.writers import write_coco, write_labelme
from berryscope_training.datasets import load_dataset, load_samples
from berryscope_training.evaluation.masks import compute_mask_overlaps, rasterize_polygons
from tests.support.command import run_berryscope
from tests.support.discs import make_disc_mask
from tests.support.hppem import write_labeled_sample


def rasterize_sample(sample):
    return [rasterize_polygons(parts, sample.width, sample.height) for parts in sample.polygons]


def compute_paired_iou(masks, target):
    overlaps = compute_mask_overlaps(masks, target)
    return overlaps.iou[overlaps.detection_indices == overlaps.target_indices]


@pytest.mark.parametrize("options", [(), ("--boxes",)])
def test_drafts_load_as_labels_and_are_not_overwritten(tmp_path, options):
    target = write_labeled_sample(tmp_path, 0, berry_count=15, size=320)
    run_berryscope("label", "draft", tmp_path, *options)
    (draft,) = load_samples(tmp_path)
    assert len(set(compute_box_overlaps(draft.boxes, target.boxes).target_indices)) >= 10
    assert (draft.polygons is None) == bool(options)
    file = target.path.with_suffix(".json")
    assert "model-labelled" in json.loads(file.read_text())["shapes"][0]["description"]
    file.write_text("corrected")
    assert "left as it is" in run_berryscope("label", "draft", tmp_path, *options).stderr
    assert file.read_text() == "corrected"


def test_split_mask_round_trips_as_one_berry(tmp_path):
    image_path, pixels = write_labeled_sample(tmp_path, 0).path, make_disc_mask(48, 48, 30).pixels
    pixels[:, 28:32] = False
    berries = Detections(np.array([[18.0, 18, 78, 78]]), np.ones(1), np.array([2]))
    write_labelme(tmp_path / "labels/photo0.json", image_path, (96, 96), berries, [Mask(18, 18, pixels)], "model")
    (sample,) = load_samples(tmp_path / "labels/photo0.json")
    assert [len(parts) for parts in sample.polygons] == [2]
    assert compute_paired_iou(rasterize_sample(sample), [Mask(18, 18, pixels)]) > 0.9


@given(st.integers(0, 1000), st.integers(20, 6000), st.integers(20, 4000))
def test_every_box_lies_in_exactly_one_window(seed, width, height):
    random = np.random.default_rng(seed)
    corners = random.random((30, 2)) * (width, height)
    boxes = np.hstack([corners, np.minimum(corners + 2 ** random.uniform(1, 11, (30, 1)), (width, height))])
    windows = list(plan_windows(boxes, width, height))
    assert sorted(row for _, rows in windows for row in rows) == list(range(30))
    for window, rows in windows:
        assert (boxes[rows, :2] >= window[:2]).all() and (boxes[rows, 2:] <= window[2:]).all()


def test_label_masks_keeps_split_and_existing_polygons(tmp_path):
    if not find_spec("transformers"):
        pytest.skip("transformers is not installed")
    train, val = write_labeled_sample(tmp_path, 0, berry_count=6, size=200), write_labeled_sample(tmp_path, 1)
    write_coco(tmp_path / "train.json", [replace(train, polygons=[[]] * len(train.boxes))], "boxes only")
    write_coco(tmp_path / "val.json", [val], "outlined")
    output_directory = tmp_path / "masks"
    result = run_berryscope("label", "masks", tmp_path, "--out", output_directory, "--device", "cpu", check=False)
    if "cannot be loaded" in result.stderr:
        pytest.skip("SAM's weights can't be downloaded here")
    dataset = load_dataset(output_directory)
    np.testing.assert_allclose(dataset.train[0].boxes, train.boxes, atol=0.02)
    assert np.median(compute_paired_iou(rasterize_sample(dataset.train[0]), rasterize_sample(train))) > 0.75
    assert compute_paired_iou(rasterize_sample(dataset.val[0]), rasterize_sample(val)).min() > 0.98
    assert "model-labelled" in json.loads((output_directory / "masks_train.json").read_text())["info"]["description"]
