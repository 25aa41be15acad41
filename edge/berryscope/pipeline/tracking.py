"""The state that is keyed by track id, and its substitute for frames that are not tracked."""

from dataclasses import dataclass, field

import numpy as np

from berryscope.camera import Frame
from berryscope.count import CountedBerries, PassCounter, TrackedFrame, locate_berries
from berryscope.detections import Detections
from berryscope.pipeline.clusters import ClusterTracker


@dataclass(frozen=True)
class Tracker:
    """A counter's map, with the cluster ids that are valid for its track ids."""

    counter: PassCounter
    clusters: ClusterTracker = field(default_factory=ClusterTracker)


def locate_untracked(frame: Frame, detections: Detections) -> TrackedFrame:
    """Return the result of a still or an unusable frame: ids from 1, positions from this image alone, none counted."""
    xyz_m, is_measured = None, np.zeros(len(detections), bool)
    if frame.intrinsics:
        height, width = frame.picture.shape[:2]
        xyz_m, is_measured = locate_berries(
            detections, frame.intrinsics, frame.depth, (width, height), frame.distortion
        )
    track_ids, is_background_row = np.arange(1, len(detections) + 1), np.zeros(len(detections), bool)
    counted = CountedBerries(track_ids[:0], detections.classes[:0], detections.scores[:0])
    return TrackedFrame(detections, track_ids, counted.counts, counted, xyz_m, is_measured, is_background_row, True)
