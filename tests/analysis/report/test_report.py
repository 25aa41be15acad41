"""The report in browsers."""

import re

import numpy as np
import pytest

from berryscope.analysis.yield_model import YIELD_MODEL_FILE_NAME, Weighing, YieldModel
from tests.support.browser import BROWSERS, get_texts, wait_for_text
from tests.support.command import run_berryscope
from tests.support.farms import MARKUP, log_survey, make_position, open_log_on_day, write_report
from tests.support.field_logs import make_counts

VIEWS = ("pick", "plots", "cultivars", "map", "days", "rigs")


@pytest.fixture
def page(shared_page, farm):
    shared_page.goto(f"{farm}#view=pick")
    return shared_page


def get_cards(page, status):
    return dict(zip(get_texts(page, f"#{status} .card strong"), get_texts(page, f"#{status} .card"), strict=True))


def open_view(page, view):
    page.click(f"nav a[href='#view={view}']")
    page.wait_for_function("(view) => document.querySelector('[aria-current=page]').hash.endsWith(view)", arg=view)


def test_plateaued_new_and_harvested_plots_are_coming_up(page):
    coming = get_cards(page, "coming")
    assert list(coming) == ["plateau", "first seen", "steady", "picked"]
    assert "Any day now" in coming["plateau"] and re.search(r"Ready about 2[3-6] Jul", coming["steady"])


def test_every_plot_has_a_forecast_under_noise(shared_page, tmp_path):
    random = np.random.default_rng(0)
    for day in range(9):
        with open_log_on_day(tmp_path, day) as log:
            for plot in range(12):
                log_survey(log, f"P{plot}", 100 / (1 + np.exp(0.12 * (12 - day))) + random.normal(0, 2), sides=[None])
    shared_page.goto(write_report(tmp_path, "--until", "2027-07-09"))
    coming = get_cards(shared_page, "coming")
    assert len(coming) == 12 and all(re.search(r"Ready about 1[4-9] Jul", card) for card in coming.values())


def test_small_still_does_not_override_survey(page):
    assert get_cards(page, "later")["unripe"].startswith("10% unripe 400 ripe on 20 Jul Its newest result is not used")
    assert get_cards(page, "ready")["ripe"].startswith("73% ripe")


def test_plot_surveyed_18_days_ago_is_stale(page):
    assert list(stale := get_cards(page, "stale")) == ["forgotten", "forgotten too"]
    assert all("Stale: seen 18 days ago" in card and "Ready" not in card for card in stale.values())


def test_incomplete_counts_are_flagged_on_cards(page):
    ready = get_cards(page, "ready")
    assert ready["cut"].endswith("The pass was cut short") and ready["one side"].endswith("Only one side was walked")
    assert ready["gap"].endswith("no pictures for a while")


def test_displayed_percent_matches_status(page):
    assert get_cards(page, "ready")["borderline"] == "60% borderline 119 ripe on 21 Jul"


def test_results_dated_1970_are_listed_as_misdated(page):
    assert "2 results set apart" in get_texts(page, ".warning")[0]
    labels = get_texts(page, "#ripening-curves text")
    assert any("Jul" in label for label in labels) and not any("19" in label and "Jul" not in label for label in labels)
    page.click(".warning a")
    wait_for_text(page, "#misdated", "1 Jan 1970")


def test_rigs_and_curves_show_model_changes(page, farm):
    open_view(page, "rigs")
    assert (
        "adapted (18 Jul to 21 Jul) Earlier or also: blbe-n (3 Jul to 15 Jul)" in get_texts(page, "#rig-table tr")[-1]
    )
    page.goto(f"{farm}#plot=plateau")
    wait_for_text(page, "#plot-day-table tr:nth-child(2)", "Model changed to adapted")
    assert get_texts(page, "#plot-curve text").count("New model") == 1
    assert "50 berries per metre over about 20 m" in get_texts(page, "#plot .tile")


def test_cultivars_show_mean_sd_and_curves(page):
    open_view(page, "cultivars")
    assert get_texts(page, "#cultivar-table tbody tr") == [
        "Duke 2 0 54% ± 5.7 n = 2 50 ± 0.0 n = 2",
        "O'Neal 1 0 38% n = 1 50 n = 1",
    ]
    assert get_texts(page, "#cultivar-ripening .key span") == ["Duke", "O'Neal"]


