from datetime import date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berryscope.analysis.live_totals import get_live_totals
from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.totals import read_plot_totals
from berryscope.analysis.trait_statistics import compute_cluster_means
from berryscope.storage.log import Origin
from berryscope.storage.log.queries import Selection
from berryscope.storage.log.store import open_store
from berryscope.tables.names import normalize_name
from tests.support.field_logs import (
    DAY_SECONDS,
    JULY_TIMESTAMP,
    FakeClock,
    log_pass,
    make_counts,
    open_log,
    read_log_totals,
)


def test_segments_and_sides_are_summed_and_repeats_averaged(tmp_path):
    with open_log(tmp_path) as log:
        log_pass(log, "A", "left", make_counts(10, 0, 10), make_counts(0, 0, 20))
        log_pass(log, "A", "right", make_counts(5, 5, 0))
    with open_log(tmp_path, device="other") as log:
        log_pass(log, "A", "Left", make_counts(20, 0, 40))
    (total,) = read_log_totals(tmp_path)
    assert (total.counts, total.pass_count, total.devices) == (make_counts(20, 5, 35), 3, ["other", "rig"])
    assert total.mature_fraction == pytest.approx(35 / 60)


def test_interrupted_or_sideless_pass_is_only_a_fallback(tmp_path):
    with open_log(tmp_path) as log:
        log_pass(log, "A", "left", make_counts(100))
        log_pass(log, "A", None, make_counts(90))
        log.start_pass("A", "left")
        log.append_berries(make_counts(3))
    assert [(total.counts, total.pass_count) for total in read_log_totals(tmp_path)] == [(make_counts(100), 1)]


def test_zero_berries_is_a_count_but_zero_frames_is_not(tmp_path):
    with open_log(tmp_path) as log:
        log_pass(log, "bare", None, make_counts())
        log_pass(log, "camera down", None)
    assert [(total.plot, total.counts, total.mature_fraction) for total in read_log_totals(tmp_path)] == [
        ("bare", make_counts(), None)
    ]


def test_passes_without_plot_are_not_averaged(tmp_path):
    with open_log(tmp_path) as log:
        log_pass(log, None, None, make_counts(10))
        log_pass(log, None, None, make_counts(30))
    assert [total.counts for total in read_log_totals(tmp_path)] == [make_counts(10), make_counts(30)]


def test_stills_are_pooled_and_not_added_to_passes(tmp_path):
    with open_log(tmp_path) as log:
        blurred = log.append_still({"counts": make_counts(500), "clusters": [{"count": 500, "compactness": 0.1}]}, "A")
        log.append_still(
            {"counts": make_counts(0, 0, 10), "clusters": [{"count": 10, "compactness": 0.5}]}, "A", supersedes=blurred
        )
        log.append_still({"counts": make_counts(80, 0, 10), "clusters": [{"count": 90, "compactness": 0.7}]}, "A")
        (sampled,) = get_live_totals(log.reader)
        log_pass(log, "A", "left", make_counts(500, 0, 500))
    assert (sampled.counts, sampled.still_count, sampled.mean_still_counts) == (None, 2, make_counts(40, 0, 10))
    assert (sampled.mature_fraction, compute_cluster_means(sampled)) == (
        0.2,
        pytest.approx({"count": 50, "compactness": 0.6}),
    )
    (with_pass,) = read_log_totals(tmp_path)
    assert (with_pass.counts, with_pass.mean_still_counts) == (make_counts(500, 0, 500), make_counts(40, 0, 10))


def test_pass_is_dated_by_its_start_in_the_given_timezone(tmp_path):
    clock = FakeClock(JULY_TIMESTAMP + 11.9 * 3600)
    with open_log(tmp_path, clock=clock) as log:
        log.start_pass("A", "left")
        log.append_berries(make_counts(1))
        clock.seconds += 3600
        log.append_berries(make_counts(2))
        log_pass(log, "A", "left", make_counts(5))
    assert [(total.day.day, total.counts) for total in read_log_totals(tmp_path)] == [
        (1, make_counts(3)),
        (2, make_counts(5)),
    ]
    assert [(total.day.day, total.counts) for total in read_log_totals(tmp_path, ZoneInfo("America/Detroit"))] == [
        (1, make_counts(4))
    ]


