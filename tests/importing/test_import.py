"""`berryscope import` in-process with a ground-truth detector, and once as a subprocess that is killed."""

import json
import shutil
import signal
import subprocess
from contextlib import nullcontext
from datetime import date
from random import Random

import numpy as np
import pytest
from typer.testing import CliRunner

from berryscope import stream
from berryscope.analysis.plot_status import get_plot_status
from berryscope.apps.cli.collect import app as collect_app
from berryscope.apps.cli.import_ import app
from berryscope.apps.cli.sync import app as sync_app
from berryscope.storage.log import FieldLog
from berryscope.storage.log.current import read_records
from tests.support.cameras import use_time_zone
from tests.support.cards import POSITION, write_clip, write_photo
from tests.support.command import COMMAND, parse_json_lines, run_berryscope
from tests.support.daemon import read_records_of_kind
from tests.support.fake_stream import GroundTruthDetector, read_plot_days, simulate_scenes

ROW, STILL = simulate_scenes(24), simulate_scenes(1, seed=1)[0]
FRAMES = [scene.picture for scene in ROW]


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    """A pass in two chapters, the same row a week later, and a still."""
    directory = tmp_path_factory.mktemp("card")
    write_clip(directory / "GX010001.MP4", FRAMES[:12], taken="2026-06-14T12:00:00Z")
    write_clip(directory / "GX020001.MP4", FRAMES[12:], taken="2026-06-14T12:00:01Z")
    write_clip(directory / "GX010002.MP4", FRAMES, taken="2026-06-21T12:00:00Z")
    write_photo(directory / "IMG_0001.JPG", STILL.picture, taken="2026:06:28 10:00:00")
    return directory


