"""The files in version2/ were written from simulated frames by release 57f7ed4, and `expected/` is its output for them.

Never regenerate them: every release must read them.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from berryscope.apps.cli import build_app
from berryscope.storage.log import count_backlog, read_saved_images, session
from berryscope.storage.sync import collect_batches, send_log
from berryscope.system.files import compute_sha256
from tests.support.command import parse_json_lines
from tests.support.farms import serialize_total
from tests.support.field_logs import dump_records, make_counts, open_log, read_log_totals

VERSION_2 = Path(__file__).parent / "version2"
RECORD_COUNT, IMAGE_COUNT = 88, 5
EXPORT_FILES = {
    "csv": "records.csv",
    "jsonl": "records.jsonl",
    "geojson": "records.geojson",
    "totals": "totals.csv",
    "fieldbook-wide": "fieldbook-wide.csv",
    "fieldbook-long": "fieldbook-long.csv",
    "brapi": "brapi.json",
}


@pytest.fixture
def v2_directory(tmp_path):
    return shutil.copytree(VERSION_2, tmp_path / "version2")


@pytest.fixture(params=["log", "batches"])
def log_directory(request, v2_directory, collector_log):
    """The released log itself, or a new log collected from the released batches."""
    if request.param == "log":
        return v2_directory / "log"
    result = collect_batches(str(v2_directory / "drive"), collector_log)
    assert (result.records, result.pictures, result.skipped, result.missing) == (RECORD_COUNT, IMAGE_COUNT, [], [])
    return collector_log


def run_log_command(log_directory, *arguments):
    arguments = ["log", *arguments, "--log", str(log_directory), "--timezone", "UTC"]
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False).stdout


def read_expected(name):
    return (VERSION_2 / "expected" / name).read_text()


def test_totals_and_observations_match_release(log_directory):
    actual, expected = map(serialize_total, read_log_totals(log_directory)), json.loads(read_expected("totals.json"))
    assert json.loads(json.dumps(list(actual))) == expected
    assert run_log_command(log_directory, "list", "--json") == read_expected("list.jsonl")


@pytest.mark.parametrize("export_format", EXPORT_FILES)
def test_export_matches_release(log_directory, export_format):
    actual = run_log_command(log_directory, "export", "--format", export_format)
    expected = read_expected(EXPORT_FILES[export_format])
    if export_format == "jsonl":  # Collecting validates each record, which may reorder its keys.
        actual, expected = parse_json_lines(actual), parse_json_lines(expected)
    if export_format == "totals":  # Later releases append columns.
        actual, expected = list(csv.reader(actual.splitlines())), list(csv.reader(expected.splitlines()))
        actual = [row[: len(expected[0])] for row in actual]
    assert actual == expected


def test_all_records_and_images_are_readable(log_directory):
    assert len(dump_records(log_directory)) == RECORD_COUNT
    images = [image for role in ("overlay", "clean") for image in read_saved_images(log_directory, role)]
    assert len(images) == IMAGE_COUNT
    assert all(compute_sha256(image.path.read_bytes()) == image.sha256 for image in images)


def test_sync_state_survives_and_resent_batches_have_same_records(v2_directory, drive, collector_log):
    released_log, released_drive = v2_directory / "log", str(v2_directory / "drive")
    assert (send_log(released_drive, released_log).records, count_backlog(released_log)) == (0, RECORD_COUNT)
    assert send_log(str(drive), released_log).records == RECORD_COUNT
    collect_batches(released_drive, collector_log)
    assert collect_batches(str(drive), collector_log).records == 0
    assert dump_records(collector_log) == dump_records(released_log)


def test_unfinished_pass_resumes_and_deduplication_keys_survive(v2_directory, monkeypatch):
    monkeypatch.setattr(session, "get_device_name", lambda: "simulated")
    with open_log(v2_directory / "log", "simulated") as log:
        assert log.find_still_by_request("tap") and log.reader.has_counted("1" * 64, "oracle")
        assert log.reader.list_fingerprints() == ["watched/a b.jpg:1:2"]
        unfinished = log.find_unfinished_pass()
        assert (unfinished.plot, unfinished.metres, unfinished.state) == ("B5", 2.5, b"snapshot")
        log.continue_pass(unfinished)
        log.append_berries(make_counts(mature=5))
        log.end_pass()
    (total,) = (total for total in read_log_totals(v2_directory / "log") if total.plot == "B5")
    assert (total.counts, total.is_complete) == (make_counts(6, 0, 9), True)
