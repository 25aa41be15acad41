"""Compares the passes of a plot: which are too short or too long, which precede a harvest, and which agree."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from statistics import median

from berryscope.analysis.segments import show_different_berries
from berryscope.analysis.sides import group_passes_by_side
from berryscope.reasons import sort_reasons
from berryscope.storage.log.observation import Observation

MIN_BERRY_COUNT = 20
"""The smallest sample for a mature fraction, and the smallest significant difference between two counts."""
SHORTER_RATIO = 0.75
"""A pass is shorter than another below this ratio of their distances."""
DISTANCE_NOISE_M = 0.25
"""The variation in the distance that an almost stationary camera measures, as on a robot arm."""

_FRAGMENT_RATIO = 0.25
_RELATIVE_COUNT_NOISE = 0.18
_MATURE_FRACTION_NOISE = 0.1
"""Lighting alone can move this fraction of a pass's berries in or out of the mature class."""
_MAX_CONSENSUS_CANDIDATES = 5
_LENGTH_WINDOW_DAYS = 10  # distances are estimated from berry size, which grows through the season
_MIN_UNIFORM_PLOTS, _FIELD_VOTE = 4, 1.5
_HARVEST_EVIDENCE_REASONS = {"gap", "cut_short", "damaged_file", "unknown_side"}


def add_reason(observations: Iterable[Observation], ids: Collection[str], reason: str) -> list[Observation]:
    """Return `observations`, with `reason` added to those in `ids`."""
    return [
        replace(item, partial=sort_reasons([*item.partial, reason])) if item.id in ids else item
        for item in observations
    ]


def _is_shorter(candidate: Observation, reference: Observation) -> bool:
    """Compare two passes by distance or, where that is unknown, by berry count and duration."""

    def is_briefer(ratio: float) -> bool:
        return candidate.seconds is not None and candidate.seconds < ratio * (reference.seconds or 0)

    def has_fewer_berries(ratio: float) -> bool:
        return candidate.total < min(ratio * reference.total, reference.total - MIN_BERRY_COUNT)

    if "lost_tracking" in reference.partial:  # Its distance and count are estimates, which can be far too high.
        return is_briefer(_FRAGMENT_RATIO) and has_fewer_berries(_FRAGMENT_RATIO)
    if candidate.metres is not None and reference.metres is not None and "lost_tracking" not in candidate.partial:
        return candidate.metres < min(SHORTER_RATIO * reference.metres, reference.metres - DISTANCE_NOISE_M)
    is_less = has_fewer_berries(0.5) or (is_briefer(SHORTER_RATIO) and has_fewer_berries(SHORTER_RATIO))
    return is_less and not is_harvest_between(reference, candidate)


def flag_shorter_passes(observations: list[Observation]) -> list[Observation]:
    """Add the reason `shorter` to each pass that is shorter than another of its side."""
    shorter_ids = {
        repeat.id
        for repeats in group_passes_by_side(observations).values()
        for repeat in repeats
        if any(_is_shorter(repeat, other) for other in repeats if other is not repeat and "longer" not in other.partial)
    }
    return add_reason(observations, shorter_ids, "shorter") if shorter_ids else observations


def covers_less(candidate: Observation, reference: Observation) -> bool:
    """Whether `candidate` has clearly less distance and fewer berries. The two may be of different sides or days."""
    is_measured = candidate.metres is not None and reference.metres is not None
    max_count = min(SHORTER_RATIO * reference.total, reference.total - MIN_BERRY_COUNT)
    return is_measured and candidate.total < max_count and _is_shorter(candidate, reference)


def find_overruns(plots: Iterable[Iterable[Observation]]) -> Iterator[str]:
    """Yield the ids of passes that are longer than their plot, by a vote of its other passes and of the other plots."""
    measured_plots = [[item for item in plot if item.metres and not item.partial] for plot in plots]
    typical_by_day = _find_typical_passes(measured_plots)
    for passes in filter(None, measured_plots):
        min_distance_m = min(item.metres or 0 for item in passes)
        for candidate in passes:
            typical, distance_m = typical_by_day.get(candidate.day), candidate.metres or 0
            voters = [(typical, _FIELD_VOTE)] if typical else []
            if SHORTER_RATIO * distance_m <= min(min_distance_m, (typical and typical.metres) or math.inf):
                continue
            voters += [(item, 1) for item in passes if abs((item.day - candidate.day).days) <= _LENGTH_WINDOW_DAYS]
            votes = sum(
                weight * (covers_less(voter, candidate) - (not _is_shorter(voter, candidate)))
                for voter, weight in voters
                if (voter.metres or 0) > _FRAGMENT_RATIO * distance_m
            )
            if votes > 0:
                yield candidate.id


