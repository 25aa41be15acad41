"""Labels that a model adds before training: hard negatives, and pseudo-labels for unlabeled images."""

from collections.abc import Sequence
from dataclasses import replace

from berryscope.pictures import read_picture
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.data.image_store import TrainingImage
from berryscope_training.datasets import Sample
from berryscope_training.models.torch_runner import open_checkpoint

_HARD_NEGATIVE_THRESHOLD_FRACTION = 0.2


def mine_hard_negatives(backgrounds: Sequence[Sample], checkpoint: Checkpoint, device: str) -> list[TrainingImage]:
    """Attach `checkpoint`'s false positives to berry-free images, nearly all of whose area is too easy to teach."""
    threshold = _HARD_NEGATIVE_THRESHOLD_FRACTION * checkpoint.spec.score_threshold
    with open_checkpoint(checkpoint, threshold, device) as model:
        return [
            TrainingImage(sample, is_fully_labeled=True, hard_negatives=model.detect(read_picture(sample.path)))
            for sample in backgrounds
        ]


def pseudo_label_images(unlabeled: Sequence[Sample], teacher: Checkpoint, device: str) -> list[TrainingImage]:
    """Label each image with `teacher`'s detections, weighted by their scores."""
    with open_checkpoint(teacher, device=device) as model:
        predictions = [model.detect(read_picture(sample.path)) for sample in unlabeled]
    return [
        TrainingImage(replace(sample, boxes=labels.boxes, classes=labels.classes), confidences=labels.scores)
        for sample, labels in zip(unlabeled, predictions, strict=True)
    ]
