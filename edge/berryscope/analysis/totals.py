"""Plot totals: the source of every total in the report, the exports and the handheld page.

For one plot in one survey round (see `rounds`):

- The `segments` of one sweep are summed, and so are the sides.
- Sweeps of one side are `repeats`. The complete ones that agree are averaged, and none from before a harvest.
- Stills are samples: their mature fraction is pooled, their counts are per still, and they are never added to a pass.

`storage.log` has already applied the corrections.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, tzinfo
from functools import cached_property
from statistics import fmean
from typing import Any

from berryscope.analysis import repeats
from berryscope.analysis.repeats import DISTANCE_NOISE_M, MIN_BERRY_COUNT
from berryscope.analysis.rounds import group_into_rounds
from berryscope.analysis.segments import join_segments
from berryscope.analysis.sides import find_unknown_sides, group_passes_by_side
from berryscope.detections import compute_mature_fraction
from berryscope.reasons import sort_reasons
from berryscope.storage.log.observation import Observation
from berryscope.storage.log.observation_index import ObservationIndex
from berryscope.storage.log.queries import SELECT_ALL, Selection
from berryscope.storage.log.records import Position, add_counts
from berryscope.storage.log.store import Store
from berryscope.tables.names import natural_sort_key, normalize_name

_UNUSABLE_STILL_REASONS = {"covered", "dark", "frozen", "grey"}


@dataclass(frozen=True)
class SideTotal:
    passes: list[Observation]
    """The passes that are averaged: the complete ones that agree, or else one."""
    incomplete_reasons: tuple[str, ...]

    @cached_property
    def counts(self) -> dict[str, Any]:
        return _average_counts(self.passes)

    @property
    def mature_fraction(self) -> float | None:
        return compute_mature_fraction(self.counts)

    @property
    def distance_m(self) -> float | None:
        distances = [repeat.metres for repeat in self.passes if repeat.metres is not None]
        return fmean(distances) if distances else None


@dataclass(frozen=True)
class PlotTotal:
    """The passes and stills of one plot in one survey round, and their totals."""

    plot: str | None
    day: date
    """The last day of the round. Stills always belong to their own day."""
    observations: list[Observation]
    """All that are neither void nor replaced, a superset of `used_observations`."""
    cultivar: str | None = None

    @cached_property
    def pre_harvest(self) -> PlotTotal | None:
        """The total before a harvest within this round. All other attributes describe the plot after it."""
        ids = repeats.find_pre_harvest_ids(self.observations)
        earlier = [observation for observation in self.observations if observation.id in ids]
        return PlotTotal(self.plot, earlier[-1].day, earlier, self.cultivar) if earlier else None

    @cached_property
    def _post_harvest_observations(self) -> list[Observation]:
        ids = {observation.id for observation in self.pre_harvest.observations} if self.pre_harvest else set()
        return [observation for observation in self.observations if observation.id not in ids]

    @cached_property
    def sides(self) -> dict[str | None, SideTotal]:
        passes_by_side = group_passes_by_side(self._post_harvest_observations)
        sides = {name: SideTotal(*repeats.select_repeats(passes)) for name, passes in passes_by_side.items()}
        # A pass without a side may repeat either side, so it is never added to them. It is used only if it is better.
        if sideless := sides.pop(None, None):
            is_better = not sideless.incomplete_reasons and all(side.incomplete_reasons for side in sides.values())
            if is_better or not sides:
                return {None: sideless}
        complete = {name: side.passes[-1] for name, side in sides.items() if not side.incomplete_reasons}
        for name, last in complete.items():
            if any(repeats.covers_less(last, other) for other in complete.values() if other is not last):
                sides[name] = replace(sides[name], incomplete_reasons=("uneven_sides",))
        return sides

    @cached_property
    def used_passes(self) -> list[Observation]:
        return [repeat for side in self.sides.values() for repeat in side.passes]

    @cached_property
    def used_stills(self) -> list[Observation]:
        """The stills that are pooled. Unusable ones are included only if there are no others."""
        stills = [observation for observation in self._post_harvest_observations if observation.kind == "still"]
        return [still for still in stills if _UNUSABLE_STILL_REASONS.isdisjoint(still.partial)] or stills

    @cached_property
    def used_observations(self) -> list[Observation]:
        """`used_passes` and `used_stills`, in time order."""
        ids = {observation.id for observation in (*self.used_passes, *self.used_stills)}
        return [observation for observation in self.observations if observation.id in ids]

    @property
    def pass_count(self) -> int:
        return len(self.used_passes)

    @property
    def still_count(self) -> int:
        return len(self.used_stills)

    @property
    def is_complete(self) -> bool:
        """Whether no side has a reason for doubt."""
        return not any(side.incomplete_reasons for side in self.sides.values())

    @cached_property
    def incomplete_reasons(self) -> tuple[str, ...]:
        pass_reasons = (code for side in self.sides.values() for code in side.incomplete_reasons)
        return sort_reasons([*pass_reasons, *(code for still in self.used_stills for code in still.partial)])

    @cached_property
    def counts(self) -> dict[str, float] | None:
        """Visible berries by maturity, summed over the sides. None without a pass."""
        return add_counts(side.counts for side in self.sides.values()) if self.sides else None

    @cached_property
    def distance_m(self) -> float | None:
        """The row length, which is that of the longest side. None unless every side has a distance."""
        distances = [side.distance_m or 0 for side in self.sides.values()]
        return max(distances) if distances and all(distances) else None

    @property
    def berries_per_meter(self) -> float | None:
        """Berries per meter of row, summed over the sides. None if the camera was almost stationary."""
        sides = [(sum(side.counts.values()), side.distance_m or 0) for side in self.sides.values()]
        if not sides or any(distance_m <= DISTANCE_NOISE_M for _, distance_m in sides):
            return None
        return sum(berry_count / distance_m for berry_count, distance_m in sides)

    @cached_property
    def pooled_still_counts(self) -> dict[str, int] | None:
        return add_counts(still.counts for still in self.used_stills) if self.used_stills else None

    @property
    def mean_still_counts(self) -> dict[str, float] | None:
        return _average_counts(self.used_stills) if self.used_stills else None

    @cached_property
    def is_graded_by_passes(self) -> bool:
        """False if there is no pass, or if the passes are incomplete or tiny and the stills have more berries."""
        in_passes, in_stills = (sum((counts or {}).values()) for counts in (self.counts, self.pooled_still_counts))
        return bool(self.sides) and (in_passes >= in_stills or (self.is_complete and in_passes >= MIN_BERRY_COUNT))

    @property
    def graded_counts(self) -> dict[str, Any]:
        """The counts from which `mature_fraction` is computed."""
        return (self.counts if self.is_graded_by_passes else self.pooled_still_counts) or add_counts([])

    @property
    def graded_observations(self) -> list[Observation]:
        return self.used_passes if self.is_graded_by_passes else self.used_stills

    @property
    def mature_fraction(self) -> float | None:
        return compute_mature_fraction(self.graded_counts)

    @property
    def devices(self) -> list[str]:
        return sorted({observation.device for observation in self.used_observations})

    @property
    def models(self) -> list[str]:
        return sorted({observation.model for observation in self.used_observations if observation.model})

    @property
    def position(self) -> Position | None:
        return next((observation.position for observation in self.used_observations if observation.position), None)

    @property
    def time_trusted(self) -> bool:
        return all(observation.time_trusted for observation in self.used_observations)

    @property
    def dated_by(self) -> str:
        """The date source: `modified` if any date is a file's modification time, which copying may have changed."""
        sources = [observation.dated_by for observation in self.used_observations]
        return "modified" if "modified" in sources else sources[0]


