import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from berryscope.analysis.live_totals import get_live_totals
from berryscope.errors import BerryscopeError
from berryscope.storage.log import (
    FieldLog,
    Origin,
    background_writer,
    compute_file_digest,
    count_backlog,
    device,
    origin,
    read_records,
    read_saved_images,
)
from berryscope.storage.log.store import Store, open_store
from berryscope.storage.sync import collect_batches, send_log
from tests.support.cameras import wait_until
from tests.support.field_logs import (
    DAY_SECONDS,
    FakeClock,
    log_frames,
    log_pass,
    make_counts,
    open_log,
    read_log_totals,
    read_records_of_kind,
)


def test_record_has_identity_time_position_and_provenance(tmp_path):
    provenance = {"model": "blbe-n@1", "backend": "openvino", "precision": "int8", "calibration": "c1"}
    with open_log(tmp_path, device="Rig-7") as log:
        log.provenance, log.position = provenance, {"lat": 42.5, "lon": -86.25}
        started = log.start_pass(" Row 1 ", "left")
        frame_id = log.append_frame(make_counts(1, 2, 3), 9, flaws=("dark",), dropped=2)
    assert read_records_of_kind(tmp_path, "frame") == [
        {
            **{"id": frame_id, "device": "rig-7", "boot": log.boot, "seq": 3, "kind": "frame"},
            **{"time": "2027-07-01T12:00:00.000Z", "time_trusted": True, "elapsed": 0},
            **{"plot": "Row 1", "side": "left", "pass_id": started.id, "position": log.position, **provenance},
            **{"frame": 9, "counts": make_counts(1, 2, 3), "flaws": ["dark"], "dropped": 2},
        }
    ]
    assert frame_id == f"rig-7:{log.boot}:3"


def test_commits_are_durable_without_flush(tmp_path):
    with open_log(tmp_path) as log:
        assert log.flush(60)
        log.append_frame(make_counts(), 0)
        while log.health.pending:
            log._writer._thread.join(0.02)
        assert len(read_records_of_kind(tmp_path, "frame")) == 1
    with open_store(tmp_path) as store:
        assert (store.fetch_value("PRAGMA journal_mode"), store.fetch_value("PRAGMA synchronous")) == ("wal", 2)


def test_append_does_not_block_on_locked_database(tmp_path):
    with open_log(tmp_path) as log:
        assert log.flush(60)
        with open_store(tmp_path) as other, other.transaction():
            ids = [log.append_frame(make_counts(), index) for index in range(100)]
            assert not log.flush(0.05)
    assert [frame["id"] for frame in read_records_of_kind(tmp_path, "frame")] == ids


def test_threads_share_contiguous_sequence(tmp_path):
    with open_log(tmp_path) as log, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: log.append_frame(make_counts(), index), range(3000)))
    assert [record["seq"] for record in read_records(tmp_path)] == list(range(1, 3002))


def test_exclusive_lock_rejects_only_second_daemon(tmp_path):
    with FieldLog(tmp_path, exclusive=True):
        with pytest.raises(BerryscopeError, match="another `berryscope run`"):
            FieldLog(tmp_path, exclusive=True)
        with FieldLog(tmp_path) as other:
            other.append_still({"counts": make_counts(1)})
        assert FieldLog(tmp_path, exclusive=True, camera="left").close(60)
    assert FieldLog(tmp_path, exclusive=True).close(60)
    assert len(read_records_of_kind(tmp_path, "still")) == 1


def test_pass_resumes_after_restart(tmp_path):
    with open_log(tmp_path) as log:
        started = log.start_pass("A", "left")
        log.append_berries(make_counts(5, 0, 1))
        log.save_pass_state(b"\x00map")
    with open_log(tmp_path) as log:
        unfinished = log.find_unfinished_pass()
        assert (unfinished.id, unfinished.plot, unfinished.counts, unfinished.state) == (
            started.id,
            "A",
            make_counts(5, 0, 1),
            b"\x00map",
        )
        log.continue_pass(unfinished)
        log.append_berries(make_counts(0, 2, 2))
        assert get_live_totals(log.reader, "A") == []
        log.end_pass()
        assert log.find_unfinished_pass() is None
        assert [(total.counts, total.is_complete) for total in get_live_totals(log.reader)] == [
            (make_counts(5, 2, 3), True)
        ]


