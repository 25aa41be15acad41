"""The page after a restart, and its corrections."""

import shutil

import pytest
from playwright.sync_api import expect

from berryscope.analysis.live_totals import get_live_totals
from berryscope.storage.log.device import Clock
from tests.support.browser import capture_still, click_button, wait_for_text
from tests.support.cameras import wait_until
from tests.support.daemon import DaemonProcess
from tests.support.rig import ROW, STILLS, log_pass, make_plot_list, open_rig, serve_rig

PLOTS = make_plot_list(12)
WHOLE_SIDE = (pytest.approx(len({berry_id for scene in ROW for berry_id in scene.ids}), abs=5), ())
"""Counting one view twice would add over 20 berries."""


def read_sides(rig):
    """Return the berry count and the reasons of each (plot, side)."""
    return {
        (total.plot, name): (sum(side.counts.values()), side.incomplete_reasons)
        for total in get_live_totals(rig.log.reader)
        for name, side in total.sides.items()
    }


def start_walk(page, rig, label, scenes):
    rig.show_scenes(scenes[0])
    click_button(page, label)
    wait_for_text(page, "#badge", "Counting")
    rig.show_scenes(*scenes)


def end_walk(page):
    click_button(page, "End the walk")
    wait_for_text(page, "#toast", "Saved")


@pytest.fixture(scope="module")
def crashed_log(tmp_path_factory):
    """A copy of the log of a rig that was at `ROW[15]` on the left side of B1."""
    directory = tmp_path_factory.mktemp("running")
    with open_rig(directory, PLOTS) as rig:
        rig.post("walk", side="left")
        rig.show_scenes(*ROW[:16], *[ROW[15]] * 15)
        assert rig.log.flush()
        return shutil.copytree(directory, tmp_path_factory.mktemp("crashed"), dirs_exist_ok=True)


@pytest.fixture
def restarted_rig(page, crashed_log, tmp_path, monkeypatch, request):
    """The rig after a restart, aimed at another bush. By default its clock cannot be trusted, as after a power cut."""
    if getattr(request, "param", "power cut") == "power cut":
        monkeypatch.setattr(Clock, "is_synchronized", lambda self: False)
        monkeypatch.setattr(Clock, "get_kernel_boot_id", lambda self: "next-boot")
    with serve_rig(shutil.copytree(crashed_log, tmp_path / "log"), PLOTS, scene=STILLS[0]) as rig:
        page.goto(rig.address)
        wait_for_text(page, "#doubt", "Left walk interrupted")
        yield rig


@pytest.mark.parametrize("restarted_rig", ["power cut", "same boot"], indirect=True)
def test_pass_resumes_only_on_request_and_at_last_position(page, restarted_rig):
    rig = restarted_rig
    rig.show_scenes(ROW[15], STILLS[0])
    assert rig.get("state")["walk"] is None
    click_button(page, "Resume")
    wait_for_text(page, "#doubt", "Aim at the last bush")
    rig.show_scenes(STILLS[0])
    assert rig.get("state")["walk"] is None
    rig.show_scenes(*ROW[15:])
    end_walk(page)
    assert read_sides(rig) == {("B1", "left"): WHOLE_SIDE}


def test_discarded_interrupted_pass_is_not_resumed(page, restarted_rig):
    click_button(page, "Discard walk")
    wait_for_text(page, "#toast", "Discarded")
    restarted_rig.show_scenes(ROW[15])
    assert restarted_rig.post("resume", resume=True).status_code == 409
    start_walk(page, restarted_rig, "Walk left side", ROW)
    end_walk(page)
    assert read_sides(restarted_rig) == {("B1", "left"): WHOLE_SIDE}


def test_next_plot_cancels_resuming_and_walk_again_recounts(page, restarted_rig):
    click_button(page, "Resume")
    wait_for_text(page, "#doubt", "Aim at the last bush")
    click_button(page, "Next plot")
    wait_for_text(page, "#plot-name", "B2")
    restarted_rig.show_scenes(*ROW[14:17])
    assert (restarted_rig.controller.plot, restarted_rig.get("state")["walk"]) == ("B2", None)

    click_button(page, "Previous plot")
    start_walk(page, restarted_rig, "Walk again", ROW)
    end_walk(page)
    assert read_sides(restarted_rig) == {("B1", "left"): WHOLE_SIDE}


