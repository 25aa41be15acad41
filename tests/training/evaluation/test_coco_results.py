"""COCO results files in `evaluate`."""

import json
import subprocess
import sys

import numpy as np
import pytest

from berryscope import BerryscopeError
from berryscope.pictures import write_picture
from berryscope_training.datasets import load_samples
from berryscope_training.evaluation.coco_results import read_coco_results
from tests.support.patches import VERSION_1_BUNDLE

BOXES = {"007": [10, 20, 20, 20], "bush": [40, 40, 10, 20]}


@pytest.fixture
def dataset(tmp_path):
    """Image 007 has a mature berry and image bush an immature one, as YOLO and as COCO labels."""
    (tmp_path / "labels").mkdir()
    for index, (stem, (x, y, width, height)) in enumerate(BOXES.items()):
        write_picture(tmp_path / f"images/{stem}.png", np.full((100, 100, 3), 90 + index, np.uint8))
        row = np.array([x + width / 2, y + height / 2, width, height]) / 100
        (tmp_path / f"labels/{stem}.txt").write_text(" ".join(map(str, [index, *row])))
    (tmp_path / "data.yaml").write_text("val: images\nnames: [ripe, unripe]\n")
    document = {
        "images": [{"id": 0, "file_name": "images/007.png"}, {"id": 7, "file_name": "images/bush.png"}],
        "categories": [{"id": 5, "name": "ripe"}, {"id": 3, "name": "unripe"}],
        "annotations": make_results((0, 7), (5, 3)),
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))
    return tmp_path


def make_results(image_ids, category_ids):
    rows = zip(image_ids, category_ids, BOXES.values(), strict=False)
    return [{"image_id": image, "category_id": category, "bbox": box, "score": 0.9} for image, category, box in rows]


def read_results(labels, results, class_map=None):
    path = labels.with_name("results.json")
    path.write_text(json.dumps(results))
    samples = load_samples(labels)
    return samples, read_coco_results(path, [labels], samples, class_map or {}).detections


@pytest.mark.parametrize(
    ("labels", "results", "class_map"),
    [
        ("coco.json", make_results((0, 7), (5, 3)), None),
        ("data.yaml", make_results(("007", "bush"), (0, 1)), None),
        ("data.yaml", make_results((7, "bush"), (1, 2)), None),
        ("data.yaml", make_results(("007.png", "bush.png"), (1, 0)), {"1": "mature", "0": "immature"}),
    ],
)
def test_ids_resolve_through_label_files(dataset, labels, results, class_map):
    samples, detections = read_results(dataset / labels, results, class_map)
    for sample in samples:
        assert detections[sample.path].boxes == pytest.approx(sample.boxes, abs=1e-3)
        assert detections[sample.path].classes.tolist() == sample.classes.tolist()


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        (make_results(("007",), (1,)), "--class 1="),
        (make_results(("other", "another"), (0, 1)), "no results for the 2"),
        ([{"image_id": "bush", "category_id": 0, "bbox": [0, 0, 5, 5], "score": 90}], "score from 0 to 1"),
        ([{"image_id": "bush", "category_id": 0, "bbox": [0, 0, 5, 5]}], "'score' is missing"),
        ({"annotations": []}, "not a list"),
    ],
)
def test_ambiguous_or_invalid_results_are_rejected(dataset, results, cause):
    with pytest.raises(BerryscopeError, match=cause):
        read_results(dataset / "data.yaml", results)


def test_evaluate_needs_only_runtime_dependencies(dataset):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "pycocotools", "safetensors"]))
from berryscope.apps.cli import main
main()
"""
    (dataset / "results.json").write_text(json.dumps(make_results(("007", "bush"), (0, 1))))

    def run_evaluate(*options):
        command = [sys.executable, "-c", script, "evaluate", "data.yaml", "--model", "results.json", "--json", *options]
        return json.loads(subprocess.check_output(command, cwd=dataset))

    assert run_evaluate()["mAP50"] == 1
    assert run_evaluate("--against", VERSION_1_BUNDLE)["mAP50"]["values"] == [1, 0]
