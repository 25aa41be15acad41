"""Pseudo-labeling of footage with a teacher, and the split of its frames into training and validation."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.decode.sizes import MIN_COUNTABLE_PIXELS
from berryscope.inference.model import Model
from berryscope.pictures import write_picture
from berryscope_training.data.footage import FrameCandidate
from berryscope_training.data.image_store import TrainingImage
from berryscope_training.datasets import Sample

MIN_FRAMES = 8
_MIN_PSEUDO_LABELS = 200
_MAX_CROP_SIZE = 1024
"""In pixels. For the same teacher time, crops of many frames teach more than a few whole frames."""
_ODDS_AT_THRESHOLD = 2.5
_SEGMENT_COUNT, _VAL_SEGMENTS = 10, (2, 7)


@dataclass(frozen=True)
class PseudoLabeledFrame:
    candidate: FrameCandidate
    file: Path
    size: tuple[int, int]
    detections: Detections
    """Includes those below `score_threshold`, whose scores become soft targets."""
    score_threshold: float

    @property
    def hard_label_sample(self) -> Sample:
        """The detections that reach `score_threshold`, as labels. Tiny boxes need a proportionally higher score."""
        size_weights = (self.detections.box_sizes / MIN_COUNTABLE_PIXELS).clip(max=1)
        return self._to_sample(self.detections[self.detections.scores * size_weights >= self.score_threshold])

    @property
    def soft_label_example(self) -> TrainingImage:
        """Soft targets: the teacher's scores, sharpened on both sides of its threshold.

        With the raw scores the student would need a threshold so low that other objects pass it too.
        """
        scores = self.detections.scores.clip(max=0.999)
        odds = _ODDS_AT_THRESHOLD * (scores / (1 - scores) * (1 - self.score_threshold) / self.score_threshold) ** 2
        confidences = (odds / (1 + odds)).astype(np.float32)
        return TrainingImage(self._to_sample(self.detections), is_fully_labeled=True, confidences=confidences)

    def _to_sample(self, detections: Detections) -> Sample:
        return Sample(self.file, *self.size, detections.boxes.astype(np.float32), detections.classes.astype(np.int64))


def generate_pseudo_labels(
    candidates: Sequence[FrameCandidate], teacher: Model, student: Model, timeout_s: float, directory: Path
) -> list[PseudoLabeledFrame]:
    """Label `candidates` in order for about `timeout_s`, saving crops to `directory`. Returns them in footage order."""
    if len(candidates) < MIN_FRAMES:
        raise BerryscopeError(
            f"the footage has {len(candidates)} different frames, and adapting needs {MIN_FRAMES}; "
            "pass a video recorded along the bushes, or more photos"
        )
    deadline, random = time.monotonic() + timeout_s, np.random.default_rng(0)
    frames: list[PseudoLabeledFrame] = []
    label_count = 0
    for candidate in candidates:
        if len(frames) >= MIN_FRAMES and label_count >= _MIN_PSEUDO_LABELS and time.monotonic() > deadline:
            break
        crop, file = _crop_around_detection(candidate.image, student, random), directory / f"{len(frames)}.bmp"
        write_picture(file, crop)
        size, detections = (crop.shape[1], crop.shape[0]), teacher.detect(crop)
        detections = detections[detections.scores >= teacher.min_score]
        frames.append(PseudoLabeledFrame(candidate, file, size, detections, teacher.spec.score_threshold))
        label_count += len(frames[-1].hard_label_sample.boxes)
    if label_count < _MIN_PSEUDO_LABELS:
        raise BerryscopeError(
            f"the teacher finds {label_count} berries in {len(frames)} frames of the footage, and adapting needs "
            f"{_MIN_PSEUDO_LABELS}; add footage of fruit, from near enough that a berry is 16 pixels wide"
        )
    return sorted(frames, key=lambda frame: frame.candidate.sequence_index)


def split_by_segment(frames: Sequence[PseudoLabeledFrame]) -> tuple[list[PseudoLabeledFrame], list[PseudoLabeledFrame]]:
    """Return (train, val). `val` is a fifth, in two contiguous segments, as adjacent frames show the same berries."""
    positive_frames = [frame for frame in frames if len(frame.hard_label_sample.boxes)]
    if len(positive_frames) < MIN_FRAMES // 2:
        raise BerryscopeError(f"only {len(positive_frames)} frames of the footage show berries; add footage of fruit")
    segments = np.array_split(np.arange(len(positive_frames)), _SEGMENT_COUNT)
    val_frames = [positive_frames[index] for segment in _VAL_SEGMENTS for index in segments[segment]]
    val_files = {frame.file for frame in val_frames}
    return [frame for frame in frames if frame.file not in val_files], val_frames


def _crop_around_detection(image: np.ndarray, student: Model, random: np.random.Generator) -> np.ndarray:
    """Crop a large image to `_MAX_CROP_SIZE` around a random detection of `student`, else around its center."""
    image_size = np.array(image.shape[1::-1])
    if image_size.prod() <= _MAX_CROP_SIZE**2:
        return image
    boxes = student.detect(image).boxes
    center = random.choice(boxes).reshape(2, 2).mean(0) if len(boxes) else image_size / 2
    left, top = (center - _MAX_CROP_SIZE / 2).clip(0, (image_size - _MAX_CROP_SIZE).clip(min=0)).astype(int)
    return np.ascontiguousarray(image[top : top + _MAX_CROP_SIZE, left : left + _MAX_CROP_SIZE])
