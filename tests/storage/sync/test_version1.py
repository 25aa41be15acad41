"""The files in version1/ were written by the first release. Never regenerate them: every release must read them."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from berryscope.analysis.live_totals import get_live_totals
from berryscope.errors import BerryscopeError
from berryscope.storage.log import session
from berryscope.storage.log.store import open_store
from berryscope.storage.log.version1 import infer_origin_fields
from berryscope.storage.sync import collect_batches, send_log
from tests.support.farms import serialize_total
from tests.support.field_logs import dump_records, log_pass, make_counts, open_log, read_log_totals

VERSION_1 = Path(__file__).parent / "version1"


@pytest.fixture
def v1_directory(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "old")


def dump_batch_records(drive):
    lines = [line for path in drive.glob("batches/*/*") for line in gzip.decompress(path.read_bytes()).splitlines()]
    return sorted(json.dumps(json.loads(line), sort_keys=True) for line in lines)


def read_format_version(directory):
    with open_store(directory) as store:
        assert store.fetch_value("PRAGMA integrity_check") == "ok"
        return store.version


def test_log_and_batches_open_completely_and_reading_modifies_nothing(v1_directory, drive, collector_log):
    expected = json.loads((v1_directory / "expected.json").read_text())
    expected["totals"][0]["finished"] = False  # Its pass has a gap, which the first release didn't mark.
    result = collect_batches(str(v1_directory / "stick"), collector_log)
    assert (result.skipped, result.missing, result.pictures) == ([], [], 1)
    for log in (v1_directory / "log", collector_log):
        assert (
            dump_records(log) == dump_batch_records(v1_directory / "stick")
            and len(dump_records(log)) == expected["records"]
        )
        actual = [
            {name: serialize_total(total)[name] for name in expected["totals"][0]} for total in read_log_totals(log)
        ]
        assert actual == expected["totals"]
    assert (v1_directory / "log/log.sqlite").read_bytes() == (VERSION_1 / "log/log.sqlite").read_bytes()
    sent = send_log(str(drive), v1_directory / "log")
    assert (sent.records, sent.pictures, read_format_version(v1_directory / "log")) == (expected["records"], 1, 3)


def test_totals_infer_reasons_and_merge_undone_plot_changes(v1_directory):
    actual = {
        total.plot: (sum(total.graded_counts.values()), total.incomplete_reasons)
        for total in read_log_totals(v1_directory / "walks/log")
    }
    assert actual == {
        "stub": (297, ()),
        "slip": (149 + 97, ()),
        "gap": (98, ("gap",)),
        "two slips": (60, ()),
        "dark": (3, ("dark",)),
        "repeat": (105, ()),
        "twice": (2, ()),
        "unfinished": (30, ("cut_short",)),
        "x" * 1000: (2, ()),
    }


def test_both_versions_coexist_in_log_and_on_drive(v1_directory, collector_log, monkeypatch):
    monkeypatch.setattr(session, "get_device_name", lambda: "simulated")
    device_log, drive = v1_directory / "walks/log", v1_directory / "walks/stick"
    with open_log(device_log, "simulated") as log:
        unfinished = log.find_unfinished_pass()
        assert unfinished.state == b"map"
        log.continue_pass(unfinished)
        log.append_berries(make_counts(12))
        log.end_pass()
        log_pass(log, "gap", "left", make_counts(193), distance_m=9)
        log.append_correction(get_live_totals(log.reader, "stub")[0].used_observations[0].id, plot="moved")
    send_log(str(drive), device_log)
    assert {path.name.split(".")[3] for path in drive.glob("batches/*/*")} == {"v1", "v3"}
    assert collect_batches(str(drive), collector_log).missing == []
    assert dump_records(collector_log) == dump_records(device_log)
    actual = {
        total.plot: (sum(total.graded_counts.values()), total.incomplete_reasons)
        for total in read_log_totals(collector_log)
    }
    assert [actual[plot] for plot in ("unfinished", "gap", "moved", "stub")] == [
        (42, ()),
        (193, ()),
        (297, ()),
        (39, ()),
    ]


def test_corrupt_byte_loses_one_record(v1_directory, drive):
    path = v1_directory / "walks/log/log.sqlite"
    path.write_bytes(path.read_bytes().replace(b'"source":"b.jpg"', b'"source"\xff"b.jpg"'))
    assert next(total.still_count for total in read_log_totals(path.parent) if total.plot == "twice") == 1
    sent = send_log(str(drive), path.parent)
    assert (sent.records, len(sent.problems)) == (len(dump_batch_records(v1_directory / "walks/stick")) - 1, 1)


def test_migration_is_rejected_while_version_1_daemon_runs(v1_directory, drive, monkeypatch):
    monkeypatch.setattr("berryscope.storage.log.store._UPGRADE_TIMEOUT_S", 0)
    with FileLock(v1_directory / "log/daemon.lock"):
        for write in (lambda: send_log(str(drive), v1_directory / "log"), lambda: open_log(v1_directory / "log")):
            with pytest.raises(BerryscopeError, match="earlier release"):
                write()
    assert read_format_version(v1_directory / "log") == 1


KILLED_AT_EACH_STATEMENT = """
import itertools, os, shutil, signal, sqlite3, sys
from berryscope.storage.log import schema

for kill_index in itertools.count():
    copy = shutil.copytree(sys.argv[1], f"{sys.argv[2]}/{kill_index:03}")
    if not os.fork():
        db, statements = sqlite3.connect(f"{copy}/log.sqlite", isolation_level=None), itertools.count()
        db.execute("PRAGMA cache_size = 1")  # so that pages reach the disk before the commit
        db.set_trace_callback(lambda _: next(statements) == kill_index and os.kill(os.getpid(), signal.SIGKILL))
        schema.upgrade_schema(db)
        os._exit(0)
    if not os.wait()[1]:
        break
"""


def test_kill_at_any_migration_step_loses_nothing(v1_directory, tmp_path):
    command = [sys.executable, "-c", KILLED_AT_EACH_STATEMENT, v1_directory / "walks/log", tmp_path / "killed"]
    subprocess.run(command, check=True, timeout=300)
    copies, written = sorted(tmp_path.glob("killed/*")), dump_batch_records(v1_directory / "walks/stick")
    assert len(copies) > 10 and [read_format_version(copy) for copy in copies] == [1] * (len(copies) - 1) + [3]
    for copy in copies:
        with open_store(copy, write=True) as store:
            assert len(store.list_state_names("pass:")) == 1
        assert (read_format_version(copy), dump_records(copy)) == (3, written)


def test_earliest_duplicate_still_ranks_highest():
    still = {"plot": "A", "source": "a.jpg", "berries": [{"box": [1, 2, 3, 4]}]}
    june, july = (infer_origin_fields(still | {"time": f"2027-0{month}-01T12:00:00.000Z"}) for month in (6, 7))
    assert june["digests"] == july["digests"] and june["rank"] > july["rank"]
