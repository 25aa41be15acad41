import gzip
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from berryscope.apps.cli.collect import app as collect_command
from berryscope.errors import BerryscopeError
from berryscope.storage.log import read_records
from berryscope.storage.sync import batch, collect_batches, send_log
from berryscope.storage.sync.directory import prepare_directory
from berryscope.system.files import compute_sha256
from tests.support import field_logs
from tests.support.command import run_berryscope
from tests.support.farms import serialize_total
from tests.support.field_logs import dump_records, log_frames, log_pass, make_counts, open_log


def read_totals_json(directory):
    return [serialize_total(total) for total in field_logs.read_log_totals(directory)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Seven batches from two devices, with a pass that spans a restart and a retake in a later batch than its still."""
    root = tmp_path_factory.mktemp("fleet")
    prepare_directory(root / "drive")

    def sync_log(log):
        assert log.flush(60)
        send_log(str(root / "drive"), log.directory)

    with open_log(root / "a", "a") as log:
        log.start_pass("P", "left")
        log.append_berries(make_counts(1, 2, 3))
        sync_log(log)
        log.append_berries(make_counts(mature=10))
        sync_log(log)
    with open_log(root / "a", "a") as log:
        log.continue_pass(log.find_unfinished_pass())
        log.append_berries(make_counts(mature=100))
        sync_log(log)
        log.end_pass()
        sync_log(log)
    with open_log(root / "b", "b") as log:
        still = log.append_still({"counts": make_counts(50)}, "P")
        sync_log(log)
        log.append_still({"counts": make_counts(5)}, "P", supersedes=still)
        sync_log(log)
        log_pass(log, "P", "right", make_counts(7))
        sync_log(log)
    collect_batches(str(root / "drive"), root / "in order")
    assert [(total["counts"], total["per_still"]) for total in read_totals_json(root / "in order")] == [
        (make_counts(8, 2, 113), make_counts(5))
    ]
    return root


def copy_batches(paths, destination):
    for path in paths:
        (destination / "batches" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination / "batches" / path.parent.name)
    return str(destination)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 6), max_size=4).flatmap(lambda repeats: st.permutations([*range(7), *repeats])))
def test_collect_is_idempotent_and_order_independent(fleet, tmp_path_factory, order):
    batches, directory = sorted(fleet.glob("drive/batches/*/*")), tmp_path_factory.mktemp("order")
    for step, index in enumerate(order):
        result = collect_batches(copy_batches([batches[index]], directory / str(step)), directory / "log")
    assert result.missing == []
    assert dump_records(directory / "log") == dump_records(fleet / "a", fleet / "b")
    assert list(read_records(directory / "log")) == list(read_records(fleet / "in order"))
    assert read_totals_json(directory / "log") == read_totals_json(fleet / "in order")


def test_overlapping_batches_add_no_duplicates(device_log, drive, collector_log, tmp_path, monkeypatch):
    log_frames(device_log, 29)
    shutil.copytree(device_log, tmp_path / "clone")
    for log, size in ((device_log, 7), (tmp_path / "clone", 10)):
        monkeypatch.setattr(batch, "MAX_RECORDS", size)
        send_log(str(drive), log)
    assert collect_batches(str(drive), collector_log).records == 30
    assert dump_records(collector_log) == dump_records(device_log)


def test_missing_ranges_and_boots_are_reported(device_log, drive, collector_log, small_batches):
    absent_boot, partial_boot, _ = (log_frames(device_log, frame_count).boot for frame_count in (3, 49, 0))
    send_log(str(drive), device_log)
    for lost in [*sorted(drive.glob(f"batches/rig/{partial_boot}*"))[::2], *drive.glob(f"batches/rig/{absent_boot}*")]:
        lost.unlink()
    gaps = {(gap.boot, gap.first_seq, gap.last_seq) for gap in collect_batches(str(drive), collector_log).missing}
    assert gaps == {(partial_boot, 1, 10), (partial_boot, 21, 30), (partial_boot, 41, 50), (absent_boot, 1, 4)}
    output = CliRunner().invoke(collect_command, [str(drive), "--log", str(collector_log)]).stdout
    assert f"gap: rig, boot {partial_boot}: records 21 to 30 are missing" in output


def repack_batch(path, change):
    """Replace a batch's content, and rename it to the new checksum."""
    content = change(gzip.decompress(path.read_bytes()))
    parts = path.name.split(".")
    parts[2] = compute_sha256(content)[:32]
    path.rename(path.with_name(".".join(parts))).write_bytes(content)


def make_batch_editor(old, new):
    return lambda path: repack_batch(path, lambda text: gzip.compress(text.replace(old, new)))


CORRUPTIONS = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-9]), "checksum"),
    "empty": (lambda path: path.write_bytes(b""), "checksum"),
    "newer": (lambda path: path.rename(str(path).replace(".v3.", ".v4.")), "format version 4"),
    "renamed": (lambda path: path.rename(path.with_name("copy.gz")), "not named like a batch"),
    "control characters": (lambda path: path.rename(path.with_name("\x1b[2J")), r"\x1b[2J"),
    "not gzip": (lambda path: repack_batch(path, lambda text: text), "damaged"),
    "unfinished gzip": (lambda path: repack_batch(path, lambda text: gzip.compress(text)[:-4]), "does not contain"),
    "too large unpacked": (lambda path: repack_batch(path, lambda _: gzip.compress(bytes(40 << 20), 1)), "over 32 MiB"),
    "too many lines": (make_batch_editor(b"\n", b'\n{"id":1}\n'), "does not contain"),
    "link": (lambda path: (path.rename(path.parents[3] / "x"), path.symlink_to(path.parents[3] / "x")), "is a link"),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corrupt_batch_is_reported_and_skipped(tmp_path, drive, collector_log, name):
    corrupt, message = CORRUPTIONS[name]
    for device_name in ("bad", "good"):
        send_log(str(drive), log_frames(tmp_path / device_name, 3, device_name, [b"jpeg"]).directory)
    corrupt(next(drive.glob("batches/bad/*")))
    (skipped,) = collect_batches(str(drive), collector_log).skipped
    assert "batches/bad/" in skipped and message in skipped and skipped.isprintable()
    assert dump_records(collector_log) == dump_records(tmp_path / "good")
    assert send_log(str(drive), tmp_path / "bad").not_yet_safe == 5


