"""Fitting a threshold from a few images, and comparing two models."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope import BerryscopeError, Detections
from berryscope.bundles.bundle import Bundle
from berryscope.deploy.parity import check_bundle_parity
from berryscope.pictures import write_picture
from berryscope_training.datasets import Sample
from berryscope_training.evaluation.comparison import ModelPredictions, compare_models
from berryscope_training.evaluation.manual_counts import read_manual_counts
from berryscope_training.evaluation.threshold import (
    THRESHOLDS,
    CountedImage,
    count_at_thresholds,
    cross_validate_threshold,
    require_enough_counts,
)
from tests.support.patches import SPEC, VERSION_1_BUNDLE, make_patch_image


def make_sample(random, number, berries=30):
    corners = np.stack([np.arange(berries) * 20, np.zeros(berries)], 1)
    boxes = np.hstack([corners, corners + 10]).astype(np.float32)
    return Sample(Path(f"{number}.jpg"), 1000, 100, boxes, random.integers(0, 3, berries), source_photo=str(number))


def simulate_detections(random, sample, separation, shift=0.0):
    """As many false boxes as berries. `separation` is their logit offset, and each image has its own bias."""
    count = len(sample.boxes)
    logits = random.normal(shift + random.normal(0, 0.3), 1, 2 * count) + np.repeat([separation, -separation], count)
    boxes = np.vstack([sample.boxes, sample.boxes + np.float32([0, 50, 0, 50])])
    return Detections(boxes, (1 / (1 + np.exp(-logits))).astype(np.float32), np.tile(sample.classes, 2))


def make_spec(threshold):
    return SPEC.model_copy(update={"score_threshold": threshold})


def simulate_model_pair(seed, first, second, photos=12):
    random = np.random.default_rng(seed)
    samples = [make_sample(random, number) for number in range(photos)]
    return [
        ModelPredictions(samples, [simulate_detections(random, sample, *model) for sample in samples], make_spec(0.5))
        for model in (first, second)
    ]


@given(st.lists(st.tuples(st.floats(0, 1, width=32), st.integers(0, 2))), st.integers(0, len(THRESHOLDS) - 1))
def test_count_at_thresholds_matches_direct_count(berries, index):
    scores, classes = np.array(berries).reshape(-1, 2).T
    detections = Detections(np.zeros((len(scores), 4)), scores, classes.astype(int))
    assert count_at_thresholds([detections])[0, index].tolist() == list(
        detections[scores >= THRESHOLDS[index]].counts.values()
    )


def test_comparison_separates_threshold_from_network():
    calibrated, _ = simulate_model_pair(0, (1.5,), (1.5,))
    differences, best = compare_models(calibrated, calibrated._replace(spec=make_spec(0.9)))
    assert [name for name, item in differences.items() if item.winner is not None] == ["count_error"]
    assert differences["count_error"].winner == 0 and best[0] == best[1] == pytest.approx(0.5, abs=0.08)

    differences, _ = compare_models(*simulate_model_pair(0, (0.5,), (2, -2)))
    assert (differences["count_error"].winner, differences["mAP50"].winner) == (0, 1)


def test_equal_models_rarely_differ_significantly():
    results = [compare_models(*simulate_model_pair(seed, (1,), (1,), photos=6))[0].values() for seed in range(20)]
    assert np.mean([item.winner is not None for result in results for item in result]) <= 0.08


def test_two_source_photos_yield_no_interval():
    first, second = simulate_model_pair(0, (0.2,), (3,))
    tiles = [replace(sample, source_photo=str(number % 2)) for number, sample in enumerate(first.samples)]
    differences, _ = compare_models(first._replace(samples=tiles), second._replace(samples=tiles))
    assert {(item.margin, item.winner) for item in differences.values()} == {(None, None)}


def fit_on_predictions(run, berries=30):
    images = [CountedImage(sample.path, berries, sample.source_photo) for sample in run.samples]
    return cross_validate_threshold(
        images, run.predictions, 0.5, np.array([(item.scores >= 0.5).sum() for item in run.predictions])
    )


def test_fitted_threshold_generalizes_and_calibrated_one_is_kept():
    undercounting, calibrated = simulate_model_pair(1, (1, -1.5), (1,), photos=8)
    fit = fit_on_predictions(undercounting)
    assert fit.is_better and fit.before.count_bias < -0.4 and fit.after.count_error < fit.before.count_error / 2
    new_predictions = simulate_model_pair(2, (1, -1.5), (1,), photos=100)[0].predictions
    assert abs(np.mean([(item.scores >= fit.after.threshold).sum() for item in new_predictions]) / 30 - 1) < fit.margin
    assert (
        sum(fit_on_predictions(simulate_model_pair(seed, (1,), (1,), photos=8)[0]).is_better for seed in range(20)) <= 3
    )
    with pytest.raises(BerryscopeError, match=r"no threshold fits.*480 berries where 800"):
        fit_on_predictions(
            calibrated._replace(
                predictions=[replace(item, scores=item.scores.clip(0.1)) for item in calibrated.predictions]
            ),
            100,
        )
    with pytest.raises(BerryscopeError, match="too few"):
        require_enough_counts([CountedImage(Path(f"{tile}.jpg"), 100, "one photo") for tile in range(9)])


@pytest.fixture
def counted_directory(tmp_path):
    """The hand counts include the faint patches, half of which the model's own threshold misses."""
    for seed, name in enumerate(["a/IMG_1.png", "b/IMG_1.png", "b/img 2.png", "b/3.png"]):
        write_picture(tmp_path / name, make_patch_image(seed)[0])
    (tmp_path / "counts.csv").write_text(
        "Monday\nFile name;Berries\na/IMG_1.png;250\nC:\\photos\\B\\img_1.PNG;250\nIMG 2;250\n3;\nTotal;750\n"
    )
    return tmp_path


def test_calibrate_threshold_writes_bundle_with_runtime_dependencies_only(counted_directory):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "yaml", "pycocotools", "safetensors"]))
from berryscope.apps.cli import main
main()
"""
    arguments = ["calibrate", "threshold", ".", "--counts", "counts.csv", "--model", VERSION_1_BUNDLE, "--out", "new"]
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, cwd=counted_directory
    )
    assert result.returncode == 0 and "has no count" in result.stderr, result.stderr

    old, new = Bundle.open(VERSION_1_BUNDLE), Bundle.open(counted_directory / "new")
    assert 0.15 < new.manifest.score_threshold < 0.3 and check_bundle_parity(new).passed
    assert new.read_graph("detector", "fp32") == old.read_graph("detector", "fp32") and new.manifest.licence == "CC0"
    assert new.manifest.name == "new"
    assert b"to fit 3 counted images with 750 berries" in new.read("MODEL_CARD.md")


@pytest.mark.parametrize(
    ("row", "cause"),
    [("IMG_1,5", "could be"), ("4,5", "no image '4'"), ("3,-1", "not a valid count"), ("3,5\n3.png,6", "again")],
)
def test_invalid_count_row_is_reported(counted_directory, row, cause):
    (counted_directory / "counts.csv").write_text(f"photo,count\n{row}\n")
    with pytest.raises(BerryscopeError, match=cause):
        read_manual_counts(counted_directory / "counts.csv", [counted_directory])
