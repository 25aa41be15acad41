"""The installed runtime on emulated 64-bit Arm. `make test-arm` makes the system with .ci/arm-system and runs these."""

import json
import os
import subprocess
from pathlib import Path

import av
import pytest

from berryscope.simulator import still
from berryscope.storage.log import read_records
from berryscope.storage.sync import collect_batches
from tests.support.command import parse_json_lines, run_berryscope

SYSTEM = os.environ.get("ARM_SYSTEM")
pytestmark = pytest.mark.skipif(not SYSTEM, reason="`make test-arm` runs these")


def run_on_device(device, *arguments, status=0):
    command = [Path(SYSTEM, device, "python"), "-m", "berryscope", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def test_self_test_passes():
    """Only the detector: HPPEM in floating point would take many minutes under emulation."""
    report = run_on_device("pi", "doctor", "--self-test", "--model", "blbe-n").stdout
    print(report)
    assert "aarch64" in report and "onnxruntime: int8" in report


def test_video_counts_match_host_and_log_syncs(tmp_path):
    row, video, log, drive = still(400, 256, 30, seed=1).picture, *(tmp_path / n for n in ("a.mp4", "log", "stick"))
    with av.open(str(video), "w") as file:
        stream = file.add_stream("mpeg4", 5, width=320, height=256, bit_rate=4_000_000)
        for left in range(0, 80, 10):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(row[:, left : left + 320].copy(), "bgr24")))
        file.mux(stream.encode())
    run = ("run", "--source", video, "--plot", "A1", "--json", "--log")
    host_summary = parse_json_lines(run_berryscope(*run, tmp_path / "here").stdout)[-1]

    arm_summary = parse_json_lines(run_on_device("pi", *run, log).stdout)[-1]
    drive.mkdir()
    sent = json.loads(run_on_device("pi", "sync", drive, "--log", log, "--json").stdout)

    assert sum(host_summary["counts"].values()) > 15 and arm_summary["counts"] == pytest.approx(
        host_summary["counts"], abs=3
    )
    assert collect_batches(str(drive), tmp_path / "office").records == sent["records"] == len(list(read_records(log)))


def test_old_onnxruntime_with_offline_cores_reports_remedy_instead_of_aborting():
    stderr = run_on_device("jetson", "run", "--source", "simulator:1", status=1).stderr
    assert "cores are switched off" in stderr and "service install" in stderr