def test_late_clock_sync_redates_the_whole_boot(tmp_path):
    clock = FakeClock(wall_time=1000, is_trusted=False)
    with open_log(tmp_path, clock=clock) as log:
        log_pass(log, "A", "left", make_counts(5))
        assert [(total.day.year <= 1970, total.time_trusted) for total in get_live_totals(log.reader)] == [
            (True, False)
        ]
        with log._writer.lock:
            clock.offset, clock.seconds, clock.is_trusted = JULY_TIMESTAMP, 2 * DAY_SECONDS, True
        assert log.flush(60)
    assert [(total.day, total.time_trusted) for total in read_log_totals(tmp_path)] == [(date(2027, 7, 1), True)]


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 50), st.booleans()), min_size=1, max_size=4))
def test_restarts_do_not_change_pass_total(tmp_path_factory, segments):
    directory = tmp_path_factory.mktemp("log")
    log = open_log(directory)
    log.start_pass("A", "left")
    for mature, restart in segments:
        log.append_berries(make_counts(1, 0, mature))
        if restart:
            assert log.close(60)
            log = open_log(directory)
            log.continue_pass(log.find_unfinished_pass())
    assert log.close(60)
    assert [total.counts for total in read_log_totals(directory)] == [
        make_counts(len(segments), 0, sum(mature for mature, _ in segments))
    ]


def summarize_totals(directory):
    return [
        (total.plot, total.counts and sum(total.counts.values()), total.incomplete_reasons)
        for total in read_log_totals(directory)
    ]


def test_files_keep_their_capture_date_in_every_timezone(tmp_path):
    evening_in_oregon = datetime(2027, 6, 20, 21, tzinfo=timezone(timedelta(hours=-7)))
    with open_log(tmp_path) as log:
        log_pass(log, "A", None, make_counts(100), origin=Origin(["a" * 64], date(2027, 6, 10), "given"))
        log_pass(log, "A", None, make_counts(300), origin=Origin(["b" * 64], evening_in_oregon))
        log.append_still(
            {"counts": make_counts(9)}, "A", origin=Origin(["c" * 64], datetime(2027, 6, 30, 23, 50), "modified")
        )
        log.append_still({"counts": make_counts(9)}, "A", origin=Origin(["d" * 64], datetime(2000, 1, 1)))
    for zone in ("Pacific/Auckland", "America/Los_Angeles"):
        assert [
            (str(total.day), total.dated_by, total.time_trusted) for total in read_log_totals(tmp_path, ZoneInfo(zone))
        ] == [
            ("2000-01-01", "tags", False),
            ("2027-06-10", "given", True),
            ("2027-06-20", "tags", True),
            ("2027-06-30", "modified", True),
        ]


@pytest.mark.parametrize(("distance_m", "fragment_distance_m"), [(12, 0.1), (None, None), (12, None)])
def test_pass_fragment_does_not_affect_complete_pass(tmp_path, distance_m, fragment_distance_m):
    with open_log(tmp_path) as log:
        log_pass(log, "A", "left", make_counts(297), distance_m=distance_m)
    with open_log(tmp_path, "other") as log:
        log_pass(log, "A", "left", make_counts(39), distance_m=fragment_distance_m)
    assert summarize_totals(tmp_path) == [("A", 297, ())]
    with open_store(tmp_path) as store:
        assert [total.incomplete_reasons for total in read_plot_totals(store, Selection(devices=["other"]))] == [
            ("shorter",)
        ]


def test_low_count_and_stationary_camera_are_not_flagged_shorter(tmp_path):
    with open_log(tmp_path) as log:
        for plot, berries, distance_m in (
            ("arm", 50, 0.02),
            ("arm", 60, 0.2),
            ("thinned", 300, 12),
            ("thinned", 100, 11),
        ):
            log_pass(log, plot, None, make_counts(berries), distance_m=distance_m)
    assert summarize_totals(tmp_path) == [("arm", 55, ()), ("thinned", 100, ("repeats_disagree",))]
    assert [total.berries_per_meter for total in read_log_totals(tmp_path)] == [None, 100 / 11]


def test_incomplete_pass_is_a_flagged_fallback(tmp_path):
    with open_log(tmp_path) as log:
        for plot in "AB":
            log_pass(log, plot, "left", make_counts(98), partial=["gap"])
            log_pass(log, plot, "left", make_counts(70), partial=["frozen"])
        log_pass(log, "B", "left", make_counts(193))
        log_pass(log, "lens cap", "left", make_counts(), partial=["covered"])
    assert summarize_totals(tmp_path) == [("A", 98, ("gap",)), ("B", 193, ())]
    assert [
        (total.is_complete, status.missing_sides, status.reasons[-1])
        for total in read_log_totals(tmp_path)
        for status in [get_plot_status(total)]
    ] == [
        (False, ["right"], "missing_side"),
        (True, ["right"], "missing_side"),
    ]


def test_lost_tracking_pass_ranks_between_complete_pass_and_fragment(tmp_path):
    clock = FakeClock()
    with open_log(tmp_path, clock=clock) as log:
        for plot, seconds, berries in (("sound", 15, 200), ("stub", 1, 39)):
            for duration_s, count, partial in ((20, 900, ["lost_tracking"]), (seconds, berries, [])):
                log.start_pass(plot, "left")
                clock.seconds += duration_s
                log.set_distance(count / 20)
                log.append_berries(make_counts(count))
                log.end_pass(partial=partial)
    assert summarize_totals(tmp_path) == [("sound", 200, ()), ("stub", 900, ("lost_tracking",))]


