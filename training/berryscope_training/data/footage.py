"""Selects informative frames for labeling or adaptation from photos, videos and field logs."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from berryscope.camera import Frame, open_camera
from berryscope.errors import BerryscopeError
from berryscope.inference.metrics.active_learning import (
    compute_color_descriptor,
    compute_descriptor_distances,
    select_informative_frames,
)
from berryscope.pictures import encode_jpeg, format_skip_warnings, list_files, read_picture
from berryscope.storage.log.store import DATABASE_FILE
from berryscope.storage.sync.directory import is_prepared
from berryscope.system.files import compute_sha256

_CANDIDATES_PER_FRAME, _MIN_CANDIDATES = 4, 100
"""Longer footage is subsampled evenly, so run time depends on the requested count and not on the footage's length."""
_MIN_FRAME_INTERVAL_S = 0.1
_DUPLICATE_DISTANCE = 0.08
"""Sensor noise and compression cause a descriptor distance of about 0.03, and a two-pixel shift about 0.1."""
_UNUSABLE_FLAGS = {"covered", "frozen", "grey"}
_JPEG_QUALITY = 95
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class FrameCandidate:
    name: str
    """A file stem, always the same for the same frame."""
    origin: Path
    """The photo, the video, or the log's file."""
    jpeg: bytes | None = None
    """Set for a video frame. Other images stay on disk."""
    acquisition_score: float | None = None
    sequence_index: int = 0
    """Its position in the footage."""

    @property
    def image(self) -> np.ndarray:
        if self.jpeg is None:
            return read_picture(self.origin)
        return np.asarray(cv2.imdecode(np.frombuffer(self.jpeg, np.uint8), cv2.IMREAD_COLOR))


def is_field_log(path: Path) -> bool:
    return (path / DATABASE_FILE).is_file()


def select_frames(
    paths: Sequence[Path],
    count: int,
    score_image: Callable[[np.ndarray], float] | None = None,
    previous_frames: Mapping[str, Path] | None = None,
    on_error: Callable[[BerryscopeError], None] = lambda error: _logger.warning("warning: %s", error),
) -> list[FrameCandidate]:
    """Return up to `count` distinct frames, the most informative first.

    `score_image` rates a BGR image from 0 to 1; frames of a field log use their recorded uncertainty instead.
    `previous_frames` maps names selected by earlier runs to their files, from which the new frames also differ.
    """
    pool: list[tuple[FrameCandidate, np.ndarray]] = []
    previous_descriptors = [compute_color_descriptor(read_picture(file)) for file in (previous_frames or {}).values()]
    budget = max(_MIN_CANDIDATES, _CANDIDATES_PER_FRAME * count)
    for index, (candidate, image) in enumerate(_iter_candidates(paths, budget, set(previous_frames or ()), on_error)):
        recorded = candidate.acquisition_score
        score = 1.0 if score_image is None else score_image(image) if recorded is None else recorded
        candidate = replace(candidate, acquisition_score=score, sequence_index=index)
        pool.append((candidate, compute_color_descriptor(image)))
        if len(pool) > 2 * count + 100:  # video frames are held in memory
            pool = _select_distinct(pool, count + 50, previous_descriptors)
    return [candidate for candidate, _ in _select_distinct(pool, count, previous_descriptors)]


def _select_distinct(
    pool: list[tuple[FrameCandidate, np.ndarray]], count: int, previous_descriptors: list[np.ndarray]
) -> list[tuple[FrameCandidate, np.ndarray]]:
    """Return up to `count` (candidate, descriptor) pairs of `pool`, best first, without near-duplicates."""
    selected, descriptors = [], list(previous_descriptors)
    scores = [candidate.acquisition_score or 0 for candidate, _ in pool]
    for index in select_informative_frames([descriptor for _, descriptor in pool], count, scores, previous_descriptors):
        if compute_descriptor_distances(pool[index][1], descriptors).min(initial=1) > _DUPLICATE_DISTANCE:
            selected.append(pool[index])
            descriptors.append(pool[index][1])
    return selected


