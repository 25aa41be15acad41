"""Kills logging, sync and collect at random moments, among other faults, and checks that each record arrives once.

python -m benchmarks.crashes --kills 200 [--s3] [--small-disk DIRECTORY]

The workers are forked from this process, which makes hundreds of them cheap; benchmarks.kills does whole commands.
`--small-disk` is an empty file system of about 64 MB, which gets filled; without it, a full disk is a limit on the
workers' file size. `--s3` starts SeaweedFS on loopback, and refuses some syncs with 403.
"""

import argparse
import logging
import os
import random
import resource
import select
import shutil
import signal
import struct
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from berryscope.errors import BerryscopeError
from berryscope.storage.log import FieldLog, LogSettings, read_records
from berryscope.storage.log.device import Clock
from berryscope.storage.log.store import open_store
from berryscope.storage.sync import batch, collect_batches, send_log
from berryscope.storage.sync.directory import prepare_directory
from tests.support import stores

FRAME_MESSAGE = struct.Struct("16sqd")
"""What the logging process reports for each appended frame: boot, sequence number, monotonic time."""
YEAR_SECONDS = 365 * 86400


class SteppingClock(Clock):
    def get_wall_time(self) -> float:
        return time.time() + (-20, 0, 7)[int(time.monotonic() * 5) % 3] * YEAR_SECONDS


def fork_worker(function: Callable[[], object], disk_full: bool = False) -> int:
    if pid := os.fork():
        return pid
    status = 0
    try:
        if disk_full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
        function()
    except (BerryscopeError, OSError):
        status = 1
    except BaseException:
        traceback.print_exc()
        status = 2
    os._exit(status)


def log_until_killed(directory: Path, pipe: int, clock: Clock) -> None:
    log = FieldLog(directory, LogSettings(device="rig", keep_free_mb=8), exclusive=True, clock=clock)
    log.start_pass("Row 1")
    for frame_index in range(10**9):
        seq = (
            log.append_frame({"immature": frame_index, "semi_mature": 1, "mature": 2}, frame_index) or ""
        ).rpartition(":")[2]
        os.write(pipe, FRAME_MESSAGE.pack(log.boot.encode(), int(seq), time.monotonic()))
        if frame_index % 50 == 0:
            log.append_overlay(os.urandom(3000))
        time.sleep(0.005)


