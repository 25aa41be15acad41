"""Repeats that disagree, harvests, overruns, misspelt sides and survey rounds."""

from dataclasses import replace
from datetime import date, datetime, timedelta, timezone
from itertools import count

import numpy as np
import pytest

from berryscope.analysis.harvest_status import build_plot_histories, compute_harvest_statuses
from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.report.plot_json import serialize_group
from berryscope.analysis.totals import compute_plot_totals
from berryscope.storage.log import Observation
from berryscope_calibration.weighings import HarvestWeight, fit_yield_model
from tests.support.field_logs import make_counts

MONDAY = date(2027, 7, 5)
_numbers = count()


def make_pass(unripe, ripe=0, side="left", day=0, distance_m=10, plot="A", partial=()):
    """Each pass is a second later in its day than the one made before it."""
    number = next(_numbers)
    time = datetime(2027, 7, 5, tzinfo=timezone.utc) + timedelta(day, number)
    fields = {"metres": distance_m, "partial": partial, "segment_ids": (str(number),), "digests": (str(number),)}
    return Observation(
        str(number), "pass", "rig", plot, side, time, time.date(), make_counts(unripe, 0, ripe), **fields
    )


def summarize_plot(*passes):
    """Return (days after Monday, berries, ripe berries, reasons other than a missing side) for each total of plot A."""
    totals = [total for total in compute_plot_totals(passes) if total.plot == "A"]
    return [
        ((total.day - MONDAY).days, sum(total.counts.values()), total.counts["mature"], total.incomplete_reasons)
        for total in totals
    ]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([(300,), (280,)], (290, 0, ())),
        ([(300,), (200,)], (200, 0, ("repeats_disagree",))),
        ([(300,), (310,), (500,)], (305, 0, ("repeats_disagree",))),
        ([(250, 50), (150, 150)], (300, 150, ("repeats_disagree",))),
        ([(200, 200), (200, 20), (200, 200)], (400, 200, ("repeats_disagree",))),
    ],
)
def test_disagreeing_repeats_take_the_majority_or_the_latest(counts, expected):
    assert summarize_plot(*(make_pass(*pair) for pair in counts)) == [(0, *expected)]


@pytest.mark.parametrize("distance_m", [10, None])
@pytest.mark.parametrize(("unripe", "ripe_before", "ripe_after"), [(300, 700, 30), (900, 80, 2), (5, 200, 0)])
def test_passes_around_a_harvest_are_not_averaged(unripe, ripe_before, ripe_after, distance_m):
    ripe_counts = (ripe_before, ripe_before, ripe_after)
    passes = [make_pass(unripe, ripe, side, 0, distance_m) for ripe in ripe_counts for side in ("left", "right")]
    assert summarize_plot(*passes) == [(0, 2 * (unripe + ripe_after), 2 * ripe_after, ())]
    assert compute_plot_totals(passes)[0].pre_harvest.counts["mature"] == 2 * ripe_before


def test_side_from_before_a_harvest_is_not_added_to_one_after_it():
    for day in (0, 1):
        passes = make_pass(200, 300), make_pass(200, 300, "right"), make_pass(200, 10, day=day)
        latest = compute_plot_totals(passes)[-1]
        assert (latest.counts["mature"], get_plot_status(latest).reasons) == (10, ("missing_side",))
    assert len(summarize_plot(make_pass(200, 300), make_pass(200, 10, "right", day=1))) == 2


def test_sides_of_consecutive_days_are_one_round():
    totals = compute_plot_totals([make_pass(300, 200), make_pass(80, 320, "right", day=1)])
    (status,) = compute_harvest_statuses(build_plot_histories(totals), MONDAY + timedelta(1), 60, 10)
    assert (sum(totals[0].counts.values()), round(status.mature_fraction, 2), status.category) == (900, 0.58, "coming")
    assert get_plot_status(*totals).progress == "done"


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("L R L R", [(1, 200), (3, 200)]),
        ("LR L R", [(0, 200), (2, 200)]),
        ("LR LR", [(0, 200), (1, 200)]),
        ("L L", [(0, 100), (1, 100)]),
        ("LR L", [(1, 200)]),
        ("LR l", [(0, 200)]),
        ("Lr - - R", [(3, 200)]),
        ("LR - - L", [(0, 200), (3, 100)]),
        ("L - - - - R", [(0, 100), (5, 100)]),
    ],
)
def test_days_join_only_where_they_complete_each_other(schedule, expected):
    """`schedule` has each day's sides. A lowercase one is a fragment."""
    passes = [
        make_pass(100 if side.isupper() else 30, 0, side, day, 10 if side.isupper() else 3)
        for day, sides in enumerate(schedule.split())
        for side in sides.strip("-")
    ]
    assert summarize_plot(*passes) == [(day, berry_count, 0, ()) for day, berry_count in expected]


