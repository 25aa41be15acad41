"""Sends `kill -9` to the whole `berryscope run` and `berryscope import`, and checks that nothing is lost or doubled.

python -m benchmarks.kills --kills 200

Each command is killed that many times, divided among `--jobs` devices that run at once. The images are small and the
commands are forked with their imports done, so that the time goes to the work in which a kill can do harm.
"""

import argparse
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.forked import CommandRun, run_until
from berryscope.simulator import Row, film
from berryscope.storage.log import read_records
from berryscope.storage.log.records import add_counts
from berryscope.storage.sync import collect_batches, send_log
from berryscope.storage.sync.directory import prepare_directory
from tests.support.cards import write_clip, write_photo
from tests.support.farms import serialize_total
from tests.support.field_logs import dump_records, read_log_totals

MAX_COMMIT_DELAY_S = 1.0
"""The maximum delay from printing a record to committing it."""
IMAGE_COUNT, VIDEO_COUNT = 8, 2
WIDTH, HEIGHT = 448, 256
BACKEND_ARGUMENTS = ["--backend", "onnxruntime"]


def sample_start_timeout(rng: random.Random, startup_s: float) -> float:
    """Return a start-up timeout, such that one kill in five falls within a start-up of `startup_s` seconds."""
    return rng.uniform(0, startup_s) if rng.random() < 0.2 else 300


def kill_daemon(directory: Path, kill_count: int, rng: random.Random) -> Counter[str]:
    """Kill the daemon during one pass, which every restart resumes. Sync and collect after each kill."""
    log, drive, collector = directory / "device", directory / "drive", directory / "office"
    prepare_directory(drive)
    config = directory / "config.toml"
    config.write_text(f'[camera]\nsource = "simulator:live"\nwidth = {WIDTH}\nheight = {HEIGHT}\nfps = 10\n')
    arguments = ["run", "--config", config, "--plot", "A1", "--side", "left", "--log", log, *BACKEND_ARGUMENTS]
    counters, expected_ids, start_s = Counter[str](), set(), 1.0
    for _ in range(kill_count):
        run = run_until(
            arguments, lambda line: line["type"] == "frame", sample_start_timeout(rng, start_s), rng.uniform(0, 3)
        )
        start_s = run.start_s or start_s
        counters["kills" if run.was_killed else "FAILED: ended by itself"] += 1
        expected_ids |= {line["id"] for age, line in run.lines if line["type"] == "frame" and age > MAX_COMMIT_DELAY_S}
        if (log / "log.sqlite").exists():
            counters["FAILED: problems"] += len(
                send_log(str(drive), log).problems + collect_batches(str(drive), collector).skipped
            )
    records = list(read_records(collector))
    increments = defaultdict(list)
    for record in records:
        if record["kind"] == "berries":
            increments[record["pass_id"]].append(record)
    counters.update({"records": len(records), "frames announced over 1 s before a kill": len(expected_ids)})
    counters.update({"passes": len(increments), "parts": sum(map(len, increments.values()))})
    counters["FAILED: lost"] = len(expected_ids - {record["id"] for record in records})
    counters["FAILED: the office differs from the device"] = int(dump_records(collector) != dump_records(log))
    counters["FAILED: missing spans"] = len(collect_batches(str(drive), collector).missing)
    for pass_increments in increments.values():
        steps, last = (
            sorted(increment["step"] for increment in pass_increments),
            max(pass_increments, key=lambda increment: increment["step"]),
        )
        counters["FAILED: parts lost or doubled"] += steps != list(range(1, len(steps) + 1))
        counters["FAILED: wrong sum"] += (
            add_counts(increment["counts"] for increment in pass_increments) != last["pass_counts"]
        )
    return counters


def fill_card(card: Path) -> None:
    for seed in range(VIDEO_COUNT):
        images = [scene.picture for scene in film(Row(seed=seed, width=WIDTH, height=HEIGHT), range(0, 300, 10))]
        write_clip(card / f"{seed}.mp4", images, f"2027-06-0{seed + 1}T12:00:00Z")
        for index in range(IMAGE_COUNT // VIDEO_COUNT):
            write_photo(card / f"{seed}-{index}.jpg", images[7 * index], f"2027:06:0{seed + 1} 08:00:0{index}")


def kill_import(directory: Path, kill_count: int, rng: random.Random) -> Counter[str]:
    """Import a card repeatedly with kills until it completes. Its totals must equal an uninterrupted import's."""
    fill_card(card := directory / "card")

    def import_into(log: Path, start_s: float = 300, run_s: float | None = None) -> CommandRun:
        arguments = ["import", card, "--plot", "A1", "--log", log, *BACKEND_ARGUMENTS]
        return run_until(arguments, lambda line: line.get("outcome") == "counted", start_s, run_s)

    def read_outcome(log: Path) -> list[tuple[dict, int]]:
        return [(serialize_total(total), len(total.observations)) for total in read_log_totals(log)]

    baseline = import_into(directory / "undisturbed")
    start_s, work_s = baseline.start_s, baseline.lines[0][0]
    counters, expected = Counter[str](), read_outcome(directory / "undisturbed")
    if sum(results for _, results in expected) != IMAGE_COUNT + VIDEO_COUNT:
        raise SystemExit("the undisturbed import did not count every file")
    while counters["kills"] < kill_count:
        log, announced = directory / f"log {counters['cards']}", set()
        while True:
            kill = (
                (sample_start_timeout(rng, start_s), work_s * rng.random() ** 3)
                if counters["kills"] < kill_count
                else ()
            )
            run = import_into(log, *kill)
            announced |= {line["id"] for _, line in run.lines if line.get("id")}
            work_s *= 1.1 if run.was_killed else 0.7  # so that about four in five runs are killed
            if not run.was_killed:
                break
            counters["kills"] += 1
        counters["cards"] += 1
        counters["FAILED: other totals"] += read_outcome(log) != expected
        counters["FAILED: lost or counted again"] += len(
            announced ^ {observation.id for total in read_log_totals(log) for observation in total.used_observations}
        )
    return counters


def run_on_devices(
    soak: Callable[[Path, int, random.Random], Counter[str]], options: argparse.Namespace
) -> Counter[str]:
    def run_device(job: int) -> Counter[str]:
        kill_count = len(range(job, options.kills, options.jobs))
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            return soak(Path(directory), kill_count, random.Random(f"{options.seed} {job}"))

    with ThreadPoolExecutor(options.jobs) as pool:
        return sum(pool.map(run_device, range(min(options.jobs, options.kills))), Counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--only", choices=("run", "import"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", type=Path)
    options, failed = parser.parse_args(), False
    for name, soak in (("run", kill_daemon), ("import", kill_import)):
        if options.only in (None, name):
            counters = run_on_devices(soak, options)
            failures = {label: count for label, count in counters.items() if label.startswith("FAILED") and count}
            summary = ", ".join(
                f"{count} {label}" for label, count in counters.items() if not label.startswith("FAILED")
            )
            print(f"{name}: {summary}; {failures or 'nothing lost or doubled'}", flush=True)
            failed |= bool(failures)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
