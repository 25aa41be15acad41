"""Each plot's ripening history, and its harvest status. The reasons returned here are text for growers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from berryscope.analysis.forecast import SurveyPoint, estimate_ripening_rate, forecast_days_to_target, is_harvest
from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.repeats import MIN_BERRY_COUNT, SHORTER_RATIO
from berryscope.analysis.totals import PlotTotal
from berryscope.reasons import describe_reasons, sort_reasons
from berryscope.tables.names import natural_sort_key, normalize_name

FORECAST_DAYS = 14
SMALL_SAMPLE_SIZE = 100
"""The mature fraction of fewer berries can be 10 percentage points off by chance."""
SHORT_PASS_MESSAGE = "the walk was shorter than on other days"
_NEARBY_SURVEY_DAYS = 7
_MAX_SAMPLE_RATIO = 5
_MIN_PASS_DISTANCE_M = 1
_NEARLY_READY_POINTS = 3
"""The percentage points by which two surveys of one plot can differ."""


def to_percent(fraction: float) -> int:
    """Round half up. The harvest status uses this value too, so a plot displayed as 60% is ready at 60%."""
    return math.floor(100 * fraction + 0.5 + 1e-9)


def is_grayscale(total: PlotTotal) -> bool:
    return any("grey" in observation.partial for observation in total.graded_observations)


def get_grading_models(total: PlotTotal) -> list[str]:
    """Return the names of the models that produced `total.graded_counts`."""
    return sorted({observation.model for observation in total.graded_observations if observation.model})


def get_modal_side_count(totals: Iterable[PlotTotal]) -> int:
    """Return the most common number of surveyed sides. One-sided and two-sided counts are not comparable."""
    frequencies = Counter(len(total.sides) for total in totals)
    return max(frequencies, key=lambda side_count: (frequencies[side_count], side_count), default=0)


class PlotHistory:
    """One plot's totals in date order, and which of them are reliable."""

    def __init__(self, plot: str, totals: Sequence[PlotTotal]) -> None:
        self.plot, self.totals = plot, totals
        self.berry_counts = {total.day: sum(total.graded_counts.values()) for total in totals}
        measured = [total for total in totals if (total.distance_m or 0) > _MIN_PASS_DISTANCE_M]
        complete = [total for total in measured if total.is_graded_by_passes and total.is_complete]
        complete.sort(key=lambda total: total.distance_m or 0)
        self._median_total = complete[len(complete) // 2] if complete else None

    def get_incomplete_count_reason(self, total: PlotTotal) -> str | None:
        """Return why `total` is not a complete count of the surveyed sides, or None if it is."""
        if not total.is_graded_by_passes:
            return "stills don't count a whole plot"
        if not total.is_complete:
            return describe_reasons(sort_reasons(get_plot_status(total).pass_reasons))
        return SHORT_PASS_MESSAGE if self.is_short(total) else self._get_exclusion_reason(total)

    def is_short(self, total: PlotTotal) -> bool:
        """Whether `total` has clearly less distance and fewer berries than the total of median distance.

        Distance alone is not enough: it is estimated from berry size, which grows through the season.
        """
        median = self._median_total
        if not median or not total.distance_m or total.distance_m >= SHORTER_RATIO * (median.distance_m or 0):
            return False
        per_side, median_per_side = (sum(item.graded_counts.values()) / len(item.sides) for item in (total, median))
        return per_side < SHORTER_RATIO * median_per_side

    def _get_exclusion_reason(self, total: PlotTotal) -> str | None:
        berry_count = sum(total.graded_counts.values())
        if is_grayscale(total):
            return "no colour to judge by"
        is_full_pass = total.is_graded_by_passes and total.is_complete and not self.is_short(total)
        # Without a distance, a pass with few berries may be an accidental button press rather than a bare plot.
        if is_full_pass and (berry_count >= SMALL_SAMPLE_SIZE or (total.distance_m or 0) > _MIN_PASS_DISTANCE_M):
            return None
        if total.pre_harvest:  # Few berries are then expected, and an earlier survey would show the plot as ready.
            return None
        if berry_count < MIN_BERRY_COUNT:
            return "too few berries"
        for day, count in self.berry_counts.items():
            if count > _MAX_SAMPLE_RATIO * berry_count and abs((day - total.day).days) <= _NEARBY_SURVEY_DAYS:
                return "a small sample beside a larger count"
        return None

    @cached_property
    def exclusion_reasons(self) -> dict[date, str]:
        """For each day whose total is unreliable, the reason."""
        return {total.day: reason for total in self.totals if (reason := self._get_exclusion_reason(total))}

    @cached_property
    def current(self) -> PlotTotal:
        """The latest reliable total, or else the latest. It determines the harvest status."""
        reliable = [total for total in self.totals if total.day not in self.exclusion_reasons]
        return (reliable or self.totals)[-1]

    @cached_property
    def curve(self) -> list[SurveyPoint]:
        return [
            SurveyPoint(total.day, total.mature_fraction or 0, self.berry_counts[total.day])
            for total in self.totals
            if total.day not in self.exclusion_reasons and self.berry_counts[total.day] >= MIN_BERRY_COUNT
        ]

    @cached_property
    def post_harvest_days(self) -> set[date]:
        """The day of the first survey after each harvest."""
        days = {after.day for before, after in pairwise(self.curve) if is_harvest(before, after)}
        return days | {total.day for total in self.totals if total.pre_harvest}

    def list_surveys_before(self, harvest_day: date) -> list[PlotTotal]:
        """Return the totals that precede a harvest on `harvest_day`, oldest first."""
        surveys = []
        for total in self.totals:
            if total.pre_harvest and total.pre_harvest.day <= harvest_day:
                surveys.append(total.pre_harvest)
            if total.day <= harvest_day and self.precedes_harvest(total, harvest_day):
                surveys.append(total)
        return surveys

    def precedes_harvest(self, total: PlotTotal, harvest_day: date) -> bool:
        """Whether any part of `total` does. On the day itself, only a fall in ripeness shows that it does not."""
        first_day = total.graded_observations[0].day
        return first_day < harvest_day or (first_day == harvest_day and total.day not in self.post_harvest_days)

    @cached_property
    def model_changes(self) -> dict[date, list[str]]:
        """For each day of `curve` whose models differ from the previous day's, the new models."""
        curve_days = {point.day for point in self.curve}
        totals = [total for total in self.totals if total.day in curve_days]
        models_by_day = [(total.day, models) for total in totals if (models := get_grading_models(total))]
        return {day: models for (_, previous), (day, models) in pairwise(models_by_day) if models != previous}


class ReadyDates(NamedTuple):
    likely: date
    earliest: date
    latest: date


@dataclass(frozen=True)
class HarvestStatus:
    history: PlotHistory
    category: Literal["ready", "coming", "stale", "later", "few", "picked"]
    ready_dates: ReadyDates | None = None
    is_due: bool = False
    """Whether the plot may be ready already: it was nearly ready, or its forecast date has passed."""
    harvest_day: date | None = None
    """For a picked plot, the day of its weighing."""

    @property
    def mature_fraction(self) -> float:
        return self.history.current.mature_fraction or 0

    @property
    def is_current(self) -> bool:
        return self.category in ("ready", "coming", "later")

    @property
    def urgency_key(self) -> tuple[date, float]:
        """Sorts the plots of one category, most urgent first."""
        return self.ready_dates.likely if self.ready_dates and not self.is_due else date.min, -self.mature_fraction


def build_plot_histories(totals: Iterable[PlotTotal]) -> list[PlotHistory]:
    """Group `totals`, which are in date order, by plot. The result is in natural order of plot names."""
    by_plot: dict[str, list[PlotTotal]] = defaultdict(list)
    for total in totals:
        if total.plot:
            by_plot[total.plot].append(total)
    return [PlotHistory(plot, by_plot[plot]) for plot in sorted(by_plot, key=natural_sort_key)]


def compute_harvest_statuses(
    histories: Sequence[PlotHistory],
    today: date,
    ready_percent: float,
    stale_days: int,
    harvest_days: Mapping[str, date] | None = None,
) -> list[HarvestStatus]:
    """Classify each plot. It is ready from `ready_percent` mature, and stale after `stale_days` without a survey.

    `harvest_days` has each plot's last weighing, by normalized name.
    """
    ripening_rate = estimate_ripening_rate(history.curve for history in histories)

    def classify_plot(history: PlotHistory) -> HarvestStatus:
        survey_day, harvest_day = history.current.day, (harvest_days or {}).get(normalize_name(history.plot))
        if harvest_day and history.precedes_harvest(history.current, harvest_day):
            return HarvestStatus(history, "picked", harvest_day=harvest_day)
        if (today - survey_day).days > stale_days:
            return HarvestStatus(history, "stale")
        if not history.curve or history.curve[-1].day != survey_day:
            return HarvestStatus(history, "few")
        remaining_points = ready_percent - to_percent(history.curve[-1].mature_fraction)
        if remaining_points <= 0:
            return HarvestStatus(history, "ready")
        forecast = forecast_days_to_target(history.curve, ready_percent / 100, ripening_rate)
        dates = ReadyDates(*(max(survey_day + timedelta(max(round(days), 1)), today) for days in forecast))
        is_due = dates.likely == today or remaining_points <= _NEARLY_READY_POINTS
        if not is_due and (dates.likely - today).days > FORECAST_DAYS:
            return HarvestStatus(history, "later")
        return HarvestStatus(history, "coming", dates, is_due)

    return list(map(classify_plot, histories))