def _average_counts(observations: Sequence[Observation]) -> dict[str, float]:
    sums = add_counts(observation.counts for observation in observations)
    return {maturity: count / len(observations) for maturity, count in sums.items()}


def is_failed_count(observation: Observation) -> bool:
    """Whether `observation` is incomplete and has no berries. That is a missing value, not a count of zero."""
    return bool(observation.partial) and not observation.total


def compute_plot_totals(
    observations: Iterable[Observation],
    listed_plots: Mapping[str, str | None] | None = None,
    selection: Selection = SELECT_ALL,
) -> list[PlotTotal]:
    """Group `observations` into one total per plot and survey round, sorted by day and plot.

    `listed_plots` maps a plot list's ids to cultivars, and overrides the log's spelling and cultivars. `selection` is
    applied last, so a pass is flagged as shorter even if the longer one is not selected.
    """
    groups: dict[str, list[Observation]] = defaultdict(list)
    names = {normalize_name(plot): plot for plot in listed_plots or {}}
    cultivars: dict[str, str] = {}
    for observation in sorted(observations, key=_get_capture_order):
        if observation.is_current and not is_failed_count(observation):
            groups[key := normalize_name(observation.plot or "")].append(observation)
            if observation.plot:
                names.setdefault(key, observation.plot)
                if observation.cultivar:
                    cultivars[key] = observation.cultivar
    cultivars |= {normalize_name(plot): cultivar for plot, cultivar in (listed_plots or {}).items() if cultivar}
    groups = {key: _join_plot_segments(group, only_adjoining=not key) for key, group in groups.items()}
    totals = list(_total_unnamed(filter_observations(groups.pop("", []), selection)))
    unknown_ids, overrun_ids = find_unknown_sides(groups.values()), set(repeats.find_overruns(groups.values()))
    for key, group in sorted(groups.items()):
        flagged = repeats.add_reason(repeats.add_reason(group, unknown_ids, "unknown_side"), overrun_ids, "longer")
        rounds = _split_into_rounds(flagged, selection)
        totals += (PlotTotal(names[key], day, members, cultivars.get(key)) for day, members in rounds.items())
    return sorted(totals, key=lambda total: total.day)


