import csv
import re
from dataclasses import replace
from types import SimpleNamespace

import cv2
import pytest
from playwright.sync_api import expect

from berryscope.analysis.live_totals import get_live_totals
from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.trait_statistics import compute_cluster_means
from berryscope.phenotype import Phenotype
from berryscope.tables.spreadsheets import MAX_FILE_BYTES
from tests.support.browser import (
    OTHER_SITE,
    PLOT_LIST,
    capture_still,
    click_button,
    launch_firefox,
    wait_for_text,
)
from tests.support.command import run_berryscope
from tests.support.daemon import DaemonProcess, find_free_port
from tests.support.discs import make_disc_segmentation
from tests.support.rig import ROW, STILLS, log_pass, make_plot_list, serve_rig

FIND_LAYOUT_ERRORS = """() =>
[...document.querySelectorAll("button, .button, h1, .reading p, .cell > *")].filter((node) => {
    const box = node.getBoundingClientRect();
    const isSmall = node.matches("button, .button") && Math.min(box.width, box.height) < 48;
    const isCut = node.scrollWidth > node.clientWidth + 1;
    const isOut = box.right > innerWidth || (box.bottom > innerHeight && !node.closest(".rows"));
    return box.width && (isSmall || isCut || isOut);
}).map((node) => node.outerHTML)"""


def search_plot(page, query):
    page.fill("#search", query)
    page.press("#search", "Enter")


def locate_plot_names(page):
    return page.locator("#list [data-plot] strong")


def walk_side(page, rig, side, scenes):
    """Count `side` over `scenes` through the page, and return the logged berry count."""
    rig.show_scenes(scenes[0])
    page.click(f"#walk-{side}")
    wait_for_text(page, "#badge", "Counting")
    rig.show_scenes(*scenes)
    page.click("#main")
    wait_for_text(page, "#toast", f"Saved B1 {side}")
    return sum(get_live_totals(rig.log.reader, "B1")[0].sides[side].counts.values())


def count_current_stills(rig):
    return {day.plot: day.still_count for day in get_live_totals(rig.log.reader) if day.still_count}


def run_main_workflow(page, tmp_path):
    """Uses only CSS selectors, which the page objects of both browsers accept."""
    (tmp_path / "field.csv").write_text(make_plot_list(12))
    with serve_rig(tmp_path) as rig:
        page.goto(rig.address)
        page.wait_for_function("() => document.getElementById('live').naturalWidth > 0")
        page.click("#main")
        page.set_input_files("#file", tmp_path / "field.csv")
        wait_for_text(page, "#toast", "Imported 12 plots")
        search_plot(page, "b1")

        left = walk_side(page, rig, "left", ROW)
        wait_for_text(page, "#plot-totals", "missing")
        assert (page.inner_text("#all-totals"), left > 0) == ("0/12", True)
        right = walk_side(page, rig, "right", ROW[::-1])
        wait_for_text(page, "#all-totals", "1/12")
        percentages = [
            round(100 * side.mature_fraction + 1e-9)
            for _, side in sorted(get_live_totals(rig.log.reader, "B1")[0].sides.items())
        ]
        assert page.inner_text("#plot-totals").split()[:8] == [
            *(
                "Left",
                f"{left:.0f}",
                f"{percentages[0]}%",
                "ripe",
                "Right",
                f"{right:.0f}",
                f"{percentages[1]}%",
                "ripe",
            )
        ]

        rig.show_scenes(STILLS[0])
        page.click("#main")
        wait_for_text(page, "#badge", "Saved")
        assert page.inner_text("#berries") == str(len(STILLS[0].berries))
        page.click("#amend")
        page.click("#item-picture .zoom button")
        page.click("#move")
        page.click("[data-plot=B2]")
        wait_for_text(page, "#item-title", "B2")
        assert [(day.plot, day.cultivar) for day in get_live_totals(rig.log.reader) if day.still_count] == [
            ("B2", "O'Neal")
        ]
        page.click("#discard")
        wait_for_text(page, "#item-doubts", "Discarded")
        assert count_current_stills(rig) == {}
        page.click("#undo")
        wait_for_text(page, "#toast", "Restored")
        assert count_current_stills(rig) == {"B2": 1}

        page.click("#item-screen .back")
        page.click("#results")
        wait_for_text(page, "#progress", "2 of 12 done")
        page.click("[data-plot=B1]")
        page.click("#items button")
        page.wait_for_function("() => document.querySelector('#item-picture img').naturalWidth > 0")
        page.click("#other-side")
        page.click("#answers button")
        wait_for_text(page, "#item-title", "Left walk")
        assert list(get_live_totals(rig.log.reader, "B1")[0].sides) == ["left"]