@pytest.fixture
def run_import(tmp_path, monkeypatch):
    def open_fake_detector(model, *_, **__):
        return nullcontext(GroundTruthDetector([*ROW, STILL], model or "oracle"))

    def run_import(*arguments, status=0, log="log"):
        command_line = [*map(str, arguments), "--log", str(tmp_path / log)]
        result = CliRunner().invoke(app, command_line, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    monkeypatch.setattr("berryscope.inference.detector.Detector", open_fake_detector)
    return run_import


def parse_outcomes(result):
    return {line["files"][0].rpartition("/")[2]: line["outcome"] for line in parse_json_lines(result.stdout)}


def list_surveys(log):
    return [(str(total.day), total.plot, total.pass_count, total.still_count) for total in read_plot_days(log)]


def test_each_file_keeps_its_own_date_and_position(run_import, card, tmp_path):
    result = run_import(card, "--plot", "A1")

    assert list_surveys(tmp_path / "log") == [
        ("2026-06-14", "A1", 1, 0),
        ("2026-06-21", "A1", 1, 0),
        ("2026-06-28", "A1", 0, 1),
    ]
    in_chapters, single_file, still = totals = read_plot_days(tmp_path / "log")
    assert sum(in_chapters.counts.values()) == pytest.approx(sum(single_file.counts.values()), rel=0.05)
    assert sum(single_file.counts.values()) > len(ROW[0].berries) and still.pooled_still_counts == STILL.berries.counts
    assert [(total.position, get_plot_status(total).reasons) for total in totals] == [(pytest.approx(POSITION), ())] * 3
    assert "2026-06-14" in result.stdout and "Files: 4 counted" in result.stderr


def test_reimport_counts_once_and_applies_corrections(run_import, card, tmp_path):
    log, copy = tmp_path / "log", shutil.copytree(card, tmp_path / "copy")
    run_import(card, "--plot", "A1")
    assert set(parse_outcomes(run_import(copy, card, "--json")).values()) == {"already counted", "left out"}
    assert (len(read_records_of_kind(log, "still")), len(read_records_of_kind(log, "pass_end"))) == (1, 2)

    assert set(parse_outcomes(run_import(card, "--plot", "B2", "--correct", "--json")).values()) == {"corrected"}
    with FieldLog(log) as field_log:
        field_log.append_correction(field_log.reader.list_observations()[0].id, void=True)
    assert set(parse_outcomes(run_import(card, "--plot", "a1", "--json")).values()) == {"already counted"}
    assert set(parse_outcomes(run_import(card, "--model", "newer", "--json")).values()) == {"counted"}

    assert list_surveys(log) == [("2026-06-21", "B2", 1, 0), ("2026-06-28", "B2", 0, 1)]
    assert {model for total in read_plot_days(log) for model in total.models} == {"newer"}


def test_reimport_under_another_plot_updates_cultivar(run_import, card, tmp_path):
    def import_photo(*options):
        notes = run_import(card / "IMG_0001.JPG", *options).stderr
        (total,) = read_plot_days(tmp_path / "log")
        return total.plot, total.cultivar, "were kept" in notes

    import_photo("--plot", "A1", "--cultivar", "Duke")
    assert import_photo("--plot", "A2", "--cultivar", "Duke", "--correct") == ("A2", "Duke", False)
    assert import_photo("--plot", "A1") == ("A2", "Duke", True)
    assert import_photo("--plot", "B7", "--again") == ("A2", "Duke", True)
    assert import_photo("--plot", "B7", "--again", "--correct") == ("B7", None, False)


def test_later_chapter_joins_its_pass(run_import, card, tmp_path):
    for name in ("GX010001.MP4", "GX020001.MP4"):
        run_import(shutil.copy(card / name, tmp_path), "--plot", "A1")
    (observation,) = read_plot_days(tmp_path / "log")[0].observations
    assert len(observation.digests) == 2


def test_untagged_file_warns_and_accepts_date_option(run_import, tmp_path):
    photo = write_photo(tmp_path / "bare.jpg", STILL.picture)
    assert "dated by the modification time" in run_import(photo, "--plot", "A1").stderr
    assert read_plot_days(tmp_path / "log")[0].day == date.today()
    for options in (["14.6.2026"], ["15.6.2026", "--correct"], ["16.6.2026"]):
        run_import(photo, "--date", *options)
    assert "modification time" not in run_import(photo, "--again").stderr
    assert list_surveys(tmp_path / "log") == [("2026-06-15", "A1", 0, 1)]


def test_every_file_is_counted_or_reported(run_import, card, tmp_path):
    directory = tmp_path / "mixed"
    photo = write_photo(directory / "good.jpg", STILL.picture)
    write_photo(directory / "night.jpg", np.repeat(STILL.picture[..., 1:2], 3, axis=2))
    write_clip(directory / "lens-cap.mp4", [0 * FRAMES[0]] * 12)
    (directory / "cut.jpg").write_bytes(photo.read_bytes()[:9000])
    for name in ("empty.mp4", "raw.dng", "GX010001.THM", "notes.txt"):
        (directory / name).write_text(name)

    result = run_import(directory, "--plot", "A1", "--json", status=1)

    lines = {line["files"][0].rpartition("/")[2]: line for line in parse_json_lines(result.stdout)}
    assert sorted(lines) == sorted(path.name for path in directory.iterdir())
    assert lines.pop("good.jpg")["outcome"] == "counted"
    assert all(line["reason"] and name in result.stderr for name, line in lines.items())
    assert {name for name, line in lines.items() if line["outcome"] == "left out"} == {"GX010001.THM", "notes.txt"}
    assert "covered" in lines["lens-cap.mp4"]["reason"] and "colour" in lines["night.jpg"]["reason"]
    assert [(total.pass_count, total.still_count) for total in read_plot_days(tmp_path / "log")] == [(0, 1)]
    assert parse_outcomes(run_import(directory / "lens-cap.mp4", "--plot", "A1", "--json", status=1)) == {
        "lens-cap.mp4": "not counted"
    }


def test_missing_chapter_is_partial_and_exits_with_error(run_import, card, tmp_path):
    result = run_import(shutil.copy(card / "GX020001.MP4", tmp_path), "--plot", "A1", status=1)
    assert "chapter before it is missing" in result.stderr and "cut_short" in result.stdout
    assert not read_plot_days(tmp_path / "log")[0].is_complete


def test_spreadsheet_and_plot_list_assign_plots(run_import, card, tmp_path):
    (tmp_path / "files.csv").write_text("Video;Plot;Side\nGX020001;a1;L\ngx010002.mp4;101;Right\nIMG_0001;a1;\n")
    (tmp_path / "plots.csv").write_text("plot_id,germplasm\nA1,Duke\n0101,Liberty\n")
    options = ("--sheet", tmp_path / "files.csv", "--plot-list", tmp_path / "plots.csv")

    assert "GX010001.MP4 + GX020001.MP4" in run_import(card, *options, "--dry-run").stdout
    assert not (tmp_path / "log").exists()
    run_import(card, *options)

    assignments = [(total.plot, total.cultivar, list(total.sides)) for total in read_plot_days(tmp_path / "log")]
    assert assignments == [("A1", "Duke", ["left"]), ("0101", "Liberty", ["right"]), ("A1", "Duke", [])]


def list_totals(log):
    return [
        (str(total.day), total.plot, total.cultivar, list(total.sides), total.counts, total.pooled_still_counts)
        for total in read_plot_days(log)
    ]


def collect_logs(directory, *names):
    """Sync the logs `names` to a drive, collect that, and return the office's log."""
    (directory / "drive").mkdir(exist_ok=True)
    for name in names:
        assert not CliRunner().invoke(sync_app, [str(directory / "drive"), "--log", str(directory / name)]).exit_code
    office = directory / f"office-{names[0]}"
    assert not CliRunner().invoke(collect_app, [str(directory / "drive"), "--log", str(office)]).exit_code
    shutil.rmtree(directory / "drive")
    return office


@pytest.mark.parametrize("first_side", [["--side", "left"], []])
def test_card_that_is_not_wiped_keeps_earlier_files(run_import, tmp_path, first_side):
    card = tmp_path / "card"
    write_clip(card / "a.mp4", FRAMES[:12])
    run_import(card, "--plot", "A1", *first_side, "--date", "2026-06-14")
    expected = list_totals(tmp_path / "log")
    write_clip(card / "b.mp4", FRAMES[12:])
    for extra_options in ([], [], ["--again"]):
        notes = run_import(card, "--plot", "A1", "--side", "right", "--date", "2026-07-14", *extra_options).stderr
        assert "a.mp4: imported before" in notes and "b.mp4: imported" not in notes
        first, second = list_totals(tmp_path / "log")
        assert [first] == expected and second[:4] == ("2026-07-14", "A1", None, ["right"])


def test_forgotten_options_are_filled_in_and_sheet_corrects(run_import, card, tmp_path):
    photo, log, sheet = card / "IMG_0001.JPG", tmp_path / "log", tmp_path / "files.csv"

    def import_with_sheet(plot):
        sheet.write_text(f"photo,plot\nIMG_0001,{plot}\n")
        run_import(photo, "--sheet", sheet)
        return list_totals(log)[0][1]

    for options in ([], ["--plot", "A1"], ["--plot", "A2", "--cultivar", "Elliott"], ["--cultivar", "Duke"]):
        run_import(photo, *options)
    assert list_totals(log)[0][1:3] == ("A1", "Duke")
    assert import_with_sheet("B1") == "B1"
    with FieldLog(log) as field_log:
        field_log.append_correction(field_log.reader.list_observations()[0].id, plot="C1")
    assert [import_with_sheet("B1"), import_with_sheet("A1")] == ["C1", "C1"]


def test_second_laptop_moves_nothing_but_rerun_in_same_log_does(run_import, card, tmp_path):
    video = card / "GX010002.MP4"
    run_import(video, "--plot", "A1", "--side", "left", "--cultivar", "Duke")
    run_import(video, "--plot", "B2", "--side", "right", log="second")
    run_import(video, "--again", log="second")
    office = collect_logs(tmp_path, "log", "second")
    assert list_totals(office) == list_totals(tmp_path / "log")
    assert {record["plot"] for record in read_records(office) if record["pass_id"]} == {"A1"}

    with stream(video, plot="C3", log=tmp_path / "log", detector=GroundTruthDetector(ROW)) as pipeline:
        list(pipeline)
    assert list_totals(collect_logs(tmp_path, "second", "log"))[0][1:4] == ("C3", None, ["left"])


@pytest.fixture(scope="module")
def mixed_card(tmp_path_factory):
    """Files that are dated by tags, by name and by their spreadsheet, and an edited copy."""
    directory = tmp_path_factory.mktemp("mixed") / "card"
    write_clip(directory / "left.mp4", FRAMES[:8], taken="2026-06-14T07:00:00Z", position=None)
    write_clip(directory / "right.mp4", FRAMES[16:], taken="2026-06-14T16:00:00Z", position=None)
    write_photo(directory / "IMG_0001.JPG", STILL.picture, taken="2026:06:28 23:30:00", offset="")
    write_photo(directory / "IMG_E0001.JPG", STILL.picture[20:, 30:], taken="2026:06:28 23:30:00", offset="")
    write_photo(directory / "IMG-20260705-WA0001.jpg", FRAMES[0])
    rows = ["left,A1,left", "right,A1,right", "IMG_0001,A2,", "IMG_E0001,A2,", "IMG-20260705-WA0001,A3,"]
    directory.with_suffix(".csv").write_text("\n".join(["file,plot,side", *rows]))
    return directory


@pytest.mark.parametrize(("seed", "zone"), list(enumerate(["<+14>-14", "<-11>11", "EST5EDT"])))
def test_totals_do_not_depend_on_order_repeats_laptop_or_time_zone(run_import, mixed_card, tmp_path, seed, zone):
    random, sheet = Random(seed), ("--sheet", mixed_card.with_suffix(".csv"))
    run_import(mixed_card, *sheet, log="reference")
    expected = list_totals(tmp_path / "reference")
    assert [total[:2] for total in expected] == [("2026-06-14", "A1"), ("2026-06-28", "A2"), ("2026-07-05", "A3")]

    files = sorted(mixed_card.iterdir())
    steps = [((file, *sheet), "log") for file in files]
    steps += [((random.choice(files),), "log"), ((mixed_card,), "second")]
    with use_time_zone(zone):
        for arguments, log in random.sample(steps, len(steps)):
            run_import(*arguments, log=log)
        assert list_totals(tmp_path / "log") == list_totals(tmp_path / "reference") == expected
    assert list_totals(collect_logs(tmp_path, *random.sample(["log", "second"], 2))) == expected


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Failed to allocate memory for requested buffer")])
def test_photo_that_runs_out_of_memory_fails_alone(run_import, tmp_path, monkeypatch, error):
    def detect_all(detector, images):
        for image in list(images):  # reads ahead, as the real detector does
            if len(image) > 1000:
                raise error
            yield detector.detect(image)

    monkeypatch.setattr(GroundTruthDetector, "detect_all", detect_all)
    for name, image in {"a": FRAMES[0], "b": np.tile(STILL.picture, (4, 1, 1)), "c": STILL.picture}.items():
        write_photo(tmp_path / "card" / f"{name}.jpg", image)
    result = run_import(tmp_path / "card", "--plot", "A1", "--json", status=1)
    assert parse_outcomes(result) == {"a.jpg": "counted", "b.jpg": "not counted", "c.jpg": "counted"}
    assert "b.jpg: ran out of memory" in result.stderr and read_plot_days(tmp_path / "log")[0].still_count == 2


def test_killed_import_resumes_without_loss_or_duplicates(card, tmp_path):
    arguments = ["import", card, "--plot", "A1", "--json", "--log", tmp_path / "log"]
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        reported = [json.loads(process.stdout.readline()) for _ in range(2)]
        process.send_signal(signal.SIGKILL)

    again = parse_json_lines(run_berryscope(*arguments).stdout)

    assert [(line["id"], line["outcome"]) for line in again[:2]] == [
        (line["id"], "already counted") for line in reported
    ]
    assert list_surveys(tmp_path / "log") == [
        ("2026-06-14", "A1", 1, 0),
        ("2026-06-21", "A1", 1, 0),
        ("2026-06-28", "A1", 0, 1),
    ]
    assert all(total.is_complete for total in read_plot_days(tmp_path / "log"))
