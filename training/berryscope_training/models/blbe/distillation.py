"""YOLO-BLBE's training losses: detection, and knowledge distillation of a teacher's predictions and features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from berryscope_training.data.training_dataset import Batch
from berryscope_training.models.blbe.loss import DetectionLoss
from berryscope_training.models.blbe.network import Blbe, fuse_for_inference

_FEATURE_LOSS_WEIGHT = 1.5
_BACKGROUND_WEIGHT = 0.02


class DistillationModel(nn.Module):
    def __init__(self, network: Blbe, loss: DetectionLoss, teacher: Blbe | None = None) -> None:
        super().__init__()
        self.student, self.loss = _FeatureExtractor(network), loss
        self.teacher = None if teacher is None else _FeatureExtractor(fuse_for_inference(teacher))
        # A wider teacher's features are a much denser training signal than its detections.
        self.feature_loss = (
            FeatureDistillationLoss(network, teacher) if teacher and teacher.neck.width > network.neck.width else None
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        predictions, levels = self.student(batch.images)
        teacher_predictions, teacher_levels = self.teacher(batch.teacher_images) if self.teacher else (None, None)
        with torch.autocast(predictions.device.type, enabled=False):
            losses = dict(zip(("box", "class"), self.loss(predictions, batch, teacher_predictions), strict=True))
        if self.feature_loss:
            losses["copy"] = self.feature_loss(levels, teacher_levels, teacher_predictions)
        return losses

    def train(self, mode: bool = True) -> "DistillationModel":
        super().train(mode)
        if self.teacher:
            self.teacher.eval()
        return self


class _FeatureExtractor(nn.Module):
    """Returns a network's predictions and neck features for (B, H, W, 3) uint8 images."""

    def __init__(self, network: Blbe) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        levels = self.network.extract_features(images.float().permute(0, 3, 1, 2))
        return self.network.run_heads(levels), levels


class FeatureDistillationLoss(nn.Module):
    """MSE between projected student features and normalized teacher features, weighted by the teacher's scores."""

    def __init__(self, student: Blbe, teacher: Blbe) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(student.neck.width, teacher.neck.width, 1) for _ in student.heads)

    def forward(self, levels: list[Tensor], teacher_levels: list[Tensor], teacher_predictions: Tensor) -> Tensor:
        errors = [
            (project(level).float() - functional.batch_norm(target.float(), None, None, training=True)).square()
            for project, level, target in zip(self.projections, levels, teacher_levels, strict=True)
        ]
        weights = _BACKGROUND_WEIGHT + teacher_predictions[..., 4:].sigmoid().sum(-1)
        anchor_errors = torch.cat([error.mean(1).flatten(1) for error in errors], 1)
        return _FEATURE_LOSS_WEIGHT * (anchor_errors * weights).sum() / weights.sum()
