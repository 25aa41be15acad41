"""Ripening forecast and yield model against simulated truth. Usage: python -m benchmarks.forecast [SEED]

The simulation differs from the forecast's model: it follows thermal time, is asymmetric, and may end below 100%.
"""

import sys
from collections import defaultdict
from datetime import date, timedelta

import numpy as np

from berryscope.analysis.forecast import SurveyPoint, estimate_ripening_rate, forecast_days_to_target, is_harvest
from berryscope.analysis.yield_model import Weighing, YieldModel

TARGET, SEASON_DAYS, FIELDS, PLOTS = 0.6, 90, 150, 12
START = date(2027, 6, 1)


def simulate_curves(random: np.random.Generator, is_harvested: bool) -> np.ndarray:
    """Return mature fractions (plots, days). All plots share the weather, autocorrelated over about five days."""
    weather = np.convolve(random.normal(size=SEASON_DAYS + 4), np.ones(5) / np.sqrt(5), "valid")
    thermal_time = np.cumsum(np.clip(1 + 0.25 * weather, 0.2, None))
    rate = random.uniform(0.07, 0.16) * random.lognormal(0, 0.15, (PLOTS, 1))
    ripened = random.uniform(0.9, 1, (PLOTS, 1)) * np.exp(
        -np.exp(-rate * (thermal_time - random.normal(25, 4, (PLOTS, 1))))
    )
    for curve in ripened if is_harvested else ():
        day = int(np.argmax(curve >= 0.45))
        harvested = 0.9 * curve[day]
        curve[day:] = (curve[day:] - harvested) / (1 - harvested)
    return ripened


def extrapolate_linearly(curve: list[SurveyPoint]) -> float | None:
    """Baseline: return the days to `TARGET` on a line through the last three surveys, if they rise."""
    days, fractions = (
        [(point.day - curve[-1].day).days for point in curve[-3:]],
        [point.mature_fraction for point in curve[-3:]],
    )
    if len(days) < 2 or fractions != sorted(fractions) or (slope := np.polyfit(days, fractions, 1)[0]) <= 0:
        return None
    return (TARGET - fractions[-1]) / slope


def compute_errors(
    seed: int, noise: float, interval_days: int, berries: int, is_harvested: bool
) -> dict[str, list[tuple]]:
    random, errors = np.random.default_rng(seed), defaultdict(list)
    for _ in range(FIELDS):
        truth = simulate_curves(random, is_harvested)
        curves: list[list[SurveyPoint]] = [[] for _ in truth]
        for day in range(int(random.integers(10, 25)), SEASON_DAYS - 20, interval_days):
            for curve, fractions in zip(curves, truth, strict=True):
                observed = random.binomial(berries, fractions[day]) / berries + random.normal(0, noise)
                curve.append(SurveyPoint(START + timedelta(day), float(np.clip(observed, 0, 1)), berries))
            rate = estimate_ripening_rate(curves)
            for curve, fractions in zip(curves, truth, strict=True):
                if curve[-1].mature_fraction >= TARGET or fractions[-1] < TARGET or fractions[day] >= TARGET:
                    continue
                if is_harvested and not any(map(is_harvest, curve, curve[1:])):
                    continue
                reached = int(np.argmax(fractions >= TARGET))
                ahead = np.interp(TARGET, fractions[reached - 1 : reached + 1], [reached - 1, reached]) - day
                if ahead <= 14:
                    forecast = forecast_days_to_target(curve, TARGET, rate)
                    row = (
                        forecast.likely - ahead,
                        forecast.earliest <= ahead <= forecast.latest,
                        extrapolate_linearly(curve),
                        ahead,
                    )
                    errors["up to 7" if ahead <= 7 else "8 to 14"].append(row)
    return errors


def print_forecast_table(seed: int) -> None:
    print("| Surveys | Days ahead | Median error | 90th percentile | Bias | Coverage | Baseline |")
    print("|---|---|---|---|---|---|---|")
    for name, *case in (
        ("Every 3 days, 2 points", 0.02, 3, 1000, False),
        ("Every 7 days, 2 points", 0.02, 7, 1000, False),
        ("Every 3 days, 4 points, 100 berries", 0.04, 3, 100, False),
        ("Every 3 days, 2 points, after harvest", 0.02, 3, 1000, True),
    ):
        for ahead, rows in sorted(compute_errors(seed, *case).items(), reverse=True):
            signed = np.array([row[0] for row in rows])
            lines = [abs(line - truth) for _, _, line, truth in rows if line is not None]
            print(
                f"| {name} | {ahead} | {np.median(abs(signed)):.1f} | {np.quantile(abs(signed), 0.9):.1f} | "
                f"{np.median(signed):+.1f} | {np.mean([row[1] for row in rows]):.0%} | "
                f"{len(lines) / len(rows):.0%}; {np.median(lines):.1f} |"
            )


def print_yield_table(seed: int) -> None:
    """Simulate plots whose weight per counted berry has a standard deviation of 15%."""
    random = np.random.default_rng(seed)
    print("\n| Weighings | Coverage, 1 plot | Width | Coverage, 50 plots | Width |\n|---|---|---|---|---|")
    for weighed in (3, 5, 10):
        rows = []
        for _ in range(2000):
            ripe = random.lognormal(6, 0.4, weighed + 50)
            true = ripe * 0.004 * random.lognormal(0, 0.15, len(ripe))
            known = [Weighing(plot="", day=START, kilograms=true[n], ripe=ripe[n]) for n in range(weighed)]
            model, row = YieldModel(sides=2, weighings=known), []
            for plots in (1, 50):
                weight = model.estimate_yield(ripe[-plots:].tolist())
                row += [weight.low <= true[-plots:].sum() <= weight.high, weight.high / weight.likely - 1]
            rows.append(row)
        plot_coverage, plot_width, total_coverage, total_width = np.mean(rows, 0)
        print(f"| {weighed} | {plot_coverage:.0%} | +{plot_width:.0%} | {total_coverage:.0%} | +{total_width:.0%} |")


if __name__ == "__main__":
    random_seed = int(sys.argv[1]) if len(sys.argv) > 1 else 2027
    print_forecast_table(random_seed)
    print_yield_table(random_seed)
