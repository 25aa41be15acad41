"""Groups one plot's passes into survey rounds: days belong together where one lacks a side that the other has."""

from collections.abc import Callable, Iterable

from berryscope.analysis.repeats import MIN_BERRY_COUNT, find_pre_harvest_ids, flag_shorter_passes, is_harvest_between
from berryscope.analysis.sides import group_passes_by_side
from berryscope.storage.log.observation import Observation

MAX_ROUND_DAYS = 4
"""From a round's first day to its last: long enough for a long weekend, shorter than a week."""
_MAX_REPEAT_DAYS = 2
_MAX_SIDE_RIPENESS_RATIO, _MAX_SIDE_RIPENESS_DIFFERENCE = 4, 0.4

_Passes = list[Observation]


def group_into_rounds(days: list[_Passes]) -> list[_Passes]:
    """`days` has each day's passes, in time order. Complementary days are paired before repeated sides are attached."""
    return _merge_rounds(_merge_rounds(days, _is_complement), _is_repeat)


def _merge_rounds(rounds: Iterable[_Passes], belongs: Callable[[_Passes, _Passes], bool]) -> list[_Passes]:
    merged: list[_Passes] = []
    for later in rounds:
        if merged and (later[-1].day - merged[-1][0].day).days <= MAX_ROUND_DAYS:
            earlier = merged[-1]
            flagged = flag_shorter_passes(earlier + later)
            if belongs(flagged[: len(earlier)], flagged[len(earlier) :]) and not _is_harvested(earlier, later):
                merged[-1] = flagged
                continue
        merged.append(later)
    return merged


def _is_complement(earlier: _Passes, later: _Passes) -> bool:
    return _supplies_side(earlier, later) and _supplies_side(later, earlier)


def _is_repeat(earlier: _Passes, later: _Passes) -> bool:
    is_redone = all(item.partial for item in earlier) and _supplies_side(later, earlier)
    return (later[0].day - earlier[-1].day).days <= _MAX_REPEAT_DAYS and (is_redone or _supplies_side(earlier, later))


def _supplies_side(source: _Passes, target: _Passes) -> bool:
    """Whether `source` has a side that `target` lacks, or has only as partial passes."""
    sides = group_passes_by_side(target)
    return any(
        all(item.partial for item in sides[name]) and not all(item.partial for item in passes)
        if name in sides
        else name is not None and None not in sides
        for name, passes in group_passes_by_side(source).items()
    )


def _is_harvested(earlier: _Passes, later: _Passes) -> bool:
    """Compare the same side if both have one. Different sides differ in ripeness, so they need a far larger fall."""
    picked_ids = find_pre_harvest_ids(earlier)
    before, after = (
        group_passes_by_side(item for item in part if item.id not in picked_ids) for part in (earlier, later)
    )
    if common := before.keys() & after.keys():
        return any(is_harvest_between(before[name][-1], after[name][-1]) for name in common)
    first, second = earlier[-1].ripe_share or 0, later[0].ripe_share or 0
    is_fall = first > max(_MAX_SIDE_RIPENESS_RATIO * second, second + _MAX_SIDE_RIPENESS_DIFFERENCE)
    return is_fall and min(earlier[-1].total, later[0].total) >= MIN_BERRY_COUNT
