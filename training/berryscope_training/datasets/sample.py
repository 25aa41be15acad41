"""One image's labels: as parsed from a file (`RawAnnotation`), and validated (`Sample`)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from berryscope.detections import MATURITIES, Detections
from berryscope.errors import BerryscopeError
from berryscope.pictures import read_upright_size
from berryscope_training.datasets.class_names import ClassNameResolver, canonicalize_class_name
from berryscope_training.datasets.load_warnings import LoadWarnings
from berryscope_training.datasets.shapes import Shape

_CENTER_TOLERANCE_PIXELS = 2


@dataclass(frozen=True, eq=False)
class Sample:
    path: Path
    width: int
    height: int
    boxes: np.ndarray
    """(N, 4) float32 xyxy in pixels of the upright image, clipped to it."""
    classes: np.ndarray
    """(N,) int64 indices into `MATURITIES`."""
    polygons: list[list[np.ndarray]] | None = None
    """Per berry, its (K, 2) float32 polygons in pixels; empty if it has only a box. None if no berry has any."""
    source_photo: str = ""
    """Equal for all tiles and copies of one photo."""
    licenses: tuple[str, ...] = ()
    """Licenses of the models that drafted the labels. Weights trained on the sample inherit them."""

    @property
    def box_sizes(self) -> np.ndarray:
        """The longer side of each box in pixels, shape (N,)."""
        return (self.boxes[:, 2:] - self.boxes[:, :2]).max(1)

    def get_output_indices(self, classes: Sequence[str]) -> np.ndarray:
        """Return each berry's index in a model's `classes`. A two-class model treats semi-mature as immature."""
        return np.array([classes.index(name if name in classes else "immature") for name in MATURITIES])[self.classes]

    def remap_classes(self, classes: Sequence[str]) -> Sample:
        """Return a copy with the maturities that a model with these `classes` should predict."""
        if "immature" not in classes:
            return self
        maturities = np.array([MATURITIES.index(name) for name in classes])
        return replace(self, classes=maturities[self.get_output_indices(classes)])

    def to_detections(self) -> Detections:
        return Detections(self.boxes, np.ones(len(self.boxes)), self.classes)


@dataclass(frozen=True)
class RawAnnotation:
    """What every format's reader returns for one image."""

    image_path: Path
    label_file: Path
    shapes: Sequence[Shape]
    split: str | None = None
    stated_size: tuple[int, int] = (0, 0)
    """(width, height) according to the label file; zero if it states none."""
    is_normalized: bool = False
    licenses: tuple[str, ...] = ()
    image_id: str | None = None
    """In a COCO file."""
    class_names: Mapping[Any, str] | None = None
    """By COCO category id or YOLO class index."""

    def to_sample(self, names: ClassNameResolver, source_photo: str, warnings: LoadWarnings) -> Sample:
        width, height = self._read_validated_size()
        shapes, classes = self._select_shapes(names)
        size = np.array([width, height], np.float32)
        scale = size if self.is_normalized else np.ones(2, np.float32)
        corners = np.array([shape.box for shape in shapes], np.float32).reshape(-1, 2, 2) * scale
        corners.sort(axis=1)  # rectangles keep the direction of the drag
        if not (np.isfinite(corners).all() and (corners[:, 0] <= size).all() and (corners[:, 1] >= 0).all()):
            raise BerryscopeError(
                f"{self.label_file}: has a box outside {self.image_path.name} ({width} x {height}); correct it"
            )
        corners = corners.clip(0, size)
        kept = np.flatnonzero((corners[:, 1] > corners[:, 0]).all(1))
        empty_count = len(shapes) - len(kept)
        warnings.add("{shape has|shapes have} no area, and {is|are} left out", self.label_file, empty_count)
        polygons = [[part.astype(np.float32) * scale for part in shapes[row].parts] for row in kept.tolist()]
        boxes, class_indices = corners[kept].reshape(-1, 4), np.array(classes, np.int64)[kept]
        stored = polygons if any(polygons) or not polygons else None
        return Sample(self.image_path, width, height, boxes, class_indices, stored, source_photo, self.licenses)

    def is_equivalent(self, other: RawAnnotation) -> bool:
        """Whether both have the same classes and box centers, up to the rounding of a format conversion."""
        if len(self.shapes) != len(other.shapes):
            return False
        centers, other_centers = self._compute_centers(), other._compute_centers()
        other_names = np.array([canonicalize_class_name(shape.name) for shape in other.shapes])
        is_near = (np.abs(other_centers - center).max(1) <= _CENTER_TOLERANCE_PIXELS for center in centers)
        is_same_class = (other_names == canonicalize_class_name(shape.name) for shape in self.shapes)
        return all((near & same).any() for near, same in zip(is_near, is_same_class, strict=True))

    def _compute_centers(self) -> np.ndarray:
        centers = np.array([shape.box for shape in self.shapes], float).reshape(-1, 2, 2).mean(1)
        return centers * read_upright_size(self.image_path) if self.is_normalized else centers

    def _read_validated_size(self) -> tuple[int, int]:
        size = read_upright_size(self.image_path)
        if all(self.stated_size) and self.stated_size != size:
            raise BerryscopeError(
                "{}: was labelled at {} x {}, but {} is {} x {} when upright; ".format(
                    self.label_file, *self.stated_size, self.image_path.name, *size
                )
                + "label it again in a tool that honours EXIF orientation, or restore the image that was labelled"
            )
        return size

    def _select_shapes(self, names: ClassNameResolver) -> tuple[list[Shape], list[int]]:
        """Return the shapes whose class is not ignored, and their indices in `MATURITIES`."""
        shapes, classes = [], []
        for shape in self.shapes:
            if (maturity := names.get_class_index(shape.name)) is None:
                continue
            if shape.unsupported_type:
                raise BerryscopeError(
                    f"{self.label_file}: {shape.name!r} in {self.image_path.name} has the unsupported shape "
                    f"{shape.unsupported_type!r}; delete it, or draw it as a rectangle, circle, polygon or mask"
                )
            shapes.append(shape)
            classes.append(maturity)
        return shapes, classes


def parse_licenses(fields: Mapping[str, Any] | None) -> tuple[str, ...]:
    """Return the license that `label draft` wrote under the key `licence`, if any."""
    text = fields.get("licence") if isinstance(fields, Mapping) else None
    return (text.strip(),) if isinstance(text, str) and text.strip() else ()


@contextmanager
def translate_parse_errors(path: Path | str, format_name: str) -> Iterator[None]:
    """Convert a parser's exception to a one-line `BerryscopeError` that names `path` and `format_name`."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError, SyntaxError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise BerryscopeError(f"{path}: is not valid {format_name} ({cause}); correct it or export it again") from error
