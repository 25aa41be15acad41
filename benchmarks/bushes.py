"""Whole bushes, from file to detections: Berryscope against SAHI's defaults with 640 px slices, interleaved.

python -m benchmarks.bushes --peer yolo26n.pt bushes/images/val

Needs `sahi`. Each photo has YOLO labels in the matching `labels` directory, with classes in the order of `MATURITIES`.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks import peers
from berryscope import Detector
from berryscope.apps.cli.console import print_table
from berryscope.detections import compute_mature_fraction, count_by_maturity
from berryscope.pictures import find_pictures, read_picture


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--model")
    arguments = parser.parse_args()

    detector = Detector(arguments.model)
    methods = {
        "Berryscope": lambda path: detector.detect(read_picture(path)).classes,
        f"SAHI, {arguments.peer.stem}": peers.load_sahi_predictor(arguments.peer),
    }
    photos = find_pictures(arguments.photos)
    seconds, counts = defaultdict(list), defaultdict(list)
    for photo in photos:
        for label, find_classes in methods.items():
            start = perf_counter()
            counts[label].append(count_by_maturity(find_classes(photo)))
            seconds[label].append(perf_counter() - start)

    truth = [read_true_counts(photo) for photo in photos]
    rows = [[label, f"{np.mean(seconds[label]):.2f}", *format_errors(counts[label], truth)] for label in methods]
    print_table(["method", "mean seconds per photo", "count error", "mature fraction RMSE, points"], rows)


def read_true_counts(photo):
    labels = photo.parents[2] / "labels" / photo.parent.name / f"{photo.stem}.txt"
    return count_by_maturity(np.loadtxt(labels, ndmin=2)[:, 0].astype(int))


def format_errors(predicted, truth):
    totals = np.array([[sum(counts.values()) for counts in series] for series in (predicted, truth)])
    fractions = np.array([[compute_mature_fraction(counts) or 0 for counts in series] for series in (predicted, truth)])
    count_error = np.abs(totals[0] - totals[1]).sum() / totals[1].sum()
    return f"{count_error:.1%}", f"{100 * np.sqrt(np.mean((fractions[0] - fractions[1]) ** 2)):.1f}"


if __name__ == "__main__":
    main()
