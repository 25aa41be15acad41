"""Corruption of a log loses only the affected records."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from berryscope.analysis.live_totals import get_live_totals
from berryscope.apps.cli.log import app as log_command
from berryscope.apps.cli.report import app as report_command
from berryscope.storage.log import count_backlog, count_unsynced_quarantined, recovery
from berryscope.storage.log.store import CorruptLogError
from berryscope.storage.sync import collect_batches, send_log
from berryscope.storage.sync.directory import prepare_directory
from tests.support.cameras import wait_until
from tests.support.field_logs import (
    dump_records,
    log_frames,
    log_pass,
    make_counts,
    open_log,
    read_log_totals,
    read_records_of_kind,
)

PAGE_BYTES = 4096


def overwrite_bytes(directory, old, new, use_last=0):
    content = bytearray((directory / "log.sqlite").read_bytes())
    start = content.rindex(old) if use_last else content.index(old)
    content[start : start + len(new)] = new
    (directory / "log.sqlite").write_bytes(content)


def wipe_page(directory, containing=None, root_of=None):
    content = bytearray((directory / "log.sqlite").read_bytes())
    with closing(sqlite3.connect(directory / "log.sqlite")) as db:
        root = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (root_of,)).fetchone()
    start = (content.index(containing) // PAGE_BYTES if containing else root[0] - 1) * PAGE_BYTES
    content[start : start + PAGE_BYTES] = b"\xff" * PAGE_BYTES
    (directory / "log.sqlite").write_bytes(content)


@pytest.mark.parametrize("byte", [b"7", b"\xff", b"\n", b"\0", b'"'])
def test_corrupt_byte_loses_one_record_and_reports_its_id(device_log, drive, collector_log, tmp_path, byte):
    with open_log(device_log) as log:
        log_pass(log, "A", "left", make_counts(50))
        lost_id = log.append_still({"counts": make_counts(123456)}, "A")
        log.append_still({"counts": make_counts(8)}, "A")
    overwrite_bytes(device_log, b"123456", byte)
    assert [(total.counts, total.pooled_still_counts) for total in read_log_totals(device_log)] == [
        (make_counts(50), make_counts(8))
    ]
    result = CliRunner().invoke(log_command, ["export", "--log", str(device_log)], catch_exceptions=False)
    assert f"record {lost_id} is damaged" in result.stderr
    report = ["--log", str(device_log), "-o", str(tmp_path / "report.html")]
    assert CliRunner().invoke(report_command, report, catch_exceptions=False).exit_code == 0
    assert lost_id in (tmp_path / "report.html").read_text()
    (problem,) = send_log(str(drive), device_log).problems
    (missing,) = collect_batches(str(drive), collector_log).missing
    assert lost_id in problem and lost_id in str(missing)
    assert dump_records(collector_log) == dump_records(device_log) and len(dump_records(collector_log)) == 6


@pytest.mark.parametrize("copy", [0, 1])
def test_corrupt_context_is_read_from_backup_copy(device_log, copy):
    with open_log(device_log) as log:
        log_pass(log, "Row 7", "left", make_counts(50))
    before = dump_records(device_log)
    overwrite_bytes(device_log, b'"plot":"Row 7"', b'"plot":"Row 8"', copy)
    assert dump_records(device_log) == before


def test_pass_with_corrupt_end_keeps_increments_and_is_flagged(device_log):
    with open_log(device_log) as log:
        log_pass(log, "A", "left", make_counts(50), make_counts(7))
    overwrite_bytes(device_log, b'"partial":[]', b"?")
    assert [(total.counts, total.incomplete_reasons) for total in read_log_totals(device_log)] == [
        (make_counts(57), ("cut_short",))
    ]


@pytest.mark.parametrize(("pattern", "expected"), [(b'"observed"', None), (b"the map", (make_counts(5), None))])
def test_corrupt_checkpoint_does_not_prevent_startup(device_log, pattern, expected):
    with open_log(device_log) as log:
        log.start_pass("A", "left")
        log.append_berries(make_counts(5))
        log.save_pass_state(b"the map")
    overwrite_bytes(device_log, pattern, b"\xff")
    with open_log(device_log) as log:
        unfinished = log.find_unfinished_pass()
        assert (unfinished and (unfinished.counts, unfinished.state)) == expected
    assert [(total.counts, total.incomplete_reasons) for total in read_log_totals(device_log)] == [
        (make_counts(5), ("cut_short",))
    ]


def test_records_around_corrupt_page_are_sent(device_log, drive, collector_log):
    log_frames(device_log, 3000, images=[b"jpeg"])
    wipe_page(device_log, containing=b'"frame":1500,')
    next(device_log.glob("pictures/*/*")).write_bytes(b"rot")
    sent = send_log(str(drive), device_log)
    (gap,) = collect_batches(str(drive), collector_log).missing
    assert 2960 < sent.records == 3002 - (gap.last_seq - gap.first_seq + 1)
    assert f"records {gap.first_seq} to {gap.last_seq} are damaged" in sent.problems[0]
    assert "is damaged or missing" in sent.problems[1]


def test_quarantined_records_are_recovered_and_reported_until_synced(device_log, drive, collector_log):
    replicated = log_frames(device_log, 5)
    for step in (send_log, collect_batches, send_log):
        step(str(drive), collector_log if step is collect_batches else device_log)
    with open_log(device_log) as log:
        log_pass(log, "A", "left", *[make_counts(1)] * 84)
        log.append_overlay(b"jpeg")
    before = dump_records(device_log)
    wipe_page(device_log, root_of="sqlite_autoindex_contexts_1")
    with open_log(device_log) as log:
        wait_until(lambda: log.health.stranded == 172)
        assert any("172 records from a damaged log" in problem for problem in log.health.problems)
        assert (list(count_unsynced_quarantined(device_log).values()), get_live_totals(log.reader)[0].counts) == (
            [172],
            make_counts(84),
        )
        assert not send_log(str(drive), device_log).problems
        assert not count_unsynced_quarantined(device_log)
    result = collect_batches(str(drive), collector_log)
    assert (result.missing, result.pictures) == ([], 1) and set(before) <= set(dump_records(collector_log))
    assert replicated.boot not in {frame["boot"] for frame in read_records_of_kind(device_log, "frame")}


def test_corruption_found_by_reader_quarantines_log(device_log):
    with open_log(device_log) as log:
        stills = [log.append_still({"counts": make_counts(index), "note": "x" * 500}, "A") for index in range(100)]
    wipe_page(device_log, containing=b'"immature":20,')
    with open_log(device_log) as log:
        with pytest.raises(CorruptLogError):
            get_live_totals(log.reader)
        wait_until(lambda: log.health.stranded > 90)
        assert 90 < get_live_totals(log.reader)[0].still_count < len(stills)


def test_sync_recovers_truncated_quarantined_log(device_log, drive, collector_log):
    log_frames(device_log, 3000)
    os.truncate(device_log / "log.sqlite", (device_log / "log.sqlite").stat().st_size // 2)
    quarantine = recovery.quarantine_log(device_log)
    log_frames(device_log, 0)
    readable = count_unsynced_quarantined(device_log)[quarantine]
    assert 1000 < readable == count_backlog(device_log) - 1
    assert (
        send_log(str(drive), device_log).records == readable + 1 == collect_batches(str(drive), collector_log).records
    )
    assert not count_unsynced_quarantined(device_log)


UNWRITABLE = {
    "read-only": "os.setuid(65534) if os.getuid() == 0 else None",
    "full": "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))",
}


@pytest.fixture
def public_directory():
    """A directory that any user may enter: root ignores permissions, so the test switches to another user."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.mark.parametrize("with_wal", [False, True])
