"""CPU latency from a frame in memory to detections, against an Ultralytics model on each back end, interleaved.

python -m benchmarks.cpu_speed --peer yolo11n.pt --tiles canopy/images/val --cache peers

Frames are mosaics of the 640 x 640 images in `--tiles`. Both methods see every pixel at full resolution. The peer gets
a 24 MP photo as 640 x 640 tiles without overlap or merging, which is a lower bound on its work, and faster than
one pass.
"""

import argparse
import math
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks import peers
from berryscope import Detector
from berryscope.apps.cli.console import print_table
from berryscope.pictures import find_pictures, read_picture

TILE_SIZE = 640
# Width, height, and frames per turn of each method.
SIZES = {"640": (640, 640, 20), "720p": (1280, 720, 8), "1080p": (1920, 1080, 4), "24mp": (6000, 4000, 1)}
DETECTOR_OPTIONS = {
    "default": {},
    "openvino-int8": {"backend": "openvino", "precision": "int8"},
    "openvino-fp32": {"backend": "openvino", "precision": "fp32"},
    "onnxruntime": {"backend": "onnxruntime"},
    "onnxruntime-fp32": {"backend": "onnxruntime", "precision": "fp32"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--tiles", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True, help="Where the peer's exports are kept.")
    parser.add_argument("--model")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--ours", nargs="+", choices=DETECTOR_OPTIONS, default=list(DETECTOR_OPTIONS))
    parser.add_argument("--theirs", nargs="+", choices=peers.BACKENDS, default=list(peers.BACKENDS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    paths = find_pictures([arguments.tiles])
    paths = paths[:: max(1, len(paths) // 40)]
    tiles = cycle(map(read_picture, paths))
    rows = []
    for name in arguments.sizes:
        width, height, frame_count = SIZES[name]
        methods = {
            f"Berryscope {backend}": Detector(arguments.model, **DETECTOR_OPTIONS[backend]).detect
            for backend in arguments.ours
        }
        for backend in arguments.theirs:
            methods[f"{arguments.peer.stem} {backend}"] = load_peer(arguments, backend, width, height, paths[:8])
        frames = [make_mosaic(tiles, width, height) for _ in range(frame_count)]
        times = time_interleaved(methods, frames, arguments.rounds)
        fastest_peer = min(np.median(times[label]) for label in times if not label.startswith("Berryscope"))
        for label, durations in times.items():
            p50, p95 = np.percentile(durations, [50, 95])
            rows.append([name, label, f"{p50 * 1000:.1f}", f"{p95 * 1000:.1f}", f"{fastest_peer / p50:.2f}x"])
    print_table(["frame", "back end", "p50 ms", "p95 ms", "speed over the fastest peer"], rows)


def make_mosaic(tiles, width, height):
    column_count, row_count = math.ceil(width / TILE_SIZE), math.ceil(height / TILE_SIZE)
    mosaic = np.vstack([np.hstack([next(tiles) for _ in range(column_count)]) for _ in range(row_count)])
    return mosaic[:height, :width].copy()


def load_peer(arguments, backend, width, height, calibration_images):
    tiled = width > 1920
    size = (TILE_SIZE, TILE_SIZE) if tiled else (math.ceil(height / 32) * 32, width)
    model_path = peers.export_model(arguments.peer, backend, size, arguments.cache, calibration_images)
    predict = peers.load_predictor(model_path, size)
    if not tiled:
        return predict
    corners = [(y, x) for y in range(0, height, TILE_SIZE) for x in range(0, width, TILE_SIZE)]
    corners = [(min(y, height - TILE_SIZE), min(x, width - TILE_SIZE)) for y, x in corners]
    return lambda bgr: sum(predict(bgr[y : y + TILE_SIZE, x : x + TILE_SIZE]) for y, x in corners)


def time_interleaved(methods, frames, rounds):
    """Return each method's seconds per frame, without the first round and each turn's first frame (warm-up)."""
    times = defaultdict(list)
    for round_number in range(rounds + 1):
        for label, run in methods.items():
            for index, frame in enumerate(frames):
                start = perf_counter()
                run(frame)
                if round_number and (index or len(frames) == 1):
                    times[label].append(perf_counter() - start)
    return times


if __name__ == "__main__":
    main()
