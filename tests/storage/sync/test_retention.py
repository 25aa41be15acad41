import os
import shutil
from collections import namedtuple

from berryscope.storage.log import read_records, retention
from berryscope.storage.log.settings import LogSettings
from berryscope.storage.log.store import open_store
from berryscope.storage.sync import collect_batches, send_log
from tests.support.cameras import wait_until
from tests.support.field_logs import dump_records, log_frames, log_pass, make_counts, open_log, read_records_of_kind

FakeDiskUsage = namedtuple("FakeDiskUsage", "free")


def replicate_log(device_log, drive, collector_log):
    send_log(str(drive), device_log)
    collect_batches(str(drive), collector_log)
    assert send_log(str(drive), device_log).not_yet_safe == 0


def read_image_files(directory):
    return {path.read_bytes() for path in directory.glob("pictures/*/*")}


def test_eviction_order_is_images_then_frames_then_other_records(device_log, drive, collector_log):
    with open_log(device_log) as log:
        log_pass(log, "A", "left", *[make_counts(1)] * 3000)
        log.append_overlay(b"safe")
        log.start_pass("B", "left")
        log.append_berries(make_counts(2))
    replicate_log(device_log, drive, collector_log)
    only_sent = log_frames(device_log, 3, images=[b"only sent"])
    send_log(str(drive), device_log)
    steps = []
    with open_store(device_log) as store:
        before = retention.measure_disk_usage(store, LogSettings()).used_bytes
        while retention.can_evict(store):
            retention.evict_replicated(store, 10**9)
            steps.append(
                (
                    len(read_image_files(device_log)),
                    len(read_records_of_kind(device_log, "frame")),
                    len(read_records_of_kind(device_log, "berries")),
                )
            )
        assert retention.measure_disk_usage(store, LogSettings()).used_bytes < before / 5
    assert steps == [(1, 3003, 3001), (1, 3, 3001), (1, 3, 1)]
    assert read_image_files(device_log) == {b"only sent"}
    assert [record["seq"] for record in read_records(device_log) if record["boot"] == only_sent.boot] == [1, 2, 3, 4, 5]
    assert not send_log(str(drive), device_log, again=True).problems


def test_fingerprint_survives_record_eviction(device_log, drive, collector_log):
    with open_log(device_log) as log:
        log.append_still({"counts": make_counts(1), "fingerprint": "a.jpg:1:2"})
    replicate_log(device_log, drive, collector_log)
    with open_log(device_log, keep_free_mb=10**9) as log:
        wait_until(lambda: not read_records_of_kind(device_log, "still"))
        assert log.reader.list_fingerprints() == ["a.jpg:1:2"]


def test_quota_evicts_minimum_oldest_first(device_log, drive, collector_log):
    jpegs = [os.urandom(300_000) for _ in range(5)]
    log_frames(device_log, 10, images=jpegs)
    replicate_log(device_log, drive, collector_log)
    with open_log(device_log, quota_mb=1) as log:
        wait_until(lambda: 0 < (log.health.used_bytes or 0) <= 10**6)
        assert log.health.ok
    assert read_image_files(device_log) == set(jpegs[2:])
    assert len(read_records_of_kind(device_log, "frame")) == 10


def test_full_quota_without_replicas_stops_only_images_until_sync(device_log, drive, collector_log):
    log_frames(device_log, 10, images=[unreplicated := os.urandom(1_100_000)])
    with open_log(device_log, quota_mb=1) as log:
        wait_until(lambda: not log.health.saving_pictures)
        assert "quota" in log.health.problems[0]
        log.append_still({"counts": make_counts(1)}, "A", overlay=b"no room")
        assert log.reader.list_observations("A")[-1].counts == make_counts(1)
        assert read_image_files(device_log) == {unreplicated}
        replicate_log(device_log, drive, collector_log)
        wait_until(lambda: log.health.ok)
        log.append_overlay(b"room again")
    assert read_image_files(device_log) == {b"room again"}


def test_collected_data_is_never_evicted(device_log, drive, collector_log, tmp_path):
    log_frames(device_log, 10, images=[b"jpeg"])
    replicate_log(device_log, drive, collector_log)
    replicate_log(collector_log, drive, tmp_path / "head office")
    with open_store(collector_log) as store:
        assert not retention.can_evict(store)
    assert dump_records(collector_log) == dump_records(device_log)


def test_reserve_file_is_allocated_and_released_for_sync(device_log, drive, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: FakeDiskUsage(free=150_000_000))
    with open_log(device_log, keep_free_mb=200) as log:
        wait_until(lambda: not log.health.saving_pictures)
    assert (device_log / "reserve").stat().st_size == retention.RESERVE_BYTES
    monkeypatch.setattr(shutil, "disk_usage", lambda _: FakeDiskUsage(free=0))
    assert send_log(str(drive), device_log).records == 1
    assert not (device_log / "reserve").exists()
