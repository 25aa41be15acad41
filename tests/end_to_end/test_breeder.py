"""Plot list -> captures on the page -> sync to a directory -> collect -> report and CSV."""

import csv
import signal

from playwright.sync_api import expect

from tests.support.browser import PLOT_LIST, capture_still, click_button, open_phone_page
from tests.support.command import parse_json_lines, run_berryscope
from tests.support.daemon import DaemonProcess


def test_latest_capture_of_each_plot_is_exported(tmp_path):
    plot_list, drive, collector_log = tmp_path / "field.csv", tmp_path / "stick", tmp_path / "office"
    plot_list.write_text(PLOT_LIST.replace(",", ";"), encoding="utf-8-sig")
    drive.mkdir()

    with open_phone_page() as page, DaemonProcess(tmp_path, page={"port": 0}) as daemon:
        page.goto(daemon.health["page"][0])
        page.locator("#main").click()
        page.locator("#file").set_input_files(plot_list)
        page.locator("#list").get_by_text("Duke").click()
        capture_still(page)
        click_button(page, "Retake")
        displayed_counts = {"0101": capture_still(page, "Capture again")}
        page.locator("#main", has_text="Next plot").click()
        displayed_counts["=1+1"] = capture_still(page)
        expect(page.locator("#all-totals")).to_have_text("2/3")
        daemon.stop(signal.SIGKILL)  # power loss

    run_berryscope("sync", drive, "--log", daemon.log)
    run_berryscope("collect", drive, "--log", collector_log)
    run_berryscope("report", "--log", collector_log, "--output", tmp_path / "report.html")
    export = ["log", "export", "--log", collector_log, "--format"]
    stills = parse_json_lines(run_berryscope(*export, "jsonl", "--kind", "still").stdout)
    run_berryscope(*export, "fieldbook-wide", "--plot-list", plot_list, "--output", tmp_path / "traits.csv")

    assert [(still["plot"], sum(still["counts"].values())) for still in stills] == list(displayed_counts.items())
    with (tmp_path / "traits.csv").open(encoding="utf-8-sig") as file:
        rows = {row["plot_id"]: row for row in csv.DictReader(file)}
    assert float(rows["0101"]["per_still_visible"]) == displayed_counts["0101"] > 0
    assert float(rows["'=1+1"]["per_still_visible"]) == displayed_counts["=1+1"]
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "0101" in report and "data:image/jpeg" in report
