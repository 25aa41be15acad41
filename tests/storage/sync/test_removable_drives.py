import json
import os
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from berryscope.apps.cli import build_app
from berryscope.errors import BerryscopeError
from berryscope.storage.log import count_backlog
from berryscope.storage.sync import collect_batches, directory, send_log
from berryscope.storage.sync.directory import DirectoryTarget, prepare_directory
from berryscope.storage.sync.urls import parse_local_directory
from tests.support.field_logs import dump_records, log_frames, make_counts, open_log, read_records_of_kind


def run_cli(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_cli_round_trip_transfers_log_and_receipt(device_log, collector_log, tmp_path):
    log_frames(device_log, 30, images=[b"jpeg"])
    drive = tmp_path / "new"
    assert "left alone" in run_cli("sync", tmp_path, "--if-prepared", "--log", device_log).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["device"]
    run_cli("sync", "--prepare", drive)
    assert "Sent 32 records and 1 picture to" in run_cli("sync", drive, "--if-prepared", "--log", device_log).stdout
    assert count_backlog(device_log) == 32
    assert (
        "Merged 32 new records and 1 new picture into"
        in run_cli("collect", drive.as_uri(), "--log", collector_log).stdout
    )
    sent = json.loads(run_cli("sync", drive, "--log", device_log, "--json").stdout)
    assert (sent["records"], sent["confirmed"], sent["not_yet_safe"]) == (0, 2, 0)
    assert dump_records(collector_log) == dump_records(device_log)
    assert [path.read_bytes() for path in collector_log.glob("pictures/*/*")] == [b"jpeg"]


@pytest.mark.parametrize("url", ["drive", "file://drive", "file://{}", "file:{}", "FILE://localhost{}"])
def test_file_url_variants_resolve_to_same_directory(drive, monkeypatch, url):
    monkeypatch.chdir(drive.parent)
    assert parse_local_directory(url.format(drive)).resolve() == drive


@pytest.mark.parametrize("url", ["", "file://"])
def test_empty_url_is_rejected(url):
    with pytest.raises(BerryscopeError, match="is empty"):
        parse_local_directory(url)


def test_sync_terminates_while_daemon_keeps_writing(device_log, drive, collector_log, small_batches):
    with open_log(device_log) as log:

        def append_frames(*_):
            for index in range(25):
                log.append_frame(make_counts(), index)
            assert log.flush(60)

        append_frames()
        assert send_log(str(drive), device_log, progress=append_frames).records == 26
    assert send_log(str(drive), device_log).records == 75
    collect_batches(str(drive), collector_log)
    assert dump_records(collector_log) == dump_records(device_log)


def test_sync_resumes_after_drive_removal(device_log, drive, collector_log, small_batches):
    log_frames(device_log, 49)

    def remove_drive(result, _):
        if result == 20:
            drive.rename(drive.with_name("pulled"))
            drive.mkdir()

    with pytest.raises(BerryscopeError, match="was removed"):
        send_log(str(drive), device_log, progress=remove_drive)
    drive.rmdir()
    drive.with_name("pulled").rename(drive)
    assert send_log(str(drive), device_log).records == 30
    collect_batches(str(drive), collector_log)
    assert dump_records(collector_log) == dump_records(device_log)


def test_unmounted_drive_is_rejected_without_creating_directory(device_log, tmp_path, monkeypatch):
    log_frames(device_log, 1)
    empty_mount_points = [tmp_path / "media" / "usb", tmp_path / "in fstab"]
    (tmp_path / "fstab").write_text(f"# sticks\nLABEL=X {tmp_path}/in\\040fstab vfat noauto 0 0\n")
    monkeypatch.setattr(directory, "MOUNT_ROOTS", [tmp_path / "media"])
    monkeypatch.setattr(directory, "FSTAB", tmp_path / "fstab")
    for mount_point in empty_mount_points:
        with pytest.raises(BerryscopeError, match="does not exist"):
            send_log(str(mount_point), device_log)
        assert not mount_point.exists()
        mount_point.mkdir(parents=True)
        with pytest.raises(BerryscopeError, match="no stick is mounted"):
            send_log(str(mount_point), device_log)
        with pytest.raises(BerryscopeError, match="no stick is mounted"):
            prepare_directory(mount_point / "berries")
        assert not list(mount_point.iterdir())


def test_former_mount_point_is_not_written_without_drive(device_log, drive, monkeypatch):
    log_frames(device_log, 1)
    with monkeypatch.context() as mounted:
        mounted.setattr(os.path, "ismount", lambda path: path == drive)
        send_log(str(drive), device_log)
    shutil.rmtree(drive)
    drive.mkdir()
    with pytest.raises(BerryscopeError, match="mount the stick"):
        send_log(str(drive), device_log)
    assert not list(drive.iterdir())


def test_lost_or_wiped_drive_is_rewritten(device_log, drive, collector_log):
    log_frames(device_log, 5, images=[b"jpeg"])
    send_log(str(drive), device_log)
    assert send_log(str(drive), device_log).records == 0
    shutil.rmtree(drive / "batches")
    wiped = send_log(str(drive), device_log)
    assert (wiped.records, wiped.pictures) == (7, 0)
    shutil.rmtree(drive)
    drive.mkdir()
    lost = send_log(str(drive), device_log)
    assert (lost.records, lost.pictures) == (7, 1)
    collect_batches(str(drive), collector_log)
    assert dump_records(collector_log) == dump_records(device_log)


def test_again_resends_replicated_records(device_log, drive, collector_log, tmp_path):
    log_frames(device_log, 5)
    send_log(str(drive), device_log)
    collect_batches(str(drive), tmp_path / "lost")
    send_log(str(drive), device_log)
    prepare_directory(second := tmp_path / "second")
    assert send_log(str(second), device_log).records == 0
    assert send_log(str(second), device_log, again=True).records == 6
    collect_batches(str(second), collector_log)
    assert dump_records(collector_log) == dump_records(device_log)


def test_failed_read_back_marks_nothing_as_sent(device_log, drive, monkeypatch):
    log_frames(device_log, 5)
    with monkeypatch.context() as fake:
        put_file = DirectoryTarget.put_file
        fake.setattr(DirectoryTarget, "put_file", lambda self, name, content: put_file(self, name, bytes(len(content))))
        with pytest.raises(BerryscopeError, match="read-back verification"):
            send_log(str(drive), device_log)
    assert send_log(str(drive), device_log).records == 6


def test_receipt_triggers_resend_of_corrupt_batch(device_log, drive, collector_log, small_batches):
    log_frames(device_log, 29)
    send_log(str(drive), device_log)
    sorted(drive.glob("batches/*/*"))[1].write_bytes(b"rot")
    assert [(gap.first_seq, gap.last_seq) for gap in collect_batches(str(drive), collector_log).missing] == [(11, 20)]
    sent = send_log(str(drive), device_log)
    assert (sent.records, sent.not_yet_safe) == (10, 10)
    assert collect_batches(str(drive), collector_log).missing == []
    assert dump_records(collector_log) == dump_records(device_log)


def test_own_or_corrupt_receipt_confirms_nothing(device_log, drive):
    log_frames(device_log, 5)
    send_log(str(drive), device_log)
    assert collect_batches(str(drive), device_log).records == 0
    (drive / "receipts" / "rig" / "office.json").write_text('{"merged": [')
    assert send_log(str(drive), device_log).not_yet_safe == 6


def test_cloned_devices_have_no_id_collisions(device_log, drive, collector_log, tmp_path, small_batches):
    log_frames(device_log, 15)
    shutil.copytree(device_log, clone := tmp_path / "clone")
    log_frames(device_log, 7)
    log_frames(clone, 9)
    send_log(str(drive), device_log)
    collect_batches(str(drive), collector_log)
    assert send_log(str(drive), clone).not_yet_safe >= 10
    assert collect_batches(str(drive), collector_log).missing == []
    assert dump_records(collector_log) == sorted(set(dump_records(device_log, clone)))
    assert len(read_records_of_kind(collector_log, "frame")) == 15 + 7 + 9


def test_collector_can_forward_its_log(device_log, drive, collector_log, tmp_path):
    log_frames(device_log, 5, images=[b"jpeg"])
    send_log(str(drive), device_log)
    collect_batches(str(drive), collector_log)
    prepare_directory(onward := tmp_path / "onward")
    send_log(str(onward), collector_log)
    assert collect_batches(str(onward), tmp_path / "head office").pictures == 1
    assert dump_records(tmp_path / "head office") == dump_records(device_log)


def test_crash_soak_loses_and_duplicates_nothing(tmp_path):
    command = [sys.executable, "-m", "benchmarks.crashes", "--kills", "10", "--directory", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "lost or changed: 0\ndoubled: 0" in result.stdout
    assert "records committed: 0" not in result.stdout


def test_sync_lock_is_group_writable(device_log, drive):
    modes = []
    log_frames(device_log, 1)
    send_log(str(drive), device_log, progress=lambda *_: modes.append((device_log / "sync.lock").stat().st_mode))
    assert modes[0] & 0o060 == 0o060
