"""Forecast of the date on which a plot reaches a mature fraction.

The mature fraction follows a logistic curve, which is linear in log-odds. A Kalman filter tracks that line's level and
slope over a plot's surveys. Its prior is the ripening rate of the whole field, so one survey suffices for a date, and a
survey slightly below the previous one lowers the rate without ending the forecast. Rates are in log-odds per day.
"""

import math
from collections.abc import Iterable, Sequence
from datetime import date
from itertools import pairwise
from statistics import median
from typing import NamedTuple

PRIOR_RIPENING_RATE = 0.12
"""From 20% to 60% mature in 15 days."""
_MIN_RIPENING_RATE = 0.04
_RATE_STD_AMONG_PLOTS = 0.035
_RATE_PROCESS_STD = 0.007
_LEVEL_PROCESS_STD = 0.04
_SURVEY_STD = 0.02
"""The noise in a mature fraction from lighting and viewpoint, whatever the berry count."""
_MIN_HARVEST_DROP = 0.1
_RATE_WINDOW_DAYS = 21
_PRIOR_RATE_WEIGHT = 5
_INTERVAL_STDS = 1.8
"""Covers about 80% of simulated plots. A normal distribution would need only 1.28, but weather is autocorrelated."""
_POST_HARVEST_RATE_FACTOR, _POST_HARVEST_INTERVAL_STDS = 0.85, 2.0
"""After a harvest the log-odds are concave, as the remaining berries are the late ones, so a line predicts early."""


class SurveyPoint(NamedTuple):
    day: date
    mature_fraction: float
    berry_count: float

    @property
    def variance(self) -> float:
        return _SURVEY_STD**2 + self.mature_fraction * (1 - self.mature_fraction) / self.berry_count


class Forecast(NamedTuple):
    """In days after the last survey."""

    likely: float
    earliest: float
    latest: float


def is_harvest(before: SurveyPoint, after: SurveyPoint) -> bool:
    """Whether the mature fraction fell by more than noise explains."""
    threshold = max(_MIN_HARVEST_DROP, 3 * math.sqrt(before.variance + after.variance))
    return before.mature_fraction - after.mature_fraction > threshold


def estimate_ripening_rate(curves: Iterable[Sequence[SurveyPoint]]) -> float:
    """Return the median slope between recent surveys in `curves` (one per plot), shrunk toward the prior."""
    slopes = [
        (_to_log_odds(after.mature_fraction) - _to_log_odds(before.mature_fraction)) / (after.day - before.day).days
        for curve in curves
        for before, after in pairwise(curve)
        if (curve[-1].day - before.day).days <= _RATE_WINDOW_DAYS
        and 0.1 < (before.mature_fraction + after.mature_fraction) / 2 < 0.8
        and not is_harvest(before, after)
    ]
    if not slopes:
        return PRIOR_RIPENING_RATE
    weight = len(slopes) / (len(slopes) + _PRIOR_RATE_WEIGHT)
    return max(weight * median(slopes) + (1 - weight) * PRIOR_RIPENING_RATE, _MIN_RIPENING_RATE)


def forecast_days_to_target(curve: Sequence[SurveyPoint], target_fraction: float, ripening_rate: float) -> Forecast:
    """`curve` has one point per day, in order. Only the points since the last harvest or long gap are used."""
    restarts = [
        index
        for index, (before, after) in enumerate(pairwise(curve), 1)
        if is_harvest(before, after) or (after.day - before.day).days > _RATE_WINDOW_DAYS
    ]
    points = curve[max(restarts, default=0) :]
    kalman = _RipeningKalmanFilter(points[0], ripening_rate)
    for before, after in pairwise(points):
        kalman.predict_state((after.day - before.day).days)
        kalman.update_state(after)
    is_post_harvest = any(is_harvest(curve[index - 1], curve[index]) for index in restarts)
    slope = max(kalman.slope * (_POST_HARVEST_RATE_FACTOR if is_post_harvest else 1), _MIN_RIPENING_RATE)
    days = max((_to_log_odds(target_fraction) - kalman.level) / slope, 0)
    kalman.predict_state(days)
    std_count = _POST_HARVEST_INTERVAL_STDS if is_post_harvest else _INTERVAL_STDS
    margin = std_count * math.sqrt(kalman.level_variance) / slope
    return Forecast(days, max(days - margin, 0), days + margin)


class _RipeningKalmanFilter:
    """The state is the level and slope in log-odds."""

    def __init__(self, first: SurveyPoint, ripening_rate: float) -> None:
        self.level, self.slope = _to_log_odds(first.mature_fraction), ripening_rate
        self.level_variance, self.slope_variance = _compute_log_odds_variance(first), _RATE_STD_AMONG_PLOTS**2
        self.covariance = 0.0

    def predict_state(self, days: float) -> None:
        drift = _RATE_PROCESS_STD**2 * days
        self.level += self.slope * days
        self.level_variance += days * (2 * self.covariance + days * (self.slope_variance + drift / 3))
        self.level_variance += _LEVEL_PROCESS_STD**2 * days
        self.covariance += days * (self.slope_variance + drift / 2)
        self.slope_variance += drift

    def update_state(self, point: SurveyPoint) -> None:
        innovation = _to_log_odds(point.mature_fraction) - self.level
        innovation_variance = self.level_variance + _compute_log_odds_variance(point)
        level_gain, slope_gain = self.level_variance / innovation_variance, self.covariance / innovation_variance
        self.level += level_gain * innovation
        self.slope += slope_gain * innovation
        self.slope_variance -= slope_gain * self.covariance
        self.covariance *= 1 - level_gain
        self.level_variance *= 1 - level_gain


def _clip_fraction(fraction: float) -> float:
    return min(max(fraction, 0.01), 0.99)


def _to_log_odds(fraction: float) -> float:
    return math.log(_clip_fraction(fraction) / (1 - _clip_fraction(fraction)))


def _compute_log_odds_variance(point: SurveyPoint) -> float:
    fraction = _clip_fraction(point.mature_fraction)
    return point.variance / (fraction * (1 - fraction)) ** 2