def test_overrun_is_outvoted_by_other_passes_or_plots():
    overrun, neighbors = make_pass(600, distance_m=20), [make_pass(300, plot=f"B{index}") for index in range(5)]
    assert summarize_plot(overrun, make_pass(300), make_pass(300)) == [(0, 300, 0, ("repeats_disagree",))]
    assert summarize_plot(overrun, make_pass(300), *neighbors) == [(0, 300, 0, ("repeats_disagree",))]
    assert summarize_plot(overrun, *neighbors) == [(0, 600, 0, ("longer",))]
    assert summarize_plot(overrun, make_pass(300, day=4), make_pass(300, day=8))[0] == (0, 600, 0, ("longer",))
    assert summarize_plot(overrun, make_pass(300, side="right")) == [(0, 900, 0, ("uneven_sides",))]
    assert summarize_plot(overrun, make_pass(600, 0, "right", 0, 20), *neighbors) == [(0, 1200, 0, ())]


@pytest.mark.parametrize(
    ("sides", "berry_count", "reasons"),
    [
        ("left rigth", 200, ("unknown_side",)),
        ("left right lfet", 200, ()),
        ("left right top", 300, ("unknown_side",)),
        ("sunny shady suny", 300, ("unknown_side",)),
        ("sunny shady", 200, ()),
        ("L left r", 200, ()),
    ],
)
def test_misspelt_side_is_flagged_and_never_a_further_side(sides, berry_count, reasons):
    assert summarize_plot(*(make_pass(100, side=side) for side in sides.split())) == [(0, berry_count, 0, reasons)]


def test_weighings_use_the_pass_before_the_harvest_and_end_ready_status():
    passes = [make_pass(300, 1000, plot=plot) for plot in ("B1", "B2", "B3", "weighed", "weighed late", "unpicked")]
    passes += [make_pass(300, 20, plot=plot) for plot in ("B1", "B2", "B3")]
    harvests = [HarvestWeight(plot, MONDAY, 11) for plot in ("B1", "B2", "B3", "weighed")]
    totals = compute_plot_totals(passes)
    model, _ = fit_yield_model([*harvests, HarvestWeight("Weighed Late", MONDAY + timedelta(6), 14)], totals)

    def classify_plots(today):
        return compute_harvest_statuses(build_plot_histories(totals), today, 60, 10, model.get_last_harvest_days(today))

    statuses = classify_plots(MONDAY + timedelta(6))
    assert [status.category for status in statuses] == ["later"] * 3 + ["ready", "picked", "picked"]
    assert serialize_group(statuses, model)["readyWeight"]["kilograms"].likely == pytest.approx(11)
    assert classify_plots(MONDAY)[-1].category == "ready"


@pytest.mark.parametrize("seed", range(30))
def test_order_of_results_changes_no_total(seed):
    rng = np.random.default_rng(seed)
    passes = []
    for _ in range(12):
        side, partial = rng.choice(["left", "right", "lefft"]), ("gap",) * (rng.random() < 0.2)
        unripe, ripe, day, distance_m = (int(rng.choice(values)) for values in ([100, 110, 300], [0, 200], 5, [5, 10]))
        item = make_pass(unripe, ripe, str(side), day, distance_m, partial=partial)
        passes.append(replace(item, time=item.time.replace(minute=0, second=0)) if seed % 2 else item)
    expected = summarize_plot(*passes)
    rng.shuffle(passes)
    assert summarize_plot(*passes) == expected
    assert sum(len(total.observations) for total in compute_plot_totals(passes)) == len(passes)
