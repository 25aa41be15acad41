"""Collects the parity check's samples, from the user's images or from simulated ones."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

import cv2
import numpy as np

from berryscope.deploy.samples import (
    MIN_BERRIES,
    LabeledImage,
    Origin,
    ParitySamples,
    Reference,
    References,
    StoredDetections,
    predict_sample,
    require_min_berries,
)
from berryscope.detections import Detections
from berryscope.inference.metrics.accuracy import compute_map50
from berryscope.inference.model import Model
from berryscope.pictures import encode_jpeg

_MAX_PIXELS_PER_DETECTION, _MAX_PIXELS = 40_000, 160_000_000
"""Sparse images would make a bundle huge, so these limits stop collection early, once there are `MIN_BERRIES`."""
_FLIPS = tuple(product((False, True), repeat=3))[1:]
_SIMULATED_IMAGE_COUNT = 80
_CONTRASTS = (1.0, 0.35, 1.4, 0.5, 0.3)
_SIMULATED_SEED = 2_000_000


def generate_simulated_images(size: int) -> Iterator[LabeledImage]:
    """Yield dense labeled `size` x `size` images, some dim, hazy or blurred: only uncertain scores reveal drift."""
    from berryscope.simulator import still

    for seed in range(_SIMULATED_SEED, _SIMULATED_SEED + _SIMULATED_IMAGE_COUNT):
        random = np.random.default_rng(seed)
        berry_pixels, blur, haze = random.uniform((26, 0.3, 0), (40, 2.5, 120))
        contrast = _CONTRASTS[seed % len(_CONTRASTS)]
        scene = still(size, size, round(0.3 * (size / berry_pixels) ** 2), berry_pixels, seed)
        blurred = cv2.GaussianBlur(scene.picture, (0, 0), blur)
        yield cv2.convertScaleAbs(blurred, alpha=contrast, beta=haze * max(1 - contrast, 0)), scene.berries


class ParitySampler:
    """Runs the reference model on images as needed. Each is re-encoded as JPEG first, which drops its EXIF data."""

    def __init__(self, source: Model, images: Iterable[LabeledImage], origin: Origin) -> None:
        self._source, self._origin = source, origin
        self._images = self._iter_images_then_flips(images)
        self._references: list[Reference] = []
        self._labeled_results: list[tuple[Detections, Detections]] = []
        self._jpegs: dict[str, bytes] = {}
        self._detection_count = self._pixel_count = 0

    def collect_samples(self, detection_count: int) -> ParitySamples:
        """Return all samples so far, extended until they contain `detection_count` detections or no image is left."""
        max_pixels = min(detection_count * _MAX_PIXELS_PER_DETECTION, _MAX_PIXELS)
        while self._detection_count < detection_count:
            is_full = self._pixel_count >= max_pixels and self._detection_count >= MIN_BERRIES
            if is_full or not (item := next(self._images, None)):
                break
            (image, labels), mirrored = item
            self._add_sample(image, None if labels is None else StoredDetections.from_detections(labels), mirrored)
        return self._build_samples()

    def _iter_images_then_flips(self, images: Iterable[LabeledImage]) -> Iterator[tuple[LabeledImage, bool]]:
        """Yield (image, is_flipped). Rounding affects other detections in a flipped copy, which averages out noise."""
        yield from ((image, False) for image in images)
        require_min_berries(self._detection_count, self._origin)
        originals = self._build_samples()
        yield from ((_flip_sample(image, *flip), True) for flip in _FLIPS for image in originals.iter_images())

    def _build_samples(self) -> ParitySamples:
        has_labels = any(len(labels) for labels, _ in self._labeled_results)
        accuracy = compute_map50(*zip(*self._labeled_results, strict=True)) if has_labels else None
        references = References(origin=self._origin, map50=accuracy, pictures=self._references)
        return ParitySamples(references, dict(self._jpegs))

    def _add_sample(self, image: np.ndarray, labels: StoredDetections | None, mirrored: bool) -> None:
        threshold = self._source.spec.score_threshold
        jpeg = encode_jpeg(image, 75 if self._origin == "simulated" else 92)
        # Masks are slow, and one image is enough to verify the mask graph.
        detections, areas = predict_sample(self._source, jpeg, with_masks=not self._references)
        if not (count := np.count_nonzero(detections.scores >= threshold)):
            return
        file, is_stored = f"samples/{len(self._references):03}.jpg", detections.scores >= threshold / 2
        mask_areas = None if areas is None else areas[is_stored].tolist()
        self._jpegs[file] = jpeg
        stored = StoredDetections.from_detections(detections[is_stored])
        reference = Reference(file=file, found=stored, mask_areas=mask_areas, labels=labels, mirrored=mirrored)
        self._references.append(reference)
        if labels:
            self._labeled_results.append((labels.to_detections(), detections))
        self._detection_count += int(count)
        self._pixel_count += image.shape[0] * image.shape[1]


def _flip_sample(sample: LabeledImage, transpose: bool, vertical: bool, horizontal: bool) -> LabeledImage:
    image, labels = sample
    boxes = np.empty((0, 4), np.float32) if labels is None else labels.boxes.copy()
    if transpose:
        image, boxes = cv2.transpose(image), boxes[:, [1, 0, 3, 2]]
    if vertical:
        image, boxes[:, 1::2] = cv2.flip(image, 0), image.shape[0] - boxes[:, [3, 1]]
    if horizontal:
        image, boxes[:, 0::2] = cv2.flip(image, 1), image.shape[1] - boxes[:, [2, 0]]
    return image, None if labels is None else replace(labels, boxes=boxes)
