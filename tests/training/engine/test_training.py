import shutil
from dataclasses import replace

import pytest

from berryscope.bundles.checkpoint_paths import find_checkpoint
from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES
from berryscope.errors import BerryscopeError
from berryscope.pictures import write_picture
from berryscope.simulator import still
from berryscope_training.checkpoint import Checkpoint, read_spec
from berryscope_training.data.digests import compute_image_digest
from berryscope_training.data.synthetic_negatives import render_synthetic_negative
from berryscope_training.datasets import LICENSE_FILE, load_dataset
from berryscope_training.engine import trainer as trainer_module
from berryscope_training.engine.data_selection import select_training_data
from berryscope_training.engine.options import TrainOptions
from berryscope_training.engine.recipes.blbe import build_initial_checkpoint
from berryscope_training.engine.train import train
from berryscope_training.models.blbe.network import build_network
from tests.support.command import run_berryscope
from tests.support.labels import write_labeled_photos

TINY_RUN_OPTIONS = ("--batch", 4, "--crop", 64, "--device", "cpu")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    write_labeled_photos(directory, range(16), side=128, berries=5, berry_pixels=28)
    return directory


def test_training_from_scratch_converges(photos, tmp_path):
    options = TrainOptions("blbe-n", tmp_path, epochs=80, batch=6, crop=128, device="cpu")
    spec = read_spec(train(load_dataset(photos, val_fraction=0.25), options))
    assert spec.accuracy["AP50_any_berry"] > 0.4
    assert abs(spec.accuracy["count_bias"]) < 0.1
    assert {path.name for path in (tmp_path / "progress").iterdir()} == {"results.csv", "train_batch0.jpg"}


def test_interrupted_run_resumes_from_saved_step(photos, tmp_path, monkeypatch):
    steps, step, dataset = [], trainer_module._Trainer._train_step, load_dataset(photos, val_fraction=0.25)

    def start_run(resume):
        return train(dataset, TrainOptions("blbe-n", tmp_path, epochs=1, batch=8, crop=64, device="cpu", resume=resume))

    def record_step(trainer, batch):
        steps.append((trainer.steps, [len(optimizer.state) > 0 for optimizer in trainer.optimizers]))
        if len(steps) == 4:
            raise KeyboardInterrupt
        return step(trainer, batch)

    monkeypatch.setattr(trainer_module, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(trainer_module._Trainer, "_train_step", record_step)
    with pytest.raises(BerryscopeError, match="no checkpoint"):
        start_run(resume=True)
    with pytest.raises(KeyboardInterrupt):
        start_run(resume=False)
    start_run(resume=True)
    assert [number for number, _ in steps] == [0, 1, 2, 3, 3, 4, 5]
    assert steps[4][1] == [True, True]
    with pytest.raises(BerryscopeError, match="finished"):
        start_run(resume=True)


def test_checkpoint_records_licenses_and_image_digests(photos, tmp_path):
    drafts, run = shutil.copytree(photos, tmp_path / "drafts"), tmp_path / "run"
    (drafts / LICENSE_FILE).write_text("Drafted by a model")
    for seed in range(50):
        write_picture(tmp_path / "yard" / f"{seed}.png", render_synthetic_negative(192, seed))
    write_picture(unlabeled := tmp_path / "unlabeled" / "a.png", still(192, 192, 8, 30, 99).picture)
    arguments = ("train", drafts, "--out", run, "--teacher", "blbe-n", "--licence", "Mine", "--composites")
    run_berryscope(
        *arguments,
        "--berry-free",
        tmp_path / "yard",
        "--unlabeled",
        unlabeled.parent,
        "--minutes",
        0.01,
        *TINY_RUN_OPTIONS,
    )
    spec, shipped = read_spec(find_checkpoint(run)), read_spec(find_checkpoint("blbe-n"))
    assert spec.licence == f"Mine; Drafted by a model; {shipped.licence}"
    is_trained_on = [compute_image_digest(path) in spec.trained_on for path in (tmp_path / "yard").iterdir()]
    assert compute_image_digest(unlabeled) in spec.trained_on
    assert sum(is_trained_on) == 45 and "false_berries_per_picture" in spec.accuracy
    assert {compute_image_digest(sample.path) for sample in load_dataset(drafts).train} < set(spec.trained_on)
    assert "--resume" in run_berryscope(*arguments, check=False).stderr


def test_distributed_training_with_feature_distillation(photos, tmp_path, monkeypatch):
    """torch's DistributedDataParallel, with two CPU processes in place of two GPUs."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    spec = ModelSpec(name="wide", task="detect", architecture="blbe-s", classes=MATURITIES)
    Checkpoint(spec, build_network(spec)).save(teacher := tmp_path / "teacher.safetensors")
    options = TrainOptions("blbe-n", tmp_path, epochs=1, batch=16, crop=64, device="cpu,cpu", teacher=teacher)
    assert "mAP50" in read_spec(train(load_dataset(photos), options)).accuracy
    assert "copy_loss" in (tmp_path / "progress" / "results.csv").read_text()


def test_resume_uses_original_options(photos, tmp_path):
    original = TrainOptions("blbe-s", tmp_path, (photos,), classes=2, start_from=tmp_path / "other", device="0")
    original.save()
    resumed = TrainOptions(out=tmp_path, resume=True, device="cpu")
    assert resumed.load_for_resume() == replace(original, resume=True, device="cpu")
    with pytest.raises(BerryscopeError, match="different --crop"):
        replace(resumed, crop=64).load_for_resume()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model hppem-edge --composites", "--composites is for YOLO-BLBE"),
        ("--model hppem --no-enhance", "--no-enhance is for YOLO-BLBE"),
        ("--unlabeled .", "add --teacher"),
        ("--start-from blbe-x", "does not exist"),
        ("--backbone weights.safetensors", "--backbone is for"),
        ("--model blbe-teacher --backbone weights.safetensors", "backbone can't be loaded"),
        ("--epochs 2 --minutes 2", "pass only one"),
        ("--berry-free .", "contains no images"),
        ("--resume", "no run to resume"),
    ],
)
def test_invalid_options_report_cause(photos, tmp_path, arguments, cause):
    process = run_berryscope("train", photos, *arguments.split(), cwd=tmp_path, check=False)
    assert process.returncode == 1 and cause in process.stderr.splitlines()[-1]


def test_small_validation_set_gains_calibration_samples(photos):
    dataset = select_training_data(TrainOptions(data=(photos,)))
    assert {sample.path for sample in dataset.calibration_samples} == {sample.path for sample in dataset.train}


def test_two_classes_without_enhancement(photos, tmp_path):
    options = ("--classes", 2, "--no-enhance", "--box-loss", "ciou", "--simulated", 2, "--epochs", 1)
    run_berryscope("train", photos, "--out", tmp_path, *options, *TINY_RUN_OPTIONS)
    spec = Checkpoint.load(find_checkpoint(tmp_path)).spec
    assert (spec.classes, spec.enhance) == (("immature", "mature"), None)


@pytest.mark.parametrize(("option", "is_enhanced"), [(None, False), (False, False), (True, True)])
def test_start_from_keeps_enhancement_setting(tmp_path, option, is_enhanced):
    build_initial_checkpoint([], TrainOptions(enhance=False)).save(tmp_path / "plain")
    initial = build_initial_checkpoint([], TrainOptions(start_from=tmp_path / "plain", enhance=option))
    assert bool(initial.spec.enhance) == is_enhanced
    assert build_initial_checkpoint([], TrainOptions()).spec.enhance
