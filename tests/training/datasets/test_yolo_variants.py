"""Pose labels without `kpt_shape`, and inline lists of images in data.yaml."""

import numpy as np
import pytest

from berryscope import BerryscopeError
from berryscope_training.datasets import load_dataset, load_samples
from tests.support import labels


def write_dataset(directory, rows_by_stem, subsets="val: images"):
    for stem, rows in rows_by_stem.items():
        labels.write_blank_image(directory / f"images/{stem}.jpg")
        if rows:
            labels.write_label_file(directory / f"labels/{stem}.txt", rows)
    labels.write_label_file(directory / "data.yaml", f"{subsets}\nnames: [mature]\n")
    return directory


def load_normalized_boxes(directory):
    (sample,) = load_samples(directory)
    return sample.boxes / ([sample.width, sample.height] * 2)


@pytest.mark.parametrize(
    "points",
    [
        "0.75 0.71 0.75 0.79",
        "0.75 0.71",
        "0 0 0.75 0.79",
        "0.75 0.71 2 0 0 0",
        "0.75 0.71 1",
        "0.75 0.71 0.9 0.75 0.79 0.8",
    ],
)
def test_pose_labels_without_kpt_shape_load_as_boxes(tmp_path, points):
    # The second box's center equals its size, so only the first reveals the format.
    rows = f"0 0.75 0.75 0.1 0.1 {points}\n0 0.2 0.2 0.2 0.2 {points.replace('0.7', '0.2')}\n"
    boxes = load_normalized_boxes(write_dataset(tmp_path, {"a": rows}))
    assert boxes == pytest.approx(np.array([[0.7, 0.7, 0.8, 0.8], [0.1, 0.1, 0.3, 0.3]]), abs=1e-3)


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 8, 30])
def test_polygons_are_not_taken_for_pose_labels(tmp_path, vertex_count):
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    polygons = np.random.default_rng(0).uniform(0.1, 0.9, (50, 1, 2)) + 0.08 * np.c_[np.cos(angles), np.sin(angles)]
    rows = "".join(f"0 {' '.join(map(str, polygon.ravel()))}\n" for polygon in polygons)
    boxes = load_normalized_boxes(write_dataset(tmp_path, {"a": rows}))
    assert boxes == pytest.approx(np.c_[polygons.min(axis=1), polygons.max(axis=1)], abs=1e-3)


def test_inline_image_lists_define_splits(tmp_path):
    box = "0 0.5 0.5 0.1 0.1\n"
    subsets = "train: [images/a.jpg, 'C:\\moved\\empty.jpg']\nval:\n  - ./images/b.jpg"
    dataset = load_dataset(write_dataset(tmp_path, {"a": box, "b": box, "empty": ""}, subsets))
    assert [(sample.path.stem, len(sample.boxes)) for sample in dataset.train] == [("a", 1), ("empty", 0)]
    assert [sample.path.stem for sample in dataset.val] == ["b"]
    (tmp_path / "images/b.jpg").unlink()
    with pytest.raises(BerryscopeError, match=r"b\.jpg is not in"):
        load_dataset(tmp_path)
