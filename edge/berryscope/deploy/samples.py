"""The parity check's sample images, with the FP32 source's detections. The field names are stored keys."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from pydantic import BaseModel, ValidationError

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Maturity
from berryscope.detections import MATURITIES, Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.model import Model
from berryscope.segment import Segmenter

REFERENCE_FILE = "samples/reference.json"
MIN_BERRIES = 200

Origin = Literal["simulated", "own"]
LabeledImage = tuple[np.ndarray, Detections | None]


class StoredDetections(BaseModel):
    boxes: list[tuple[float, float, float, float]]
    maturity: list[Maturity]
    scores: list[float]

    @classmethod
    def from_detections(cls, detections: Detections) -> StoredDetections:
        boxes, scores = detections.boxes.astype(float).round(1), detections.scores.astype(float).round(4)
        return cls.model_validate({"boxes": boxes.tolist(), "maturity": detections.maturity, "scores": scores.tolist()})

    def to_detections(self) -> Detections:
        classes = np.array([MATURITIES.index(name) for name in self.maturity], np.intp)
        return Detections(np.array(self.boxes, np.float32).reshape(-1, 4), np.array(self.scores, np.float32), classes)


class Reference(BaseModel):
    file: str
    found: StoredDetections
    """The source's detections, down to half its score threshold."""
    mask_areas: list[int] | None = None
    labels: StoredDetections | None = None
    mirrored: bool = False
    """Whether the image is a horizontally flipped copy of another sample."""


class References(BaseModel):
    origin: Origin
    map50: float | None
    pictures: list[Reference]


@dataclass(frozen=True)
class ParitySamples:
    references: References
    jpegs: dict[str, bytes]

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> ParitySamples:
        if REFERENCE_FILE not in bundle.manifest.files:
            raise BerryscopeError(
                f"{bundle.directory}: contains no samples for the parity check; create it with `berryscope export`"
            )
        try:
            references = References.model_validate_json(bundle.read(REFERENCE_FILE))
        except ValidationError as error:
            raise BerryscopeError(f"{bundle.directory / REFERENCE_FILE}: is not readable; export it again") from error
        return cls(references, {reference.file: bundle.read(reference.file) for reference in references.pictures})

    @property
    def description(self) -> str:
        kind = "simulated frames" if self.references.origin == "simulated" else "field images"
        mirrored_count = sum(reference.mirrored for reference in self.references.pictures)
        suffix = f" and {mirrored_count} mirrored copies" if mirrored_count else ""
        return f"{len(self.jpegs) - mirrored_count} {kind}{suffix}"

    def iter_images(self) -> Iterator[LabeledImage]:
        """Yield each decoded image with its labels, skipping mirrored copies."""
        for reference in self.references.pictures:
            if not reference.mirrored:
                labels = reference.labels.to_detections() if reference.labels else None
                yield decode_jpeg(self.jpegs[reference.file]), labels

    def to_files(self) -> dict[str, bytes]:
        return {**self.jpegs, REFERENCE_FILE: self.references.model_dump_json(exclude_defaults=True).encode()}


def predict_sample(model: Model, jpeg: bytes, with_masks: bool) -> tuple[Detections, np.ndarray | None]:
    """Return the detections in `jpeg`, and their mask areas in pixels if `with_masks` and `model` is a segmenter."""
    image = decode_jpeg(jpeg)
    if not (with_masks and isinstance(model, Segmenter)):
        return model.detect(image), None
    result = model.segment(image)
    return result.berries, np.array([np.count_nonzero(mask.pixels) for mask in result.masks], int)


def decode_jpeg(jpeg: bytes) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR))


def require_min_berries(berry_count: int, origin: Origin) -> None:
    if berry_count < MIN_BERRIES:
        source = "simulated frames" if origin == "simulated" else "samples"
        raise BerryscopeError(
            f"the model finds {berry_count} berries in the {source}, "
            f"and the parity check needs {MIN_BERRIES}; export with more in --samples or --labels"
        )
