"""Labels as CVAT, Label Studio, X-AnyLabeling, Roboflow and Ultralytics export them."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from berryscope import BerryscopeError
from berryscope_training.datasets import LICENSE_FILE, load_dataset, load_samples, shapes
from tests.support import labels
from tests.support.labels import BERRIES, CLASSES, format_yolo_labels, write_blank_image, write_label_file

BOXES = [box for _, box in BERRIES]
NAMES = [name for name, _ in BERRIES]
UPRIGHT, ROTATED = (100, 40, 160, 70), (115, 25, 145, 85)
"""A box, and the same rotated by 90 degrees about its center."""
BRUSH = [0, 0, 3, 32, 57, 27, 254, 255, 0, 194, 127, 248, 236, 3, 9, 255, 227, 176, 12, 39, 255, 192, 90, 192, 0]
"""From Label Studio's encoder: columns 4 to 8 and rows 3 to 5 of an image of 20 x 10."""


def assert_labels(sample, boxes, classes=None):
    np.testing.assert_allclose(sample.boxes, boxes, atol=0.01)
    assert classes is None or sample.classes.tolist() == classes


def get_stems(samples):
    return [sample.path.stem for sample in samples]


def edit_json(file, change):
    document = json.loads(file.read_text())
    change(document)
    return write_label_file(file, document)


def write_cvat_yolo(root, subsets):
    for subset, stem in subsets.items():
        write_blank_image(root / "images" / subset / f"{stem}.jpg")
        write_label_file(root / "labels" / subset / f"{stem}.txt", format_yolo_labels(NAMES))
        write_label_file(root / f"{subset}.txt", f"data/images/{subset}/{stem}.jpg\n")
    lists = "".join(f"{subset}: {subset}.txt\n" for subset in subsets)
    return write_label_file(root / "data.yaml", f"{lists}names: {dict(enumerate(NAMES))}\npath: .\n")


@pytest.mark.parametrize("val", ["Validation", "valid", "VAL", "val_2027"])
def test_cvat_subsets_in_data_yaml(tmp_path, val):
    dataset = load_dataset(
        write_cvat_yolo(tmp_path, {"Train": "a", val: "b", "Test": "c", "north": "d", "default": "e"})
    )
    assert (get_stems(dataset.train), get_stems(dataset.val)) == (["a", "d", "e"], ["b"])
    assert [note.partition(": ")[2] for note in dataset.notes[:1]] == [
        "1 image of other subsets is taken as train: north"
    ]
    assert "1 test images are kept aside" in dataset.notes[1]
    assert get_stems(load_samples(tmp_path)) == ["b"]


def test_image_outside_listed_splits_warns(tmp_path, caplog):
    write_cvat_yolo(tmp_path, {"train": "a", "val": "b"})
    write_blank_image(tmp_path / "images/holdout/c.jpg")
    load_samples(tmp_path / "data.yaml")
    assert "holdout/c.jpg" in caplog.text


@pytest.mark.parametrize(("class_list", "val_list"), [("obj.names", "valid.txt"), ("classes.txt", "autosplit_val.txt")])
def test_image_lists_define_split(tmp_path, class_list, val_list):
    labels.write_class_list(tmp_path, "abc").rename(tmp_path / class_list)
    write_label_file(tmp_path / val_list, "data/obj/b.jpg\n")
    dataset = load_dataset(tmp_path)
    assert (get_stems(dataset.train), get_stems(dataset.val), dataset.notes) == (["a", "c"], ["b"], ())


def test_roboflow_darknet_export(tmp_path):
    for split, stem in (("train", "a_jpg.rf.01"), ("valid", "b_jpg.rf.02")):
        labels.write_class_list(tmp_path / split, [stem]).rename(tmp_path / split / "_darknet.labels")
    dataset = load_dataset(tmp_path)
    assert (len(dataset.train), dataset.val[0].classes.tolist(), dataset.notes) == (1, CLASSES, ())


