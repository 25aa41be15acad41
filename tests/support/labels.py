"""Writes the same labelled images in every format."""

import json

import numpy as np
from PIL import Image

from berryscope.pictures import write_picture
from berryscope.simulator import still

WIDTH, HEIGHT = 200, 100
BERRIES = [("ripe", (10, 20, 50, 60)), ("Semi-Ripe", (100, 10, 120, 40)), ("unripe", (150, 50, 190, 90))]
CLASSES = [2, 1, 0]


def write_label_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def write_blank_image(path, orientation=1):
    """Write an image stored as `WIDTH` x `HEIGHT` pixels, with this EXIF `orientation`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (WIDTH, HEIGHT), "green").save(path, exif=exif)
    return path


def write_labeled_photos(directory, seeds, side=320, berries=24, berry_pixels=34, names=None):
    """Write one simulated photo per seed, each with a LabelMe file."""
    for seed in seeds:
        scene = still(side, side, berries, berry_pixels, seed)
        write_picture(directory / f"photo{seed}.jpg", scene.picture)
        shapes = [
            {"label": names[name] if names else name, "shape_type": "rectangle", "points": box.reshape(2, 2).tolist()}
            for box, name in zip(scene.berries.boxes, scene.berries.maturity, strict=True)
        ]
        write_label_file(directory / f"photo{seed}.json", {"shapes": shapes, "imageWidth": side, "imageHeight": side})


def format_yolo_labels(names, berries=BERRIES):
    rows = [
        (names.index(name), *np.divide([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0], [WIDTH, HEIGHT] * 2))
        for name, (x0, y0, x1, y1) in berries
    ]
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def write_yolo(root, stems=("a",), berries=BERRIES, split="train"):
    names = sorted({name for name, _ in berries})
    for stem in stems:
        write_blank_image(root / "images" / split / f"{stem}.jpg")
        write_label_file(root / "labels" / split / f"{stem}.txt", format_yolo_labels(names, berries))
    return write_label_file(root / "data.yaml", f"train: images/train\nval: images/val\nnames: {json.dumps(names)}\n")


def write_class_list(root, stems=("a",), berries=BERRIES):
    names = sorted({name for name, _ in berries})
    for stem in stems:
        write_blank_image(root / f"{stem}.jpg")
        write_label_file(root / f"{stem}.txt", format_yolo_labels(names, berries))
    return write_label_file(root / "classes.txt", "\n".join(names) + "\n")


def write_coco(root, stems=("a",), berries=BERRIES, file="annotations/instances.json"):
    names = ["berries", *sorted({name for name, _ in berries})]  # Roboflow lists an unused parent class first
    for stem in stems:
        write_blank_image(root / "images" / f"{stem}.jpg")
    document = {
        "images": [{"id": n, "file_name": f"{s}.jpg", "width": WIDTH, "height": HEIGHT} for n, s in enumerate(stems)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
        "annotations": [
            {"image_id": n, "category_id": names.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for n in range(len(stems))
            for name, (x0, y0, x1, y1) in berries
        ],
    }
    return write_label_file(root / file, document)


def write_voc(root, stems=("a",), berries=BERRIES):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box.format(*corners)}</object>\n" for name, corners in berries)
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    for stem in stems:
        write_blank_image(root / "JPEGImages" / f"{stem}.jpg")
        text = f"<annotation><filename>before renaming.jpg</filename>{size}\n{objects}</annotation>\n"
        path = write_label_file(root / "Annotations" / f"{stem}.xml", text)
    return path


def write_labelme(root, stems=("a",), berries=BERRIES, shapes=None):
    if shapes is None:
        shapes = [{"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]} for name, box in berries]
    for stem in stems:
        write_blank_image(root / f"{stem}.jpg")
        document = {"imagePath": f"..\\old\\{stem}.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT, "shapes": shapes}
        path = write_label_file(root / f"{stem}.json", document)
    return path


WRITERS = [write_yolo, write_class_list, write_coco, write_voc, write_labelme]
