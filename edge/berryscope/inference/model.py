"""Base class of `Detector` and `Segmenter`: bundle loading, provenance and post-NMS filtering."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from threading import RLock
from typing import ClassVar, Literal

import numpy as np
from typing_extensions import Self

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import ModelSpec, Precision, Task
from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.decode.nested import is_image_spanning, resolve_nested_boxes
from berryscope.inference.decode.sizes import apply_size_logit_offsets, are_too_small
from berryscope.inference.diameters import measure_diameters
from berryscope.profile import Profile
from berryscope.recipe import NEUTRAL_GAINS, InferenceConfig


class Model(ABC):
    """A loaded model. Calls from several threads are serialized.

    Defaults: the installed or shipped bundle, its score threshold, the fastest backend, and the saved calibration.
    """

    task: ClassVar[Task]
    backend: str
    precision: Precision

    def __init__(
        self,
        model: str | Path | Bundle | None = None,
        backend: str | None = None,
        precision: Precision | None = None,
        min_score: float | None = None,
        profile: Profile | Literal["saved"] | None = "saved",
    ) -> None:
        bundle = Bundle.open_for_task(model, self.task)
        bundle.verify_hashes()
        profile = Profile.load() if profile == "saved" else profile or Profile()
        score_threshold = bundle.manifest.score_threshold if min_score is None else min_score
        config = InferenceConfig(bundle.manifest, score_threshold, profile.gains or NEUTRAL_GAINS)
        self._init_state(config, bundle.label, profile, bundle)
        self._open_networks(backend, precision)

    @classmethod
    def _create_without_bundle(cls, config: InferenceConfig, label: str) -> Self:
        model = cls.__new__(cls)
        model._init_state(config, label, Profile(), None)
        return model

    def _init_state(self, config: InferenceConfig, label: str, profile: Profile, bundle: Bundle | None) -> None:
        self._config, self._label, self.profile, self._bundle = config, label, profile, bundle
        self._lock, self._closed = RLock(), False

    @abstractmethod
    def _open_networks(self, backend: str | None, precision: Precision | None) -> None:
        """Load the bundle's networks, and set `self.backend` and `self.precision`."""

    @abstractmethod
    def _close_networks(self) -> None: ...

    @abstractmethod
    def detect(self, bgr: np.ndarray) -> Detections:
        """Return the detections in a uint8 (H, W, 3) BGR image, in descending score order."""

    @property
    def spec(self) -> ModelSpec:
        return self._config.spec

    @property
    def min_score(self) -> float:
        return self._config.score_threshold

    @property
    def bundle(self) -> Bundle:
        if self._bundle is None:
            raise BerryscopeError(f"{self._label}: is not a model bundle; create one with `berryscope export`")
        return self._bundle

    @property
    def provenance(self) -> dict[str, str | None]:
        """The model label, backend, precision and calibration id that each record stores."""
        return {
            "model": self._label,
            "backend": self.backend,
            "precision": self.precision,
            "calibration": self.profile.id,
        }

    def disable_size_logit_offsets(self) -> None:
        """Return the network's unadjusted scores from now on, including some below `min_score`."""
        self._config = replace(self._config, spec=self.spec.model_copy(update={"size_shifts": ()}))

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._close_networks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise BerryscopeError(f"this {type(self).__name__.lower()} is closed; create a new one")

    def _filter_detections(self, candidates: Detections, width: int, height: int) -> tuple[Detections, np.ndarray]:
        """Drop image-spanning, nested and low-score boxes after NMS. Also returns the kept indices in `candidates`."""
        indices = np.flatnonzero(~is_image_spanning(candidates.boxes, width, height))
        if self._config.get_tiles(width, height)[-1].factor > 1:
            indices = indices[resolve_nested_boxes(candidates.boxes[indices], candidates.scores[indices])]
        detections = candidates[indices]
        if self.spec.size_shifts:
            detections = apply_size_logit_offsets(detections, self.spec)
            keep = detections.scores >= self.min_score
            detections, indices = detections[keep], indices[keep]
        return replace(detections, too_small=are_too_small(detections)), indices

    def _add_diameters(self, detections: Detections, bgr: np.ndarray) -> Detections:
        """Set `diameters_mm`, if the profile has a scale for this image size."""
        if (mm_per_pixel := self.profile.get_mm_per_pixel(bgr.shape[1], bgr.shape[0])) is None:
            return detections
        return replace(detections, diameters_mm=measure_diameters(bgr, detections) * np.float32(mm_per_pixel))