def test_main_workflow_in_chromium(page, tmp_path):
    run_main_workflow(page, tmp_path)


def test_main_workflow_in_firefox(tmp_path):
    with launch_firefox() as open_page, open_page() as page:
        run_main_workflow(page, tmp_path)


def test_double_tap_triggers_one_action(page, rig):
    def double_tap(selector):
        expect(page.locator(selector)).to_be_enabled()
        expect(page.locator("#shield")).to_be_hidden()
        box = page.locator(selector).bounding_box()
        page.mouse.dblclick(box["x"] + box["width"] / 2 - 20, box["y"] + box["height"] / 2, delay=60)

    double_tap("#main")
    expect(page.locator("#badge")).to_have_text("Saved: still 1")
    double_tap("#another")
    expect(page.locator("#walk-left")).to_be_visible()
    expect(page.locator("#shield")).to_be_hidden()

    assert (rig.get("state")["walk"], rig.controller.plot, count_current_stills(rig)) == (None, "B1", {"B1": 1})


def test_repeating_finished_plot_requires_confirmation(page, rig):
    log_pass(rig.log, "B2", "left", 297)
    click_button(page, "Walk left side")
    wait_for_text(page, "#badge", "Counting")
    rig.show_scenes(*ROW)
    page.click("#choose")
    page.click("[data-plot=B2]")
    expect(page.get_by_role("alertdialog")).to_contain_text("The left side of B2 is walked already: 297 berries")
    click_button(page, "Stay at B1")
    assert rig.get("state")["walk"]["plot"] == "B1"

    page.click("[data-plot=B2]")
    click_button(page, "End the walk, then go to B2")
    expect(page.locator("#toast")).to_contain_text("Saved B1 left")
    expect(page.locator("#plot-name")).to_have_text("B2")
    assert (rig.get("state")["walk"], [day.pass_count for day in get_live_totals(rig.log.reader)]) == (None, [1, 1])


def test_pass_continues_into_next_plot_and_undo_needs_no_confirmation(page, rig):
    click_button(page, "Walk left side")
    wait_for_text(page, "#badge", "Counting")
    rig.show_scenes(*ROW[:16])
    click_button(page, "On to the next plot")
    expect(page.locator("#toast")).to_contain_text("Saved B1 left")
    click_button(page, "Back to the last plot")
    expect(page.locator("#plot-name")).to_have_text("B1")
    rig.show_scenes(*ROW[16:])
    click_button(page, "End the walk")
    expect(page.locator("#plot-totals")).to_contain_text("missing")
    assert [(day.plot, len(day.observations)) for day in get_live_totals(rig.log.reader)] == [("B1", 1)]

    click_button(page, "Discard")
    expect(page.locator("#plot-totals")).not_to_contain_text("missing")
    assert get_live_totals(rig.log.reader) == []


def test_unlisted_plot_persists_and_connection_alert_clears_after_restart(page, tmp_path):
    port = find_free_port()
    with serve_rig(tmp_path, PLOT_LIST, port) as rig:
        page.goto(rig.address)
        page.click("#choose")
        search_plot(page, "Guard row")
        page.get_by_role("button", name="Use “Guard row”").click()
        expect(page.locator("#plot-details")).to_have_text("Not in the plot list")
    page.click("#choose")
    expect(page.get_by_role("alert")).to_contain_text("No connection")

    with serve_rig(tmp_path, PLOT_LIST, port):
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator("#list")).to_contain_text("<img src=x> · row 1 · col 2")
        click_button(page, "Back")
        expect(page.locator("#plot-name")).to_have_text("Guard row")


def test_one_side_plot_is_done_after_one_pass(page, tmp_path):
    with serve_rig(tmp_path, make_plot_list(12), one_side=True) as rig:
        page.goto(rig.address)
        click_button(page, "Walk the plot")
        wait_for_text(page, "#badge", "Counting")
        rig.show_scenes(*ROW[:8])
        click_button(page, "End the walk")
        wait_for_text(page, "#all-totals", "1/12")
        assert not page.is_visible("#walk-right")
        assert [get_plot_status(total).reasons for total in get_live_totals(rig.log.reader)] == [()]
        page.click("#next")
        wait_for_text(page, "#plot-name", "B2")
        assert page.locator("#plot-totals .cell > :first-child").all_inner_texts() == ["Walk", "Stills"]


