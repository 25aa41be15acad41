"""Field logs of whole farms, for the report."""

import math
from contextlib import contextmanager
from datetime import date, datetime, timedelta, timezone

import numpy as np
from typer.testing import CliRunner

from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.totals import PlotTotal
from berryscope.apps.cli.report import app
from berryscope.storage.log.observation import Observation
from tests.support.field_logs import DAY_SECONDS, JULY_TIMESTAMP, FakeClock, make_counts, open_log

MARKUP = '"></script><!--<img src=x onerror=alert(1)>{{7*7}}'
FIRST_DAY = date(2027, 7, 1)
CULTIVARS = ("Duke", "O'Neal", "Liberty", "Draper", "Bluecrop")
_METERS_PER_DEGREE = 111_195


def make_position(along, across, bearing=25):
    """Return the GPS position of a point in meters, in a field whose rows run `bearing` degrees east of north."""
    sin, cos = math.sin(math.radians(bearing)), math.cos(math.radians(bearing))
    north, east = along * cos - across * sin, along * sin + across * cos
    return {"lat": 42 + north / _METERS_PER_DEGREE, "lon": -86 + east / _METERS_PER_DEGREE / math.cos(math.radians(42))}


@contextmanager
def open_log_on_day(directory, day, device="rig", model="blbe-n", trusted=True):
    """Open the log with its clock `day` days after 1 July 2027."""
    with open_log(directory, device, FakeClock(JULY_TIMESTAMP + day * DAY_SECONDS, trusted)) as log:
        log.provenance = {"model": model}
        yield log


def log_survey(
    log, plot, percent, berries=1000, sides=("left", "right"), distance_m=20, ends=(), partial=(), **options
):
    """Log one pass per side, with `berries` in total. `ends` are the start and end positions."""
    per_side = berries // len(sides)
    ripe = round(per_side * percent / 100)
    turning = min(per_side // 6, per_side - ripe)
    overlay = options.pop("overlay", None)
    for side in sides:
        log.position = ends[0] if ends else None
        log.start_pass(plot, side, **options)
        log.append_frame(make_counts(), 0)
        log.position = ends[1] if ends else None
        log.append_berries(make_counts(per_side - ripe - turning, turning, ripe))
        if distance_m:
            log.set_distance(distance_m)
        if overlay:
            log.append_overlay(overlay)
        log.end_pass(partial=partial)


def simulate_farm(directory, rows, plots_in_row, days, distance_m, overlay=None, interval_days=3):
    """Log rows 3 m apart with random ripening dates, and return a plot list. `overlay(index)` returns a JPEG."""
    random, plots = np.random.default_rng(0), rows * plots_in_row
    midpoints = interval_days * (days - 1) + random.normal(0, 4, plots) + 3 * (np.arange(plots) % len(CULTIVARS)) - 5
    sizes = (random.uniform(60, 140, plots) * distance_m).astype(int)
    for day in range(0, interval_days * days, interval_days):
        with open_log_on_day(
            directory, day, model="blbe-n" if day < interval_days * (days - 2) else "blbe-n-adapted"
        ) as log:
            for number in range(plots):
                row, along = number // plots_in_row, number % plots_in_row * (distance_m + 1)
                percent = np.clip(100 / (1 + math.exp(0.13 * (midpoints[number] - day))) + random.normal(0, 2), 0, 100)
                ends = make_position(along, 3 * row), make_position(along + distance_m, 3 * row)
                jpeg = overlay(number) if overlay and day == interval_days * (days - 1) else None
                log_survey(
                    log, f"B{number + 1}", percent, sizes[number], distance_m=distance_m, ends=ends, overlay=jpeg
                )
    lines = (f"B{n + 1},{n // plots_in_row + 1},{CULTIVARS[n % len(CULTIVARS)]}\n" for n in range(plots))
    (plot_list := directory / "plots.csv").write_text("plot_id,row,germplasm\n" + "".join(lines))
    return plot_list


def write_report(directory, *options, name="report.html"):
    """Return the report's URL. Pass --until, or the statuses depend on today's date."""
    arguments = ["--log", directory, "--timezone", "UTC", "-o", directory / name, *options]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return (directory / name).as_uri()


def make_plot_total(plot, day, percent, berries=1000, is_pass=True, distance_m=20, partial=(), trusted=True):
    """Return the total of one pass or still, without a log."""
    ripe, total_day = round(berries * percent / 100), FIRST_DAY + timedelta(day)
    identity = {
        "id": f"{plot}:{day}",
        "kind": "pass" if is_pass else "still",
        "device": "rig",
        "plot": plot,
        "side": None,
    }
    values = {
        "counts": make_counts(berries - ripe, 0, ripe),
        "metres": distance_m if is_pass else None,
        "partial": partial,
    }
    time = datetime.combine(total_day, datetime.min.time(), timezone.utc)
    return PlotTotal(
        plot, total_day, [Observation(**identity, **values, time=time, day=total_day, time_trusted=trusted)]
    )


def serialize_total(total):
    """Return the values of a `PlotTotal` under the keys that stored test fixtures use."""
    return {
        "plot": total.plot,
        "cultivar": total.cultivar,
        "day": total.day.isoformat(),
        "counts": total.counts,
        "ripe_share": total.mature_fraction,
        "passes": total.pass_count,
        "finished": total.is_complete,
        "stills": total.still_count,
        "still_counts": total.pooled_still_counts,
        "per_still": total.mean_still_counts,
        "partial": get_plot_status(total).reasons,
    }
