"""Edited, cropped and resized copies of a photo. Capture times and names select candidates; the pixels decide."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.importing.media.items import MediaItem, SkippedFile
from berryscope.pictures import read_picture, read_upright_size
from berryscope.pictures.jpeg import decode_frame
from berryscope.storage.log import FieldLog
from berryscope.storage.log.corrections import is_same_name

_MAX_CANDIDATES = 8
"""Comparisons per photo. It bounds the work if a broken clock tags all photos alike."""
_MATCH_SIZE = 640
_MIN_INLIERS = 15
_BORDER_TOLERANCE = 0.02


@dataclass(frozen=True)
class _Photo:
    name: str
    size: tuple[int, int]
    taken: datetime | None
    """The camera's clock, in whole seconds."""
    read_image: Callable[[], np.ndarray]

    @property
    def priority(self) -> tuple[bool, int, int]:
        """Lowest for an original: it has tags, the most pixels and the shortest name."""
        return not self.taken, -self.size[0] * self.size[1], len(self.name)


def merge_copies(items: Sequence[MediaItem], skipped: list[SkippedFile]) -> list[MediaItem]:
    """Move the copies among `items` to `skipped`. An original gets their digests, and so replaces their results."""
    photos, merged = dict(_iter_photos(items)), {item: item for item in items}
    originals_by_key: dict[object, list[MediaItem]] = defaultdict(list)
    for item, photo in sorted(photos.items(), key=lambda pair: pair[1].priority):
        keys = [photo.taken] if photo.taken else _list_name_parts(item.path.stem)
        candidates = (other for key in keys for other in originals_by_key[key][:_MAX_CANDIDATES])
        matches = (other for other in candidates if _is_compatible(item, other) and _is_copy(photo, photos[other]))
        if original := next(matches, None):
            skipped.append(SkippedFile(item.path, f"is an edited or resized copy of {original.path}", is_error=False))
            digests = [*merged[original].origin.digests, *merged.pop(item).origin.digests]
            merged[original] = _replace_digests(merged[original].with_defaults(item.metadata), digests)
        else:
            for key in (photo.taken, item.path.stem.casefold()):
                originals_by_key[key].append(item)
    return list(merged.values())


def link_logged_copies(items: Sequence[MediaItem], log: FieldLog) -> list[MediaItem]:
    """Give each new photo the digests of a logged still of the same shot. It replaces that if it is the original."""
    stills_by_time, logged_digests = defaultdict(list), log.reader.get_counted_files()
    planned_digests = {digest for item in items for digest in item.origin.digests}
    for still in log.reader.list_observations():
        if still.kind == "still" and still.digests and not still.replaced and planned_digests.isdisjoint(still.digests):
            stills_by_time[_to_camera_clock(still.time)].append(still)
    linked = {}
    for item, photo in _iter_photos([item for item in items if item.origin.digests[0] not in logged_digests]):
        for still in stills_by_time[photo.taken][:_MAX_CANDIDATES] if photo.taken else ():
            record, overlay = log.reader.get_record(still.id) or {}, log.reader.read_overlay(still.id)
            if not overlay or still.clusters:
                continue
            size = record.get("width", photo.size[0]), record.get("height", photo.size[1])
            decode = partial(decode_frame, np.frombuffer(overlay, np.uint8))
            original, copy = sorted(
                [_Photo(Path(still.source or "").name, size, photo.taken, decode), photo],
                key=lambda photo: photo.priority,
            )
            if _is_copy(copy, original):
                own_digests = item.origin.digests if original is photo else ()
                linked[item] = _replace_digests(item, [*own_digests, *still.digests])
                break
    return [linked.get(item, item) for item in items]


def _iter_photos(items: Sequence[MediaItem]) -> Iterator[tuple[MediaItem, _Photo]]:
    for item in (item for item in items if not item.is_video):
        with suppress(BerryscopeError):  # an unreadable file is reported when it is counted
            taken = item.tagged_time and _to_camera_clock(item.tagged_time)
            yield item, _Photo(item.path.name, read_upright_size(item.path), taken, partial(read_picture, item.path))


def _to_camera_clock(timestamp: datetime) -> datetime:
    return timestamp.replace(microsecond=0, tzinfo=None)


def _replace_digests(item: MediaItem, digests: Sequence[str]) -> MediaItem:
    return replace(item, origin=replace(item.origin, digests=digests))


def _list_name_parts(stem: str) -> list[str]:
    """Return the stems that an editor may have extended to `stem`, as IMG_1 to IMG_E1, IMG_1-small or web_IMG_1."""
    stem = re.sub(r"^img_e(?=\d)", "img_", stem.casefold())
    separators = list(re.finditer(r"[\W_]+", stem))
    return [stem, *(stem[: match.start()] for match in separators), *(stem[match.end() :] for match in separators)]


def _is_compatible(first: MediaItem, second: MediaItem) -> bool:
    """Whether the user has not assigned the two photos to different plots, clusters or days."""
    if (first.metadata.day or first.origin.dated_by == "name") and first.day != second.day:
        return False
    return all(is_same_name(text, second.metadata.names.get(name, text)) for name, text in first.metadata.names.items())


def _is_copy(copy: _Photo, original: _Photo) -> bool:
    # The photos of a burst or of a fixed camera show the same scene, but have one size and differ only by a number.
    if copy.size == original.size and copy.taken == original.taken:
        pattern, replacement = (r"\d", "0") if copy.taken else (r"[\W\d_]", "")
        is_numbered = re.sub(pattern, replacement, copy.name) == re.sub(pattern, replacement, original.name)
        if is_numbered and not (copy.taken and copy.name == original.name):
            return False
    with suppress(BerryscopeError, MemoryError, cv2.error):
        return _is_contained(_shrink_to_gray(copy.read_image()), _shrink_to_gray(original.read_image()))
    return False


def _shrink_to_gray(bgr: np.ndarray) -> np.ndarray:
    factor = _MATCH_SIZE / max(bgr.shape)
    return cv2.resize(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def _is_contained(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether an affine transform maps the gray image `inner` onto a part of `outer`."""
    sift = cv2.SIFT.create(2000)
    inner_points, inner_descriptors = sift.detectAndCompute(inner, None)
    outer_points, outer_descriptors = sift.detectAndCompute(outer, None)
    if min(len(inner_points), len(outer_points)) < _MIN_INLIERS:
        return False
    pairs = cv2.BFMatcher().knnMatch(inner_descriptors, outer_descriptors, k=2)
    matches = [best for best, second in pairs if best.distance < 0.7 * second.distance]  # Lowe's ratio test
    if len(matches) < _MIN_INLIERS:
        return False
    points = np.array([(inner_points[match.queryIdx].pt, outer_points[match.trainIdx].pt) for match in matches])
    transform, inlier_mask = cv2.estimateAffine2D(points[:, 0].copy(), points[:, 1].copy(), ransacReprojThreshold=1.5)
    if transform is None or inlier_mask.sum() < max(_MIN_INLIERS, len(matches) / 2):
        return False
    corners = np.array([(x, y, 1) for x in (0, inner.shape[1]) for y in (0, len(inner))]) @ transform.T
    return bool(np.abs(corners / outer.shape[::-1] - 0.5).max() <= 0.5 + _BORDER_TOLERANCE)
