import numpy as np
import pytest

from berryscope.pictures import encode_jpeg
from tests.support.browser import launch_chromium
from tests.support.farms import MARKUP, log_survey, make_position, open_log_on_day, simulate_farm, write_report
from tests.support.field_logs import make_counts

TODAY = "2027-07-21"
"""Day 20."""


@pytest.fixture(scope="module")
def open_page():
    with launch_chromium() as opener:
        yield opener


@pytest.fixture(scope="module")
def shared_page(open_page):
    with open_page(390) as page:
        yield page


@pytest.fixture(scope="session")
def trial(tmp_path_factory):
    """600 plots."""
    directory = tmp_path_factory.mktemp("trial")
    plot_list = simulate_farm(directory, rows=20, plots_in_row=30, days=2, distance_m=5)
    return write_report(directory, "--plot-list", plot_list, "--until", "2027-07-04")


@pytest.fixture(scope="module")
def desktop_page(open_page):
    with open_page(1100) as page:
        yield page


@pytest.fixture(scope="session")
def farm(tmp_path_factory):
    """The URL of a report with one plot per edge case."""
    directory = tmp_path_factory.mktemp("farm")
    jpeg = encode_jpeg(np.full((900, 1600, 3), 90, np.uint8))
    plateau = dict(zip(range(8, 21, 3), (34, 46, 57, 59, 58), strict=True))
    for day, percent in plateau.items():
        with open_log_on_day(directory, day, model="blbe-n" if day < 17 else "adapted") as log:
            log_survey(
                log, "plateau", percent, cultivar="Duke", overlay=jpeg, ends=(make_position(0, 0), make_position(20, 0))
            )
            log_survey(log, "steady", 2.5 * day, cultivar="duke")
            log_survey(log, "picked", {8: 50, 11: 65, 14: 15, 17: 25, 20: 38}[day], cultivar="O'Neal")
    with open_log_on_day(directory, 2) as log:
        log_survey(log, "forgotten", 70)
        log_survey(log, "forgotten too", 55)
    with open_log_on_day(directory, 19, "handheld") as log:
        log_survey(log, "unripe", 10, 4000)
        log_survey(log, "ripe", 73, 4000)
    with open_log_on_day(directory, 20, "handheld") as log:
        log.append_still({"counts": make_counts(6, 0, 16)}, "unripe")
        log.append_still({"counts": make_counts(20, 0, 2)}, "ripe")
        log_survey(log, "first seen", 57)
        log_survey(log, "borderline", 59.5, 200, sides=[None])
        log_survey(log, "one side", 80, sides=["left"])
        log_survey(log, "gap", 80, partial=["gap"])
        log.append_still({"counts": make_counts(1, 0, 2)}, MARKUP, overlay=b"not a picture")
        log.start_outage(MARKUP)
        log.end_outage()
        log.start_pass("cut")
        log.append_frame(make_counts(), 0)
        log.append_berries(make_counts(100, 0, 400))
    with open_log_on_day(directory, -21000, "old-pi", trusted=False) as log:
        log_survey(log, "steady", 99)
    return write_report(directory, "--until", TODAY, "--title", MARKUP)