def test_daemon_offers_to_resume_after_sigterm(page, tmp_path):
    with DaemonProcess(tmp_path, page={"port": 0}) as daemon:
        daemon.request_api("plot", {"id": "A1"})
        daemon.request_api("walk", {"side": "left"})
        wait_until(lambda: any(daemon.request_api("state")["walk"]["counts"].values()))
        assert daemon.stop() == 0
    with DaemonProcess(tmp_path, page={"port": 0}) as daemon:
        page.goto(daemon.health["page"][0])
        wait_for_text(page, "#badge", "Not counting")
        expect(page.locator("#main")).to_have_text("Resume")
        assert "cable" not in page.inner_text("body")
        click_button(page, "Not now")
        expect(page.locator("#main")).to_have_text("Capture")


def test_undo_of_discard_walk_continues_pass(page, rig):
    start_walk(page, rig, "Walk left side", ROW[:16])
    click_button(page, "Discard walk")
    click_button(page, "Discard it")
    wait_for_text(page, "#toast", "Walk discarded")
    assert read_sides(rig) == {}
    click_button(page, "Undo")
    wait_for_text(page, "#badge", "Counting")
    rig.show_scenes(*ROW[16:])
    end_walk(page)
    assert read_sides(rig) == {("B1", "left"): WHOLE_SIDE}


def test_stationary_pass_is_partial(page, rig):
    start_walk(page, rig, "Walk left side", [ROW[0]] * 50)
    end_walk(page)
    expect(page.locator("#toast")).to_contain_text("Did not move")
    assert read_sides(rig)["B1", "left"][1] == ("stationary",)


def test_move_and_other_side_ask_about_existing_pass(page, rig):
    def read_counts():
        return {key: count for key, (count, _) in read_sides(rig).items()}

    initial = {("B2", "left"): 464, ("B1", "right"): 600, ("B1", "left"): 694}
    for (plot, side), berries in initial.items():
        log_pass(rig.log, plot, side, berries)
    page.click("#plot-totals")
    page.get_by_role("button", name="Left walk").click()
    click_button(page, "Move")
    page.click("[data-plot=B2]")
    expect(page.get_by_role("alertdialog")).to_contain_text("B2 already has a left walk of 464 berries")
    click_button(page, "Cancel")
    assert read_counts() == initial

    page.click("[data-plot=B2]")
    click_button(page, "Replace it with this one")
    wait_for_text(page, "#item-title", "B2")
    assert read_counts() == {("B2", "left"): 694, ("B1", "right"): 600}
    click_button(page, "Undo")
    wait_for_text(page, "#toast", "Undone")
    assert read_counts() == initial

    click_button(page, "Other side")
    click_button(page, "Swap their sides")
    wait_for_text(page, "#item-title", "Right walk")
    assert read_counts() == initial | {("B1", "right"): 694, ("B1", "left"): 600}


def test_discarding_retake_restores_previous_still(page, rig):
    for index, scene in enumerate(STILLS):
        if index:
            click_button(page, "Retake")
        rig.show_scenes(scene)
        capture_still(page, "Capture again" if index else "Capture")
    click_button(page, "Move or discard")
    click_button(page, "Discard")
    wait_for_text(page, "#toast", "The earlier still counts again")
    (total,) = get_live_totals(rig.log.reader)
    assert [still.counts for still in total.used_stills] == [STILLS[1].berries.counts]


def test_enter_on_mistyped_plot_creates_no_plot(page, rig):
    page.click("#choose")
    page.fill("#search", "B110")
    page.press("#search", "Enter")
    expect(page.locator("#search")).not_to_be_focused()
    wait_for_text(page, "#list", "No plot matches")
    assert rig.controller.plot == "B1"
