"""Decides from capture times and berry signatures whether passes are segments of one sweep, and sums them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from berryscope.detections import MATURITIES
from berryscope.reasons import sort_reasons
from berryscope.storage.log.observation import Observation

if TYPE_CHECKING:
    from berryscope.count.signature import Overlap

_MAX_PAUSE_S = 1.5
"""Between adjoining recordings. Tags have a resolution of one second."""
_MAX_COPY_INTERVAL_S = 10
"""Copying alone leaves modification times this far apart."""
_MAX_COMPARED_SEGMENTS = 6
_MIN_DISTINCTIVE_BERRIES, _MAX_WHOLE_SIGNATURE_BERRIES = 20, 256
_STATIONARY_VIEWS, _MAX_RETRACED_VIEWS, _RETRACE_NOISE_VIEWS = 0.25, 1.0, 0.1


class _Link(NamedTuple):
    earlier: Observation
    overlap: Overlap


@dataclass
class _Sweep:
    segments: list[Observation] = field(default_factory=list)
    duplicates: dict[tuple[str, int], int] = field(default_factory=dict)
    """The maturity of each berry that another segment accounts for, by (pass id, index in its signature)."""
    shared_m: float = 0.0

    def add_segment(self, segment: Observation, links: Sequence[_Link]) -> None:
        for earlier, overlap in links:
            for owner, berries in zip((earlier, segment), overlap.duplicates, strict=True):
                self.duplicates |= {(owner.id, index): maturity for index, maturity in berries}
        self.shared_m += (segment.metres or 0) * max((link.overlap.shared_fraction for link in links), default=0)
        self.segments.append(segment)

    def to_observation(self) -> Observation:
        segments, duplicates = self.segments, Counter(self.duplicates.values())
        if len(segments) == 1:
            return segments[0]
        distances = [segment.metres for segment in segments if segment.metres is not None]
        return replace(
            segments[0],
            segment_ids=tuple(segment_id for segment in segments for segment_id in segment.segment_ids),
            counts={
                name: sum(segment.counts[name] for segment in segments) - duplicates[index]
                for index, name in enumerate(MATURITIES)
            },
            metres=sum(distances) - self.shared_m if len(distances) == len(segments) else None,
            seconds=sum(segment.seconds or 0 for segment in segments),
            partial=sort_reasons(code for segment in segments for code in segment.partial),
            finished=all(segment.finished for segment in segments),
            end_position=segments[-1].end_position,
            signature=None,
        )


def join_segments(passes: Sequence[Observation], only_adjoining: bool = False) -> list[Observation]:
    """Return `passes`, which are of one side and in time order, with the segments of each sweep summed.

    With `only_adjoining`, shared berries alone do not make two passes segments.
    """
    sweeps: list[_Sweep] = []
    for candidate in passes:
        links = _link_segment(sweeps[-1], candidate, only_adjoining) if sweeps else None
        if links is None:
            sweeps.append(_Sweep())
        sweeps[-1].add_segment(candidate, links or ())
    return [sweep.to_observation() for sweep in sweeps]


def _link_segment(sweep: _Sweep, candidate: Observation, only_adjoining: bool) -> list[_Link] | None:
    """Return the overlaps of `candidate` with the segments of `sweep`, or None if it does not continue the sweep."""
    last = sweep.segments[-1]
    is_adjoining = _is_adjoining(last, candidate)
    if last.camera != candidate.camera or not (is_adjoining or (last.day == candidate.day and not only_adjoining)):
        return None
    links = []
    for earlier in reversed(sweep.segments[-_MAX_COMPARED_SEGMENTS:]):
        if overlap := _find_overlap(earlier.signature, candidate.signature, is_adjoining and earlier is last):
            shortest, longest = sorted(overlap.path_views)
            is_retraced = overlap.retraced_views > min(_MAX_RETRACED_VIEWS, shortest / 2) + _RETRACE_NOISE_VIEWS
            is_false_start = shortest < _STATIONARY_VIEWS and (earlier.partial or candidate.partial)
            if is_retraced or is_false_start or (longest < _STATIONARY_VIEWS and not is_adjoining):
                return None
            links.append(_Link(earlier, overlap))
    return links if links or is_adjoining else None


def _is_adjoining(earlier: Observation, later: Observation) -> bool:
    """Whether `later` began as `earlier` ended. Some cameras, and modification times, give a recording's end."""
    interval_s, date_sources = (later.time - earlier.time).total_seconds(), {earlier.dated_by, later.dated_by}
    if earlier.duration_s is None or later.duration_s is None or interval_s <= 0:
        return False
    durations_s = [earlier.duration_s] if "clock" in date_sources else [earlier.duration_s, later.duration_s]
    min_duration_s = _MAX_COPY_INTERVAL_S if "modified" in date_sources else 0
    return any(abs(interval_s - seconds) <= _MAX_PAUSE_S for seconds in durations_s if seconds >= min_duration_s)


@lru_cache(maxsize=4096)
def _find_overlap(first: str | None, second: str | None, is_adjoining: bool) -> Overlap | None:
    if not (first and second):
        return None
    from berryscope.count.signature import find_overlap  # imported late: it loads OpenCV

    return find_overlap(first, second, is_adjoining)


@lru_cache(maxsize=4096)
def _is_distinctive(signature: str | None) -> bool:
    """Whether `signature` would be recognized: one of few or featureless berries does not even match itself."""
    overlap = _find_overlap(signature, signature, False)
    return bool(overlap and len(overlap.duplicates[1]) >= _MIN_DISTINCTIVE_BERRIES)


def show_different_berries(first: Observation, second: Observation) -> bool:
    """Whether two passes cover different stretches of row. False where their signatures cannot tell."""
    if not {*first.partial, *second.partial} <= {"shorter"}:
        return False
    if overlap := _find_overlap(first.signature, second.signature, False):
        return overlap.retraced_views < min(overlap.path_views) / 2 - _RETRACE_NOISE_VIEWS
    # A long pass's signature holds only its ends, so a shorter pass may lie between them.
    is_inside = (first.partial or second.partial) and max(first.total, second.total) > _MAX_WHOLE_SIGNATURE_BERRIES
    return not is_inside and _is_distinctive(first.signature) and _is_distinctive(second.signature)
