import math
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berryscope.analysis.date_validation import partition_misdated
from berryscope.analysis.harvest_status import (
    build_plot_histories,
    compute_harvest_statuses,
    to_percent,
)
from berryscope.analysis.report.data import ReportSettings, build_report_data
from berryscope.analysis.report.field_map import GpsTrack, build_sites
from berryscope.storage.log.store import open_store
from tests.support.farms import FIRST_DAY, log_survey, make_plot_total, make_position, open_log_on_day


def compute_statuses(days, today=None):
    return compute_harvest_statuses(build_plot_histories(days), today or days[-1].day, 60, 10)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.dictionaries(st.integers(0, 60), st.tuples(st.floats(0, 100), st.integers(0, 3000), st.booleans()), min_size=1),
    st.integers(0, 15),
)
def test_status_matches_percent_and_forecast_is_not_in_the_past(surveys, days_later):
    days = [
        make_plot_total("P", day, percent, berries, is_pass)
        for day, (percent, berries, is_pass) in sorted(surveys.items())
    ]
    today = days[-1].day + timedelta(days_later)
    (status,) = compute_statuses(days, today)
    assert (status.category == "stale") == ((today - status.history.current.day).days > 10)
    if status.is_current:
        assert (status.category == "ready") == (to_percent(status.mature_fraction) >= 60)
    if status.category == "coming":
        assert today <= status.ready_dates.earliest <= status.ready_dates.likely <= status.ready_dates.latest


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (make_plot_total("P", 1, 0, 8), "few"),
        (make_plot_total("P", 1, 0, 8, distance_m=None), "ready"),
        (make_plot_total("P", 1, 10, 150, distance_m=2), "ready"),
        (make_plot_total("P", 1, 0, partial=("grey",)), "ready"),
        (make_plot_total("P", 9, 0, 40, is_pass=False), "later"),
    ],
    ids=["picked bare", "accidental pass", "short pass", "grayscale", "much later still"],
)
def test_status_after_ready_survey_depends_on_later_total(later, expected):
    assert compute_statuses([make_plot_total("P", 0, 70), later])[0].category == expected


def test_partition_misdated_rejects_only_implausible_dates():
    today = (date.today() - FIRST_DAY).days
    unset = [make_plot_total("P", day, 50, trusted=False) for day in (-21000, today - 400, today - 5, today + 1)]
    assert partition_misdated(unset)[1] == unset[:1]
    assert partition_misdated([*unset, make_plot_total("P", today, 50)])[1] == unset[:2]
    now, mistyped = make_plot_total("P", today, 50), make_plot_total("P", today + 30, 50)
    assert partition_misdated([now, mistyped]) == ([now], [mistyped])
    assert (
        partition_misdated([now, mistyped, mistyped])[1] == partition_misdated([now, mistyped], mistyped.day)[1] == []
    )


def test_future_date_does_not_make_other_plots_stale(tmp_path):
    for plot, days_ahead in (("A", 0), ("B", 0), ("mistyped", 30)):
        with open_log_on_day(tmp_path, (date.today() - FIRST_DAY).days + days_ahead) as log:
            log_survey(log, plot, 70)
    with open_store(tmp_path) as store:
        report = build_report_data(store, ReportSettings())
    assert [plot["status"] for plot in report["plots"]] == ["ready", "ready"]
    assert {item["plot"] for item in report["misdated"]["items"]} == {"mistyped"}


@pytest.mark.parametrize("bearing", [0, 25, 90, 140])
def test_map_rows_are_horizontal_and_to_scale(bearing):
    def make_track(across, *offsets):
        return GpsTrack([tuple(make_position(along, across, bearing).values()) for along in offsets], 80)

    tracks = {"a": make_track(0, 0, 80), "b": make_track(3, 0, 79, 79.5, 80), "c": make_track(6, 0, 20, 40, 80, 3000)}
    field, far = build_sites({**tracks, "Chile": GpsTrack([(-35, -71)])})
    ends = np.array(list(field.stretches.values()))
    np.testing.assert_allclose(ends[:, 2] - ends[:, 0], 80, atol=0.3)
    np.testing.assert_allclose(np.abs(np.diff(ends[:, [1, 3]], axis=0)), 3, atol=0.15)
    assert math.sin(math.radians(field.north_degrees + bearing - 90)) == pytest.approx(0, abs=0.01)
    assert list(far.stretches) == ["Chile"]
