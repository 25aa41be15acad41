"""One photo from a new process: `berryscope detect` against `yolo predict`, interleaved.

python -m benchmarks.cold_start --peer yolo11n.pt PHOTO...

"First run" starts with an empty Berryscope cache. The operating system's file cache is warm for all.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter

from berryscope.apps.cli.console import print_table

PEER = "yolo predict"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    bin_directory = Path(sys.executable).parent
    rows = []
    for photo in arguments.photos:
        berryscope_command = [bin_directory / "berryscope", "detect", photo]
        peer_command = [bin_directory / "yolo", "predict", f"model={arguments.peer}", f"source={photo}", "save=False"]
        runs = defaultdict(list)
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as home:
                runs["berryscope detect, first run"].append(measure_process(berryscope_command, home))
                runs["berryscope detect"].append(measure_process(berryscope_command, home))
                runs[PEER].append(measure_process([*peer_command, f"project={home}"], home))
        seconds = {label: median(duration for duration, _ in results) for label, results in runs.items()}
        for label, results in runs.items():
            megabytes = max(peak for _, peak in results) / 1e6
            speedup = seconds[PEER] / seconds[label]
            rows.append([photo.name, label, f"{seconds[label]:.2f}", f"{speedup:.1f}x", f"{megabytes:.0f}"])
    print_table(["photo", "command", "seconds", "speed over the peer", "peak MB"], rows)


def measure_process(command, home):
    """Run `command`, and return its wall seconds and peak resident bytes as Linux reports them."""
    environment = {**os.environ, "BERRYSCOPE_HOME": home, "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    start = perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed")
    return perf_counter() - start, usage.ru_maxrss * 1024


if __name__ == "__main__":
    main()