def _iter_candidates(
    paths: Sequence[Path], budget: int, excluded_names: set[str], on_error: Callable[[BerryscopeError], None]
) -> Iterator[tuple[FrameCandidate, np.ndarray]]:
    """Yield about `budget` (candidate, image) pairs. Stills get at most half if there are videos."""
    stills, videos = _list_stills_and_videos(paths, on_error)
    stills = [candidate for candidate in stills if candidate.name not in excluded_names]
    stills = _subsample_stills(stills, budget // 2 if videos else budget)
    for candidate in stills:
        try:
            yield candidate, candidate.image
        except BerryscopeError as error:
            on_error(error)
    sizes = [max(video.stat().st_size, 1) for video in videos]
    for video, size in zip(videos, sizes, strict=True):
        try:
            frames = _sample_video_frames(video, (budget - len(stills)) * size / sum(sizes))
            yield from ((candidate, image) for candidate, image in frames if candidate.name not in excluded_names)
        except BerryscopeError as error:
            on_error(error)


def _list_stills_and_videos(
    paths: Sequence[Path], on_error: Callable[[BerryscopeError], None]
) -> tuple[list[FrameCandidate], list[Path]]:
    for path in paths:
        if not path.exists():
            raise BerryscopeError(f"{path}: does not exist; expected photos, videos, directories or a field log")
        if is_prepared(path) and not is_field_log(path):
            raise BerryscopeError(f"{path}: contains sync batches; run `berryscope collect` on it, and pass the log")
    entries = list_files(path for path in paths if not is_field_log(path))
    for entry in entries:
        if entry.kind == "refused":
            on_error(BerryscopeError(f"{entry.path}: {entry.reason}"))
    for note in format_skip_warnings(entry for entry in entries if entry.kind == "other"):
        _logger.warning("note: %s", note)
    photos = []
    for path in (entry.path for entry in entries if entry.kind == "picture"):
        digest = compute_sha256(f"{path.name} {path.stat().st_size}".encode())
        photos.append(FrameCandidate(_format_frame_name(path.stem, digest), path))
    logged = chain.from_iterable(_list_unannotated_frames(path) for path in paths if is_field_log(path))
    return [*photos, *logged], [entry.path for entry in entries if entry.kind == "video"]


def _list_unannotated_frames(log: Path) -> list[FrameCandidate]:
    """List a log's unannotated frames and original stills. A model would learn the boxes drawn on overlays."""
    from berryscope.storage.log.saved_images import read_saved_images

    saved = {record.sha256: record for role in ("original", "clean") for record in read_saved_images(log, role)}
    if not saved:
        _logger.warning("note: %s contains no clean frames", log)
    frames = []
    for record in sorted(saved.values(), key=lambda record: (record.device, record.time)):
        name = _format_frame_name(f"{record.device}-{record.time:%Y%m%d}", record.sha256)
        frames.append(FrameCandidate(name, record.path, acquisition_score=record.uncertainty))
    return frames


def _subsample_stills(stills: list[FrameCandidate], count: int) -> list[FrameCandidate]:
    """Return the still with the highest acquisition score from each of `count` equal segments."""
    if len(stills) <= count:
        return stills
    segments = ([stills[index] for index in indices] for indices in np.array_split(np.arange(len(stills)), count))
    return [max(segment, key=lambda candidate: candidate.acquisition_score or 0) for segment in segments]


def _sample_video_frames(video: Path, count: float) -> Iterator[tuple[FrameCandidate, np.ndarray]]:
    """Yield about `count` evenly spaced usable frames of `video`."""
    with open_camera(video) as camera:
        # A stream of unknown length is sampled once per second.
        interval = camera.frame_count / max(count, 1) if camera.frame_count else camera.fps
        step = math.ceil(max(interval, _MIN_FRAME_INTERVAL_S * camera.fps))
        skip = step // 2
        while frame := camera.read(skip=skip):
            skip = step - 1
            if isinstance(frame, Frame) and not _UNUSABLE_FLAGS.intersection(frame.flaws):
                jpeg = encode_jpeg(frame.picture, _JPEG_QUALITY)
                name = _format_frame_name(f"{video.stem}-frame{frame.number}", compute_sha256(jpeg))
                yield FrameCandidate(name, video, jpeg), frame.picture


def _format_frame_name(label: str, digest: str) -> str:
    """Return a safe file stem. `digest` distinguishes files of the same name from two cards."""
    return re.sub(r"[^\w-]+", "-", label)[-80:] + f"-h{digest[:7]}"