def _get_capture_order(item: Observation) -> tuple[object, ...]:
    """Files of one time are ordered by name and content, so that the order of imports does not matter."""
    return item.time, natural_sort_key(item.source or "") if item.digests and item.kind == "pass" else [], item.digests


def _join_plot_segments(observations: list[Observation], only_adjoining: bool) -> list[Observation]:
    sides = group_passes_by_side(observations).values()
    sweeps = {sweep.id: sweep for passes in sides for sweep in join_segments(passes, only_adjoining)}
    return [sweeps.get(item.id, item) for item in observations if item.kind == "still" or item.id in sweeps]


def _total_unnamed(observations: Iterable[Observation]) -> Iterator[PlotTotal]:
    """Without a plot, two passes may cover different bushes, and so may two cultivars."""
    groups: dict[tuple[date, str], list[Observation]] = defaultdict(list)
    for item in observations:
        groups[item.day, item.id if item.kind == "pass" else normalize_name(item.cultivar or "")].append(item)
    return (PlotTotal(None, day, group, group[0].cultivar) for (day, _), group in sorted(groups.items()))


def _split_into_rounds(observations: Iterable[Observation], selection: Selection) -> dict[date, list[Observation]]:
    """Return one plot's selected `observations` by the day of their total."""
    passes: dict[date, list[Observation]] = defaultdict(list)
    rounds: dict[date, list[Observation]] = defaultdict(list)
    for item in observations:
        (passes if item.kind == "pass" else rounds)[item.day].append(item)
    days = [filter_observations(repeats.flag_shorter_passes(passes[day]), selection) for day in sorted(passes)]
    for members in group_into_rounds(list(filter(None, days))):
        day = members[-1].day
        if day != members[0].day:
            day = max(item.day for item in PlotTotal(None, day, members).used_passes)
        rounds[day] = sorted(members + rounds[day], key=lambda item: item.time)
    return {day: selected for day, members in rounds.items() if (selected := filter_observations(members, selection))}


def index_by_segment(totals: Iterable[PlotTotal]) -> dict[str, tuple[Observation, PlotTotal]]:
    """Map each logged id to its flagged observation, which may be a sweep of several segments, and that one's total."""
    return {key: (item, total) for total in totals for item in total.observations for key in item.segment_ids}


def assign_usage_states(observations: Sequence[Observation]) -> list[tuple[Observation, str]]:
    """Pair each observation, flagged as in its total, with `used`, `unused`, `void` or `replaced`."""
    totals = compute_plot_totals(observations)
    index = index_by_segment(totals)
    used_ids = {key for total in totals for item in total.used_observations for key in item.segment_ids}
    return [
        (replace(item, partial=index.get(item.id, [item])[0].partial), "used" if item.id in used_ids else "unused")
        if item.is_current
        else (item, "replaced" if item.replaced else "void")
        for item in observations
    ]


def filter_observations(observations: Iterable[Observation], selection: Selection) -> list[Observation]:
    return [item for item in observations if selection.matches(item.device, item.plot, item.time)]


def read_observations(store: Store, selection: Selection = SELECT_ALL, zone: tzinfo | None = None) -> list[Observation]:
    """Return the selected passes and stills in time order, including void and replaced ones."""
    return filter_observations(ObservationIndex(zone).refresh(store).list_observations(), selection)


def read_plot_totals(
    store: Store,
    selection: Selection = SELECT_ALL,
    zone: tzinfo | None = None,
    listed_plots: Mapping[str, str | None] | None = None,
) -> list[PlotTotal]:
    """Return the totals of `store`, with days in the time zone `zone` (default: local time)."""
    return compute_plot_totals(read_observations(store, zone=zone), listed_plots, selection)
