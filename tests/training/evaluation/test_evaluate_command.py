import json

import pytest

from berryscope.bundles.bundle import Bundle
from berryscope.detections import MATURITIES
from berryscope.pictures import write_picture
from berryscope_training.data.digests import compute_image_digest
from tests.support.command import run_berryscope
from tests.support.labels import write_label_file
from tests.support.patches import SPEC, VERSION_1_BUNDLE, make_patch_graph, make_patch_image


def write_labeled_image(directory, seed, uncertain_fraction=0):
    image, targets = make_patch_image(seed, uncertain_fraction=uncertain_fraction)
    write_picture(directory / f"{seed}.png", image)
    shapes = [
        {"label": MATURITIES[index], "shape_type": "rectangle", "points": box.reshape(2, 2).tolist()}
        for box, index in zip(targets.boxes, targets.classes, strict=True)
    ]
    write_label_file(directory / f"{seed}.json", {"shapes": shapes})


@pytest.fixture
def labeled_directory(tmp_path):
    write_labeled_image(tmp_path, 1)
    return tmp_path


def test_evaluate_reports_bundle_metrics(labeled_directory):
    metrics = json.loads(run_berryscope("evaluate", labeled_directory, "--model", VERSION_1_BUNDLE, "--json").stdout)
    assert (metrics["images"], metrics["mAP50"], metrics["count_error"], metrics["mature_share_rmse"]) == (1, 1, 0, 0)

    table = run_berryscope("evaluate", labeled_directory, "--model", VERSION_1_BUNDLE, "--min-score", 1).stdout
    assert "semi_mature" in table and "Count error: 100.0%" in table


def test_training_images_are_reported_and_excluded_from_comparison(tmp_path):
    for seed in range(5):
        write_labeled_image(tmp_path / "photos", seed)
    digests = tuple(compute_image_digest(tmp_path / f"photos/{seed}.png") for seed in range(2))
    spec = SPEC.model_copy(update={"trained_on": digests, "score_threshold": 0.999})
    Bundle.write(tmp_path / "strict", spec, {"detector": {"fp32": make_patch_graph()}})

    alone = run_berryscope("evaluate", "photos", "--model", "strict", "--json", cwd=tmp_path)
    assert json.loads(alone.stdout)["trained_on"] == 2 and "trained on 2 of these 5" in alone.stderr
    both = run_berryscope("evaluate", "photos", "--model", "strict", "--against", VERSION_1_BUNDLE, cwd=tmp_path)
    assert "left out" in both.stderr and both.stdout.startswith("3 images")
    assert "the threshold may be all the difference" in both.stdout


def test_invalid_model_file_is_rejected(labeled_directory):
    result = run_berryscope("evaluate", labeled_directory, "--model", labeled_directory / "1.png", check=False)
    assert result.returncode == 1 and "not a readable checkpoint" in result.stderr


def test_same_network_at_another_threshold_shows_no_gain(tmp_path):
    for seed in range(5):
        write_labeled_image(tmp_path / "photos", seed, uncertain_fraction=0.5)
    for name, threshold, offset in (("first", 0.2, 1.0), ("second", 0.999, -5.0)):
        spec = SPEC.model_copy(update={"score_threshold": threshold, "size_shifts": ((60, offset), (90, 0))})
        Bundle.write(tmp_path / name, spec, {"detector": {"fp32": make_patch_graph()}})
    arguments = ("evaluate", "photos", "--model", "first", "--against", "second")
    metrics = json.loads(run_berryscope(*arguments, "--json", cwd=tmp_path).stdout)
    for name in ("mAP50", "AP50_any_berry", "count_error_at_best", "mature_share_rmse_at_best"):
        assert metrics[name]["interval"] == [0, 0] and metrics[name]["better"] is None
    assert "No gain is shown" in run_berryscope(*arguments, cwd=tmp_path).stdout