@pytest.mark.parametrize(
    ("line", "header", "warns"),
    [
        ("0 0.15 0.4 0.2 0.4 17", "", True),
        ("0 0.15 0.4 0.2 0.4 0.1 0.3 2 0.2 0.5 2", "kpt_shape: [2, 3]\n", True),
        ("0 0.15 0.2 0.25 0.4 0.15 0.6 0.05 0.4", "", False),
    ],
    ids=["track or score", "pose", "oriented box"],
)
def test_ultralytics_track_pose_and_obb_load_as_boxes(tmp_path, caplog, line, header, warns):
    file = labels.write_yolo(tmp_path)
    write_label_file(file, header + file.read_text())
    write_label_file(tmp_path / "labels/train/a.txt", line)
    (sample,) = load_samples(file)
    assert_labels(sample, BOXES[:1])
    assert sample.polygons is None and ("key points" in caplog.text) == warns


def test_ultralytics_ndjson(tmp_path):
    lines = [{"type": "dataset", "task": "detect", "class_names": {"0": "ripe"}}]
    for split, boxes in (("train", []), ("val", [[0, 0.15, 0.4, 0.2, 0.4]])):
        write_blank_image(tmp_path / "images" / split / "a.jpg")
        lines.append({"type": "image", "file": "a.jpg", "split": split, "annotations": {"boxes": boxes}})
    (sample,) = load_samples(write_label_file(tmp_path / "set.ndjson", "\n".join(map(json.dumps, lines))))
    assert_labels(sample, BOXES[:1], [2])
    assert sample.path.parent.name == "val"


@pytest.mark.parametrize("berries", [BERRIES[:2], [(name, (1, 1, 9, 9)) for name in NAMES]], ids=["fewer", "as many"])
@pytest.mark.parametrize("by_directory", [False, True])
def test_duplicate_coco_image_name_is_rejected(tmp_path, berries, by_directory):
    second = json.loads(labels.write_coco(tmp_path, berries=berries).read_text())

    def duplicate_image(document):
        document["images"].append({**document["images"][0], "id": 1})
        document["annotations"] += [{**annotation, "image_id": 1} for annotation in second["annotations"]]

    file = edit_json(labels.write_coco(tmp_path), duplicate_image)
    with pytest.raises(BerryscopeError, match=r"lists a\.jpg twice"):
        load_samples(tmp_path if by_directory else file)


def test_equivalent_labels_merge_and_later_dataset_overrides(tmp_path, caplog):
    labels.write_class_list(tmp_path)
    labels.write_labelme(tmp_path)
    assert len(load_samples(tmp_path)) == 1 and not caplog.text
    labels.write_labelme(tmp_path, berries=BERRIES[:1])
    (sample,) = load_samples([tmp_path / "classes.txt", tmp_path / "a.json"])
    assert len(sample.boxes) == 1 and "other labels" in caplog.text


def test_cvat_coco_subsets_may_repeat_names(tmp_path):
    for subset in ("north", "south"):
        labels.write_coco(tmp_path, file=f"annotations/instances_{subset}.json")
        (tmp_path / "images" / subset).mkdir()
        (tmp_path / "images/a.jpg").rename(tmp_path / "images" / subset / "a.jpg")
    assert [sample.path.parent.name for sample in load_samples(tmp_path)] == ["north", "south"]


def test_cvat_rotation_and_attributes_in_coco_and_voc(tmp_path):
    attributes = {"occluded": False, "rotation": 90.0, "maturity": "Semi-ripe"}
    coco = labels.write_coco(tmp_path / "coco", berries=[("blueberry", UPRIGHT)])
    edit_json(coco, lambda document: document["annotations"][0].update(attributes=attributes))
    voc = labels.write_voc(tmp_path / "voc", berries=[("blueberry", UPRIGHT)])
    listed = "".join(f"<attribute><name>{k}</name><value>{v}</value></attribute>" for k, v in attributes.items())
    write_label_file(voc, voc.read_text().replace("</object>", f"<attributes>{listed}</attributes></object>"))
    for file in (coco, voc):
        assert_labels(load_samples(file)[0], [ROTATED], [1])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(-360, 360), st.floats(1, 50), st.floats(1, 50))
