import base64
import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from berryscope import BerryscopeError
from berryscope_training.datasets import load_samples, parse_class_map
from tests.support import labels
from tests.support.labels import BERRIES, CLASSES, WRITERS, write_blank_image, write_label_file

BOXES = [box for _, box in BERRIES]


@pytest.mark.parametrize("by_directory", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_all_formats_load_same_labels(tmp_path, writer, by_directory):
    file = writer(tmp_path)
    (sample,) = load_samples(tmp_path if by_directory else file)
    assert (sample.path.name, sample.width, sample.height, sample.polygons) == ("a.jpg", 200, 100, None)
    np.testing.assert_allclose(sample.boxes, BOXES, atol=1e-3)
    assert sample.classes.tolist() == CLASSES


@pytest.mark.parametrize("writer", WRITERS)
def test_load_accepts_bom_crlf_and_hidden_files(tmp_path, writer):
    writer(tmp_path)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        (path.parent / f"._{path.name}").write_bytes(b"\0\5\26\7")
        if path.suffix == ".jpg":
            path.rename(path.with_suffix(".JPG"))
        else:
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    (sample,) = load_samples(tmp_path)
    assert sample.classes.tolist() == CLASSES


@pytest.mark.parametrize("writer", WRITERS)
def test_unknown_classes_are_reported_and_can_be_mapped(tmp_path, writer):
    writer(tmp_path, berries=[("Leaf", BOXES[0]), ("blueberry", BOXES[1]), ("ripe", BOXES[2])])
    with pytest.raises(BerryscopeError, match=r"'Leaf', 'blueberry'.*--class"):
        load_samples(tmp_path)
    (sample,) = load_samples(tmp_path, parse_class_map(["leaf=ignore", "Blueberry=Semi-Mature", "ripe=immature"]))
    assert sample.classes.tolist() == [1, 0]
    np.testing.assert_allclose(sample.boxes, BOXES[1:], atol=1e-3)


@pytest.mark.parametrize("pair", ["ripe", "=mature", "ripe=tasty"])
def test_invalid_class_mapping_is_rejected(tmp_path, pair):
    with pytest.raises(BerryscopeError, match="class"):
        load_samples(labels.write_yolo(tmp_path), parse_class_map([pair]))


@pytest.mark.parametrize("writer", [labels.write_yolo, labels.write_coco, labels.write_voc, labels.write_labelme])
def test_background_images_are_kept(tmp_path, writer):
    writer(tmp_path, berries=[])
    (sample,) = load_samples(tmp_path)
    assert (sample.boxes.shape, sample.classes.shape, sample.polygons) == ((0, 4), (0,), [])


@pytest.mark.parametrize("writer", [labels.write_coco, labels.write_voc, labels.write_labelme])
def test_labels_of_unrotated_exif_image_are_rejected(tmp_path, writer):
    writer(tmp_path)
    write_blank_image(next(tmp_path.rglob("a.jpg")), orientation=6)
    with pytest.raises(BerryscopeError, match=r"200 x 100.*100 x 200 when upright"):
        load_samples(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_yolo_coordinates_refer_to_upright_image(tmp_path, orientation):
    labels.write_class_list(tmp_path)
    write_blank_image(tmp_path / "a.jpg", orientation)
    (sample,) = load_samples(tmp_path)
    np.testing.assert_allclose(sample.boxes[0], (5, 40, 25, 120) if orientation > 4 else BOXES[0], atol=1e-3)


@pytest.mark.parametrize("writer", WRITERS)
def test_label_count_is_not_capped(tmp_path, writer):
    writer(tmp_path, berries=[("ripe", (x, y, x + 2, y + 2)) for x in range(0, 200, 4) for y in range(0, 80, 2)])
    assert len(load_samples(tmp_path)[0].boxes) == 2000


def test_yolo_loads_polygons_and_boxes(tmp_path):
    labels.write_class_list(tmp_path)
    write_label_file(tmp_path / "a.txt", "0 0.1 0.1 0.3 0.1 0.2 0.5\n1 0.5 0.5 0.1 0.1\n")
    (sample,) = load_samples(tmp_path)
    np.testing.assert_allclose(sample.boxes[0], (20, 10, 60, 50))
    np.testing.assert_allclose(sample.polygons[0], [[(20, 10), (60, 10), (40, 50)]])
    assert sample.polygons[1] == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("7 0.5 0.5 0.1 0.1", "class 7"),
        ("0 50 50 10 10", "fractions"),
        ("0 0.5 0.5 0.1", "4 numbers"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
        ("0 nan 0.5 0.1 0.1", "fractions"),
    ],
)
def test_invalid_yolo_line_is_reported(tmp_path, line, cause):
    labels.write_class_list(tmp_path)
    write_label_file(tmp_path / "a.txt", f"0 0.5 0.5 0.1 0.1\n{line}\n")
    with pytest.raises(BerryscopeError, match=rf"a\.txt.*line 2.*{cause}"):
        load_samples(tmp_path)


@pytest.mark.parametrize("writer", [labels.write_yolo, labels.write_coco, labels.write_voc, labels.write_labelme])
def test_truncated_file_is_reported(tmp_path, writer):
    file = writer(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(BerryscopeError, match=f"{file.name}: is not valid"):
        load_samples(tmp_path)


@pytest.mark.parametrize("writer", [labels.write_yolo, labels.write_class_list])
def test_yolo_label_without_image_warns(tmp_path, writer, caplog):
    writer(tmp_path, stems="ab")
    next(tmp_path.rglob("b.jpg")).unlink()
    assert len(load_samples(tmp_path)) == 1
    assert "b.txt" in caplog.text


@pytest.mark.parametrize("writer", [labels.write_coco, labels.write_voc, labels.write_labelme])
def test_label_without_image_is_rejected(tmp_path, writer):
    writer(tmp_path, stems="ab")
    next(tmp_path.rglob("b.jpg")).unlink()
    with pytest.raises(BerryscopeError, match="image"):
        load_samples(tmp_path)


def test_labelme_shapes(tmp_path):
    mask = base64.b64encode(cv2.imencode(".png", np.full((11, 11), 255, np.uint8))[1]).decode()
    shapes = [
        {"label": "ripe", "shape_type": "rectangle", "points": [[50, 20], [10, 60]]},
        {"label": "ripe", "shape_type": "circle", "points": [[100, 50], [106, 58]]},
        {"label": "ripe", "points": [[0, 0], [10, 0], [5, 9]], "group_id": 0},
        {"label": "ripe", "shape_type": "polygon", "points": [[20, 0], [30, 0], [25, 12]], "group_id": 0},
        {"label": "ripe", "shape_type": "mask", "points": [[150, 60], [160, 70]], "mask": mask},
    ]
    (sample,) = load_samples(labels.write_labelme(tmp_path, shapes=shapes))
    np.testing.assert_allclose(sample.boxes, [BOXES[0], (90, 40, 110, 60), (0, 0, 30, 12), (150, 60, 160, 70)])
    assert [len(parts) for parts in sample.polygons] == [0, 1, 2, 1]
    assert cv2.contourArea(sample.polygons[1][0]) == pytest.approx(np.pi * 100, rel=0.01)


def test_unsupported_labelme_shape_is_rejected(tmp_path):
    labels.write_labelme(tmp_path, shapes=[{"label": "ripe", "shape_type": "point", "points": [[5, 5]]}])
    with pytest.raises(BerryscopeError, match=r"a\.json.*point"):
        load_samples(tmp_path)


@pytest.mark.parametrize("kind", ["polygon", "runs", "packed runs"])
def test_coco_masks(tmp_path, kind):
    from pycocotools import mask

    polygon = [[10, 20, 50, 20, 50, 60, 10, 60]]
    runs = {"size": [100, 200], "counts": [1020, *[40, 60] * 39, 40, 15040]}
    packed = mask.frPyObjects(polygon, 100, 200)[0]
    packed["counts"] = packed["counts"].decode()
    file = labels.write_coco(tmp_path, berries=BERRIES[:1])
    document = json.loads(file.read_text())
    document["annotations"][0]["segmentation"] = {"polygon": polygon, "runs": runs, "packed runs": packed}[kind]
    ((part,),) = load_samples(write_label_file(file, document))[0].polygons
    np.testing.assert_allclose([*part.min(0), *part.max(0)], BOXES[0], atol=0.5)


@pytest.mark.parametrize("writer", [labels.write_class_list, labels.write_voc])
def test_draft_conflicting_with_labels_is_rejected(tmp_path, writer):
    writer(tmp_path)
    photo = next(tmp_path.rglob("a.jpg"))
    shapes = [{"label": "ripe", "shape_type": "rectangle", "points": [[50, 20], [10, 60]]}]
    write_label_file(photo.with_suffix(".json"), {"shapes": shapes})
    with pytest.raises(BerryscopeError, match=r"3 labels in .*1 in .*a\.json"):
        load_samples(tmp_path)
    photo.with_suffix(".json").rename(photo.with_name("b.json"))
    write_blank_image(photo.with_name("b.jpg"))
    assert [len(sample.boxes) for sample in load_samples(tmp_path)] == [3, 1]


def test_moved_roboflow_export_loads(tmp_path):
    write_blank_image(tmp_path / "valid/images/a.jpg")
    write_label_file(tmp_path / "valid/labels/a.txt", "1 0.5 0.5 0.1 0.1")
    write_label_file(
        tmp_path / "data.yaml", "path: /elsewhere\nval: ../valid/images\nnames: {0: unripe, 1: Ripe Blueberry}"
    )
    assert load_samples(tmp_path)[0].classes.tolist() == [2]


def test_directory_without_labels_lists_expected_formats(tmp_path):
    write_blank_image(tmp_path / "a.jpg")
    with pytest.raises(BerryscopeError, match=r"no labelled images.*LabelMe"):
        load_samples(tmp_path)


def test_labels_load_without_torch():
    check = "import sys, berryscope_training.datasets; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
