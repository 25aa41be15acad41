"""The steps of `berryscope adapt`: select frames, pseudo-label them, fine-tune, and compare with the original."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from berryscope.bundles.checkpoint_paths import CHECKPOINT_FILE
from berryscope.bundles.manifest import ModelSpec
from berryscope.errors import BerryscopeError
from berryscope.inference.model import Model
from berryscope_training.adaptation.comparison import AdaptationComparison, TeacherAgreement
from berryscope_training.adaptation.pseudo_labels import PseudoLabeledFrame, generate_pseudo_labels, split_by_segment
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.data.augmentation.config import ADAPTATION_AUGMENTATION
from berryscope_training.data.footage import select_frames
from berryscope_training.data.image_store import ImageStore, TrainingImage
from berryscope_training.data.simulated import write_simulated_samples, write_synthetic_negatives
from berryscope_training.data.training_dataset import TrainingDataset
from berryscope_training.datasets import Dataset
from berryscope_training.engine.data_selection import load_background_samples, select_calibration_samples
from berryscope_training.engine.initialization import select_devices
from berryscope_training.engine.mining import mine_hard_negatives
from berryscope_training.engine.options import TrainOptions
from berryscope_training.engine.recipes.blbe import build_recipe
from berryscope_training.engine.score_calibration import calibrate_checkpoint
from berryscope_training.engine.trainer import TrainConfig, fit_model
from berryscope_training.models.lineage import attach_lineage
from berryscope_training.models.torch_runner import open_checkpoint

TEACHER_SCORE_THRESHOLD = 0.08
_MAX_TEACHER_TIME_FRACTION = 0.3
_FRAMES_PER_MINUTE, _MIN_FRAME_COUNT, _MAX_FRAME_COUNT = 30, 40, 300
_LEARNING_RATE = 4e-4
_SIMULATED_COUNT, _TRAIN_NEGATIVE_COUNT, _VAL_NEGATIVE_COUNT = 8, 120, 10


@dataclass(frozen=True)
class AdaptOptions:
    """The options of `berryscope adapt`, described in its help."""

    footage: Sequence[Path]
    name: str
    minutes: float
    background_images: Sequence[Path] = ()
    device: str | None = None


@dataclass(frozen=True)
class AdaptationResult:
    checkpoint_file: Path
    frames: list[PseudoLabeledFrame]
    comparison: AdaptationComparison


def adapt_model(
    student: Checkpoint, teacher: Model, options: AdaptOptions, directory: Path, report: Callable[[str], None]
) -> AdaptationResult:
    """Fine-tune `student`, writing files to `directory`. `teacher` must detect down to `TEACHER_SCORE_THRESHOLD`."""
    _check_teacher_compatible(student.spec, teacher.spec)
    # The teacher's size logit offsets would inflate uncertain scores, and the student's are fitted afterwards.
    teacher.disable_size_logit_offsets()
    devices = select_devices(options.device)
    train_backgrounds, val_backgrounds = load_background_samples(options.background_images)
    report("Selecting frames")
    frame_count = min(max(round(_FRAMES_PER_MINUTE * options.minutes), _MIN_FRAME_COUNT), _MAX_FRAME_COUNT)
    candidates = select_frames(options.footage, frame_count)

    report("Generating pseudo-labels with the teacher")
    start_time, seconds = time.monotonic(), 60 * options.minutes
    with open_checkpoint(student, device=devices[0]) as model:
        frames = generate_pseudo_labels(candidates, teacher, model, _MAX_TEACHER_TIME_FRACTION * seconds, directory)
    seconds_left = max(seconds - (time.monotonic() - start_time), (1 - _MAX_TEACHER_TIME_FRACTION) * seconds)
    train_frames, val_frames = split_by_segment(frames)

    report(f"Training on {len(train_frames)} frames, for {seconds_left:.0f} seconds")
    # Replay against forgetting. It is all generated, so it adds no license to the result.
    negatives = write_synthetic_negatives(_TRAIN_NEGATIVE_COUNT + _VAL_NEGATIVE_COUNT, directory)
    replay_samples = [*negatives[:_TRAIN_NEGATIVE_COUNT], *write_simulated_samples(_SIMULATED_COUNT, directory)]
    examples = [frame.soft_label_example for frame in train_frames]
    examples += [TrainingImage(sample, is_fully_labeled=True) for sample in replay_samples]
    examples += mine_hard_negatives(train_backgrounds, student, devices[0])
    photos = [frame.candidate.origin for frame in train_frames if frame.candidate.jpeg is None]
    spec = student.spec.model_copy(update={"name": options.name, "size_shifts": (), "accuracy": {}})
    spec = attach_lineage(spec, [student.spec, teacher.spec], [*photos, *(sample.path for sample in train_backgrounds)])
    initial = Checkpoint(spec, student.network)
    trained = _fine_tune_student(initial, examples, seconds_left, devices, directory)

    report("Comparing with the teacher on held-out frames")
    train, val = [frame.hard_label_sample for frame in train_frames], [frame.hard_label_sample for frame in val_frames]
    dataset = Dataset(train, val, calibration_samples=select_calibration_samples(train, val))
    adapted = calibrate_checkpoint(trained, dataset, devices[0])
    adapted.spec.accuracy["measured_on"] = f"held-out frames, as agreement with {teacher.spec.name} and not with labels"
    adapted.save(directory / CHECKPOINT_FILE)
    negatives = [*val_backgrounds, *negatives[_TRAIN_NEGATIVE_COUNT:]]
    # Calibration alone improves agreement, so the gain is measured against the student with the same calibration.
    checkpoints = student, calibrate_checkpoint(initial, dataset, devices[0]), adapted
    before, recalibrated, after = (TeacherAgreement.from_checkpoint(c, val, negatives, devices[0]) for c in checkpoints)
    return AdaptationResult(directory / CHECKPOINT_FILE, frames, AdaptationComparison(before, recalibrated, after, val))


def _check_teacher_compatible(student: ModelSpec, teacher: ModelSpec) -> None:
    if student.task != "detect":
        raise BerryscopeError(f"{student.name}: is a segmenter, and teachers predict no masks; adapt a detector")
    if missing := set(student.classes) - set(teacher.classes):
        raise BerryscopeError(f"{teacher.name}: has no class {min(missing)}, so it cannot teach {student.name}")


def _fine_tune_student(
    student: Checkpoint, examples: Sequence[TrainingImage], seconds: float, devices: Sequence[str], directory: Path
) -> Checkpoint:
    torch.manual_seed(0)
    default_recipe = build_recipe(student, TrainOptions(student.spec.architecture), on_gpu=devices[0] != "cpu")
    recipe = replace(default_recipe, learning_rate=_LEARNING_RATE, freeze_bn=True)
    store = ImageStore(examples, student.spec.classes, directory)
    dataset = TrainingDataset(store, student.spec, default_recipe.crop_size, ADAPTATION_AUGMENTATION)
    return fit_model(
        TrainConfig(student, recipe, dataset, directory, devices, seconds=seconds, workers=TrainOptions.workers)
    )
