"""Initial weights and hyperparameters of YOLO-BLBE."""

from collections.abc import Sequence
from typing import cast

from berryscope.bundles.manifest import ModelSpec, NmsConfig
from berryscope.bundles.shipped import TEACHER
from berryscope.errors import BerryscopeError
from berryscope.preprocess.settings import EnhanceSettings
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.datasets import Sample
from berryscope_training.engine.initialization import build_initial_spec, copy_matching_weights, load_start_checkpoint
from berryscope_training.engine.options import TrainOptions
from berryscope_training.engine.trainer import TrainingRecipe
from berryscope_training.models.blbe.distillation import DistillationModel
from berryscope_training.models.blbe.loss import DetectionLoss
from berryscope_training.models.blbe.network import Blbe, build_network

_PIXEL_BUDGET = 300_000 * 512**2
_LEARNING_RATE, _TEACHER_LEARNING_RATE = 5e-3, 1e-3


def build_initial_checkpoint(samples: Sequence[Sample], options: TrainOptions) -> Checkpoint:
    start = load_start_checkpoint(options)
    enhance = start.spec.enhance if start else EnhanceSettings()
    if options.enhance is not None:
        enhance = (enhance or EnhanceSettings()) if options.enhance else None
    spec = build_initial_spec(options, task="detect", enhance=enhance, suppression=NmsConfig(vote=True))
    network = build_network(spec)
    if start:
        copy_matching_weights(network, start)
    elif spec.architecture == TEACHER and not options.resume:
        network.backbone.load_pretrained(options.backbone)  # type: ignore[operator]
    return Checkpoint(spec, network)


def build_recipe(initial: Checkpoint, options: TrainOptions, on_gpu: bool) -> TrainingRecipe:
    loss = DetectionLoss(initial.spec, options.box_loss)
    is_teacher = initial.spec.architecture == TEACHER
    return TrainingRecipe(
        DistillationModel(cast(Blbe, initial.network), loss, _load_teacher(initial.spec, options)),
        crop_size=options.crop or (512 if on_gpu else 256),
        batch_size=32 if on_gpu else 16,
        learning_rate=_TEACHER_LEARNING_RATE if is_teacher else _LEARNING_RATE,
        pixel_budget=_PIXEL_BUDGET,
        pretrained_lr_multiplier=(".pretrained.", 0.15),
        use_muon=not is_teacher,
    )


def _load_teacher(student: ModelSpec, options: TrainOptions) -> Blbe | None:
    if not options.teacher:
        return None
    teacher = Checkpoint.load(options.teacher)
    if (teacher.spec.task, teacher.spec.classes, teacher.spec.enhance) != (
        student.task,
        student.classes,
        student.enhance,
    ):
        raise BerryscopeError(
            f"{options.teacher}: can't teach this model; pass a YOLO-BLBE checkpoint that was trained with the "
            "same --classes and --enhance"
        )
    return cast(Blbe, teacher.network)
