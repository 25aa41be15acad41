import csv
import io

import pytest
from typer.testing import CliRunner

from berryscope.apps.cli.log import app
from berryscope.errors import BerryscopeError
from berryscope.storage.log import Origin, read_saved_images
from berryscope.storage.sync import collect_batches, send_log
from tests.support.command import parse_json_lines
from tests.support.field_logs import (
    DAY_SECONDS,
    JULY_TIMESTAMP,
    FakeClock,
    log_pass,
    make_counts,
    open_log,
    read_log_totals,
    read_records_of_kind,
)


@pytest.fixture
def log_directory(tmp_path):
    with open_log(tmp_path / "log") as log:
        log_pass(log, "A", "left", make_counts(200, 0, 97), distance_m=12)
        log_pass(log, "A", "left", make_counts(39), distance_m=0.1)
        log.append_still({"counts": make_counts(7), "cultivar": "Duke"}, "A", overlay=b"jpeg")
    return tmp_path / "log"


def run_log_command(log_directory, *arguments):
    arguments = [*arguments, "--log", str(log_directory), "--timezone", "UTC"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def list_short_ids(log_directory):
    """Return the short ids that `log list` prints."""
    return [line.split()[0] for line in run_log_command(log_directory, "list").splitlines() if " 2027-" in line]


def test_list_shows_usage_state_and_reasons(log_directory):
    listed = parse_json_lines(run_log_command(log_directory, "list", "--json"))
    assert [(item["kind"], item["state"], item["partial"]) for item in listed] == [
        ("pass", "used", []),
        ("pass", "unused", ["shorter"]),
        ("still", "used", []),
    ]
    assert run_log_command(log_directory, "list", "--ids", "--plot", "a").split() == [item["id"] for item in listed]
    assert "unused; partial: the pass was shorter" in run_log_command(log_directory, "list")


def test_void_and_restore_apply_to_totals_records_and_images(log_directory):
    pass_id, short_pass_id, still_id = list_short_ids(log_directory)
    assert "void" in run_log_command(log_directory, "void", pass_id, still_id.upper())
    assert [(total.counts, total.still_count) for total in read_log_totals(log_directory)] == [(make_counts(39), 0)]
    assert (
        [frame["counts"] for frame in read_records_of_kind(log_directory, "frame")],
        read_saved_images(log_directory),
    ) == ([make_counts(39)], [])
    assert (
        len(
            parse_json_lines(
                run_log_command(log_directory, "export", "--format", "jsonl", "--kind", "frame", "--superseded")
            )
        )
        == 2
    )
    run_log_command(log_directory, "restore", pass_id, short_pass_id, still_id)
    assert [(total.counts, total.still_count) for total in read_log_totals(log_directory)] == [
        (make_counts(200, 0, 97), 1)
    ]


def test_move_and_redate_apply_to_totals_records_and_images(log_directory):
    pass_id, _, still_id = list_short_ids(log_directory)
    run_log_command(log_directory, "move", pass_id, still_id, "--plot", "B 2", "--side", "right")
    run_log_command(log_directory, "redate", pass_id, still_id, "--date", "14 June 2027")
    moved, remaining = read_log_totals(log_directory)
    assert (moved.plot, str(moved.day), list(moved.sides), moved.cultivar) == ("B 2", "2027-06-14", ["right"], None)
    assert (remaining.plot, remaining.counts, read_saved_images(log_directory)[0].plot) == ("A", make_counts(39), "B 2")
    rows = csv.DictReader(
        io.StringIO(run_log_command(log_directory, "export", "--plot", "b2", "--until", "2027-06-14"))
    )
    assert {(row["plot"], row["side"], row["captured"][:10]) for row in rows} == {("B 2", "right", "2027-06-14")}
    run_log_command(log_directory, "move", still_id, "--plot", "a")
    assert read_log_totals(log_directory)[0].cultivar == "Duke"
    assert "B 2" not in run_log_command(log_directory, "pictures", "--role", "overlay")


def test_invalid_arguments_append_no_correction(log_directory, tmp_path):
    pass_id, *_ = list_short_ids(log_directory)
    for arguments, message in (
        (["void", pass_id, "123456:7"], "123456:7: no such pass or still"),
        (["move", pass_id], "pass --plot"),
        (["move", pass_id, "--plot", "x" * 201], "over 200 characters"),
        (["redate", pass_id, "--date", "06/07/2027"], "could be"),
        (["redate", pass_id, "--date", "0001-07-01T10:00"], "is not a date"),
    ):
        with pytest.raises(BerryscopeError, match=message):
            run_log_command(log_directory, *arguments)
    assert not read_records_of_kind(log_directory, "correction")
    with pytest.raises(BerryscopeError, match="holds no field log"):
        run_log_command(tmp_path / "typo", "void", pass_id)


def test_void_rejects_replaced_result(tmp_path):
    with open_log(tmp_path) as log:
        old, new = (log.append_still({"counts": make_counts(1)}, "A", origin=Origin(["1" * 64])) for _ in range(2))
    with pytest.raises(BerryscopeError, match="was replaced"):
        run_log_command(tmp_path, "void", old)
    assert run_log_command(tmp_path, "list", "--ids").split() == [new]


def test_later_correction_wins_despite_clock_skew(log_directory, tmp_path):
    pass_id = read_log_totals(log_directory)[0].used_observations[0].id
    with open_log(log_directory, clock=FakeClock(JULY_TIMESTAMP + 999 * DAY_SECONDS)) as log:
        log.append_correction(pass_id, void=True, plot="B")
    send_log(str(tmp_path), log_directory)
    collect_batches(str(tmp_path), tmp_path / "office")
    with open_log(tmp_path / "office", "office") as log:
        log.append_correction(pass_id, void=False)
    send_log(str(tmp_path), tmp_path / "office")
    collect_batches(str(tmp_path), log_directory)
    for log in (log_directory, tmp_path / "office"):
        assert [(total.plot, sum(total.counts.values())) for total in read_log_totals(log)] == [("A", 39), ("B", 297)]