def test_rotated_box_keeps_center_and_contains_ellipse(degrees, rx, ry):
    box = shapes.from_rectangle("ripe", (-rx, -ry, rx, ry), degrees).box
    inner = shapes.from_ellipse("ripe", (0, 0), (rx, ry), degrees).box
    np.testing.assert_allclose(box[:2], np.negative(box[2:]), atol=1e-9)
    assert all(abs(coordinate) <= abs(outer) + 1e-9 for coordinate, outer in zip(inner, box, strict=True))


def test_voc_with_mask_directories_and_cvat_lists(tmp_path):
    labels.write_voc(tmp_path, "ab")
    for name in ("SegmentationClass/a", "SegmentationClass/b", "SegmentationObject/a", "SegmentationObject/b"):
        write_blank_image(tmp_path / f"{name}.png")
    for name, text in (("Train", "a"), ("Validation", "b"), ("ripe_Validation", "a -1"), ("trainval", "a\nb")):
        write_label_file(tmp_path / f"ImageSets/Main/{name}.txt", text)
    dataset = load_dataset(tmp_path)
    assert ([s.path.name for s in dataset.train + dataset.val], dataset.notes) == (["a.jpg", "b.jpg"], ())
    labels.write_voc(tmp_path, "a", berries=[])
    with pytest.raises(BerryscopeError, match=r"only in .*a\.png.*COCO"):
        load_dataset(tmp_path)


def test_stated_extension_disambiguates_images(tmp_path):
    file = labels.write_voc(tmp_path)
    write_label_file(file, file.read_text().replace("before renaming.jpg", "a.jpg"))
    write_blank_image(tmp_path / "masks/a.png")
    assert load_samples(file)[0].path.name == "a.jpg"


@pytest.mark.parametrize(
    "polygon",
    [
        "<x1>10</x1><y1>20</y1><x2>50</x2><y2>20</y2><x3>30</x3><y3>60</y3>",
        "<pt><x>10</x><y>20</y></pt><pt><x>50</x><y>20</y></pt><pt><x>30</x><y>60</y></pt><username>x</username>",
    ],
    ids=["Roboflow and X-AnyLabeling", "CVAT's LabelMe 3.0"],
)
def test_polygons_in_voc(tmp_path, polygon):
    write_blank_image(tmp_path / "a.jpg")
    xml = f"<annotation><object><name>ripe</name><polygon>{polygon}</polygon></object></annotation>"
    (sample,) = load_samples(write_label_file(tmp_path / "a.xml", xml))
    assert_labels(sample, BOXES[:1])
    assert sample.polygons[0][0].tolist() == [[10, 20], [50, 20], [30, 60]]


@pytest.mark.parametrize("stated", ["0a1b2c3d-my_bush", "9f8e7d6c__12345678-my_bush", "0a1b2c3d-my%20bush"])
def test_label_studio_prefixes_are_ignored(tmp_path, stated):
    coco = labels.write_coco(tmp_path / "coco", [stated])
    labels.write_voc(tmp_path / "voc", [stated])
    labels.write_class_list(tmp_path / "yolo", [stated])
    write_label_file(tmp_path / "yolo/notes.json", {"categories": [], "info": {}})
    for photo in list(tmp_path.rglob("*.jpg")):
        photo.rename(photo.with_name("my bush.jpg"))
    for given_path in (coco, tmp_path / "voc", tmp_path / "yolo"):
        (sample,) = load_samples(given_path)
        assert (sample.path.name, sample.classes.tolist()) == ("my bush.jpg", CLASSES)