class SoakTest:
    def __init__(self, directory: Path, small_disk: Path | None, s3_endpoint: str | None, seed: int) -> None:
        self.rng = random.Random(seed)
        self.small_disk, self.s3_endpoint = small_disk, s3_endpoint
        self.device, self.drive, self.collector = (
            (small_disk or directory) / "device",
            directory / "stick",
            directory / "office",
        )
        self.counters: Counter[str] = Counter()
        self.committed: dict[str, dict] = {}
        self.max_lag_s = 0.0
        self.windows: dict[str, float] = {}
        prepare_directory(self.drive)

    def record_committed(self) -> None:
        """Store every readable record: each must reach the collector, even if it is later evicted here."""
        with suppress(BerryscopeError):
            self.committed.update((record["id"], record) for record in read_records(self.device))

    def run_round(self) -> None:
        faults = ["none", "stepped clock", "full disk", "removed drive", *(["403"] if self.s3_endpoint else [])]
        fault = faults[self.counters["rounds"] % len(faults)]
        self.counters.update(["rounds", f"rounds with fault: {fault}"])
        with ExitStack() as cleanup:
            if fault == "full disk" and self.small_disk:
                cleanup.callback((self.small_disk / "filler").unlink)
                with suppress(OSError), (self.small_disk / "filler").open("wb", buffering=0) as filler:
                    while filler.write(bytes(1 << 20)):
                        pass
            limit_file_size = fault == "full disk" and not self.small_disk
            stop_logging = self.start_logger(fault, limit_file_size)
            time.sleep(self.rng.uniform(0, 0.7))
            for job in ("sync", "collect"):
                self.interrupt_job(job, fault, limit_file_size)
            appended, killed_at = stop_logging()
        self.record_committed()
        uncommitted = [timestamp for record, timestamp in appended if record not in self.committed]
        if uncommitted and fault != "full disk":
            self.max_lag_s = max(self.max_lag_s, killed_at - uncommitted[0])

    def start_logger(self, fault: str, limit_file_size: bool) -> Callable[[], tuple[list[tuple[str, float]], float]]:
        read_fd, write_fd = os.pipe()
        clock = SteppingClock() if fault == "stepped clock" else Clock()
        pid = fork_worker(lambda: log_until_killed(self.device, write_fd, clock), limit_file_size)
        os.close(write_fd)
        select.select([read_fd], [], [])

        def stop_logger() -> tuple[list[tuple[str, float]], float]:
            killed_at = time.monotonic()
            self.counters["kills of logging" if self.kill_worker(pid) else "FAILED: logging ended by itself"] += 1
            with os.fdopen(read_fd, "rb") as pipe:
                appended = [
                    (f"rig:{boot.decode()}:{seq}", timestamp)
                    for boot, seq, timestamp in FRAME_MESSAGE.iter_unpack(pipe.read())
                ]
            return appended, killed_at

        return stop_logger

    def interrupt_job(self, job: str, fault: str, limit_file_size: bool) -> None:
        to_s3 = fault == "403" or (self.s3_endpoint and fault == "none" and self.rng.random() < 0.5)
        url, label = (f"s3://{stores.BUCKET}/soak", f"{job} (S3)") if to_s3 else (str(self.drive), job)
        if to_s3:
            os.environ.update(
                stores.build_s3_environment(self.s3_endpoint, stores.READER if fault == "403" else stores.WRITER)
            )
        self.record_committed()
        pid = fork_worker(
            lambda: send_log(url, self.device) if job == "sync" else collect_batches(url, self.collector),
            limit_file_size,
        )
        # The window follows the job's length, so that kills fall all over it.
        window = self.windows.get(label, 0.3)
        time.sleep(self.rng.uniform(0, window))
        if fault == "removed drive":
            removed = self.drive.rename(self.drive.with_name("pulled"))
            self.drive.mkdir()
            time.sleep(self.rng.uniform(0, window / 4))
        if fault == "403" and job == "sync" and self.rng.random() < 0.5:
            self.counters["syncs refused with 403"] += os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
        elif self.kill_worker(pid):
            self.counters[f"kills of {label}"] += 1
            self.windows[label] = min(window * 1.25, 3)
        else:
            self.windows[label] = window * 0.6
        if fault == "removed drive":
            shutil.rmtree(self.drive)
            removed.rename(self.drive)

    def kill_worker(self, pid: int) -> bool:
        """Send SIGKILL to `pid`, and return whether it was still running."""
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self.counters.update(["FAILED: an unexpected exception"] * (status == 2))
        return status == -signal.SIGKILL

    @property
    def kill_count(self) -> int:
        return sum(count for name, count in self.counters.items() if name.startswith("kills"))

    def verify_records(self) -> dict[str, object]:
        problems = send_log(str(self.drive), self.device).problems
        urls = [str(self.drive)]
        if self.s3_endpoint:
            os.environ.update(stores.build_s3_environment(self.s3_endpoint))
            urls.append(f"s3://{stores.BUCKET}/soak")
            problems += send_log(urls[-1], self.device).problems
        results = [collect_batches(url, self.collector) for url in urls]
        arrived = list(read_records(self.collector))
        by_id = {record["id"]: record for record in arrived}
        with open_store(self.collector) as store:
            images_present = [
                store.get_image_path(record["sha256"]).exists() for record in arrived if record["kind"] == "picture"
            ]
        return {
            **dict(sorted(self.counters.items())),
            "records committed": len(self.committed),
            "records deleted by retention": len(
                self.committed.keys() - {record["id"] for record in read_records(self.device)}
            ),
            "images arrived": f"{sum(images_present)} of {len(images_present)} logged",
            "longest uncommitted, seconds": round(self.max_lag_s, 2),
            "lost or changed": sum(by_id.get(key) != record for key, record in self.committed.items()),
            "doubled": len(arrived) - len(by_id),
            "gaps named": len(results[-1].missing),
            "files skipped": len(problems) + sum(len(result.skipped) for result in results),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--s3", action="store_true")
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--directory", type=Path)
    options = parser.parse_args()
    batch.MAX_RECORDS = 50  # Many batches, so that kills fall between their steps.
    logging.disable()
    with tempfile.TemporaryDirectory(dir=options.directory) as name, ExitStack() as servers:
        endpoint = None
        if options.s3:
            import s3fs  # noqa: F401  (once, instead of in every worker)

            import berryscope.storage.sync.network  # noqa: F401

            endpoint = servers.enter_context(stores.run_s3_server(Path(name)))
        soak = SoakTest(Path(name), options.small_disk, endpoint, options.seed)
        while soak.kill_count < options.kills:
            soak.run_round()
        summary = soak.verify_records()
    for label, value in summary.items():
        print(f"{label}: {value}")
    failures = ("lost or changed", "doubled", "gaps named", "files skipped", "FAILED")
    raise SystemExit(any(value and label.startswith(failures) for label, value in summary.items()))


if __name__ == "__main__":
    main()
