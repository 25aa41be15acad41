"""The images that a pass saves in the log: overlays for reports, and unannotated frames for labeling."""

import time
from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np

from berryscope.camera import Frame
from berryscope.detections import Detections
from berryscope.inference.metrics import active_learning
from berryscope.overlay import OVERLAY_MAX_SIZE, draw_berries
from berryscope.pictures import encode_jpeg
from berryscope.pipeline.settings import PassSettings
from berryscope.storage.log import Recorder

_UNANNOTATED_JPEG_QUALITY = 92
_SCORING_INTERVAL_S = 0.25
_MIN_UNCERTAINTY = 0.05  # a frame without detections has none, but a novel scene is still informative
_MIN_NOVELTY = 0.05
_DESCRIPTOR_HISTORY, _SCORE_HISTORY = 200, 20


class _LabelingCandidate(NamedTuple):
    acquisition_score: float
    image: np.ndarray
    uncertainty: float
    descriptor: np.ndarray


class FrameSampler:
    """Per `sample_seconds`, saves the frame with most berries as an overlay, and the most informative for labeling."""

    def __init__(self, recorder: Recorder, settings: PassSettings) -> None:
        self._recorder, self._interval_s = recorder, settings.sample_seconds
        self._active_learning = _ActiveLearningSampler(recorder, settings.clean_frames_per_hour)
        self._max_count_frame: tuple[np.ndarray, Detections] | None = None
        self._interval_start_s: float | None = None

    def add_frame(self, frame: Frame, detections: Detections, tracked_berries: Detections, threshold: float) -> None:
        if not frame.flaws and len(tracked_berries) > (len(self._max_count_frame[1]) if self._max_count_frame else 0):
            self._max_count_frame = frame.picture, tracked_berries
        self._active_learning.add_frame(frame, detections, threshold)
        if self._interval_start_s is None:
            self._interval_start_s = frame.seconds
        elif frame.seconds - self._interval_start_s >= self._interval_s:
            self.save_candidates()

    def save_candidates(self) -> None:
        if self._max_count_frame:
            overlay = draw_berries(*self._max_count_frame, max_side=OVERLAY_MAX_SIZE)
            self._recorder.append_overlay(encode_jpeg(overlay, derived=True))
        self._active_learning.save_candidate()
        self.discard_candidates()

    def discard_candidates(self) -> None:
        self._max_count_frame = self._interval_start_s = self._active_learning.candidate = None


class _ActiveLearningSampler:
    """A frame's acquisition score is its uncertainty times its descriptor's distance to the frames already saved."""

    def __init__(self, recorder: Recorder, frames_per_hour: int) -> None:
        self.candidate: _LabelingCandidate | None = None
        self._recorder, self._frames_per_hour = recorder, frames_per_hour
        self._saved_descriptors: deque[np.ndarray] = deque(maxlen=_DESCRIPTOR_HISTORY)
        self._recent_scores: deque[float] = deque(maxlen=_SCORE_HISTORY)
        self._tokens, self._refilled_at = float(frames_per_hour), time.monotonic()
        self._scored_at_s = -np.inf

    def add_frame(self, frame: Frame, detections: Detections, threshold: float) -> None:
        is_due = frame.seconds - self._scored_at_s >= _SCORING_INTERVAL_S
        if not self._frames_per_hour or "blurred" in frame.flaws or not is_due:
            return
        self._scored_at_s, best_score = frame.seconds, self.candidate.acquisition_score if self.candidate else 0
        uncertainty = active_learning.compute_uncertainty(detections, threshold)
        if (weight := max(uncertainty, _MIN_UNCERTAINTY)) <= best_score:
            return
        descriptor, saved = active_learning.compute_color_descriptor(frame.picture), np.array(self._saved_descriptors)
        novelty = float(active_learning.compute_descriptor_distances(descriptor, saved).min()) if len(saved) else 1.0
        if novelty >= _MIN_NOVELTY and weight * novelty > best_score:
            self.candidate = _LabelingCandidate(weight * novelty, frame.picture, uncertainty, descriptor)

    def save_candidate(self) -> None:
        """Rate-limit by a token bucket. Once it is half empty, only scores from the recent median up are saved."""
        if not (candidate := self.candidate):
            return
        now, capacity, score = time.monotonic(), self._frames_per_hour, candidate.acquisition_score
        self._tokens, self._refilled_at = min(capacity, self._tokens + capacity * (now - self._refilled_at) / 3600), now
        self._recent_scores.append(score)
        if self._tokens >= 1 and (self._tokens > capacity / 2 or score >= median(self._recent_scores)):
            jpeg = encode_jpeg(candidate.image, _UNANNOTATED_JPEG_QUALITY)
            if self._recorder.append_unannotated_frame(jpeg, candidate.uncertainty):
                self._tokens -= 1
                self._saved_descriptors.append(candidate.descriptor)
