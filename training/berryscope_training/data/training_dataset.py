"""An endless stream of augmented crops, preprocessed as for inference, with their targets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

from berryscope.bundles.manifest import ModelSpec
from berryscope.preprocess.enhance import Enhancer
from berryscope.preprocess.settings import EnhanceSettings
from berryscope.preprocess.tiling import PADDING_GRAY
from berryscope_training.data.augmentation.config import DEFAULT_AUGMENTATION, AugmentationConfig
from berryscope_training.data.augmentation.mosaic import LABELED, PADDING, UNKNOWN, Instance, Mosaic, MosaicSampler
from berryscope_training.data.augmentation.photometric import apply_photometric_augmentation
from berryscope_training.data.image_store import ImageStore

COVERAGE_STRIDE = 4
_MASK_SIZE = 32
_COMPOSITE_PROBABILITY = 1 / 3


class Batch(NamedTuple):
    """B crops, with their labels zero-padded to G rows."""

    images: Tensor
    """(B, H, W, 3) uint8."""
    teacher_images: Tensor
    """`images` without photometric augmentation; empty if there is no teacher."""
    label_coverage: Tensor
    """(B, H/4, W/4): `UNKNOWN`, `COMPLETE`, `LABELED` or `PADDING`."""
    boxes: Tensor
    """(B, G, 4) pixels."""
    classes: Tensor
    confidences: Tensor
    masks: Tensor
    """(B, G, M, M), from 0 to 255. M is 0 for a detector."""
    mask_boxes: Tensor
    """(B, G, 4): the region that each mask covers; empty for an instance without a mask."""

    @classmethod
    def from_crops(cls, crops: Sequence[Batch]) -> Batch:
        return cls(*(pad_sequence(list(field), batch_first=True) for field in zip(*crops, strict=True)))

    def to(self, device: torch.device) -> Batch:
        return Batch(*(field.to(device, non_blocking=True) for field in self))


@dataclass(eq=False)
class TrainingDataset(IterableDataset):
    store: ImageStore
    spec: ModelSpec
    crop_size: int
    augmentation: AugmentationConfig = DEFAULT_AUGMENTATION
    for_teacher: bool = False
    composites: bool = False

    @cached_property
    def epoch_length(self) -> int:
        """The number of crops with as many pixels as the labeled images have."""
        areas = [image.width * image.height for image in self.store.images if len(image.boxes)]
        return max(len(areas), round(sum(areas) / self.crop_size**2))

    def __iter__(self) -> Iterator[Batch]:
        random = np.random.default_rng(int(torch.randint(2**62, ())))  # torch seeds each loader process differently
        sampler = MosaicSampler(self.store, self.crop_size, self.spec, self.augmentation, random)
        enhancer = Enhancer(self.spec.enhance or EnhanceSettings(), cores=1)
        mask_size = _MASK_SIZE if self.spec.task == "segment" else 0
        while True:
            composite = self.composites and random.random() < _COMPOSITE_PROBABILITY
            mosaic = sampler.sample_mosaic(with_polygons=composite or mask_size > 0)
            image = self._preprocess_image(
                apply_photometric_augmentation(mosaic.pixels, self.augmentation, random), mosaic, enhancer, composite
            )
            teacher_image = self._preprocess_image(mosaic.pixels, mosaic, enhancer) if self.for_teacher else image[:0]
            labels = _encode_targets(mosaic.instances, mask_size)
            yield Batch(*map(torch.from_numpy, (image, teacher_image, _downsample_coverage(mosaic), *labels)))

    def _preprocess_image(
        self, pixels: np.ndarray, mosaic: Mosaic, enhancer: Enhancer, composite: bool = False
    ) -> np.ndarray:
        if composite:
            pixels = cv2.copyTo(enhancer(pixels), mosaic.rasterize_foreground(), pixels.copy())
        elif self.spec.enhance:
            pixels = enhancer(pixels)
        return cv2.copyTo(pixels, (mosaic.label_coverage != PADDING).view(np.uint8), np.full_like(pixels, PADDING_GRAY))


def _downsample_coverage(mosaic: Mosaic) -> np.ndarray:
    step = COVERAGE_STRIDE
    coarse = mosaic.label_coverage[step // 2 :: step, step // 2 :: step].copy()
    for instance in mosaic.instances:
        (left, top), (right, bottom) = (instance.corners / step).astype(int).tolist()
        in_box = coarse[top : bottom + 1, left : right + 1]
        in_box[in_box == UNKNOWN] = LABELED
    return coarse


def _encode_targets(instances: Sequence[Instance], mask_size: int) -> tuple[np.ndarray, ...]:
    rows = len(instances) + 1  # one padding row, so that a batch without berries needs no special case
    boxes, mask_boxes = np.zeros((2, rows, 4), np.float32)
    classes, confidences = np.zeros(rows, np.int64), np.zeros(rows, np.float32)
    masks = np.zeros((rows, mask_size, mask_size), np.uint8)
    for row, instance in enumerate(instances):
        boxes[row], classes[row], confidences[row] = instance.corners.ravel(), instance.class_index, instance.confidence
        if mask_size and instance.polygons:
            masks[row], mask_boxes[row] = _rasterize_mask(instance.polygons, mask_size)
    return boxes, classes, confidences, masks, mask_boxes


def _rasterize_mask(polygons: Sequence[np.ndarray], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a (size, size) mask and its box. It is supersampled, since OpenCV fills every pixel an edge touches."""
    points = np.concatenate(polygons)
    low, high = points.min(0) - 1, points.max(0) + 1
    canvas = np.zeros((4 * size, 4 * size), np.uint8)
    for polygon in polygons:
        cv2.fillPoly(canvas, [((polygon - low) / (high - low) * len(canvas)).astype(np.int32)], (255,))
    return cv2.resize(canvas, (size, size), interpolation=cv2.INTER_AREA), np.concatenate([low, high])