BAD_RECORDS = {
    "too deep": (b'"frame":1,', b'"x":' + b"[" * 5000 + b"]" * 5000 + b',"frame":1,', "recursion"),
    "line break": (b'"frame":1,', b'"fra\ne":1,', "JSON"),
    "bad count": (b'"mature":1', b'"mature":-1', "counts.mature"),
    "bad date": (b'"seq":3,"kind":"frame","time":"2027-07', b'"seq":3,"kind":"frame","time":"2027-13', "time"),
    "wrong seq": (b'"seq":3', b'"seq":9', "another record's id"),
    "path as digest": (b'"sha256":"', b'"sha256":"../../', "sha256"),
}


@pytest.mark.parametrize("name", BAD_RECORDS)
def test_invalid_record_is_reported_and_rest_of_batch_is_merged(device_log, drive, collector_log, name):
    old, new, message = BAD_RECORDS[name]
    send_log(str(drive), log_frames(device_log, 3, images=[b"jpeg"]).directory)
    make_batch_editor(old, new)(next(drive.glob("batches/rig/*")))
    result = collect_batches(str(drive), collector_log)
    (lost,) = (json.loads(line)["id"] for line in set(dump_records(device_log)) - set(dump_records(collector_log)))
    assert [str(missing) for missing in result.missing] == [f"record {lost} is damaged"]
    assert lost in result.skipped[0] and message in result.skipped[0]
    assert not collect_batches(str(drive), collector_log).skipped
    send_log(str(drive), device_log, again=True)
    assert (collect_batches(str(drive), collector_log).missing, dump_records(collector_log)) == (
        [],
        dump_records(device_log),
    )


def test_corrupt_image_fails_command_but_records_are_merged(device_log, drive, collector_log):
    log_frames(device_log, 3, images=[b"jpeg"])
    send_log(str(drive), device_log)
    next(drive.glob("pictures/rig/*/*")).write_bytes(b"jp")
    (drive / "batches" / "rig" / "._left by a Mac").touch()
    process = run_berryscope("collect", drive, "--log", collector_log, check=False)
    assert process.returncode == 1
    assert [line.startswith(f"error: skipped {drive}/pictures/rig/") for line in process.stderr.splitlines()] == [True]
    assert dump_records(collector_log) == dump_records(device_log)


def test_receipt_is_not_written_through_external_symlink(device_log, drive, collector_log, tmp_path):
    send_log(str(drive), log_frames(device_log, 3).directory)
    (tmp_path / "elsewhere").mkdir()
    (drive / "receipts").symlink_to(tmp_path / "elsewhere")
    result = collect_batches(str(drive), collector_log)
    assert result.records == 4 and "no receipt" in result.warnings[0]
    assert not list((tmp_path / "elsewhere").iterdir())


def test_collect_from_empty_directory_creates_no_log(tmp_path, collector_log):
    with pytest.raises(BerryscopeError, match="holds no batches"):
        collect_batches(str(tmp_path), collector_log)
    assert not collector_log.exists()