@pytest.mark.parametrize("disk_state", UNWRITABLE)
def test_unwritable_log_is_exported_and_synced(public_directory, collector_log, disk_state, with_wal):
    prepare_directory(drive := public_directory / "stick")
    with open_log(public_directory / "device") as log:
        log_pass(log, "A", "left", make_counts(50))
        assert log.flush(60)
        if with_wal:  # as after a power cut
            shutil.copytree(log.directory, public_directory / "card", ignore=shutil.ignore_patterns("*-shm"))
    directory = public_directory / "card" if with_wal else log.directory
    drive.chmod(0o777)
    for path in (directory, *directory.iterdir()) if disk_state == "read-only" else ():
        path.chmod(0o555)
    script = f"""
        import os, resource, sys
        from pathlib import Path
        from berryscope.storage.log import read_records
        from berryscope.storage.sync import send_log
        directory, drive = map(Path, sys.argv[1:])
        {UNWRITABLE[disk_state]}
        sent = send_log(str(drive), directory)
        print(len(list(read_records(directory))), sent.records, *sent.problems)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), directory, drive]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    directory.chmod(0o755)
    assert result.stdout.startswith("5 5 ") and "will be sent again" in result.stdout, result.stderr
    collect_batches(str(drive), collector_log)
    assert [total.counts for total in read_log_totals(collector_log)] == [make_counts(50)]


def test_quarantined_log_is_sent_when_new_log_cannot_be_created(device_log, drive, collector_log, monkeypatch):
    def raise_read_only(*_):
        raise OSError(30, "Read-only file system")

    log_frames(device_log, 5)
    written = dump_records(device_log)
    recovery.quarantine_log(device_log)
    monkeypatch.setattr("berryscope.storage.log.store.write_atomically", raise_read_only)
    assert send_log(str(drive), device_log).records == len(written)
    monkeypatch.undo()
    collect_batches(str(drive), collector_log)
    assert dump_records(collector_log) == written
