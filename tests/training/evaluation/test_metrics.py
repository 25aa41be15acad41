from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from berryscope import BerryscopeError, Detections
from berryscope.segment import Mask
from berryscope_training.datasets import Sample
from berryscope_training.evaluation import evaluate_predictions, fit_unbiased_threshold

IMAGE_SIZE = 96
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in pycocotools


def make_polygon(box):
    """Return the box as a polygon with two corners cut off."""
    x0, y0, x1, y1 = box
    return np.array([(x0, y0 + 5), (x0 + 5, y0), (x1, y0), (x1, y1 - 5), (x1 - 5, y1), (x0, y1)])


def make_sample(boxes, classes):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Sample(
        Path("a"), IMAGE_SIZE, IMAGE_SIZE, boxes, np.array(classes, int), [[make_polygon(box)] for box in boxes]
    )


def encode_rle(box):
    return coco_mask.frPyObjects([make_polygon(box).ravel().tolist()], IMAGE_SIZE, IMAGE_SIZE)[0]


def make_dense_case(random, berry_count):
    """Boxes on a half-pixel grid and coarse scores, so that ties occur."""
    corners = random.integers(4, 60, (berry_count, 2))
    sample = make_sample(
        np.hstack([corners, corners + random.integers(12, 28, (berry_count, 2))]), np.arange(berry_count) % 3
    )
    rows = random.integers(0, berry_count, 2 * berry_count) if berry_count else np.empty(0, int)
    boxes = (sample.boxes[rows] + random.integers(-6, 7, (len(rows), 4)) / 2).astype(np.float32)
    classes = np.where(random.random(len(rows)) < 0.8, sample.classes[rows], 0)
    return sample, Detections(boxes, random.random(len(rows)).round(1).astype(np.float32), classes)


def compute_coco_ap(samples, predictions, iou_type):
    def build_coco(items):
        coco = COCO()
        rows = [
            {"image_id": number, "category_id": int(item.classes[row]), "segmentation": encode_rle(box), "iscrowd": 0}
            | {"bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()], "area": 1}
            | ({"score": item.scores[row]} if isinstance(item, Detections) else {})
            for number, item in enumerate(items)
            for row, box in enumerate(item.boxes)
        ]
        coco.dataset = {
            "images": [{"id": number, "width": IMAGE_SIZE, "height": IMAGE_SIZE} for number in range(len(items))],
            "categories": [{"id": number} for number in range(3)],
            "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
        }
        coco.createIndex()
        return coco

    evaluator = COCOeval(build_coco(samples), build_coco(predictions), iou_type)
    evaluator.params.maxDets, evaluator.params.areaRng, evaluator.params.areaRngLbl = [10_000], [[0, 1e12]], ["all"]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][..., 0, 0].mean(1).T


@given(st.integers(0, 2**32 - 1))
def test_box_and_mask_ap_agree_with_pycocotools(seed):
    random = np.random.default_rng(seed)
    samples, predictions = zip(*(make_dense_case(random, berry_count) for berry_count in (12, 0, 5)), strict=True)
    masks = [
        [Mask.from_pixels(coco_mask.decode(encode_rle(box)).copy("C") > 0) for box in item.boxes]
        for item in predictions
    ]
    result = evaluate_predictions(samples, predictions, 0.5, masks)
    np.testing.assert_allclose(list(result.box_ap.values()), compute_coco_ap(samples, predictions, "bbox"), atol=1e-9)
    np.testing.assert_allclose(list(result.mask_ap.values()), compute_coco_ap(samples, predictions, "segm"), atol=1e-9)


def test_metrics_have_no_detection_cap():
    sample = make_sample([(x, y, x + 9, y + 9) for x in range(0, 500, 10) for y in range(0, 400, 10)], [2] * 2000)
    metrics = evaluate_predictions(
        [sample], [Detections(sample.boxes, np.ones(2000), sample.classes)], 0.5
    ).to_metrics()
    assert (metrics["mAP50_95"], metrics["recall"], metrics["count_error"]) == (1, 1, 0)
    assert "AP50_immature" not in metrics


def test_metrics_match_manual_calculation():
    a, b, c = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)
    samples = [make_sample([a, b, c], [2, 0, 0]), make_sample([], [])]
    predictions = [
        Detections(np.float32([a, b, c]), np.float32([0.9, 0.8, 0.1]), np.array([2, 2, 0])),
        Detections(np.float32([a, b]), np.float32([0.7, 0.6]), np.array([0, 0])),
    ]
    metrics = evaluate_predictions(samples, predictions, 0.5).to_metrics()
    expected = {"precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7, "precision_mature": 1 / 2, "recall_immature": 0}
    expected |= {"count_error": 3 / 3, "count_bias": 1 / 3, "mature_share_rmse": 2 / 3, "AP50_mature": 1}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_empty_predictions_score_zero_and_empty_labels_are_rejected():
    metrics = evaluate_predictions([make_sample([(0, 0, 9, 9)], [0])], [Detections.empty()], 0.5, [[]]).to_metrics()
    assert (metrics["mAP50"], metrics["mask_mAP50"], metrics["precision"], metrics["count_error"]) == (0, 0, 0, 1)
    with pytest.raises(BerryscopeError, match="labelled berry"):
        evaluate_predictions([make_sample([], [])], [Detections.empty()], 0.5)


@given(st.integers(1, 60), st.integers(0, 2**32 - 1))
def test_fitted_threshold_has_zero_count_bias(berry_count, seed):
    random = np.random.default_rng(seed)
    sample, predictions = make_dense_case(random, berry_count)
    predictions = Detections(
        predictions.boxes, random.permutation(np.linspace(0.02, 0.98, len(predictions))), predictions.classes
    )
    assert (
        evaluate_predictions([sample], [predictions], fit_unbiased_threshold([sample], [predictions])).to_metrics()[
            "count_bias"
        ]
        == 0
    )
