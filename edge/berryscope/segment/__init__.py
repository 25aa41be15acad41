"""Instance segmentation of berries with an HPPEM bundle."""

from berryscope.segment.masks import Mask, Segmentation
from berryscope.segment.segmenter import Segmenter

__all__ = ["Mask", "Segmentation", "Segmenter"]