def test_page_fits_320_pixels_makes_no_requests_and_escapes_names(open_page, farm):
    with open_page(320) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(farm)
        assert get_texts(page, "h1") == [MARKUP] and "kg" not in page.inner_text("main")
        page.click("#few .card")
        wait_for_text(page, "#plot h2", MARKUP)
        for view in VIEWS:
            open_view(page, view)
            elements = "[...document.querySelectorAll('nav a, main *:not(svg *)')]"
            assert (
                page.evaluate(f"Math.max(...{elements}.map((element) => element.getBoundingClientRect().right))") <= 320
            ), view
        assert MARKUP in page.inner_text("#gaps")
    assert requests == [farm]


def test_print_layout_has_all_views_and_days(open_page, farm):
    with open_page(1100) as page:
        page.goto(farm)
        page.evaluate("addEventListener('beforeprint', () => (window.printed = paper.cloneNode(true)))")
        assert page.pdf().startswith(b"%PDF") and not get_texts(page, "#paper *")
        page.evaluate("paper.append(printed.firstChild)")
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 690, "height": 900})
        assert [title.partition(" ")[0] for title in get_texts(page, "#paper #days h3")] == [
            "21",
            "20",
            "18",
            "15",
            "12",
            "9",
            "3",
        ]
        assert {"Ready to pick5", "Plots13", "Cultivars2", "Rigs"} <= set(get_texts(page, "#paper h2"))
        assert page.locator("#paper img").count() == 1
        assert page.locator("#paper .chart svg").count() == 3 and not page.is_visible("main")
        assert page.evaluate("document.documentElement.scrollWidth") <= 690


def test_map_rows_3_m_apart_are_tappable_despite_gps_outliers(shared_page, tmp_path):
    with open_log_on_day(tmp_path, 0) as log:
        for row in range(12):
            end = make_position(900, 500) if row == 4 else make_position(100, 3 * row)
            log_survey(log, f"Row {row + 1}", 50, distance_m=100, ends=(make_position(0, 3 * row), end))
        log.position = {"lat": 0, "lon": 0}
        log.append_still({"counts": make_counts(50)}, "stray")
    page = shared_page
    page.goto(write_report(tmp_path, "--until", "2027-07-01") + "#view=map")
    assert [option.partition(" at ")[0] for option in get_texts(page, "#map option")] == ["12 plots", "stray"]
    for row in range(1, 13):
        label = page.locator("#site text").get_by_text(f"Row {row}", exact=True)
        label.evaluate("(label) => label.scrollIntoView({block: 'center'})")
        box = label.bounding_box()
        page.touchscreen.tap(box["x"] + 5, box["y"] + 5)
        wait_for_text(page, "#map-choice strong", f"Row {row}")
        assert get_texts(page, "#map-choice strong") == [f"Row {row}"]


def test_map_draws_each_plot_in_one_color(shared_page, trial):
    shared_page.goto(f"{trial}#view=map")
    series = shared_page.evaluate("echarts.getInstanceByDom(site).getOption().series")
    lines = [line["data"] for line in series if line["type"] == "line"]
    assert len(lines) > 1 and sum(points.count([None, None]) for points in lines) == 600


def test_navigation_with_600_plots(shared_page, trial):
    page = shared_page
    page.goto(trial)
    assert page.evaluate("document.documentElement.scrollHeight") < 6000
    page.click("#more-ready")
    assert len(get_cards(page, "ready")) == int(page.inner_text("#ready .count")) > 12
    open_view(page, "map")
    assert "B286" not in get_texts(page, "#site text")
    for _ in range(3):
        page.click("#zoom-in")
    assert "B286" in get_texts(page, "#site text")
    page.locator("#site text").get_by_text("B286").scroll_into_view_if_needed()
    before = page.locator("#site text").get_by_text("B286").bounding_box()
    page.mouse.move(before["x"], before["y"])
    page.mouse.down()
    page.mouse.move(before["x"] - 80, before["y"], steps=4)
    page.mouse.up()
    label = "[...site.querySelectorAll('text')].find((element) => element.textContent === 'B286')"
    moved = f"(x) => {label}.getBoundingClientRect().x < x"
    page.wait_for_function(moved, arg=before["x"] - 10)
    open_view(page, "plots")
    for text, first, count in (("17", "B17", 46), ("b1", "B1", 111), ("row 2", "B31", 30), ("oneal", "B2", 120)):
        page.fill("#search", text)
        assert (get_texts(page, "#plot-table tbody th")[0], int(page.inner_text("#plots .count"))) == (first, count)
    page.fill("#search", "nowhere")
    page.click("#no-match button")
    assert page.inner_text("#plots .count") == "600"


