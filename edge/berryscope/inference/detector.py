"""Berry detection, the runtime's main entry point."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from berryscope.bundles.manifest import Precision
from berryscope.detections import Detections
from berryscope.inference.backends import CPU_BACKENDS, open_pipeline
from berryscope.inference.cpu.parallel import WORKER_COUNT, ParallelCpuPipeline
from berryscope.inference.model import Model
from berryscope.pictures import validate_image
from berryscope.recipe import Pipeline
from berryscope.system.cores import get_core_count

_MAX_PARALLEL_PIXELS = 9_000_000
"""Video up to 4K. Two larger images in flight would cost much memory and save little time."""


class Detector(Model):
    """Detects berries in images of any size, and classifies their maturity."""

    task = "detect"
    _parallel: ParallelCpuPipeline | None = None

    @classmethod
    def from_pipeline(cls, pipeline: Pipeline, model_label: str) -> Detector:
        """Create a detector around a network that is not in a bundle, such as a checkpoint."""
        detector = cls._create_without_bundle(pipeline.config, model_label)
        detector._set_pipeline(pipeline)
        return detector

    def _open_networks(self, backend: str | None, precision: Precision | None) -> None:
        self._set_pipeline(open_pipeline(self.bundle, self._config, backend, precision))

    def _set_pipeline(self, pipeline: Pipeline) -> None:
        self.pipeline, self.backend, self.precision = pipeline, pipeline.backend, pipeline.precision

    def detect(self, bgr: np.ndarray) -> Detections:
        with self._lock:
            return self._submit_image(bgr, overlapping=False)()

    def detect_all(self, pictures: Iterable[np.ndarray]) -> Iterator[Detections]:
        """Yield each image's detections in order. Two images are in flight, which is faster than a `detect` loop."""
        images, previous_result = iter(pictures), None
        while True:
            try:
                next_result = self.submit(next(images))
            except Exception as error:
                # Yield the result in flight, whichever exception ended the iteration.
                if previous_result:
                    yield previous_result()
                if isinstance(error, StopIteration):
                    return
                raise
            if previous_result:
                yield previous_result()
            previous_result = next_result

    def submit(self, bgr: np.ndarray) -> Callable[[], Detections]:
        """Start inference on `bgr`, and return a function that blocks for its detections. Two may be in flight."""
        return self._submit_image(bgr, overlapping=True)

    def _submit_image(self, bgr: np.ndarray, overlapping: bool) -> Callable[[], Detections]:
        validate_image(bgr)
        # Diameters are measured after inference, when the caller may already have reused its buffer.
        bgr = bgr.copy() if overlapping and self.profile.scale else np.ascontiguousarray(bgr)
        with self._lock:
            self._require_open()
            wait = (self._get_overlapping_pipeline(bgr) if overlapping else self.pipeline).submit(bgr)
        size, retained_image = bgr.shape[1::-1], bgr if self.profile.scale else None
        return lambda: self._finalize_result(wait(), size, retained_image)

    def _get_overlapping_pipeline(self, bgr: np.ndarray) -> Pipeline:
        """Return the pipeline for overlapped images: parallel workers on a CPU; a GPU pipeline overlaps by itself."""
        can_parallelize = self._bundle and self.backend in CPU_BACKENDS and get_core_count() >= WORKER_COUNT
        if not can_parallelize or bgr.shape[0] * bgr.shape[1] > _MAX_PARALLEL_PIXELS:
            return self.pipeline
        self._parallel = self._parallel or ParallelCpuPipeline(self.bundle, self.pipeline)
        return self._parallel

    def _finalize_result(self, candidates: Detections, size: tuple[int, ...], bgr: np.ndarray | None) -> Detections:
        detections, _ = self._filter_detections(candidates, *size)
        return detections if bgr is None else self._add_diameters(detections, bgr)

    def _close_networks(self) -> None:
        self.pipeline.close()
        if self._parallel:
            self._parallel.close()