def test_ambiguous_upload_names_are_rejected(tmp_path):
    labels.write_class_list(tmp_path, ["0a1b2c3d-a", "ffff0000-a"])
    (tmp_path / "0a1b2c3d-a.jpg").rename(tmp_path / "a.jpg")
    assert get_stems(load_samples(tmp_path)) == ["a", "ffff0000-a"]
    (tmp_path / "ffff0000-a.jpg").unlink()
    with pytest.raises(BerryscopeError, match="could have its labels in"):
        load_samples(tmp_path)


def make_label_studio_task(results, url="/data/upload/3/0a1b2c3d-a.jpg", size=(200, 100), **fields):
    sized = [{"original_width": size[0], "original_height": size[1], **result} for result in results]
    return {"data": {"image": url}, "annotations": [{"result": sized, **fields}]}


REGIONS = [
    {"x": 5, "y": 20, "width": 20, "height": 40, "rotation": 0, "rectanglelabels": ["ripe"]},
    {"x": 72.5, "y": 25, "width": 30, "height": 30, "rotation": 90, "rectanglelabels": ["ripe"]},
    {"x": 50, "y": 50, "radiusX": 5, "radiusY": 20, "rotation": 0, "ellipselabels": ["pink"]},
    {"points": [[0, 0], [10, 0], [5, 10]], "polygonlabels": ["green"]},
]


@pytest.mark.parametrize("form", ["JSON", "JSON-MIN"])
def test_label_studio_json(tmp_path, form):
    write_blank_image(tmp_path / "photos/a.jpg")
    flat = [{**region, "original_width": 200, "original_height": 100} for region in REGIONS]
    minimal = {"image": "/data/local-files/?d=photos/a.jpg", "annotation_id": 1, "label": flat}
    full_task = make_label_studio_task([{"id": n, "value": region} for n, region in enumerate(REGIONS)])
    (sample,) = load_samples(write_label_file(tmp_path / "export.json", [full_task if form == "JSON" else minimal]))
    assert_labels(sample, [BOXES[0], ROTATED, (90, 30, 110, 70), (0, 0, 20, 10)], [2, 2, 1, 0])
    assert [len(parts) for parts in sample.polygons] == [0, 0, 1, 1]


def test_label_studio_brushes_choices_and_skipped_tasks(tmp_path, caplog):
    Image.new("RGB", (20, 10)).save(tmp_path / "a.jpg")
    results = [
        {"id": "x", "value": {"format": "rle", "rle": BRUSH, "brushlabels": ["Blueberry"]}},
        {"id": "x", "value": {"format": "rle", "rle": BRUSH, "choices": ["ripe"]}},
    ]
    twice = make_label_studio_task(results, size=(20, 10), updated_at="2027-07-02")
    twice["annotations"].append({"result": [], "updated_at": "2027-07-01"})
    write_label_file(
        tmp_path / "export.json", [twice, make_label_studio_task([], "s3://farm/b.jpg", was_cancelled=True)]
    )
    (sample,) = load_samples(tmp_path)
    assert_labels(sample, [(4, 3, 9, 6)], [2])
    assert "several annotations" in caplog.text and "nobody has labelled is left out: b.jpg" in caplog.text


def write_cvat_xml(root, body):
    return write_label_file(root / "annotations.xml", f"<annotations><version>1.1</version>{body}</annotations>")


