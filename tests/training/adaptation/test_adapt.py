"""`berryscope adapt`, with a degraded student and the shipped detector as its teacher."""

from pathlib import Path

import numpy as np
import pytest
import torch

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import find_checkpoint
from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.pictures import read_picture, write_picture
from berryscope.simulator import backdrop, still
from berryscope_export import bundling
from berryscope_export.cli.adapt import adapt
from berryscope_training.adaptation import adaptation
from berryscope_training.adaptation.comparison import AdaptationComparison, TeacherAgreement
from berryscope_training.adaptation.pseudo_labels import PseudoLabeledFrame, split_by_segment
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.data.digests import compute_image_digest
from berryscope_training.data.footage import FrameCandidate
from berryscope_training.engine.trainer import TrainConfig


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    directory = tmp_path_factory.mktemp("footage")
    for seed in range(12):
        write_picture(directory / f"{seed:02}.jpg", still(256, 256, 25, 26, seed).picture)
    return directory


@pytest.fixture
def short_training(monkeypatch):
    """Train for a fixed number of epochs, not seconds, so that the result does not depend on CPU load."""

    def make_config(*arguments, seconds, **settings):
        return TrainConfig(*arguments, epochs=12, **settings)

    monkeypatch.setattr(adaptation, "TrainConfig", make_config)
    monkeypatch.setattr(adaptation, "_TRAIN_NEGATIVE_COUNT", 4)
    monkeypatch.setattr(adaptation, "_VAL_NEGATIVE_COUNT", 1)
    monkeypatch.setattr(adaptation, "_SIMULATED_COUNT", 0)
    monkeypatch.setitem(bundling.PRECISIONS, "detect", ("fp32",))


def test_adapt_improves_degraded_model_and_exports_bundle(footage, tmp_path, short_training, capsys):
    shipped = Checkpoint.load(find_checkpoint("blbe-n"))
    with torch.no_grad():
        for head in shipped.network.heads:
            head[1].weight[:4] *= 0.55  # boxes too small to match
    poor = Checkpoint(shipped.spec.model_copy(update={"licence": "Mine", "trained_on": ()}), shipped.network)
    poor.save(tmp_path / "poor.safetensors")

    adapt([footage], tmp_path / "my farm", model=str(tmp_path / "poor.safetensors"), teacher="blbe-n")
    printed = capsys.readouterr().out
    assert "not accuracy" in printed and "Passed the parity check" in printed
    bundle = Bundle.open(tmp_path / "my farm")
    assert (bundle.manifest.name, bundle.manifest.licence) == ("my-farm", f"Mine; {shipped.spec.licence}")
    assert "agreement" in bundle.manifest.accuracy["measured_on"]
    assert sum(compute_image_digest(path) in bundle.manifest.trained_on for path in footage.iterdir()) == 10
    assert b'"origin":"simulated"' in bundle.read("samples/reference.json")
    assert find_checkpoint(tmp_path / "my farm").exists()
    assert read_picture(tmp_path / "my farm-comparison.overlay.jpg").shape == (2 * 256, 3 * 256, 3)
    assert len(list(tmp_path.iterdir())) == 3


def test_adapt_writes_nothing_without_improvement(footage, tmp_path, short_training):
    with pytest.raises(BerryscopeError, match="no better"):
        adapt([footage], tmp_path / "farm", teacher="blbe-n")
    assert not list(tmp_path.iterdir())


def test_adapt_with_zero_steps_reports_no_gain(footage, tmp_path, short_training, monkeypatch, capsys):
    shipped = Checkpoint.load(find_checkpoint("blbe-n"))
    Checkpoint(shipped.spec.model_copy(update={"score_threshold": 0.9}), shipped.network).save(tmp_path / "strict")
    monkeypatch.setattr(adaptation, "_fine_tune_student", lambda student, *_: student)
    with pytest.raises(BerryscopeError, match="no better"):
        adapt([footage], tmp_path / "farm", model=str(tmp_path / "strict"), teacher="blbe-n")
    before, refitted, after = next(row for row in capsys.readouterr().out.splitlines() if "F1" in row).split()[1:]
    assert float(before) + 0.01 < float(refitted) == float(after)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"false_berries_per_picture": 0.9}, "images that have none"),
        ({"count_bias": -0.21}, "count bias went from -2% to -21%"),
        ({"count_error": 0.3}, "count error"),
    ],
)
def test_regressions_reject_adapted_model(change, cause):
    metrics = {
        "AP50_any_berry": 0.5,
        "f1": 0.5,
        "false_berries_per_picture": 0.1,
        "count_bias": -0.02,
        "count_error": 0.1,
    }
    before, after = TeacherAgreement(metrics, []), TeacherAgreement({**metrics, "f1": 0.8, **change}, [])
    reason = AdaptationComparison(before, before, after, []).rejection_reason
    assert cause in reason if cause else reason is None


def test_validation_segments_are_contiguous_and_have_berries():
    def make_frames(scores):
        detections = [
            Detections(np.float32([[0, 0, 20, 20]]), np.float32([score]), np.zeros(1, int)) for score in scores
        ]
        candidates = [FrameCandidate(str(order), Path(), sequence_index=order) for order in range(len(detections))]
        return [
            PseudoLabeledFrame(candidate, Path(candidate.name), (64, 64), detections[candidate.sequence_index], 0.5)
            for candidate in candidates
        ]

    train, val = split_by_segment(make_frames([0.9] * 30 + [0.1] * 10))
    assert [frame.candidate.sequence_index for frame in val] == [6, 7, 8, 21, 22, 23] and len(train) == 34
    assert len(split_by_segment(make_frames([0.9] * 4))[1]) == 1
    with pytest.raises(BerryscopeError, match="only 3 frames"):
        split_by_segment(make_frames([0.9] * 3 + [0.1] * 9))


def test_invalid_inputs_are_rejected_before_training(footage, tmp_path):
    for seed in range(10):
        write_picture(tmp_path / "soil" / f"{seed}.jpg", backdrop(128, 128, seed))
    for path, output_name, model, cause in (
        (footage / "00.jpg", "farm", "blbe-n", "needs 8"),
        (tmp_path / "soil", "farm", "blbe-n", "needs 200"),
        (footage, "soil", "blbe-n", "not part of a bundle"),
        (footage, "farm", "hppem-edge", "is a segmenter"),
    ):
        with pytest.raises(BerryscopeError, match=cause):
            adapt([path], tmp_path / output_name, model=model, teacher="blbe-n")
    assert [path.name for path in tmp_path.iterdir()] == ["soil"]