def _find_typical_passes(plots: Iterable[Iterable[Observation]]) -> dict[date, Observation]:
    """Return a pass of median distance and count for each day on which most plots had the same length."""
    by_day: dict[date, list[Observation]] = defaultdict(list)
    for passes in plots:
        for day, last in {item.day: item for item in passes}.items():
            by_day[day].append(last)
    typical_by_day = {}
    for day, passes in by_day.items():
        distance_m = median(item.metres or 0 for item in passes)
        similar = [item for item in passes if SHORTER_RATIO < (item.metres or 0) / distance_m < 1 / SHORTER_RATIO]
        if len(similar) >= max(_MIN_UNIFORM_PLOTS, 0.75 * len(passes)):
            similar.sort(key=lambda item: item.total)
            typical_by_day[day] = replace(similar[len(similar) // 2], metres=distance_m)
    return typical_by_day


def _is_significant_difference(first_count: float, second_count: float) -> bool:
    """The noise is a relative part for lighting and viewpoint, plus two Poisson standard deviations."""
    count = max(first_count, second_count)
    return abs(first_count - second_count) > math.hypot(_RELATIVE_COUNT_NOISE * count, 2 * math.sqrt(count))


def is_harvest_between(before: Observation, after: Observation) -> bool:
    """Whether the mature berries of one side fell by more than noise, while the others remained."""
    is_unordered = before.time == after.time and bool(before.digests)  # as are files that only have a date
    if is_unordered or before.time > after.time or not {*before.partial, *after.partial} <= _HARVEST_EVIDENCE_REASONS:
        return False
    unripe_before, unripe_after = (item.total - item.counts["mature"] + MIN_BERRY_COUNT for item in (before, after))
    expected, actual = before.counts["mature"] * min(unripe_after / unripe_before, 1), after.counts["mature"]
    is_fall = actual < max(expected / 2, expected - _MATURE_FRACTION_NOISE * before.total)
    return is_fall and unripe_after > unripe_before / 2 and _is_significant_difference(expected, actual)


def find_pre_harvest_ids(observations: Sequence[Observation]) -> set[str]:
    """Return the ids of those `observations`, of one plot and in time order, that precede its last harvest."""
    sides = group_passes_by_side(item for item in observations if "shorter" not in item.partial).values()
    harvests = [(passes, index) for passes in sides if (index := _find_harvest_index(passes))]
    if not harvests:
        return set()
    passes, index = harvests[0]
    before, after = passes[index - 1 : index + 1]
    start, end = observations.index(before), observations.index(after)
    threshold = ((before.ripe_share or 0) + (after.ripe_share or 0)) / 2
    ids = {item.id for item in observations[:start]}
    ids |= {item.id for item in observations[start:end] if (item.ripe_share or 0) > threshold}
    for passes, index in harvests:  # Each side may have been picked at its own time.
        ids = ids - {item.id for item in passes[index:]} | {item.id for item in passes[:index]}
    return ids


def _find_harvest_index(passes: Sequence[Observation]) -> int:
    """Return the index of the first pass after the last harvest, or 0. A fall that a later pass undoes is none."""
    for index in range(len(passes) - 1, 0, -1):
        before = passes[index - 1]
        is_fall = all(is_harvest_between(before, after) for after in passes[index:])
        if (
            is_fall
            and is_harvest_between(passes[0], passes[index])
            and not show_different_berries(before, passes[index])
        ):
            return index
    return 0


def _is_agreeing(first: Observation, second: Observation) -> bool:
    mature_margin = max(MIN_BERRY_COUNT, _MATURE_FRACTION_NOISE * max(first.total, second.total))
    mature_counts = first.counts["mature"], second.counts["mature"]
    for first_count, second_count, margin in (
        (first.total, second.total, MIN_BERRY_COUNT),
        (*mature_counts, mature_margin),
    ):
        if abs(first_count - second_count) > margin and _is_significant_difference(first_count, second_count):
            return False
    return first is second or not show_different_berries(first, second)


def select_repeats(passes: Sequence[Observation]) -> tuple[list[Observation], tuple[str, ...]]:
    """Return those `passes`, of one side and in time order, to average, and the reasons to doubt their mean."""
    if len(passes) == 1 or not (complete := [item for item in passes if not item.partial]):
        largest = max(passes, key=lambda item: ("longer" not in item.partial, item.total))
        return [largest], largest.partial
    passes = [item for item in passes if item.day == complete[-1].day]  # Berries ripen overnight.
    complete = [item for item in passes if not item.partial]
    selected = complete[-1:]
    for candidate in reversed(complete[-_MAX_CONSENSUS_CANDIDATES:]):
        agreeing = [item for item in complete if _is_agreeing(item, candidate)]
        if len(agreeing) > max(len(complete) / 2, len(selected)):
            selected = agreeing
        if len(selected) == len(complete):
            break
    others = [item for item in passes if item not in selected]
    if any(show_different_berries(item, selected[-1]) for item in others):
        return selected, ("different_berries",)
    return selected, ("repeats_disagree",) if any(item.partial in ((), ("longer",)) for item in others) else ()
