"""Grouping of chapters: the files of a few gigabytes into which a camera splits one long recording."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from berryscope.camera.bag_splits import join_bag_splits, list_bag_splits
from berryscope.pictures import VIDEO_SUFFIXES, read_tags
from berryscope.pictures.bags import is_bag_file

# GoPro numbers the chapter before the recording: GX010042 and GX020042, or on old models GOPR0042 and GP010042.
_GOPRO = re.compile(r"(G[HXLSP])(\d\d)(\d{4})|GOPR(\d{4})", re.IGNORECASE)
# DJI's pocket and action cameras number the chapter last: DJI_0042_001, DJI_0042_002.
_CHAPTER_LAST = re.compile(r"(DJI_\d{4})_(\d{3})", re.IGNORECASE)
# Others use the next file number: MVI_0042, C0042, P1000042, DJI_0042, DJI_20260614100000_0042_D.
_NUMBERED = re.compile(r"([A-Z][A-Z\d_]{0,3}?|[a-z]{3}_)(?:\d{14}_)?(\d{4})(_[A-Z])?")
_MISSING_MESSAGE = "the chapter before it is missing; copy all of the recording's files"
_TIME_TOLERANCE_S = 1.0  # tags have a resolution of one second
_MAX_RECORDING_S = 12 * 3600


class _ChapterIndex(NamedTuple):
    series: tuple[object, ...]
    """Equal for all files that could be chapters of one recording."""
    number: int
    is_gopro: bool


def join_chapters(videos: Iterable[Path]) -> list[list[Path]]:
    """Group `videos` into recordings, in input order, each with its chapters in order."""
    order = {video: index for index, video in enumerate(videos)}
    indices = {video: index for video in order if (index := _parse_chapter_index(video))}
    recordings = [[video] for video in order if video not in indices and not is_bag_file(video)]
    recordings += join_bag_splits(filter(is_bag_file, order))
    latest: dict[tuple[object, ...], list[Path]] = {}
    for video in sorted(indices, key=lambda video: indices[video].number):
        recording = latest.get(indices[video].series)
        if recording and _is_next_chapter(recording[-1], indices[recording[-1]], video, indices[video]):
            recording.append(video)
        else:
            latest[indices[video].series] = [video]
            recordings.append(latest[indices[video].series])
    return sorted(recordings, key=lambda recording: order[recording[0]])


def chapters_of(video: Path | str) -> list[Path]:
    """Return all chapters of the recording of `video` from its directory, in order; usually just [video]."""
    video = Path(video)
    if is_bag_file(video) and video.is_file():
        return list_bag_splits(video)
    if not (index := _parse_chapter_index(video)) or not video.is_file():
        return [video]
    siblings = {path: sibling for path in video.parent.iterdir() if (sibling := _parse_chapter_index(path))}
    series = sorted((sibling.number, path) for path, sibling in siblings.items() if sibling.series == index.series)
    if (index.number, video) not in series:
        return [video]
    paths = [path for _, path in series]

    def has_next_chapter(i: int) -> bool:
        return _is_next_chapter(paths[i], siblings[paths[i]], paths[i + 1], siblings[paths[i + 1]])

    # Search outwards from `video`: a card may contain hundreds of videos, and reading tags is slow.
    first = last = paths.index(video)
    while first > 0 and has_next_chapter(first - 1):
        first -= 1
    while last + 1 < len(paths) and has_next_chapter(last):
        last += 1
    return paths[first : last + 1]


def find_missing_chapter(chapters: Sequence[Path]) -> str | None:
    """Return an error message if GoPro numbering shows a missing chapter. A missing last one is undetectable."""
    indices = [_parse_chapter_index(chapter) for chapter in chapters]
    if indices[0] and indices[0].is_gopro and indices[0].number > 1 and chapters_of(chapters[0])[0] == chapters[0]:
        return f"{chapters[0]}: {_MISSING_MESSAGE}"
    for chapter, before, index in zip(chapters[1:], indices, indices[1:], strict=False):
        if before and index and index.is_gopro and index.series == before.series and index.number > before.number + 1:
            return f"{chapter}: {_MISSING_MESSAGE}"
    return None


def _parse_chapter_index(video: Path) -> _ChapterIndex | None:
    if video.suffix.lower() not in VIDEO_SUFFIXES:
        return None
    prefix = (video.parent, video.suffix.lower())
    if match := _GOPRO.fullmatch(video.stem):
        letters = (match[1] or "GP").upper()
        number = int(match[2] or 0) + (letters == "GP")  # GP01 is the second chapter, after GOPR
        return _ChapterIndex((*prefix, letters, match[3] or match[4]), number, is_gopro=True)
    if match := _CHAPTER_LAST.fullmatch(video.stem):
        return _ChapterIndex((*prefix, match[1].upper()), int(match[2]), is_gopro=False)
    if match := _NUMBERED.fullmatch(video.stem):
        return _ChapterIndex((*prefix, match[1], match[3]), int(match[2]), is_gopro=False)
    return None


def _is_next_chapter(earlier: Path, earlier_index: _ChapterIndex, later: Path, index: _ChapterIndex) -> bool:
    """Return whether `later` is the next chapter after `earlier`, by name, capture time and duration."""
    if not index.is_gopro and index.number != earlier_index.number + 1:
        return False
    before, after = read_tags(earlier), read_tags(later)
    if not (before.taken and after.taken and before.duration_s):
        return index.is_gopro
    interval_s = (after.taken - before.taken).total_seconds()
    if index.is_gopro:  # the names suffice, unless the files of two cards were mixed
        return abs(interval_s) < _MAX_RECORDING_S
    return interval_s > 0 and abs(interval_s - before.duration_s) <= _TIME_TOLERANCE_S and before.camera == after.camera
