"""Score compensation for berry size, and the `too_small` flag.

Small berries score lower, so a distant or low-resolution camera would undercount. The logit offset depends on the
image's typical berry size, not on each box's: among large berries, a small box is more often background.
"""

import math
from dataclasses import replace

import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import Detections

MIN_COUNTABLE_PIXELS = 16
_MIN_DETECTIONS = 3
# The weight of two boxes near the threshold, so that one small false positive cannot determine the typical size.
_SIZE_PRIOR_WEIGHT = 0.8


def apply_size_logit_offsets(detections: Detections, spec: ModelSpec) -> Detections:
    """Apply `spec.size_shifts` to `detections`, which must include all boxes down to `InferenceConfig.min_logit`.

    Only boxes above the threshold before the offset determine the typical size; without any there is no offset.
    """
    sizes, offsets = np.transpose(spec.size_shifts)
    weights = detections.scores * (detections.scores >= spec.score_threshold)
    log_sizes = np.dot(weights, np.log(detections.box_sizes)) + _SIZE_PRIOR_WEIGHT * math.log(sizes[-1])
    mean_log_size = log_sizes / (weights.sum() + _SIZE_PRIOR_WEIGHT)
    scaled = detections.scores * np.float32(math.exp(np.interp(mean_log_size, np.log(sizes), offsets)))
    return replace(detections, scores=scaled / (scaled + (1 - detections.scores)))


def are_too_small(detections: Detections) -> bool:
    """Return whether most of three or more boxes are under `MIN_COUNTABLE_PIXELS`, which implies missed berries."""
    small_count = np.count_nonzero(detections.box_sizes < MIN_COUNTABLE_PIXELS)
    return bool(len(detections) >= _MIN_DETECTIONS and 2 * small_count > len(detections))
