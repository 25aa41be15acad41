"""Converts video times to the clock of the photos beside them. Cameras store either UTC or local time, unmarked."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta, timezone
from itertools import pairwise
from pathlib import Path

from berryscope.importing.media.items import MediaItem
from berryscope.importing.media.path_metadata import get_card_directory
from berryscope.pictures import read_tags

_UTC_OFFSETS = [timedelta(minutes=minutes) for minutes in range(-12 * 60, 14 * 60 + 1, 15)]
_MAX_DELAY = timedelta(hours=2)
"""A video that follows a photo by more than this says nothing about the offset."""
_MAX_NUMBER_STEP = 3
_TIMESTAMP, _COUNTER = re.compile(r"(20\d{6})\D?(\d{6})"), re.compile(r"(\d{1,4})\D*$")

_Times = dict[MediaItem, datetime]


def align_video_clocks(items: Sequence[MediaItem]) -> list[MediaItem]:
    """Return `items` with each video that has no time zone dated by the clock of the photos on its card."""
    cards: dict[Path, _Times] = defaultdict(dict)
    for item in items:
        if item.tagged_time:
            cards[get_card_directory(item.path)][item] = item.tagged_time
    aligned = {}
    for times in cards.values():
        photos = {item: time for item, time in times.items() if not item.is_video}
        videos_by_day: dict[date, _Times] = defaultdict(dict)  # the offset changes with daylight saving time
        for item, time in times.items():
            if photos and item.is_video and read_tags(item.path).is_zone_assumed:
                videos_by_day[time.astimezone(timezone.utc).date()][item] = time
        neighbors = list(_iter_neighbors(list(times)))
        for videos in videos_by_day.values():
            if (offset := _estimate_offset(videos, photos, neighbors)) is None:
                continue
            for item, time in videos.items():
                is_confirmed = offset and offset == time.utcoffset()
                captured = time if is_confirmed else _to_utc_clock(time) + offset  # naive: one day in every zone
                origin = replace(item.origin, captured=captured) if item.origin.dated_by == "tags" else item.origin
                aligned[item] = replace(item, origin=origin, tagged_time=captured)
    return [aligned.get(item, item) for item in items]


def _to_utc_clock(time: datetime) -> datetime:
    return time.astimezone(timezone.utc).replace(tzinfo=None)


def _iter_neighbors(items: Sequence[MediaItem]) -> Iterator[tuple[MediaItem, MediaItem]]:
    """Yield the (earlier, later) items that are consecutive by the times in their names, or by a shared counter."""
    stamps = {item: match[1] + match[2] for item in items if (match := _TIMESTAMP.search(item.path.stem))}
    yield from pairwise(sorted(stamps, key=stamps.__getitem__))
    matches = {item: _COUNTER.search(item.path.stem) for item in items if item not in stamps}
    numbers = {item: int(match[1]) for item, match in matches.items() if match}
    if len(set(numbers.values())) == len(numbers):  # otherwise photos and videos are numbered separately
        pairs = pairwise(sorted(numbers, key=numbers.__getitem__))
        yield from (pair for pair in pairs if numbers[pair[1]] - numbers[pair[0]] <= _MAX_NUMBER_STEP)


def _estimate_offset(
    videos: _Times, photos: _Times, neighbors: Sequence[tuple[MediaItem, MediaItem]]
) -> timedelta | None:
    """Return the offset of the photos' clock from the videos' stored one, or None if no video closely follows a photo.

    It keeps the order of `neighbors`. Among those that do, it is a likely one, and puts the videos soon after photos.
    """
    stored = {item: _to_utc_clock(time) for item, time in videos.items()}
    clocks = {item: time.replace(tzinfo=None) for item, time in photos.items()}
    photo_clocks = sorted(clocks.values())
    minimums = [clocks[first] - stored[second] for first, second in neighbors if first in clocks and second in stored]
    maximums = [clocks[second] - stored[first] for first, second in neighbors if first in stored and second in clocks]
    assumed = next(iter(videos.values())).utcoffset() or timedelta()
    likely = {assumed, timedelta(), *(time.utcoffset() for time in photos.values())}

    def compute_delay(clock: datetime) -> timedelta:
        index = bisect_right(photo_clocks, clock)
        return min(clock - photo_clocks[index - 1], _MAX_DELAY) if index else _MAX_DELAY

    def compute_cost(offset: timedelta) -> tuple[object, ...]:
        inversion_count = sum(offset < limit for limit in minimums) + sum(offset > limit for limit in maximums)
        delay = sum((compute_delay(clock + offset) for clock in stored.values()), timedelta())
        return inversion_count, offset not in likely, delay, abs(offset - assumed)

    best = min(_UTC_OFFSETS, key=compute_cost)
    return best if any(compute_delay(clock + best) < _MAX_DELAY for clock in stored.values()) else None