def test_search_selects_exact_id_and_marks_unlisted_name(page, tmp_path):
    with serve_rig(tmp_path, "plot,row,variety\n1,17,Duke\n117,2,O'Neal\n17,12,Duke\nB12,3,Duke\n") as rig:
        page.goto(rig.address)
        page.click("#choose")
        for query, expected in {"row 2": ["117"], "oneal": ["117"], "17": ["17", "1", "117"]}.items():
            page.fill("#search", query)
            page.wait_for_function("(typed) => document.getElementById('list').innerText.includes(typed)", arg=query)
            expect(locate_plot_names(page)).to_have_text(expected)
        page.press("#search", "Enter")
        expect(page.locator("#plot-name")).to_have_text("17")

        page.click("#choose")
        page.locator("#search").press_sequentially("B1\n")
        expect(page.locator("#search")).not_to_be_focused()
        assert rig.controller.plot == "17"
        page.get_by_role("button", name="Not in the plot list").click()
        expect(page.locator("#choose")).to_have_text(re.compile(r"B1\s+Not in the plot list"))


def test_capture_with_lost_response_is_saved_once(page, rig):
    page.route("**/api/capture*", lambda route: (route.fetch(), route.abort()))
    assert capture_still(page) == len(ROW[0].berries)
    assert count_current_stills(rig) == {"B1": 1}
    expect(page.get_by_role("alert")).to_have_count(0)


def test_capture_with_lost_request_is_not_retried(page, rig):
    page.route("**/api/capture*", lambda route: route.abort(), times=1)
    click_button(page, "Capture")
    expect(page.locator("#notice")).to_contain_text("Nothing was saved")
    assert count_current_stills(rig) == {}
    capture_still(page)
    assert count_current_stills(rig) == {"B1": 1}


def test_progress_and_csv_of_600_plots_span_multi_day_round(page, tmp_path):
    with serve_rig(tmp_path, make_plot_list(600)) as rig:
        for plot, side, days_ago in [("B1", "left", 1), ("B1", "right", 1), ("B2", "left", 1), ("B600", "left", 7)]:
            log_pass(rig.log, plot, side, days_ago=days_ago)
        page.goto(rig.address)
        page.click("#results")
        expect(page.locator("#progress")).to_contain_text("1 of 600 done")
        expect(locate_plot_names(page)).to_have_count(600)
        page.click("#show-unfinished")
        expect(page.locator("#list")).to_have_text(
            re.compile(r"^B2Unfinished.*Left 100 · 33% ripe Right side missing$")
        )

        with page.expect_download() as download:
            page.click("#download")
        rows = list(csv.DictReader(download.value.path().read_text(encoding="utf-8-sig").splitlines()))
        assert [(row["plot"], row["cultivar"]) for row in rows] == [
            ("B600", "Bluecrop"),
            ("B1", "Duke"),
            ("B2", "O'Neal"),
        ]

        click_button(page, "New round")
        click_button(page, "Start a new round today")
        expect(page.locator("#progress")).to_contain_text("0 of 600 done")


def make_fake_phenotyper():
    """Return a phenotype and a fake HPPEM that returns it: clusters of three and two, and two single berries."""
    discs = [(100, 100), (130, 100), (115, 126), (300, 200), (340, 200), (420, 60), (60, 260)]
    phenotype = Phenotype.from_segmentation(make_disc_segmentation([(x, y, 15) for x, y in discs]))
    return phenotype, SimpleNamespace(measure=lambda image, cultivar: phenotype, provenance={"model": "hppem"})


