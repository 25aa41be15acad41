"""`berryscope import` on a simulated card of 12-megapixel photos and 720p videos, at one and ten times its size.

python -m benchmarks.importing [--photos 8] [--videos 1] [--times 1 10]

Each run is a new process and a new log. The second run on that log finds everything counted.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2

from benchmarks.cold_start import measure_process
from berryscope.apps.cli.console import print_table
from berryscope.simulator import Row, film, generate_positions, still
from tests.support.cards import write_clip, write_photo

FPS, VIDEO_SECONDS = 30, 5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=8)
    parser.add_argument("--videos", type=int, default=1)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as home:
        directory = Path(home)
        with ProcessPoolExecutor(1) as pool:  # Linux would count this process's peak memory in that of each command
            photo, video = pool.submit(write_simulated_media, directory).result()
        command = [sys.executable, "-m", "berryscope", "import"]
        measure_process([*command, photo, video, "--plot", "A1", "--log", directory / "warm-up"], home)
        for times in arguments.times:
            card, photos, videos = directory / f"card{times}", times * arguments.photos, times * arguments.videos
            fill_card(card, [photo] * photos + [video] * videos)
            runs = {
                "plots from names": ["--names", "{plot}", "--log", directory / f"log{times}"],
                "run again": ["--names", "{plot}", "--log", directory / f"log{times}"],
                "search for labels alone": ["--dry-run"],
            }
            for label, options in runs.items():
                seconds, peak = measure_process([*command, card, *options], home)
                rows.append([photos, videos, label, f"{seconds:.1f}", f"{peak / 1e6:.0f}"])
    print_table(["photos", f"videos of {VIDEO_SECONDS} s", "run", "seconds", "peak MB"], rows)


def write_simulated_media(directory):
    image = cv2.resize(still(2000, 1500, berries=250, berry_pixels=36).picture, (4000, 3000))
    frames = [scene.picture for scene in film(Row(), generate_positions(FPS * VIDEO_SECONDS, 12), FPS)]
    return (
        write_photo(directory / "photo.jpg", image, taken="2026:06:14 10:00:00"),
        write_clip(directory / "video.mp4", frames, taken="2026-06-14T10:00:00Z", fps=FPS),
    )


def fill_card(card, originals):
    """Each copy ends in an MP4 padding box of its own, which JPEG readers skip too, so that none is a duplicate."""
    card.mkdir()
    for number, original in enumerate(originals):
        padding = b"\0\0\0\x10free" + number.to_bytes(8, "big")
        (card / f"P{number}{original.suffix}").write_bytes(original.read_bytes() + padding)


if __name__ == "__main__":
    main()
