"""The report's filters, navigation state and print layout, and the cluster summary's."""

import re
from datetime import timedelta

import numpy as np
import pytest

from berryscope.analysis.exports.cluster_summary import render_summary_page
from berryscope.analysis.trait_statistics import CLUSTER_COLUMNS, ClusterTable
from tests.support.browser import get_texts, print_pages, wait_for_text
from tests.support.farms import FIRST_DAY, log_survey, open_log_on_day, simulate_farm, write_report
from tests.support.field_logs import make_counts


def write_cluster_summary(path, cultivars_by_day):
    table, random = ClusterTable(single_cluster=False), np.random.default_rng(0)
    for day, cultivars in cultivars_by_day.items():
        for cultivar in list(cultivars) * 6:
            traits = {"count": 2 + day + int(random.integers(9)), "maturity": random.random(), "compactness": 0.5}
            identity = {"cultivar": f"Cultivar {cultivar}", "date": str(FIRST_DAY + timedelta(day))}
            table.summarized_rows.append(dict.fromkeys(CLUSTER_COLUMNS) | traits | identity)
    path.write_text(render_summary_page(table.group_clusters(), "model", []), encoding="utf-8")
    return path.as_uri()


def test_printed_map_names_600_plots_on_whole_sheets(desktop_page, trial):
    desktop_page.goto(trial)
    desktop_page.add_style_tag(content="#paper :is(#plots, #days, .cards) { display: none }")  # 45 pages
    map_pages = [text for text in print_pages(desktop_page) if re.search("Map( sheet|:)|Metres along", text)]
    assert all(len(re.findall("Map( sheet|:)", text)) == text.count("Metres along") for text in map_pages)
    assert sorted(int(number) for text in map_pages for number in re.findall(r"B(\d+)", text)) == [*range(1, 601)]


def test_printed_map_of_20_rows_is_on_one_page(desktop_page, tmp_path):
    plot_list = simulate_farm(tmp_path, rows=20, plots_in_row=1, days=2, distance_m=50)
    desktop_page.goto(write_report(tmp_path, "--plot-list", plot_list, "--until", "2027-07-04"))
    (text,) = [text for text in print_pages(desktop_page) if "Map:" in text]
    assert "Metres along" in text and " ".join(f"B{number}" for number in range(1, 21)) in text


def test_printed_summary_repeats_table_header_and_axes(desktop_page, tmp_path):
    desktop_page.goto(write_cluster_summary(tmp_path / "summary.html", {0: range(20), 1: range(20, 40)}))
    pages = print_pages(desktop_page)
    table_pages = [text for text in pages if re.search(r"\d ± \d", text)]
    assert len(table_pages) > 1 and all("Cultivar n clusters Visible berries" in text for text in table_pages)
    assert sum(text.count("% ripe (") for text in pages) == 2
    assert all(text.count("% ripe (") == text.count("0 20 40 60 80 100") for text in pages)


def test_summary_has_one_table_per_round_and_shared_axes(desktop_page, tmp_path):
    cultivars_by_day = {0: [1, 2], 1: [2, 3, 4], 2: [5], 5: [1, 2], 20: [6]}
    desktop_page.goto(write_cluster_summary(tmp_path / "summary.html", cultivars_by_day))
    headings = [heading.removeprefix("By cultivar, ") for heading in get_texts(desktop_page, "h2:has(+ .table)")]
    assert headings == ["2027-07-01 to 2027-07-03", "2027-07-06", "2027-07-21"]
    assert get_texts(desktop_page, "tbody td:first-of-type")[:5] == ["6", "12", "6", "6", "6"]
    axes = get_texts(desktop_page, "figure svg:last-child")
    assert axes == axes[:3] * 3


def test_cultivar_means_follow_search(shared_page, farm):
    shared_page.goto("about:blank")
    shared_page.goto(f"{farm}#view=cultivars")
    shared_page.fill("#search", "steady")
    assert get_texts(shared_page, "#cultivar-table tbody tr") == ["Duke 1 0 50% n = 1 50 n = 1"]
    points = shared_page.evaluate("echarts.getInstanceByDom(window['cultivar-curves']).getOption().series[0].data")
    assert points[-1]["value"][1] == pytest.approx(50)


def test_mean_curve_is_smooth_with_staggered_survey_days(shared_page, tmp_path):
    for day in range(6):
        with open_log_on_day(tmp_path, day) as log:
            log_survey(log, *(("early", 80) if day % 2 else ("late", 20)))
    shared_page.goto(write_report(tmp_path, "--until", "2027-07-06"))
    assert shared_page.evaluate("computeMeanCurve(report.plots).map(({ mean }) => mean)") == [50] * 6


@pytest.mark.parametrize(
    ("view", "sort_button", "names"),
    [
        ("plots", "#sort-plot-table-2", "tbody th"),
        ("days", "#sort-day-table-1", "tbody th"),
        ("pick", None, ".card strong"),
    ],
)
def test_next_follows_order_of_view(desktop_page, trial, view, sort_button, names):
    desktop_page.goto("about:blank")
    desktop_page.goto(f"{trial}#view={view}")
    if sort_button:
        desktop_page.click(sort_button)
    first, second = get_texts(desktop_page, names)[:2]
    desktop_page.get_by_text(first, exact=True).click()
    assert desktop_page.get_attribute("a[rel=next]", "aria-label") == f"Next plot: {second}"


def test_map_card_leaves_plot_visible_and_back_keeps_selection_and_zoom(shared_page, trial):
    page = shared_page
    page.goto("about:blank")
    page.goto(f"{trial}#view=map")
    for _ in range(3):
        page.click("#zoom-in")
    label = page.locator("#site text").get_by_text("B286")
    page.evaluate("(top) => scrollBy(0, top - innerHeight + 40)", label.bounding_box()["y"])
    box = label.bounding_box()
    page.touchscreen.tap(box["x"] + 5, box["y"] + 5)
    wait_for_text(page, "#map-choice strong", "B286")
    box = label.bounding_box()
    assert 0 < box["y"] < page.locator("#map-choice").bounding_box()["y"] - box["height"]

    page.click("#map-choice .card")
    wait_for_text(page, "#plot h2", "B286")
    page.go_back()
    wait_for_text(page, "#map-choice strong", "B286")
    assert label.bounding_box() == pytest.approx(box, abs=1)


def test_mean_per_still_equals_export(shared_page, tmp_path):
    with open_log_on_day(tmp_path, 0) as log:
        for counts in [(11, 7, 7), (11, 7, 6), (10, 6, 8)]:
            log.append_still({"counts": make_counts(*counts)}, "A")
    shared_page.goto(write_report(tmp_path, "--until", "2027-07-01") + "#plot=A")
    assert get_texts(shared_page, "#plot .tile")[1].startswith("24.33 berries a still")
    assert "24.33 a still" in shared_page.inner_text("#plot-day-table")