def test_continued_segments_are_summed_and_voided_pass_is_excluded(tmp_path):
    with open_log(tmp_path) as log:
        pass_id = log.start_pass("A", "left")
        log.append_berries(make_counts(149))
        accidental_id = log.start_pass("B", "left")
        log.append_berries(make_counts(20))
        log.end_pass()
        log.void_pass(accidental_id)
        log.continue_pass(pass_id)
        log.append_berries(make_counts(97))
        log.end_pass()
        log.start_pass("C", "left")
        log.append_berries(make_counts(10))
    with open_log(tmp_path) as log:
        log.continue_pass(log.find_unfinished_pass())
        log.append_berries(make_counts(30))
        log.end_pass()
    assert summarize_totals(tmp_path) == [("A", 246, ()), ("C", 40, ())]


def test_file_counts_once_by_latest_finished_result_despite_clock_rollback(tmp_path):
    first, second = "1" * 64, "2" * 64
    for offset, berries, digests in (
        (9, 10, [first]),
        (8, 20, [first, second]),
        (7, 30, [first, second]),
        (6, 40, [second]),
    ):
        with open_log(tmp_path, clock=FakeClock(JULY_TIMESTAMP + offset * DAY_SECONDS)) as log:
            log_pass(log, "A", None, make_counts(berries), origin=Origin(digests, date(2027, 6, 1)))
            log.append_still({"counts": make_counts(berries)}, "A", origin=Origin(["3" * 64], date(2027, 6, 1)))
    with open_log(tmp_path) as log:
        log.start_pass("A", origin=Origin([first, second], date(2027, 6, 1)))
        log.append_berries(make_counts(5))
    assert [(total.counts, total.pass_count, total.pooled_still_counts) for total in read_log_totals(tmp_path)] == [
        (make_counts(30), 1, make_counts(40))
    ]


def test_multi_plot_video_keeps_corrections_after_recount(tmp_path):
    with open_log(tmp_path) as log:
        for berries in (10, 20):
            video = Origin(["1" * 64])
            ids = [log_pass(log, plot, None, make_counts(berries), origin=video) for plot in "AB"]
            if berries == 10:
                log.append_correction(ids[1], plot="C")
    assert summarize_totals(tmp_path) == [("A", 20, ()), ("C", 20, ())]


def test_mature_fraction_uses_stills_only_if_pass_is_small_or_incomplete(tmp_path):
    with open_log(tmp_path) as log:
        for plot, berries, partial in (("few", 5, ()), ("gap", 50, ["gap"]), ("whole", 50, ())):
            log_pass(log, plot, None, make_counts(berries), partial=partial)
            log.append_still({"counts": make_counts(mature=100)}, plot)
    assert [(total.is_graded_by_passes, total.mature_fraction) for total in read_log_totals(tmp_path)] == [
        (False, 1),
        (False, 1),
        (True, 0),
    ]


def test_still_flags_propagate_and_unusable_stills_and_lone_berries_are_excluded(tmp_path):
    clusters = [{"count": 9, "compactness": 0.5}, {"count": 1, "compactness": 1}]
    with open_log(tmp_path) as log:
        log.append_still({"counts": make_counts(10), "too_small": True, "clusters": clusters}, "A")
        log.append_still({"counts": make_counts(2), "flaws": ["covered"]}, "A")
    (total,) = read_log_totals(tmp_path)
    assert (total.mean_still_counts, total.incomplete_reasons, compute_cluster_means(total)["compactness"]) == (
        make_counts(10),
        ("too_small",),
        0.5,
    )


def test_plot_spelling_and_cultivar_are_consistent_across_days(tmp_path):
    clock = FakeClock()
    with open_log(tmp_path, clock=clock) as log:
        log_pass(log, "R\u00e9ve 1", None, make_counts(1))
        clock.seconds += DAY_SECONDS
        log.append_still({"counts": make_counts(1), "cultivar": "Duke"}, "RE\u0301VE1")
        assert [(total.plot, total.cultivar) for total in get_live_totals(log.reader)] == [("R\u00e9ve 1", "Duke")] * 2
        assert {
            (total.plot, total.cultivar)
            for total in get_live_totals(log.reader, listed_plots={"r\u00e9ve 1": "Draper"})
        } == {("r\u00e9ve 1", "Draper")}


@pytest.mark.parametrize(
    ("first", "second", "is_match"),
    [
        *[("a1", "A1", True), ("101", "0101", True), ("101.0", "101", True), ("Row\u00a01", " row1\u200b", True)],
        *[("\uff21\uff11", "a1", True), ("1.1", "1.10", False), ("1 11", "11 1", False), ("A01", "A1", False)],
    ],
)
def test_normalize_name_equivalence(first, second, is_match):
    assert (normalize_name(first) == normalize_name(second)) == is_match
