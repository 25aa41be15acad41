"""Geometric augmentation: square mosaics of image patches at many scales, copy-paste and flips."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.preprocess.tiling import PADDING_GRAY
from berryscope_training.data.augmentation.config import AugmentationConfig, sample_log_uniform
from berryscope_training.data.image_store import ImageStore, StoredImage, resize_image

UNKNOWN, LABELED, COMPLETE, PADDING = range(4)
"""Label coverage of a pixel. `UNKNOWN` may be an unlabeled berry, `LABELED` is inside a box, and in `COMPLETE` regions
(background images and copy-paste) every berry has a label.
"""

_SPLIT_PROBABILITY = 0.35
_BERRY_CENTERED_PROBABILITY, _HARD_NEGATIVE_PROBABILITY = 0.7, 0.6
_SMALL_BERRY_SIZES, _CANOPY_BERRY_SIZES, _MIN_CLOSE_UP_BERRY_SIZE = (18, 36), (32, 64), 80
_MIN_SCALE, _MAX_ASPECT_JITTER = 0.12, 1.3
_MIN_VISIBLE_FRACTION, _MIN_BOX_SIZE, _MIN_PATCH_SIZE = 0.25, 4, 24


@dataclass(frozen=True)
class Instance:
    corners: np.ndarray
    """(2, 2) pixels: top left, then bottom right."""
    class_index: int
    confidence: float
    polygons: Sequence[np.ndarray]


@dataclass
class Mosaic:
    pixels: np.ndarray
    label_coverage: np.ndarray
    """(H, W): `UNKNOWN`, `COMPLETE` or `PADDING`."""
    instances: list[Instance] = field(default_factory=list)

    def rasterize_foreground(self) -> np.ndarray:
        """Return (H, W) uint8, 255 on each berry's convex hull (masks often omit the calyx) or else its ellipse."""
        mask = np.zeros(self.label_coverage.shape, np.uint8)
        for instance in self.instances:
            low, high = np.rint(instance.corners).astype(int)
            in_box = mask[low[1] : high[1], low[0] : high[0]]
            if instance.polygons:
                points = np.rint(np.concatenate(instance.polygons) - low - 0.5).astype(np.int32)
                cv2.fillConvexPoly(in_box, cv2.convexHull(points), (255,))
            else:
                cv2.ellipse(in_box, (((high - low - 1) / 2).tolist(), (high - low).tolist(), 0), (255,), cv2.FILLED)
        return mask


