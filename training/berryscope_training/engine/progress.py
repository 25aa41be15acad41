"""Progress reporting: console lines, `results.csv` and a preview of the first batch."""

import csv
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import Detections
from berryscope.overlay import draw_berries
from berryscope.pictures import write_picture
from berryscope.recipe import InferenceConfig
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.data.training_dataset import Batch

Validator = Callable[[Checkpoint, str], ModelSpec]
"""Evaluates a checkpoint on a device, and returns its spec with score threshold and metrics."""

_PROGRESS_DIRECTORY = "progress"
_METRIC_NAMES = ("mAP50", "mAP50_95", "f1", "count_error")
_REPORT_SECONDS, _FIRST_VALIDATION_SECONDS = 20, 120
_TRAINING_TO_VALIDATION_RATIO = 30
_PREVIEW_COLUMNS, _MAX_PREVIEW_IMAGES = 4, 12


class ProgressLogger:
    def __init__(self, output_directory: Path, validate: Validator | None, device: str, resumed: bool) -> None:
        self._directory, self._validate, self._device = output_directory / _PROGRESS_DIRECTORY, validate, device
        self._directory.mkdir(parents=True, exist_ok=True)
        self._results_path = self._directory / "results.csv"
        if not resumed:
            self._results_path.unlink(missing_ok=True)
        self._losses: list[dict[str, float]] = []
        self._last_report: tuple[float, int] | None = None
        self._next_validation_time = time.monotonic() + _FIRST_VALIDATION_SECONDS
        self._validated_spec: ModelSpec | None = None

    def save_batch_preview(self, batch: Batch, spec: ModelSpec) -> None:
        """Write the first crops of `batch` with their boxes, so that wrong labels are easy to spot."""
        maturities = InferenceConfig(spec, spec.score_threshold).maturity_indices[batch.classes.numpy()]
        labels = zip(batch.boxes.numpy(), batch.confidences.numpy(), maturities, strict=True)
        tiles = [
            draw_berries(image, Detections(boxes, scores, classes)[scores > 0], legend=False)
            for image, (boxes, scores, classes) in zip(batch.images[:_MAX_PREVIEW_IMAGES].numpy(), labels, strict=False)
        ]
        tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % _PREVIEW_COLUMNS)
        rows = [np.hstack(tiles[start : start + _PREVIEW_COLUMNS]) for start in range(0, len(tiles), _PREVIEW_COLUMNS)]
        write_picture(self._directory / "train_batch0.jpg", np.vstack(rows))

    def log_progress(
        self, progress: float, crop_count: int, epoch: float, losses: dict[str, float], checkpoint: Checkpoint
    ) -> None:
        now = time.monotonic()
        self._losses.append(losses)
        last_time, last_crop_count = self._last_report = self._last_report or (now, crop_count)
        if now - last_time < _REPORT_SECONDS and progress < 1:
            return
        metrics = {f"{name}_loss": fmean(step_losses[name] for step_losses in self._losses) for name in losses}
        if self._validate and progress < 1 and now >= self._next_validation_time:
            self._validated_spec = self._validate(checkpoint, self._device)
            metrics |= {name: float(self._validated_spec.accuracy[name]) for name in _METRIC_NAMES}
            self._next_validation_time = time.monotonic() + _TRAINING_TO_VALIDATION_RATIO * (time.monotonic() - now)
        speed = (crop_count - last_crop_count) / max(now - last_time, 1e-6)
        text = "  ".join(f"{name} {value:.3f}" for name, value in metrics.items())
        print(f"{min(progress, 1):4.0%}  epoch {epoch:.1f}  {speed:.0f} crops/s  {text}", file=sys.stderr, flush=True)
        self._add_row({"epoch": epoch, **metrics}, ["epoch", *(f"{name}_loss" for name in losses), *_METRIC_NAMES])
        self._losses, self._last_report = [], (time.monotonic(), crop_count)

    def attach_last_validation(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return `checkpoint` with the latest validated spec, so that an interrupted run has a usable threshold."""
        return Checkpoint(self._validated_spec or checkpoint.spec, checkpoint.network)

    def _add_row(self, metrics: dict[str, float], columns: list[str]) -> None:
        with self._results_path.open("a", newline="") as file:
            writer = csv.DictWriter(file, columns)
            if not file.tell():
                writer.writeheader()
            writer.writerow({name: round(value, 4) for name, value in metrics.items()})
