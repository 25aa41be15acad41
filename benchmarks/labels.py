"""Load time of a large data set in each label format. Usage: python -m benchmarks.labels [IMAGE_COUNT]"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from berryscope_training.datasets import load_dataset

IMAGE_SIZE, BERRY_COUNT = 640, 40


def write_datasets(root: Path, image_count: int) -> dict[str, Path]:
    """Write the same labels in each format under `root`, with hard links to one image. Return format -> directory."""
    Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE)).save(photo := root / "photo.jpg")
    corners = np.random.default_rng(0).integers(0, IMAGE_SIZE - 30, (BERRY_COUNT, 2)).tolist()
    names = [f"photo{number}" for number in range(image_count)]
    datasets = {name: root / name for name in ("YOLO", "COCO", "Pascal VOC", "LabelMe")}
    coordinates = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    box = f"<object><name>ripe</name><bndbox>{coordinates}</bndbox></object>"
    shapes = [{"label": "ripe", "shape_type": "rectangle", "points": [[x, y], [x + 30, y + 30]]} for x, y in corners]
    objects = "".join(box.format(x, y, x + 30, y + 30) for x, y in corners)
    label_files = {
        "YOLO": (".txt", "".join(f"0 {x / IMAGE_SIZE:.5f} {y / IMAGE_SIZE:.5f} 0.05 0.05\n" for x, y in corners)),
        "Pascal VOC": (".xml", f"<annotation>{objects}</annotation>"),
        "LabelMe": (".json", json.dumps({"shapes": shapes})),
    }
    for format_name, directory in datasets.items():
        directory.mkdir()
        for name in names:
            (directory / f"{name}.jpg").hardlink_to(photo)
            if format_name in label_files:
                (directory / f"{name}{label_files[format_name][0]}").write_text(label_files[format_name][1])
    (datasets["YOLO"] / "classes.txt").write_text("ripe")
    coco = {
        "categories": [{"id": 1, "name": "ripe"}],
        "images": [{"id": number, "file_name": f"{name}.jpg"} for number, name in enumerate(names)],
        "annotations": [
            {"image_id": number, "category_id": 1, "bbox": [x, y, 30, 30]}
            for number in range(image_count)
            for x, y in corners
        ],
    }
    (datasets["COCO"] / "labels.json").write_text(json.dumps(coco))
    return datasets


def main(image_count: int) -> None:
    print(f"| Format | Seconds for {image_count:,} images of {BERRY_COUNT} berries | CPU seconds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for format_name, path in write_datasets(Path(directory), image_count).items():
            wall, cpu = time.perf_counter(), time.process_time()
            load_dataset(path)
            print(f"| {format_name} | {time.perf_counter() - wall:.1f} | {time.process_time() - cpu:.1f} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
