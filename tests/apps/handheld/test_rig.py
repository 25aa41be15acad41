import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pytest

from berryscope.apps.handheld import results
from berryscope.apps.handheld.address import get_page_token
from berryscope.apps.handheld.plots import PageChoices, PlotSelector, read_plot_entries
from berryscope.apps.handheld.rounds import find_round_start
from berryscope.apps.handheld.search import search_plots
from berryscope.apps.handheld.settings import PageSection
from berryscope.errors import BerryscopeError
from tests.support.browser import PLOT_LIST
from tests.support.cameras import wait_until
from tests.support.daemon import DaemonProcess, read_records_of_kind
from tests.support.rig import CSRF_HEADERS, ROW, STILLS, log_pass, make_plot_list, open_rig


def test_retake_replaces_still_after_restart(tmp_path):
    with open_rig(tmp_path) as rig:
        rig.upload_plot_list(PLOT_LIST)
        rig.post("plot", id="å-3")
        kept = rig.capture_still(STILLS[0], plot="Å-3").json["still"]
        replaced = rig.capture_still(STILLS[1], plot="Å-3").json["still"]
    with open_rig(tmp_path) as rig:
        state = rig.capture_still(STILLS[2], plot="Å-3", replaces=replaced["id"]).json
        assert rig.capture_still(STILLS[2], plot="Å-3", replaces=replaced["id"]).status_code == 409
        assert [item["id"] for item in rig.get("plot", id="Å-3")["items"]] == [state["still"]["id"], kept["id"]]
        assert rig.log.reader.get_record(state["still"]["id"])["cultivar"] == "Legacy"

    assert state["still"]["counts"] == STILLS[2].berries.counts
    ripe, berries = (
        sum(map(count, (STILLS[0].berries, STILLS[2].berries))) for count in (lambda b: b.counts["mature"], len)
    )
    assert state["plot"]["stills"] == {"count": 2, "ripe_share": ripe / berries, "doubts": []}


def test_capture_is_idempotent_per_request_key(tmp_path):
    with open_rig(tmp_path, PLOT_LIST) as rig, ThreadPoolExecutor() as pool:
        assert rig.get("state", request="key")["capture"] == {"request": "key", "is_under_way": False, "still": None}
        list(pool.map(lambda _: rig.controller.capture_still("0101", None, "key"), range(3)))
    with open_rig(tmp_path, PLOT_LIST) as rig:
        rig.post("plot", id="Å-3")
        response = rig.post("capture", plot="0101", request="key").json

    assert [still["id"] for still in read_records_of_kind(tmp_path, "still")] == [response["capture"]["still"]]


def test_capture_fails_for_stale_plot_or_missing_frame(tmp_path):
    with open_rig(tmp_path) as rig:
        rig.post("plot", id="A2")
        assert "moved to plot A2" in rig.capture_still(STILLS[0], plot="A1").text
        rig.scene = BerryscopeError("unplugged")
        wait_until(lambda: rig.controller.viewfinder.latest_result is None)
        assert "no picture, so nothing was saved: " in rig.post("capture", plot="A2").text
        assert rig.get("state")["live"] is None

    assert not read_records_of_kind(tmp_path, "still")


def test_camera_outage_flags_pass_in_every_response(tmp_path):
    with open_rig(tmp_path, make_plot_list(4)) as rig:
        rig.post("walk", side="left")
        rig.show_scenes(*ROW[:12])
        rig.scene = BerryscopeError("unplugged")
        wait_until(lambda: rig.controller.viewfinder.latest_result is None)
        state = rig.post("walk", side=None).json
        views = [
            state["ended"],
            state["plot"]["sides"][0],
            rig.get("plots")["plots"][0],
            *rig.get("plot", id="B1")["items"],
        ]
    assert [view["doubts"][0]["code"] for view in views] == ["gap"] * 4


def test_invalid_requests_return_error_and_keep_state(tmp_path):
    with open_rig(tmp_path) as rig:
        rig.upload_plot_list(PLOT_LIST)
        assert "field.csv, line 3: repeats 'A'" in rig.upload_plot_list("plot_id\nA\na\n").text
        assert [rig.post("plot", id=name).status_code for name in (" ", "x" * 201, "x" * 5000)] == [400, 400, 413]
        assert "no longer holds" in rig.post("correct", id="nothing", void=True).text
        assert [plot["id"] for plot in rig.get("plots")["plots"]] == ["0101", "=1+1", "Å-3"]
        assert rig.get("state")["plot"]["id"] == "0101"


def test_plot_status_uses_complete_passes_of_current_round(tmp_path):
    with open_rig(tmp_path, make_plot_list(4)) as rig:
        for walk in [("b1", "left", 100, 1), ("B1", "right", 90), ("B1", "left", 20, 0, ["gap"]), ("B2", "left", 50)]:
            log_pass(rig.log, *walk)
        log_pass(rig.log, "B3", "left", 70, partial=["too_small"]), log_pass(rig.log, "B3", "right", 80)
        log_pass(rig.log, "B4", "left", days_ago=8), log_pass(rig.log, "Guard", "left")
        listing = rig.get("plots")

    assert [(plot["id"], plot["status"], [flag["code"] for flag in plot["doubts"]]) for plot in listing["plots"]] == [
        ("B1", "done", []),
        ("B2", "unfinished", ["missing_side"]),
        ("B3", "unfinished", ["too_small"]),
        ("B4", "todo", []),
        ("Guard", "unfinished", ["missing_side"]),
    ]
    assert [side["berries"] for side in listing["plots"][0]["sides"]] == [100, 90]
    assert (listing["progress"]["done"], listing["progress"]["unfinished"]) == (1, 2)