def test_cloned_log_gets_new_device_name_and_resumes_no_pass(tmp_path, monkeypatch):
    serial = tmp_path / "serial-number"
    monkeypatch.setattr(device, "_SERIAL_FILES", [serial])
    serial.write_bytes(b"10000000aaaaaaaa\0")
    with FieldLog(tmp_path / "first") as first:
        first.start_pass("A")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    serial.write_bytes(b"10000000bbbbbbbb\0")
    with FieldLog(tmp_path / "copy") as copy:
        assert copy.device != first.device
        assert copy.find_unfinished_pass() is None


def test_retake_supersedes_still_and_its_images(tmp_path):
    with open_log(tmp_path) as log:
        first = log.append_still({"counts": make_counts(1)}, "A", overlay=b"first")
        log.append_still({"counts": make_counts(9)}, "B")
        retake = log.append_still({"counts": make_counts(2)}, "A", overlay=b"second", supersedes=first)
        assert [item.id for item in log.reader.list_observations("A") if item.is_current] == [retake]
        assert log.reader.read_overlay(retake) == b"second"
    assert [still["counts"] for still in read_records_of_kind(tmp_path, "still")] == [make_counts(9), make_counts(2)]
    assert [image["of"] for image in read_records_of_kind(tmp_path, "picture")] == [retake]
    assert first in {record["id"] for record in read_records(tmp_path, superseded=True)}


def test_outage_duration_ignores_clock_step(tmp_path):
    clock = FakeClock(is_trusted=False)
    with open_log(tmp_path, clock=clock) as log:
        log.start_outage("no picture")
        log.start_outage("still none")
        clock.offset -= 900 * DAY_SECONDS
        clock.seconds += 12
        log.end_outage()
        assert log.flush(60)
    assert [(gap["reason"], gap["time_trusted"]) for gap in read_records_of_kind(tmp_path, "gap")] == [
        ("no picture", False)
    ]
    assert [end["seconds"] for end in read_records_of_kind(tmp_path, "gap_end")] == [12]
    assert len(read_records_of_kind(tmp_path, "clock")) == 1


def test_invalid_values_do_not_lose_other_records(tmp_path):
    with open_log(tmp_path / "log") as log:
        with pytest.raises(BerryscopeError, match="plot"):
            log.start_pass("x" * 5000)
        with pytest.raises(BerryscopeError, match="counts"):
            log.append_still({"counts": {"ripe": 1}})
        log.position = {"lat": float("nan"), "lon": 200}
        log.append_frame(make_counts(), 0)
        log.append_still({"counts": make_counts(), "score": float("nan")}, source="caf\udce9.jpg")
    send_log(str(tmp_path), tmp_path / "log")
    assert collect_batches(str(tmp_path), tmp_path / "office").records == 3
    assert "position" not in read_records_of_kind(tmp_path / "office", "frame")[0]
    assert [(still["source"], still["score"]) for still in read_records_of_kind(tmp_path / "office", "still")] == [
        ("caf?.jpg", None)
    ]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: b"junk" * 2000,
        lambda content: content[: len(content) // 2],
        lambda content: content[:8192] + b"\xff" * (len(content) - 8192),
    ],
    ids=["emptied", "overwritten", "truncated", "pages"],
)
def test_corrupt_log_is_quarantined_and_logging_continues(tmp_path, corrupt):
    log_frames(tmp_path, 500)
    corrupted = corrupt((tmp_path / "log.sqlite").read_bytes())
    (tmp_path / "log.sqlite").write_bytes(corrupted)
    with pytest.raises(BerryscopeError, match=r"log\.sqlite: is"):
        list(read_records(tmp_path))
    with open_log(tmp_path) as log:
        assert log.find_unfinished_pass() is None
        log.append_frame(make_counts(7), 0)
        assert log.flush(60)
        assert "was damaged" in log.health.problems[0]
    assert [frame["counts"] for frame in read_records_of_kind(tmp_path, "frame")] == [make_counts(7)]
    assert [path.read_bytes() for path in tmp_path.glob("damaged-*/log.sqlite")] == [corrupted]


