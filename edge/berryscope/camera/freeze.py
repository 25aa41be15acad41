"""Detection of black and frozen frames from a camera that keeps delivering."""

from collections import deque

import cv2
import numpy as np

from berryscope.pictures.quality import subsample_image

_BLANK_LEVEL = 18  # video black is 0 or 16
_FROZEN_AFTER_S = 1.5
_KEYFRAME_NOISE = 2.5  # gray levels by which a new keyframe changes a static image
_MIN_SENSOR_NOISE = 0.3  # gray levels; smaller changes are an encoder's refinement of a static image
_HISTORY_FRAMES, _MIN_NOISE_FRAMES, _MIN_MOTION_FRAMES = 30, 10, 3


def is_blank(image: np.ndarray) -> bool:
    """Return whether `image` is black without sensor noise, which some recorders send for a lost camera."""
    sparse = image[:: len(image) // 48 + 1, :: image.shape[1] // 64 + 1]
    return bool(sparse.max() <= _BLANK_LEVEL and sparse.max() - sparse.min() <= 1)


class FreezeDetector:
    """Distinguishes a frozen stream from a motionless camera, whose frames repeat too if they have no noise.

    A freeze ends motion or sensor noise from one frame to the next. A motionless camera had neither, or decelerated.
    """

    def __init__(self) -> None:
        self._reference = self._previous = np.empty(0, np.uint8)
        self._since_s = 0.0
        self._repeat_fraction = 0.0  # moving average of the fraction of repeated frames
        self._changes: deque[float] = deque(maxlen=_HISTORY_FRAMES)  # in gray levels, of the frames before the repeats

    def is_frozen(self, image: np.ndarray, seconds: float) -> bool:
        """Add a frame. True once most frames have been exact repeats for 1.5 s, after an abrupt end of change."""
        pixels = subsample_image(image)
        previous, self._previous = self._previous, pixels
        if not previous.size:
            self._reference, self._since_s = pixels, seconds
            return False
        change = cv2.norm(pixels, self._reference, cv2.NORM_L1) / pixels.size
        if change > _KEYFRAME_NOISE:
            self._repeat_fraction = 0.0
        else:
            is_repeat = np.count_nonzero(pixels != previous) < 0.02 * pixels.size
            self._repeat_fraction += (is_repeat - self._repeat_fraction) / 5
        if self._repeat_fraction < 0.1:
            self._reference, self._since_s = pixels, seconds
            self._changes.append(change)
        if self._repeat_fraction <= 0.5 or seconds - self._since_s < _FROZEN_AFTER_S:
            return False
        if not self._has_stopped_abruptly():
            self._changes.clear()  # separate changes of a static scene must not add up to motion
        return bool(self._changes)

    def _has_stopped_abruptly(self) -> bool:
        """Return whether sustained noise or motion ended at half its median level or more."""
        changes = np.array(self._changes)
        noise, motion = changes[-_MIN_NOISE_FRAMES:], changes[changes > _KEYFRAME_NOISE]
        if len(noise) == _MIN_NOISE_FRAMES and noise.min() > _MIN_SENSOR_NOISE and noise[-1] >= np.median(noise) / 2:
            return True
        if len(motion) < _MIN_MOTION_FRAMES:
            return False
        level = np.median(motion)
        return bool(motion[motion > level / 5][-1] >= level / 2)  # an encoder's refinement may follow the last motion
