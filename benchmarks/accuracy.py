"""Model accuracy on labelled images (unchanged, overexposed and at half resolution) and on images without berries.

python -m benchmarks.accuracy canopy/data.yaml row/data.yaml --berry-free things/images/val --model blbe-n hppem-edge

A `--peer` is scored twice: with Ultralytics' per-class NMS, which can give one berry two boxes of
different classes, and with class-agnostic NMS, as in Berryscope.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from berryscope import Detections
from berryscope.apps.cli.console import print_table
from berryscope.inference.metrics.accuracy import compute_map50
from berryscope.pictures import find_pictures, read_picture
from berryscope_training.data.augmentation.photometric import adjust_exposure
from berryscope_training.datasets import load_samples
from berryscope_training.evaluation import EVAL_SCORE_THRESHOLD, evaluate_predictions
from berryscope_training.evaluation.model_loading import open_model
from berryscope_training.evaluation.size_offsets import simulate_low_resolution

METRIC_NAMES = ("mAP50", "mAP50_95", "AP50_any_berry", "count_error", "count_bias", "mature_share_rmse")
PEER_THRESHOLD = 0.25


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", type=Path)
    parser.add_argument("--berry-free", nargs="*", default=[], type=Path, help="Image directories.")
    parser.add_argument("--model", nargs="*", default=[], help="Bundles or checkpoints.")
    parser.add_argument("--peer", nargs="*", default=[], type=Path)
    parser.add_argument("--plain", action="store_true", help="Skip the overexposed and half-resolution images.")
    arguments = parser.parse_args()

    models = {}
    for name in arguments.model:
        model = open_model(name, None, None, EVAL_SCORE_THRESHOLD)
        models[f"{Path(name).name}, {model.precision}"] = model.detect, model.spec.score_threshold
    for path, across_classes in product(arguments.peer, (False, True)):
        name = f"{path.stem}, {'across' if across_classes else 'within'} classes"
        models[name] = load_peer(path, across_classes), PEER_THRESHOLD

    for data in arguments.data:
        samples = load_samples(data)
        rows = [[name, *evaluate_model(samples, *entry, arguments.plain)] for name, entry in models.items()]
        print_table(["model", *METRIC_NAMES, "mAP50 at +2 stops", "count halved, JPEG 60"], rows, title=str(data))
    for directory in arguments.berry_free:
        files = find_pictures([directory])
        rows = [
            [name, f"{count_detections((detect(read_picture(file)) for file in files), threshold) / len(files):.3f}"]
            for name, (detect, threshold) in models.items()
        ]
        print_table(["model", "false positives per image"], rows, title=str(directory))


def evaluate_model(samples, detect, threshold, plain):
    def predict_all(transform):
        return [detect(transform(read_picture(sample.path))) for sample in samples]

    baseline = predict_all(np.asarray)
    metrics = evaluate_predictions(samples, baseline, threshold).to_metrics()
    row = [f"{metrics[name]:.3f}" for name in METRIC_NAMES]
    if plain:
        return [*row, None, None]
    overexposed = compute_map50(samples, predict_all(lambda image: adjust_exposure(image, 2.0)))
    halved_count = count_detections(predict_all(lambda image: simulate_low_resolution(image, 0.5)), threshold)
    return [*row, f"{overexposed:.3f}", f"{halved_count / count_detections(baseline, threshold) - 1:+.1%}"]


def count_detections(predictions, threshold):
    return sum(np.count_nonzero(detections.scores >= threshold) for detections in predictions)


def load_peer(path, across_classes):
    from benchmarks import peers

    model = peers.YOLO(path, task="detect")

    def detect(bgr):
        full_size = -(-max(bgr.shape[:2]) // 32) * 32
        [result] = model.predict(
            bgr, conf=EVAL_SCORE_THRESHOLD, imgsz=full_size, agnostic_nms=across_classes, verbose=False
        )
        boxes = result.boxes.cpu().numpy()
        return Detections(boxes.xyxy, boxes.conf, boxes.cls.astype(int))

    return detect


if __name__ == "__main__":
    main()