def test_deleted_database_is_recreated(tmp_path):
    with open_log(tmp_path) as log:
        assert log.flush(60)
        (tmp_path / "log.sqlite").unlink()
        log.append_frame(make_counts(7), 0)
    assert [record["seq"] for record in read_records(tmp_path)] == [2]
    assert count_backlog(tmp_path) == 1


def test_newer_format_version_is_rejected_without_quarantine(tmp_path):
    log_frames(tmp_path, 1)
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as db:
        db.execute("PRAGMA user_version = 4")
    with pytest.raises(BerryscopeError, match=r"format version 4.*upgrade"):
        FieldLog(tmp_path)
    assert not list(tmp_path.glob("damaged-*"))


def test_full_disk_is_reported_and_records_commit_after_recovery(tmp_path):
    script = """
        import json, resource, sys
        from tests.support.field_logs import make_counts, open_log
        _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        with open_log(sys.argv[1]) as log:
            log.flush(60)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, hard_limit))
            for number in range(5000):
                log.append_frame(make_counts(), number)
            while log.health.ok:
                assert not log.flush(0.1)
            print(json.dumps(log.health.to_json()))
            resource.setrlimit(resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
            assert log.flush(60) and log.health.ok
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
    health = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout)
    assert health["pending"] and "can't be written" in health["problems"][0]
    assert [frame["frame"] for frame in read_records_of_kind(tmp_path, "frame")] == list(range(5000))


def test_queue_is_bounded_and_rejects_frames_first(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(background_writer, "MAX_PENDING_FRAMES", 10)
    with open_log(tmp_path) as log:
        assert log.flush(60)
        with monkeypatch.context() as failing:
            failing.setattr(Store, "insert_records", raise_disk_full)
            assert sum(log.append_frame(make_counts(), index) is None for index in range(30)) == 20
            log.append_berries(make_counts(mature=4))
        log.end_pass()
        assert log.flush(60)
        assert get_live_totals(log.reader)[0].counts == make_counts(mature=4)
        assert (log.health.lost, log.health.ok) == (20, False)


def test_recorders_keep_separate_plots_and_unfinished_passes(tmp_path):
    with open_log(tmp_path) as log:
        left, right, importer = (
            log.create_recorder("left"),
            log.create_recorder("right"),
            log.create_recorder(resumable=False),
        )
        left.start_pass("A")
        right.start_pass("B")
        for recorder, berries in ((left, 100), (right, 134), (left, 95)):
            recorder.append_berries(make_counts(berries))
        left.set_distance(4.5)
        left.add_incomplete_reasons("gap")
        importer.start_pass("C")
        assert log.create_recorder("left").find_unfinished_pass() is None
    with open_log(tmp_path) as log:
        assert log.find_unfinished_pass() is None
        unfinished = [log.create_recorder(camera).find_unfinished_pass() for camera in ("left", "right")]
    assert [(item.plot, item.metres, item.reasons) for item in unfinished] == [("A", 4.5, ("gap",)), ("B", None, ())]
    assert [(total.counts, total.used_observations[0].camera) for total in read_log_totals(tmp_path)] == [
        (make_counts(195), "left"),
        (make_counts(134), "right"),
    ]


def test_still_request_is_idempotent_across_restart(tmp_path):
    with open_log(tmp_path) as log, ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(lambda _: log.append_still({"counts": make_counts(1)}, "A", request="tap"), range(4)))
    with open_log(tmp_path) as log:
        assert (
            log.append_still({"counts": make_counts(1)}, "A", request="tap"),
            log.find_still_by_request("other"),
        ) == (
            first,
            None,
        )
    assert len(read_records_of_kind(tmp_path, "still")) == 1


def test_only_finished_files_are_marked_as_counted(tmp_path):
    with open_log(tmp_path) as log:
        log.provenance = {"model": "old"}
        finished_id = log_pass(log, "A", None, make_counts(5), origin=Origin(["a" * 64]))
        log.start_pass("B", origin=Origin(["b" * 64]))
        log.append_berries(make_counts(5))
        assert (log.reader.get_counted_files("old"), log.reader.get_counted_files("new")) == (
            {"a" * 64: (finished_id, "old")},
            {},
        )
        assert (log.reader.has_counted("a" * 64), log.reader.has_counted("a" * 64, "new")) == (True, False)


def test_large_file_digest_covers_size_head_and_tail(tmp_path, monkeypatch):
    monkeypatch.setattr(origin, "_MAX_FULL_HASH_BYTES", 1 << 20)
    content, digests = bytes(9 << 20), []
    for variant in (content, content, b"x" + content[1:], content[1:] + b"x", content + b"\0"):
        (tmp_path / "video").write_bytes(variant)
        digests.append(compute_file_digest(tmp_path / "video"))
    assert digests[0] == digests[1] and len(set(digests)) == 4


def test_live_totals_are_cached_and_follow_all_writers(tmp_path):
    with open_log(tmp_path / "log") as log:
        log_pass(log, "A", "left", make_counts(5))
        before = get_live_totals(log.reader)
        log.append_frame(make_counts(), 0)
        assert log.flush(60) and get_live_totals(log.reader) is before
        with open_log(tmp_path / "log") as other:
            log_pass(other, "B", "left", make_counts(6))
        with open_log(tmp_path / "far", "far") as remote:
            log_pass(remote, "C", "left", make_counts(7))
        send_log(str(tmp_path), tmp_path / "far")
        collect_batches(str(tmp_path), tmp_path / "log")
        log.append_correction(before[0].used_observations[0].id, plot="D")
        assert [(total.plot, total.counts["immature"]) for total in get_live_totals(log.reader)] == [
            ("B", 6),
            ("C", 7),
            ("D", 5),
        ]


def test_optional_images_sync_and_leave_quota_for_overlays(tmp_path):
    with open_log(tmp_path / "log", quota_mb=1) as log:
        log.start_pass("A")
        assert log.append_unannotated_frame(b"clean", uncertainty=0.5)
        clip = log.append_clip(video := os.urandom(500_000), 2.0, ".mkv")
        assert log.flush(60) and clip.read_bytes() == video
        wait_until(lambda: log.health.used_bytes > 500_000)
        assert not log.append_unannotated_frame(os.urandom(310_000), uncertainty=1)
        still = log.append_still({"counts": make_counts(1)}, "A", overlay=os.urandom(310_000))
        assert log.reader.read_overlay(still)
    send_log(str(tmp_path), tmp_path / "log")
    collect_batches(str(tmp_path), tmp_path / "office")
    (unannotated,), (clip,) = (read_saved_images(tmp_path / "office", role) for role in ("clean", "clip"))
    assert (unannotated.plot, unannotated.uncertainty, clip.path.suffix, clip.path.read_bytes()) == (
        "A",
        0.5,
        ".mkv",
        video,
    )


def test_writer_exception_is_reported_and_loses_no_record(tmp_path, monkeypatch):
    clock = FakeClock()
    with open_log(tmp_path, clock=clock) as log:
        with monkeypatch.context() as failing:
            failing.setattr(clock, "is_synchronized", lambda: 1 / 0)
            log.append_frame(make_counts(), 0)
            wait_until(lambda: not log.health.writable)
            assert "division by zero" in log.health.problems[0]
            assert log.flush(60) and len(read_records_of_kind(tmp_path, "frame")) == 1
        wait_until(lambda: log.health.ok)


def test_health_reports_writer_stalled_while_holding_lock(tmp_path, monkeypatch):
    clock, is_blocked, released = FakeClock(), threading.Event(), threading.Event()
    monkeypatch.setattr(background_writer, "STALLED_SECONDS", 0.3)
    with open_log(tmp_path, clock=clock) as log:
        clock.is_synchronized = lambda: is_blocked.set() or released.wait(60)
        assert is_blocked.wait(60)
        wait_until(lambda: not log.health.writable)
        assert "nothing has been written" in log.health.problems[0]
        released.set()