def test_clusters_are_listed_and_zoomable_and_exclude_single_berries(page, tmp_path):
    phenotype, phenotyper = make_fake_phenotyper()
    mean = sum(cluster.compactness for cluster in phenotype.clusters) / 2
    with serve_rig(tmp_path, make_plot_list(12), phenotyper=phenotyper) as rig:
        page.goto(rig.address)
        assert capture_still(page) == 7
        expect(page.locator("#reading")).to_contain_text(f"2 clusters · compactness {mean:.2f}")
        assert compute_cluster_means(get_live_totals(rig.log.reader)[0])["compactness"] == pytest.approx(mean, abs=1e-3)
        page.click("#amend")
        expect(page.locator("#item-reading")).to_contain_text("2.50 berries per cluster. The CSV's cluster_count is")
        image, labels = page.locator("#item-picture img"), page.locator("#item-picture b")
        expect(labels.last).to_be_visible()
        initial_width = image.bounding_box()["width"]
        page.locator("#clusters").get_by_role("button", name="2").click()

        assert image.bounding_box()["width"] > 2 * initial_width
        assert labels.last.bounding_box()["height"] >= 20
        expect(labels.last).to_be_in_viewport()
        assert len(page.context.pages) == 1


def test_quality_flag_is_shown_with_remedy(page, rig):
    rig.detector.ground_truth[0] = replace(ROW[0].berries, too_small=True)
    expect(page.locator("#doubt")).to_contain_text("Berries too small: move closer")
    capture_still(page)
    page.click("#results")
    expect(page.locator("[data-plot=B1]")).to_contain_text(re.compile("Unfinished.*Berries too small"))


def test_unreadable_plot_list_shows_error(page, rig):
    page.click("#choose")
    wait_for_text(page, "#list", "B12")
    for content, expected_error in [
        ("plot\nÅ1\n".encode("cp1252"), "field.csv: is neither a workbook nor CSV in UTF-8; open it in your"),
        (b"x" * (MAX_FILE_BYTES + 1), "field.csv: is over 20 MB; keep only the rows and columns needed"),
    ]:
        (path := rig.log.directory / "field.csv").write_bytes(content)
        page.set_input_files("#file", path)
        expect(page.get_by_role("alert")).to_contain_text(expected_error)
    expect(locate_plot_names(page)).to_have_count(12)


def test_screens_fit_all_viewports_and_load_no_external_resources(page, tmp_path):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url.removeprefix("blob:")))
    with serve_rig(tmp_path, make_plot_list(12), phenotyper=make_fake_phenotyper()[1]) as rig:
        log_pass(rig.log, "B1", "left", 12345)
        page.goto(rig.address)
        steps = {"#walk-left": None, "#retake": "#main", "[data-plot]": "#results", "#items button": "[data-plot=B1]"}
        for selector, button in (steps | {"#discard": "#items button"}).items():
            if button:
                page.click(button)
            expect(page.locator(selector).first).to_be_visible()
            for width, height in [(320, 548), (780, 340), (1024, 768), (390, 720)]:
                page.set_viewport_size({"width": width, "height": height})
                assert page.evaluate(FIND_LAYOUT_ERRORS) == [], (selector, width, height)
    assert all(url.startswith(rig.address) for url in requested_urls)


def test_qr_token_grants_access_and_cross_site_requests_are_rejected(page, tmp_path):
    with DaemonProcess(tmp_path, page={"port": 0, "token": "a long & secret token"}) as daemon:
        address = daemon.health["page"][0]
        assert page.goto(address).status == 401
        run_berryscope("status", "--config", daemon.config, "--qr-file", tmp_path / "code.png")
        page.goto(cv2.QRCodeDetector().detectAndDecode(cv2.imread(str(tmp_path / "code.png")))[0])
        assert page.url == address
        page.locator("#main").click()
        page.get_by_role("searchbox").fill("Typed plot")
        page.keyboard.press("Enter")
        capture_still(page)

        # The same server under another name is another site, as it is after DNS rebinding.
        other_page = page.context.new_page()
        assert other_page.goto(address.replace("127.0.0.1", OTHER_SITE)).status == 401
        other_page.route("**/blank", lambda route: route.fulfill(body="<p>", content_type="text/html"))
        other_page.goto(address.replace("127.0.0.1", OTHER_SITE) + "blank")
        other_page.evaluate(
            """(url) => Promise.allSettled([{ mode: "no-cors" }, { headers: { "X-Berryscope": "1" } }].map((options) =>
                fetch(url, { method: "POST", credentials: "include", body: '{"id": "Other"}', ...options })))""",
            address + "api/plot",
        )
        page.bring_to_front()
        page.reload()
        expect(page.locator("#plot-name")).to_have_text("Typed plot")

    assert "secret" not in daemon.stderr + str(daemon.health)