def test_cvat_for_images(tmp_path, caplog):
    shape_data = """<box label="ripe" xtl="100" ytl="40" xbr="160" ybr="70" rotation="90"/>
        <ellipse label="berry" cx="30" cy="40" rx="20" ry="10"><attribute name="stage">pink</attribute></ellipse>
        <polygon label="green" points="0,0;10,0;5,9" group_id="4"/>
        <polygon label="green" points="20,0;30,0;25,12" group_id="4"/>
        <mask label="ripe" rle="1, 3, 1, 3, 1, 3" left="150" top="60" width="4" height="3"/>
        <polyline label="twig" points="0,0;9,9"/><tag label="sunny"/>"""
    for subset in ("Train", "Validation"):
        write_blank_image(tmp_path / "images" / subset / "a.jpg")
    image = '<image name="a.jpg" subset="{}" width="200" height="100">{}</image>'
    write_cvat_xml(tmp_path, image.format("Train", "") + image.format("Validation", shape_data))
    (sample,) = load_samples(tmp_path, {"twig": "ignore"})
    assert_labels(sample, [ROTATED, (10, 30, 50, 50), (0, 0, 30, 12), (151, 60, 154, 63)], [2, 1, 0, 2])
    assert [len(parts) for parts in sample.polygons] == [0, 1, 2, 1]
    assert sample.path.parent.name == "Validation" and "1 tag" in caplog.text
    with pytest.raises(BerryscopeError, match=r"'twig' in a\.jpg has the unsupported shape 'polyline'"):
        load_samples(tmp_path, {"twig": "mature"})


def test_cvat_for_video(tmp_path, caplog):
    for frame in range(3):
        write_blank_image(tmp_path / f"images/frame_{frame:06d}.PNG")
    box = '<box frame="{}" outside="{}" xtl="10" ytl="20" xbr="50" ybr="60"/>'
    write_cvat_xml(tmp_path, f'<track label="ripe">{box.format(0, 0)}{box.format(1, 0)}{box.format(2, 1)}</track>')
    assert [len(sample.boxes) for sample in load_samples(tmp_path)] == [1, 1]
    assert "frame_000002.PNG" in caplog.text


def test_x_anylabeling_shapes_and_empty_box(tmp_path, caplog):
    shape_data = [
        {"label": "ripe", "shape_type": "rectangle", "points": [[10, 20], [50, 20], [50, 60], [10, 60]], "score": None},
        {"label": "ripe", "shape_type": "rotation", "points": [[30, 20], [50, 40], [30, 60], [10, 40]], "direction": 1},
        {"label": "berry", "shape_type": "rectangle", "points": [[10, 20], [50, 60]], "attributes": {"is": "green"}},
        {"label": "ripe", "shape_type": "rectangle", "points": [[5, 5], [5, 5]]},
    ]
    (sample,) = load_samples(labels.write_labelme(tmp_path, shapes=shape_data))
    assert_labels(sample, BOXES[:1] * 3, [2, 2, 0])
    assert "1 shape has no area" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train/_annotations.createml.json", [{"image": "a.jpg", "annotations": []}]),
        ("train/_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n"),
        ("annotations/default.json", {"info": {}, "categories": {}, "items": []}),
        ("export.zip", "PK"),
    ],
)
def test_unsupported_format_is_reported(tmp_path, caplog, name, content):
    write_label_file(tmp_path / name, content)
    with pytest.raises(BerryscopeError, match=rf"export them as COCO\): .*{name}"):
        load_samples(tmp_path)
    labels.write_labelme(tmp_path)
    assert len(load_samples(tmp_path)) == 1 and name in caplog.text


def test_dataset_collects_draft_licenses(tmp_path):
    edit_json(
        labels.write_labelme(tmp_path / "drafts/june", "ab"), lambda document: document.update(licence="CC-BY-4.0")
    )
    write_label_file(tmp_path / "drafts" / LICENSE_FILE, "CC-BY-NC-SA-4.0\n")
    edit_json(labels.write_coco(tmp_path / "coco", "c"), lambda document: document.update(info={"licence": "AGPL-3.0"}))
    labels.write_class_list(tmp_path / "own", "de")
    dataset = load_dataset([tmp_path / "drafts", tmp_path / "coco", tmp_path / "own"])
    assert dataset.licences == ("AGPL-3.0", "CC-BY-4.0", "CC-BY-NC-SA-4.0")
    assert load_dataset(tmp_path / "own").licences == ()
    shutil.copy(tmp_path / "drafts" / LICENSE_FILE, tmp_path / "own")
    assert load_dataset(tmp_path / "own").licences == ("CC-BY-NC-SA-4.0",)
