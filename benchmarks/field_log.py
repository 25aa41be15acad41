"""The cost of logging a frame, and the speed and memory of sync, collect, report and export.

python -m benchmarks.field_log --frames 1000000 --directory /some/disk
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

from berryscope.apps.cli.console import print_table
from berryscope.detections import MATURITIES
from berryscope.storage.log import FieldLog
from berryscope.storage.log.records import add_counts, format_record_id, format_time
from berryscope.storage.log.store import open_store

PROVENANCE = {"model": "blbe-n@0123456789ab", "backend": "openvino", "precision": "int8", "calibration": None}
FRAMES_PER_PASS, FRAMES_PER_INCREMENT, PASSES_PER_DAY = 2000, 5, 200
FRAME_SECONDS = 0.005


def measure_logging_cost(directory: Path, frame_count: int = 2000) -> float:
    """Return the CPU seconds per frame that logging adds to a paced loop, over all threads and including commits."""
    counts = dict.fromkeys(MATURITIES, 40)

    def run_paced_loop(log: FieldLog | None) -> float:
        start_time = time.process_time()
        for frame_index in range(frame_count):
            time.sleep(FRAME_SECONDS)
            if log:
                log.append_frame(counts, frame_index)
                if frame_index % FRAMES_PER_INCREMENT == 0:
                    log.append_berries(counts)
        return time.process_time() - start_time

    with FieldLog(directory) as log:
        log.provenance, log.position = PROVENANCE, {"lat": 42.4, "lon": -86.2}
        log.start_pass("Row 1", "left")
        log.flush()
        logging_s = run_paced_loop(log)
    return (logging_s - run_paced_loop(None)) / frame_count


def build_pass_records(index: int, rng: random.Random) -> list[dict]:
    """Return the records of pass `index`. Each day is one boot with both sides of 100 plots."""
    day, index_in_day = divmod(index, PASSES_PER_DAY)
    fields, total = [{"kind": "pass_start", "source": "camera"}], add_counts([])
    for frame_index in range(FRAMES_PER_PASS):
        counts = {maturity: int(rng.random() * 60) for maturity in MATURITIES}
        position = {
            "lat": round(42.4 + index_in_day * 2e-5, 7),
            "lon": round(-86.2 + (frame_index + rng.random()) * 1e-6, 7),
        }
        fields.append({"kind": "frame", "frame": frame_index, "counts": counts, "position": position})
        if frame_index % FRAMES_PER_INCREMENT == 0:
            total = add_counts([total, counts])
            fields.append(
                {
                    "kind": "berries",
                    "counts": counts,
                    "pass_counts": total,
                    "step": frame_index + 1,
                    "metres": frame_index / 100,
                    "position": position,
                }
            )
    fields.append({"kind": "pass_end", "counts": total, "step": FRAMES_PER_PASS + 1, "metres": 20.0, "partial": []})
    boot, first = f"{day:016x}", index_in_day * len(fields) + 1
    common = {"device": "robot", "boot": boot, "time_trusted": True, **PROVENANCE, "id": ""}
    common |= {
        "plot": f"Row {index_in_day // 2}",
        "side": "LR"[index_in_day % 2],
        "pass_id": format_record_id("robot", boot, first),
    }
    day_start = datetime(2027, 7, 1, 6, tzinfo=timezone.utc) + timedelta(days=day)
    for seq, record in enumerate(fields, first):
        elapsed = round(seq * 0.033 + rng.random() * 0.01, 3)
        record.update(common, seq=seq, elapsed=elapsed, time=format_time(day_start + timedelta(seconds=elapsed)))
    return fields


def build_log(directory: Path, frame_count: int) -> int:
    rng, count = random.Random(0), 0
    with open_store(directory, create=True) as store:
        store.db.execute("PRAGMA synchronous = OFF")
        for index in range(frame_count // FRAMES_PER_PASS):
            records = build_pass_records(index, rng)
            with store.transaction():
                count += store.insert_records(store.register_boot("robot", records[0]["boot"], own=True), records)
    return count


def measure_command(*arguments: object) -> tuple[float, float, float]:
    """Run a `berryscope` command, and return its wall seconds, CPU seconds and peak RSS in MB."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "berryscope", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"berryscope {arguments[0]} failed")
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_size_mb(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*")) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--directory", type=Path, help="on the disk to measure")
    parser.add_argument("--exports", nargs="*", default=[], help="formats to measure too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as name:
        cost = measure_logging_cost(Path(name) / "paced")
        print(f"Logging: {cost * 1e6:.0f} us of CPU a frame, {cost / FRAME_SECONDS:.1%} of a 5 ms frame", flush=True)
        device, drive, collector = (Path(name) / part for part in ("device", "drive", "collector"))
        drive.mkdir()
        records = build_log(device, options.frames)
        commands = {
            "sync": ("sync", drive, "--log", device),
            "collect": ("collect", drive, "--log", collector),
            "report": ("report", "--log", collector, "-o", Path(name) / "report.html"),
        }
        for export_format in options.exports:
            commands[export_format] = (
                "log",
                "export",
                "--log",
                collector,
                "--format",
                export_format,
                "-o",
                Path(name) / "export",
            )
        rows = []
        for label, arguments in commands.items():
            wall, cpu, peak = measure_command(*arguments)
            rows.append((label, f"{wall:.2f}", f"{cpu:.2f}", f"{records / wall:,.0f}", f"{peak:.0f}"))
        with open_store(collector) as store:
            if store.fetch_value("SELECT count(*) FROM records") != records:
                raise SystemExit("the collector's log differs from the device's")
        print_table(("Command", "Seconds", "CPU seconds", "Records a second", "Peak MB"), rows)
        sizes = f"{measure_size_mb(device):,.0f} MB as a log, {measure_size_mb(drive):,.0f} MB as batches"
        print(f"{options.frames:,} frames in {records:,} records: {sizes}")


if __name__ == "__main__":
    main()