def test_plot_list_is_paginated_and_opens_at_current_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "PAGE_SIZE", 5)
    with open_rig(tmp_path, make_plot_list(12)) as rig:
        rig.post("plot", id="B7")
        current_page = rig.get("plots")
        pages = [
            rig.get("plots", start=current_page["earlier"]),
            current_page,
            rig.get("plots", start=current_page["later"]),
        ]
    assert [plot["id"] for page in pages for plot in page["plots"]] == [f"B{n}" for n in range(1, 13)]
    assert pages[0]["earlier"] is pages[2]["later"] is None


@pytest.mark.parametrize(
    ("worked", "chosen", "start"),
    [
        ([], None, 0),
        ([1, 2], None, 2),
        ([3, 10], None, 3),
        ([7, 8], None, 0),
        ([1, 4], (1, 1), 1),
        ([7], (7, 0), 7),
        ([1, 9], (9, 9), 1),
    ],
)
def test_round_starts_after_long_break_or_at_chosen_date(worked, chosen, start):
    today = date(2026, 6, 20)
    since, chosen_on = (today - timedelta(days) for days in chosen) if chosen else (None, None)
    choices = PageChoices(round_start=since, round_chosen_on=chosen_on)
    assert find_round_start([today - timedelta(days) for days in worked], today, choices) == today - timedelta(start)


@pytest.mark.parametrize(
    ("query", "first", "count", "exact_match"),
    [
        ("b1", "B1", 32, "B1"),
        ("B 017", "B17", 1, "B17"),
        ("17", "B17", 6, None),
        ("row 2", "B5", 4, None),
        ("Row2 column 3", "B7", 1, None),
        ("oneal", "B2", 40, None),
        ("o\u2019neal row 1", "B2", 1, None),
        ("crop", "B3", 40, None),
        ("B121", None, 0, None),
        ("?", None, 0, None),
    ],
)
def test_search_ranks_matching_plots(query, first, count, exact_match):
    entries = read_plot_entries(make_plot_list(120).encode(), None)
    matches = search_plots(query, {plot: entry.details for plot, entry in entries.items()})
    assert (next(iter(matches.plots), None), len(matches.plots), matches.exact_match) == (first, count, exact_match)


def test_without_token_only_loopback_same_origin_is_allowed(tmp_path):
    with open_rig(tmp_path) as rig:
        for host, status in [("localhost:8642", 200), ("[::1]:1", 200), ("rebound.test", 403), ("127.0.0.1.test", 403)]:
            assert rig.client.get("/api/state", headers={"Host": host}).status_code == status
        for headers in ({}, {**CSRF_HEADERS, "Origin": "http://localhost:3000"}, {**CSRF_HEADERS, "Origin": "null"}):
            assert rig.client.post("/api/plot", json={"id": "A1"}, headers=headers).status_code == 403
        response = rig.client.get("/api/state")
        assert response.json["plot"] is None
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def test_configured_token_is_required_on_every_route(tmp_path):
    with open_rig(tmp_path, token="the-right-token") as rig:
        for path in ("/", "/static/page.js", "/api/state", "/api/live.jpg", "/api/results.csv", "/?token=wröng"):
            assert rig.client.get(path).status_code == 401
        assert rig.post("plot", id="A1").status_code == 401
        assert "HttpOnly" in rig.client.get("/?token=the-right-token").headers["Set-Cookie"]
        assert rig.post("plot", id="A1").status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "10.42.0.1", "rig.local", "::"])
def test_non_loopback_host_gets_persistent_private_token(berryscope_home, host):
    token = get_page_token(PageSection(host=host))

    assert len(token) >= 20 and token == get_page_token(PageSection(host=host))
    assert not (berryscope_home / "page-token").stat().st_mode & stat.S_IRWXO
    assert get_page_token(PageSection()) is None


def test_newer_of_configured_and_imported_list_is_used(tmp_path):
    (configured := tmp_path / "plots.csv").write_text("plot_id\nA\n")
    page = PageSection(plots=configured)
    PlotSelector(page, tmp_path).import_list(b"plot_id\nB\n", "phone.csv")
    assert PlotSelector(page, tmp_path).current == "B"

    configured.write_text("plot_id\nC\n")

    assert PlotSelector(page, tmp_path).current == "C"


def test_hppem_stills_include_clusters(tmp_path):
    with DaemonProcess(tmp_path, page={"port": 0, "stills": "hppem"}) as daemon:
        daemon.wait_for_frames(1)
        daemon.request_api("plot", {"id": "A1"})
        still_json = daemon.request_api("capture", {"plot": "A1"})["still"]

    (still,) = read_records_of_kind(daemon.log, "still")
    assert still["model"].startswith("hppem")
    assert (
        sum(cluster["count"] for cluster in still_json["clusters"]) + still["lone_berries"] == len(still["berries"]) > 0
    )
