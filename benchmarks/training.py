"""`berryscope train` on a typical number of photos and on ten times as many: its overhead beyond the training loop.

python -m benchmarks.training [--photos 60] [--device cpu]

The photos are simulated, 1920 x 1080 with about 60 berries each. Each run trains for six seconds.
"""

import argparse
import csv
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.cold_start import measure_process
from berryscope.apps.cli.console import print_table
from berryscope.detections import MATURITIES
from berryscope.pictures import write_picture
from berryscope.simulator import still

WIDTH, HEIGHT, UNIQUE_SCENES, MINUTES = 1920, 1080, 6, 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=60)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    rows = []
    for photo_count in (arguments.photos, 10 * arguments.photos):
        with tempfile.TemporaryDirectory() as name:
            photos, run_directory = Path(name, "photos"), Path(name, "run")
            with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
                pool.submit(write_photos, photos, photo_count).result()
            options = ["--start-from", "blbe-n", "--minutes", str(MINUTES), "--device", arguments.device]
            before = os.times()
            command = [sys.executable, "-m", "berryscope", "train", photos, "--out", run_directory, *options]
            seconds, peak = measure_process(command, name)
            cpu = sum(os.times()[2:4]) - sum(before[2:4])
            *_, last_row = csv.DictReader((run_directory / "progress" / "results.csv").read_text().splitlines())
            overhead_s = seconds - 60 * MINUTES
            rows.append([photo_count, f"{overhead_s:.1f}", f"{cpu:.1f}", f"{peak / 1e6:.0f}", last_row["epoch"]])
    print_table(["photos", "overhead seconds", "total CPU seconds", "peak MB", "epochs"], rows)


def write_photos(directory, photo_count):
    directory.mkdir()
    (directory / "classes.txt").write_text("\n".join(MATURITIES))
    for number in range(photo_count):
        photo, labels = directory / f"photo{number}.jpg", directory / f"photo{number}.txt"
        if number >= UNIQUE_SCENES:
            for file in (photo, labels):
                shutil.copy(file.with_stem(f"photo{number % UNIQUE_SCENES}"), file)
            continue
        scene = still(WIDTH, HEIGHT, 60, 45, number)
        write_picture(photo, scene.picture)
        corners = scene.berries.boxes.reshape(-1, 2, 2) / (WIDTH, HEIGHT)
        rows = zip(scene.berries.classes, corners.mean(1), corners[:, 1] - corners[:, 0], strict=True)
        labels.write_text("".join(f"{label} {x} {y} {width} {height}\n" for label, (x, y), (width, height) in rows))


if __name__ == "__main__":
    main()
