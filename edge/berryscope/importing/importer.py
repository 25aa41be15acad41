"""Counts each media item once. The log is the only state, so an interrupted import resumes when it is run again."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import numpy as np

from berryscope.errors import OUT_OF_MEMORY_MESSAGE, BerryscopeError, is_out_of_memory
from berryscope.importing.history import ImportHistory
from berryscope.importing.media import MediaItem
from berryscope.inference.detector import Detector
from berryscope.pictures import read_picture
from berryscope.pictures.quality import assess_quality, require_usable
from berryscope.pipeline import FrameResult, PassSummary, stream
from berryscope.profile import Profile
from berryscope.reasons import REASONS, sort_reasons
from berryscope.storage.log import FieldLog
from berryscope.storage.log.pass_records import get_still_reasons
from berryscope.storage.log.stills import encode_overlay, write_still

_FLUSH_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class ImportResult:
    item: MediaItem
    state: Literal["counted", "already counted", "corrected", "not counted"]
    id: str | None = None
    """The record id of its pass or still."""
    counts: dict[str, int] | None = None
    incomplete_reasons: tuple[str, ...] = ()
    error: str | None = None
    """Why all or part of the item is not counted, and the remedy."""


class Importer:
    def __init__(
        self,
        log: FieldLog,
        history: ImportHistory,
        recount: bool = False,
        on_progress: Callable[[MediaItem, float], None] = lambda item, fraction: None,
    ) -> None:
        """With `recount`, files that this model has counted are counted again. `on_progress` gets a fraction."""
        self._log, self._history, self._recount, self._on_progress = log, history, recount, on_progress

    def import_items(self, items: Sequence[MediaItem], detector: Detector) -> Iterator[ImportResult]:
        """Yield one result per item, after its records have been flushed to disk."""
        photos, videos = list[MediaItem](), list[MediaItem]()
        for item in items:
            was_corrected = self._history.apply_corrections(item)
            if not self._is_imported(item, detector):
                (videos if item.is_video else photos).append(self._history.fill_metadata(item))
            elif previous := self._history.find_observation(item.origin):
                state: Literal["corrected", "already counted"] = "corrected" if was_corrected else "already counted"
                item = self._history.fill_metadata(item)
                result = ImportResult(item, state, previous.id, previous.counts, previous.partial)
                yield self._flush_result(result) if was_corrected else result
            else:  # its record was evicted after sync
                yield ImportResult(item, "already counted")
        yield from map(self._flush_result, self._count_photos(photos, detector))
        yield from (self._flush_result(self._count_video(video, detector)) for video in videos)

    def _is_imported(self, item: MediaItem, detector: Detector) -> bool:
        previous = self._history.find_observation(item.origin)
        has_traits = previous is not None and bool(previous.clusters)  # a box count must not replace cluster traits
        return not self._recount and (has_traits or self._history.is_counted(item.origin, detector.provenance["model"]))

    def _flush_result(self, result: ImportResult) -> ImportResult:
        if not self._log.flush(_FLUSH_TIMEOUT_S):
            cause = next(iter(self._log.health.problems), f"{self._log.directory}: write timed out; check the disk")
            raise BerryscopeError(f"{cause}. Then run the import again to resume from {result.item.path}")
        return result

    def _count_photos(self, items: Sequence[MediaItem], detector: Detector) -> Iterator[ImportResult]:
        """Count `items`. If memory runs out, count the rest one at a time, so that only the cause fails."""
        remaining = dict.fromkeys(items)
        try:
            for result in self._count_overlapped(items, detector):
                del remaining[result.item]
                yield result
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        for item in remaining:
            if len(items) == 1:
                yield ImportResult(item, "not counted", error=OUT_OF_MEMORY_MESSAGE)
            else:
                yield from self._count_photos([item], detector)

    def _count_overlapped(self, items: Sequence[MediaItem], detector: Detector) -> Iterator[ImportResult]:
        """Run the detector on `items`, reading the next images during inference."""
        pending: deque[tuple[MediaItem, np.ndarray, Sequence[str]]] = deque()
        rejected: deque[ImportResult] = deque()

        def read_images() -> Iterator[np.ndarray]:
            for item in items:
                try:
                    image = read_picture(item.path)
                    quality_flags = require_usable(assess_quality(image))
                except BerryscopeError as error:
                    rejected.append(_build_error_result(item, error))
                else:
                    pending.append((item, image, quality_flags))
                    yield image

        with closing(self._log.create_recorder(resumable=False)) as recorder:
            recorder.provenance = detector.provenance
            for detections in detector.detect_all(read_images()):
                item, image, quality_flags = pending.popleft()
                still_id = write_still(
                    recorder,
                    detections.to_json() | {"width": image.shape[1], "height": image.shape[0]},
                    quality_flags,
                    encode_overlay(image, detections),
                    cultivar=item.metadata.cultivar,
                    plot=item.metadata.plot,
                    side=item.metadata.side,
                    source=str(item.path),
                    origin=item.origin,
                )
                reasons = get_still_reasons(detections.to_json() | {"flaws": quality_flags})
                yield ImportResult(item, "counted", still_id, detections.counts, reasons)
                while rejected:
                    yield rejected.popleft()
        yield from rejected

    def _count_video(self, item: MediaItem, detector: Detector) -> ImportResult:
        metadata, summary, message = item.metadata, None, None
        try:
            with stream(
                list(item.files),
                plot=metadata.plot,
                side=metadata.side,
                cultivar=metadata.cultivar,
                log=self._log,
                detector=detector,
                origin=item.origin,
                every_frame=False,
            ) as pipeline:
                for event in pipeline:
                    if isinstance(event, PassSummary):
                        summary = event
                    elif isinstance(event, FrameResult) and pipeline.camera.frame_count:
                        self._on_progress(item, min(1.0, event.frame.number / pipeline.camera.frame_count))
        except BerryscopeError as error:
            message = _build_error_result(item, error).error
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            message = OUT_OF_MEMORY_MESSAGE
        if summary and summary.frames and not summary.void:
            return ImportResult(item, "counted", summary.id, summary.counts, summary.partial, message)
        codes = sort_reasons(summary.partial if summary else ())
        return ImportResult(item, "not counted", incomplete_reasons=codes, error=message or _explain_void_pass(codes))


def group_by_calibration(items: Sequence[MediaItem], camera: str | None) -> list[tuple[Profile, list[MediaItem]]]:
    """Group `items` by camera calibration. One card may hold the files of several cameras."""
    groups: dict[str, tuple[Profile, list[MediaItem]]] = {}
    for item in items:
        profile = Profile.for_files([item.path], camera)
        groups.setdefault(profile.model_dump_json(), (profile, []))[1].append(item)
    return list(groups.values())


def _build_error_result(item: MediaItem, error: BerryscopeError) -> ImportResult:
    return ImportResult(item, "not counted", error=str(error).removeprefix(str(item.path)).lstrip(": "))


def _explain_void_pass(codes: Sequence[str]) -> str:
    if not codes:
        return "is too short to be a pass; record the plot from end to end"
    return f"{REASONS[codes[0]].description}; {REASONS[codes[0]].remedy}"
