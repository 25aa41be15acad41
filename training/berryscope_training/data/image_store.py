"""Training images, decoded once into a file that all loader processes map, so that memory does not grow with them."""

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from multiprocessing import reduction
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import Any

import cv2
import numpy as np

from berryscope.detections import Detections
from berryscope.pictures import read_picture
from berryscope_training.datasets import Sample

_MAX_MEDIAN_BERRY_SIZE, _MAX_BACKGROUND_SIZE = 160, 2048


@dataclass(frozen=True)
class TrainingImage:
    sample: Sample
    is_fully_labeled: bool = False
    """Whether every berry has a box. Labelers skip blurred and distant ones."""
    confidences: np.ndarray | None = None
    """The teacher's score (N,) for each pseudo-label; None for ground truth."""
    hard_negatives: Detections = field(default_factory=Detections.empty)


@dataclass(frozen=True, eq=False)
class StoredImage:
    """An image's byte `offset` in the store, and its labels at the stored scale. `classes` index network outputs."""

    offset: int
    width: int
    height: int
    boxes: np.ndarray
    classes: np.ndarray
    confidences: np.ndarray
    polygons: list[list[np.ndarray]] | None
    is_fully_labeled: bool
    hard_negatives: Detections

    @cached_property
    def median_berry_size(self) -> float:
        return float(np.median((self.boxes[:, 2:] - self.boxes[:, :2]).max(1)))


class ImageStore:
    """Decodes `images` into an unnamed file in `directory`, which the system frees even if the process is killed."""

    def __init__(self, images: Sequence[TrainingImage], classes: Sequence[str], directory: Path) -> None:
        self.images, offset = [], 0
        for image in images:
            self.images.append(stored := _scale_labels(image, classes, offset))
            offset += stored.width * stored.height * 3
        self._file, lock = TemporaryFile(dir=directory), Lock()  # noqa: SIM115 (it lives as long as the store)

        def write_pixels(image: TrainingImage, stored: StoredImage) -> None:
            pixels = resize_image(read_picture(image.sample.path), stored.width, stored.height)
            with lock:
                self._file.seek(stored.offset)
                self._file.write(pixels.data)

        with ThreadPoolExecutor() as pool:
            list(pool.map(write_pixels, images, self.images))
        self._file.flush()

    def get_pixels(self, image: StoredImage) -> np.ndarray:
        """Return a read-only (H, W, 3) uint8 view."""
        return np.ndarray((image.height, image.width, 3), np.uint8, self._mapping, image.offset)

    def close(self) -> None:
        self._file.close()

    @cached_property
    def _mapping(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    # The file has no path, so a spawned process receives its descriptor.
    def __getstate__(self) -> tuple[list[StoredImage], Any]:
        return self.images, reduction.DupFd(self._file.fileno())

    def __setstate__(self, state: tuple[list[StoredImage], Any]) -> None:
        self.images, self._file = state[0], open(state[1].detach(), "r+b")  # noqa: SIM115, PTH123


def resize_image(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize bilinearly, after halving as often as is needed to avoid aliasing."""
    while pixels.shape[1] > 1.7 * width and pixels.shape[0] > 1.7 * height:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return cv2.resize(pixels, (width, height))


def _scale_labels(image: TrainingImage, classes: Sequence[str], offset: int) -> StoredImage:
    """Close-ups are stored downscaled, since inference also finds large berries on a downscaled pyramid level."""
    sample = image.sample
    if len(sample.boxes):
        scale = min(1.0, _MAX_MEDIAN_BERRY_SIZE / float(np.median(sample.box_sizes)))
    else:
        scale = min(1.0, _MAX_BACKGROUND_SIZE / max(sample.width, sample.height))
    return StoredImage(
        offset,
        max(1, round(sample.width * scale)),
        max(1, round(sample.height * scale)),
        sample.boxes * scale,
        sample.get_output_indices(classes),
        np.ones(len(sample.boxes), np.float32) if image.confidences is None else image.confidences,
        sample.polygons and [[polygon * scale for polygon in polygons] for polygons in sample.polygons],
        image.is_fully_labeled,
        replace(image.hard_negatives, boxes=image.hard_negatives.boxes * np.float32(scale)),
    )
