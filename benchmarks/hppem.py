"""HPPEM's speed, its memory, and an overfitting check of the paper's model size.

python -m benchmarks.hppem speed TILE...     against torchvision's Mask R-CNN R50, interleaved, on 640 px images
python -m benchmarks.hppem large [PHOTO...]  `berryscope phenotype` from a new process; by default on simulated 24 MP
python -m benchmarks.hppem overfit           `hppem` on two small simulated images, then in ONNX

Mask R-CNN has random weights, and is made to report as many detections as hppem-edge finds, which sets its cost.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks.cold_start import measure_process
from berryscope.apps.cli.console import print_table
from berryscope.pictures import read_picture, write_picture
from berryscope.segment import Segmenter
from berryscope.simulator import still

ROUNDS = 5
SIMULATED_SCENES = {"1,000 berries": (1000, 70), "close-up": (14, 300)}


def benchmark_speed(paths):
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    peer = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=4, min_size=640, max_size=640, box_score_thresh=0)
    peer.eval().to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run_mask_rcnn(bgr):
        return peer([torch.from_numpy(bgr).permute(2, 0, 1) / 255])[0]["masks"]

    def run_hppem(segmenter, bgr):
        return segmenter.segment(bgr).masks

    backends = ("openvino", "onnxruntime")
    methods = {f"hppem-edge, {name}": partial(run_hppem, Segmenter(backend=name)) for name in backends}
    methods["Mask R-CNN R50"] = run_mask_rcnn
    rows = []
    for path in paths:
        bgr, times, counts = read_picture(path), {name: [] for name in methods}, {}
        for _ in range(1 + ROUNDS):
            for name, method in methods.items():
                start = perf_counter()
                counts[name] = peer.roi_heads.detections_per_img = len(method(bgr))
                times[name].append(perf_counter() - start)
        seconds = {name: median(durations[1:]) for name, durations in times.items()}
        rows += [
            [path.name, name, counts[name], f"{1000 * duration:.0f}", f"{seconds['Mask R-CNN R50'] / duration:.1f}x"]
            for name, duration in seconds.items()
        ]
    print_table(["image", "model", "masks", "ms", "speed over the peer"], rows)


def benchmark_large_images(paths):
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
            paths = paths or list(pool.map(partial(render_scene, Path(directory)), SIMULATED_SCENES))
        for path in paths:
            table = Path(directory, "clusters.csv")
            command = [sys.executable, "-m", "berryscope", "phenotype", path, "--csv", table, "--overlay", directory]
            seconds, peak = measure_process(command, directory)
            counts = np.loadtxt(table, int, delimiter=",", quotechar='"', comments=None, skiprows=1, usecols=4, ndmin=1)
            rows.append([path.stem, counts.sum(), len(counts), f"{seconds:.1f}", f"{peak / 1e6:.0f}"])
    print_table(["photo", "berries", "clusters", "seconds", "peak MB"], rows)


def render_scene(directory, name):
    write_picture(directory / f"{name}.jpg", still(6000, 4000, *SIMULATED_SCENES[name]).picture)
    return directory / f"{name}.jpg"


def benchmark_overfit(_):
    from berryscope.bundles.bundle import Bundle
    from berryscope_export.source import ExportSource
    from berryscope_training.checkpoint import Checkpoint
    from berryscope_training.datasets import Dataset
    from berryscope_training.engine.options import TrainOptions
    from berryscope_training.engine.train import train
    from berryscope_training.evaluation import EVAL_SCORE_THRESHOLD, evaluate_predictions
    from berryscope_training.models.hppem.config import HPPEM_CONFIGS
    from berryscope_training.models.torch_runner import open_checkpoint
    from tests.support.hppem import IMAGE_SIZE, write_labeled_sample

    # The same weights, with no more pixels and boxes than these images need.
    HPPEM_CONFIGS["hppem"] = replace(
        HPPEM_CONFIGS["hppem"], input_size=IMAGE_SIZE, proposals=32, training_proposals=32, training_masks=1
    )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        samples = [write_labeled_sample(directory, seed) for seed in range(2)]
        samples = [replace(sample, classes=sample.classes & 2) for sample in samples]
        options = TrainOptions("hppem", directory, epochs=200, learning_rate=4e-4, classes=2)
        path = train(Dataset(samples, samples), options)
        source = ExportSource.from_checkpoint(path)
        graphs = {role: {"fp32": graph} for role, graph in source.graphs.items()}
        bundle = Bundle.write(directory / "bundle", source.spec, graphs)
        models = [
            open_checkpoint(Checkpoint.load(path), EVAL_SCORE_THRESHOLD),
            Segmenter(bundle, "onnxruntime", None, EVAL_SCORE_THRESHOLD),
        ]
        rows, metric_names = [], ("mAP50", "mAP50_95", "mask_mAP50", "mask_mAP50_95", "count_error")
        for model in models:
            results = [model.segment(read_picture(sample.path)) for sample in samples]
            detections, masks = [result.berries for result in results], [result.masks for result in results]
            metrics = evaluate_predictions(samples, detections, source.spec.score_threshold, masks).to_metrics()
            rows.append([model.backend, sum(map(len, detections)), *map(metrics.get, metric_names)])
    print_table(["back end", "boxes", *metric_names], rows)


if __name__ == "__main__":
    jobs = {"speed": benchmark_speed, "large": benchmark_large_images, "overfit": benchmark_overfit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("images", nargs="*", type=Path)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments.images)