def test_yield_per_plot_and_total(shared_page, tmp_path):
    with open_log_on_day(tmp_path, 0) as log:
        log_survey(log, "A", 70)
        log_survey(log, "B", 30)
        log_survey(log, "C", 80, sides=["left"])
    weighings = [Weighing(plot="X", day="2027-06-20", kilograms=kg, ripe=1000, models=["blbe-n"]) for kg in (9, 10, 11)]
    YieldModel(sides=2, weighings=weighings).save(tmp_path / YIELD_MODEL_FILE_NAME)
    shared_page.goto(write_report(tmp_path, "--until", "2027-07-01"))
    warning = "Leaves out 1 plot with no whole, recent count"
    assert get_texts(shared_page, ".tile.weight") == [
        f"7 kgin the ready plots likely 5 to 9.8 kg {warning}",
        f"10 kgripe in all plots likely 7.6 to 13 kg {warning}",
    ]
    assert "7 kg" in get_cards(shared_page, "ready")["A"] and "kg" not in get_cards(shared_page, "ready")["C"]


def test_results_without_plot_and_empty_selection(shared_page, tmp_path):
    with open_log_on_day(tmp_path, 0) as log:
        log_survey(log, None, 40, sides=[None], source="walk.mp4", ends=(make_position(0, 0), make_position(20, 0)))
    shared_page.goto(write_report(tmp_path))
    assert get_texts(shared_page, "#unnamed tbody tr")[0].endswith("walk.mp4 40% 1,000 400 50 1 pass · 20 m")
    open_view(shared_page, "map")
    shared_page.goto(write_report(tmp_path, "--since", "2030-01-01", name="empty.html"))
    assert get_texts(shared_page, "main h2") == ["Nothing counted yet"]


def test_ready_at_rejects_a_fraction(tmp_path):
    assert "pass 60" in run_berryscope("report", "--ready-at", "0.6", check=False, cwd=tmp_path).stderr


def run_main_workflow(page, farm):
    """Filter, sort, find a plot, and zoom into its image."""
    page.goto(farm)
    assert "ripe" in get_cards(page, "ready")
    open_view(page, "plots")
    page.select_option("#cultivar", "Duke")
    assert get_texts(page, "#plot-table tbody th") == ["plateau", "steady"]
    page.select_option("#cultivar", "")
    page.select_option("#status", "coming")
    page.click("#sort-plot-table-2")
    assert get_texts(page, "#plot-table tbody th") == ["plateau", "first seen", "steady", "picked"]
    page.click("#sort-plot-table-2")
    assert get_texts(page, "#plot-table tbody th")[0] == "picked"
    open_view(page, "map")
    assert "plateau" in get_texts(page, "#site text")
    page.fill("#search", "Plateau")
    page.press("#search", "Enter")
    wait_for_text(page, "#plot h2", "plateau")
    assert "Ready at 60%" in get_texts(page, "#plot-curve text")
    page.click("#plot-pictures button")
    page.wait_for_function("() => document.querySelector('dialog[open] img')?.naturalWidth === 1280")
    page.click("dialog img")
    assert page.evaluate("() => document.querySelector('dialog img').clientWidth") > 2000
    page.click("dialog button")
    page.click("a[rel=next]")
    wait_for_text(page, "#plot h2", "ripe")


def test_main_workflow_in_chromium(open_page, farm):
    with open_page(1100) as page:
        run_main_workflow(page, farm)


def test_main_workflow_in_firefox(farm):
    with BROWSERS["firefox"]() as open_page, open_page(1100) as page:
        run_main_workflow(page, farm)
