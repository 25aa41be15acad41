"""Loads one or several datasets as training and validation samples."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from berryscope.errors import BerryscopeError
from berryscope_training.datasets.class_names import ClassNameResolver
from berryscope_training.datasets.formats import read_annotations
from berryscope_training.datasets.load_warnings import LoadWarnings
from berryscope_training.datasets.sample import RawAnnotation, Sample
from berryscope_training.datasets.split import find_leaked_samples, infer_source_photo, split_by_source_photo

Paths = str | Path | Iterable[str | Path]


@dataclass(frozen=True)
class Dataset:
    train: list[Sample]
    val: list[Sample]
    notes: tuple[str, ...] = ()
    """Warnings about what was skipped or moved, to show to the user."""
    calibration_samples: tuple[Sample, ...] = ()
    """Training samples added to `val` for fitting the score threshold, when `val` is too small."""

    @property
    def licences(self) -> tuple[str, ...]:
        """The licenses of the models that drafted any of the labels."""
        return tuple(sorted({license_name for sample in (*self.train, *self.val) for license_name in sample.licenses}))


def load_dataset(
    paths: Paths, class_map: Mapping[str, str] | None = None, val_fraction: float = 0.15, seed: int = 0
) -> Dataset:
    """Keep the given splits, but move each leaked source photo to one; hold out `val_fraction` if there is none."""
    datasets, names, notes = _read_datasets(paths, class_map)
    train = _build_samples(_select_split(chain(*datasets), "train"), names, notes)
    val = _build_samples(chain(*map(_select_validation, datasets)), names, notes)
    if test_count := _count_unused_test_images(datasets):
        notes.append(f"{test_count} test images are kept aside, for `berryscope evaluate --split test`")
    image_count = len({sample.path for sample in train + val})
    if not train or not val:
        train, val = split_by_source_photo(train + val, val_fraction, seed)
        notes.append(f"the labels define no split, so {len(val)} images are held out by source for validation")
    elif leaked := find_leaked_samples(train, val):
        pooled = list({sample.path: sample for sample in train + val if sample.path in leaked}.values())
        train, val = ([sample for sample in subset if sample.path not in leaked] for subset in (train, val))
        source_count = len(set(leaked.values()))
        is_large_video = not val and len(pooled) > len(train) and len({sample.source_photo for sample in pooled}) > 1
        if source_count > 1 or not (train or val) or is_large_video:
            to_train, to_val = split_by_source_photo(pooled, val_fraction, seed)
        else:
            to_train, to_val = (pooled, []) if val else ([], pooled)
        train, val = train + to_train, val + to_val
        notes.append(f"{source_count} photos or videos had images in both train and val, and were moved")
    if (dropped_count := image_count - len(train) - len(val)) > 0:
        notes.append(f"{dropped_count} video frames next to the validation frames are left out")
    return Dataset(train, val, tuple(notes))


def load_samples(paths: Paths, class_map: Mapping[str, str] | None = None, split: str | None = None) -> list[Sample]:
    """Load `split`: `train`, `val`, `test` or `all`. By default each dataset's val, else test, else all."""
    datasets, names, notes = _read_datasets(paths, class_map)
    if split is None:
        if test_count := _count_unused_test_images(datasets):
            notes.append(f"evaluating on the val split; --split test takes the {test_count} test images instead")
        datasets = [_select_validation(annotations) or annotations for annotations in datasets]
        if any(annotations[0].split == "train" for annotations in datasets):
            notes.append("a data set has no val split, so its training images are evaluated")
    elif split != "all":
        datasets = [_select_split(annotations, split) for annotations in datasets]
    if not any(datasets):
        raise BerryscopeError(f"the labels have no {split} split; choose another, or all")
    samples = _build_samples(chain(*datasets), names, notes)
    for note in notes:
        logging.getLogger(__name__).warning("note: %s", note)
    return samples


def _read_datasets(
    paths: Paths, class_map: Mapping[str, str] | None
) -> tuple[list[list[RawAnnotation]], ClassNameResolver, list[str]]:
    """Return each dataset's annotations, the class name resolver and warnings. Raises on unknown class names."""
    names = ClassNameResolver(class_map)
    datasets, notes = [], []
    for path in [paths] if isinstance(paths, str | Path) else paths:
        annotations, warnings = read_annotations(Path(path))
        datasets.append(annotations)
        notes += warnings
    names.require_known({shape.name: item.label_file for item in chain(*datasets) for shape in item.shapes})
    return datasets, names, notes


def _select_validation(annotations: list[RawAnnotation]) -> list[RawAnnotation]:
    return _select_split(annotations, "val") or _select_split(annotations, "test")


def _select_split(annotations: Iterable[RawAnnotation], split: str) -> list[RawAnnotation]:
    return [annotation for annotation in annotations if (annotation.split or "train") == split]


def _count_unused_test_images(datasets: list[list[RawAnnotation]]) -> int:
    return sum(len(_select_split(annotations, "test")) for annotations in datasets if _select_split(annotations, "val"))


def _build_samples(annotations: Iterable[RawAnnotation], names: ClassNameResolver, messages: list[str]) -> list[Sample]:
    """Convert annotations to samples, appending warnings to `messages`. For a repeated image the last labels win."""
    warnings = LoadWarnings()
    unique: dict[Path, RawAnnotation] = {}
    for annotation in annotations:
        if (previous := unique.get(path := annotation.image_path)) and not previous.is_equivalent(annotation):
            warnings.add("{image has|images have} other labels in a later data set, which are used", path)
        unique[path] = annotation
    samples = [annotation.to_sample(names, infer_source_photo(path), warnings) for path, annotation in unique.items()]
    messages += warnings.format_lines()
    return samples