class MosaicSampler:
    """Samples mosaics of `size` x `size` pixels. `store` must contain images with boxes and images without."""

    def __init__(
        self, store: ImageStore, size: int, spec: ModelSpec, config: AugmentationConfig, random: np.random.Generator
    ) -> None:
        self._store, self._size, self._config, self._random = store, size, config, random
        self._max_berry_size = min(spec.berry_pixels[1], 0.75 * size)
        self._labeled = labeled = [image for image in store.images if len(image.boxes)]
        self._backgrounds = [image for image in store.images if not len(image.boxes)]
        self._background_cdf = np.sqrt([image.hard_negatives.scores.sum() for image in self._backgrounds]).cumsum()
        self._area_cdf = np.cumsum([image.width * image.height for image in labeled], dtype=float)
        # Rare classes and the berries of sparse images are oversampled.
        class_weights = np.bincount(np.concatenate([image.classes for image in labeled])).clip(min=1) ** -0.5
        self._berry_cdf = np.concatenate(
            [image.confidences * class_weights[image.classes] / np.sqrt(image.confidences.sum()) for image in labeled]
        ).cumsum()
        self._berry_offsets = np.cumsum([0, *(len(image.boxes) for image in labeled)])

    def sample_mosaic(self, with_polygons: bool) -> Mosaic:
        if self._random.random() < self._config.copy_paste_probability:
            mosaic = _copy_paste(self._fill_mosaic(0, True), self._fill_mosaic(1, with_polygons), self._random)
        else:
            mosaic = self._fill_mosaic(self._config.background_probability, with_polygons)
        return _flip_randomly(mosaic, self._random)

    def _fill_mosaic(self, background_probability: float, with_polygons: bool) -> Mosaic:
        size, random = self._size, self._random
        mosaic = Mosaic(np.full((size, size, 3), PADDING_GRAY, np.uint8), np.full((size, size), PADDING, np.uint8))
        gaps = [(0, 0, size, size)]
        if random.random() < _SPLIT_PROBABILITY:
            split = int(random.integers(size // 4, 3 * size // 4))
            gaps = [(0, 0, split, size), (split, 0, size - split, size)]
        while gaps:
            x, y, width, height = gaps.pop()
            if min(width, height) >= _MIN_PATCH_SIZE:
                is_background = random.random() < background_probability
                source = self._sample_background() if is_background else self._sample_labeled()
                patch = _Patch.sample_region(*source, np.array([width, height]), random)
                patch.paste_into(mosaic, self._store, x, y, with_polygons)
                used_width, used_height = patch.output_size.tolist()
                gaps += [
                    (x + used_width, y, width - used_width, height),
                    (x, y + used_height, used_width, height - used_height),
                ]
        return mosaic

    def _sample_labeled(self) -> tuple[StoredImage, float, np.ndarray | None]:
        """Return an image, its scale, and optionally a point that the patch must contain."""
        random, center = self._random, None
        if random.random() < _BERRY_CENTERED_PROBABILITY:
            berry_index = _sample_index(random, self._berry_cdf)
            image_index = int(np.searchsorted(self._berry_offsets, berry_index, "right")) - 1
            image = self._labeled[image_index]
            center = image.boxes[berry_index - self._berry_offsets[image_index]].reshape(2, 2).mean(0)
        else:
            image = self._labeled[_sample_index(random, self._area_cdf)]
        choice, berry_size = random.random(), image.median_berry_size
        if choice < self._config.downscale_probability:
            scale = min(max(sample_log_uniform(random, *_SMALL_BERRY_SIZES) / berry_size, _MIN_SCALE), 1)
        elif choice > 1 - self._config.upscale_probability:
            scale = sample_log_uniform(random, 1.35, 3.2)
        elif berry_size > _MIN_CLOSE_UP_BERRY_SIZE and random.random() < 0.6:
            scale = sample_log_uniform(random, *_CANOPY_BERRY_SIZES) / berry_size
        else:
            scale = sample_log_uniform(random, 0.7, 1.35)
        return image, min(scale, self._max_berry_size / berry_size), center

    def _sample_background(self) -> tuple[StoredImage, float, np.ndarray | None]:
        random = self._random
        scale = sample_log_uniform(random, 0.6, 1.8)
        if self._background_cdf[-1] and random.random() < _HARD_NEGATIVE_PROBABILITY:
            image = self._backgrounds[_sample_index(random, self._background_cdf)]
            box = image.hard_negatives.boxes[_sample_index(random, image.hard_negatives.scores.cumsum())]
            return image, scale**0.5, box.reshape(2, 2).mean(0)
        return self._backgrounds[random.integers(len(self._backgrounds))], scale, None


@dataclass(frozen=True)
class _Patch:
    """The rectangle of `size` at `origin` in `image`, to be resized to `output_size`. All are (x, y) pixels."""

    image: StoredImage
    origin: np.ndarray
    size: np.ndarray
    output_size: np.ndarray

    @classmethod
    def sample_region(
        cls,
        image: StoredImage,
        scale: float,
        point: np.ndarray | None,
        max_output_size: np.ndarray,
        random: np.random.Generator,
    ) -> _Patch:
        scales = scale * sample_log_uniform(random, 1 / _MAX_ASPECT_JITTER, _MAX_ASPECT_JITTER) ** np.array([0.5, -0.5])
        image_size = np.array([image.width, image.height])
        # A multiple of 4, since OpenCV halves even sizes much faster.
        size = np.minimum(4 * np.ceil(max_output_size / scales / 4).astype(int), image_size)
        point = random.random(2) * image_size if point is None else point
        # Clipping makes some patches touch the image border, where berries are truncated as they are in use.
        origin = (point - random.uniform(0.1, 0.9, 2) * size).astype(int).clip(0, image_size - size)
        return cls(image, origin, size, np.minimum(np.ceil(size * scales).astype(int), max_output_size))

    def paste_into(self, mosaic: Mosaic, store: ImageStore, x: int, y: int, with_polygons: bool) -> None:
        image, (left, top), (right, bottom) = self.image, self.origin, self.origin + self.size
        width, height = self.output_size.tolist()
        target, offset = np.s_[y : y + height, x : x + width], np.array([x, y])
        mosaic.pixels[target] = resize_image(store.get_pixels(image)[top:bottom, left:right], width, height)
        mosaic.label_coverage[target] = COMPLETE if image.is_fully_labeled else UNKNOWN
        boxes = self._transform_points(image.boxes.reshape(-1, 2, 2))
        clipped = boxes.clip(0, self.output_size)
        sizes = clipped[:, 1] - clipped[:, 0]
        is_visible = sizes.prod(1) >= _MIN_VISIBLE_FRACTION * (boxes[:, 1] - boxes[:, 0]).prod(1)
        for row in np.flatnonzero(is_visible & (sizes.min(1) >= _MIN_BOX_SIZE)):
            polygons = image.polygons[row] if with_polygons and image.polygons else []
            polygons = [self._transform_points(polygon) + offset for polygon in polygons]
            instance = Instance(clipped[row] + offset, image.classes[row], image.confidences[row], polygons)
            mosaic.instances.append(instance)

    def _transform_points(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) * (self.output_size / self.size)


def _sample_index(random: np.random.Generator, cumulative_weights: np.ndarray) -> int:
    return int(np.searchsorted(cumulative_weights[:-1], random.random() * cumulative_weights[-1], "right"))


def _copy_paste(foreground: Mosaic, background: Mosaic, random: np.random.Generator) -> Mosaic:
    """Paste `foreground`'s berries. Otherwise a network learns that scenes unlike its bushes contain no berries."""
    alpha = cv2.GaussianBlur(foreground.rasterize_foreground(), (3, 3), 0.7).astype(np.float32) / 255
    berry_pixels = cv2.convertScaleAbs(foreground.pixels, alpha=sample_log_uniform(random, 0.6, 1.25))
    pixels = cv2.blendLinear(berry_pixels, background.pixels, alpha, 1 - alpha)
    coverage = np.where(alpha > 0, np.uint8(COMPLETE), background.label_coverage)
    return Mosaic(pixels, coverage, foreground.instances + background.instances)


def _flip_randomly(mosaic: Mosaic, random: np.random.Generator) -> Mosaic:
    """Most crops stay upright, as light comes from above, but a rig may be held in any orientation."""
    is_transposed, is_flipped = random.random() < 0.15, random.random(2) < (0.5, 0.15)
    planes = [mosaic.pixels, mosaic.label_coverage]
    if is_transposed:
        planes = [cv2.transpose(plane) for plane in planes]
    for axis in np.flatnonzero(is_flipped).tolist():
        planes = [cv2.flip(plane, 1 - axis) for plane in planes]

    def flip_points(points: np.ndarray) -> np.ndarray:
        points = points[:, ::-1] if is_transposed else points
        return np.where(is_flipped, len(mosaic.pixels) - points, points)

    corners = flip_points(np.array([instance.corners for instance in mosaic.instances]).reshape(-1, 2))
    instances = [
        Instance(box, instance.class_index, instance.confidence, list(map(flip_points, instance.polygons)))
        for box, instance in zip(np.sort(corners.reshape(-1, 2, 2), 1), mosaic.instances, strict=True)
    ]
    return Mosaic(planes[0], planes[1], instances)
