"""Loads labeled images from YOLO, COCO, Pascal VOC, LabelMe, CVAT and Label Studio files. Needs no torch."""

from berryscope_training.datasets.class_names import parse_class_map
from berryscope_training.datasets.directory import LICENSE_FILE
from berryscope_training.datasets.load import Dataset, load_dataset, load_samples
from berryscope_training.datasets.sample import Sample
from berryscope_training.datasets.split import split_by_source_photo

__all__ = [
    "LICENSE_FILE",
    "Dataset",
    "Sample",
    "load_dataset",
    "load_samples",
    "parse_class_map",
    "split_by_source_photo",
]
