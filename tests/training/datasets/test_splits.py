from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope import BerryscopeError
from berryscope_training.datasets import Sample, load_dataset, load_samples, split_by_source_photo
from berryscope_training.datasets.split import infer_source_photo
from tests.support import labels

TILES = [f"bush{photo}_{row}_0" for photo in range(6) for row in range(3)]


def get_stems(samples):
    return sorted(sample.path.stem for sample in samples)


def get_source_photos(samples):
    return {sample.source_photo for sample in samples}


@pytest.mark.parametrize(
    ("name", "photo"),
    [
        ("DSC0012_3_11.jpg", "DSC0012"),
        ("DSC0012_jpg.rf.0a1b2c3d.jpg", "DSC0012"),
        ("DSC0012_3_1_JPG.rf.0a1b2c3d.jpg", "DSC0012"),
        ("DSC0012_0_512_640_1152.png", "DSC0012"),
        ("DSC0012_tile_4_flip.jpg", "DSC0012"),
        ("DSC0012 - Copy (2).jpg", "DSC0012"),
        ("IMG_20240302_153910.jpg", "IMG_20240302_153910"),
        ("Cropped_0025.jpg", "Cropped_0025"),
    ],
)
def test_source_photo_is_inferred_from_name(name, photo):
    assert infer_source_photo(Path(name)) == photo


@given(st.lists(st.integers(0, 20), min_size=2).filter(lambda n: len(set(n)) > 1), st.floats(0.01, 0.9), st.integers())
def test_split_partitions_samples_by_source_photo(numbers, val_fraction, seed):
    samples = [Sample(Path(str(i)), 1, 1, np.empty((0, 4)), np.empty(0), None, str(n)) for i, n in enumerate(numbers)]
    train, val = split_by_source_photo(samples, val_fraction, seed)
    assert train and val and not get_source_photos(train) & get_source_photos(val)
    assert get_stems(train + val) == get_stems(samples)
    assert get_stems(split_by_source_photo(samples[::-1], val_fraction, seed)[1]) == get_stems(val)


@pytest.mark.parametrize("writer", labels.WRITERS)
def test_missing_val_split_is_created_by_source_photo(tmp_path, writer):
    writer(tmp_path, TILES)
    dataset = load_dataset(tmp_path)
    assert (len(dataset.train), len(dataset.val)) == (15, 3)
    assert not get_source_photos(dataset.train) & get_source_photos(dataset.val)
    assert "held out" in dataset.notes[-1]


def test_single_source_photo_cannot_be_split(tmp_path):
    with pytest.raises(BerryscopeError, match="one photo"):
        load_dataset(labels.write_yolo(tmp_path, TILES[:3]))


def test_given_split_is_kept_despite_repeated_names(tmp_path):
    labels.write_yolo(tmp_path, "123")
    dataset = load_dataset(labels.write_yolo(tmp_path, "12", split="val"))
    assert (get_stems(dataset.train), get_stems(dataset.val), dataset.notes) == (["1", "2", "3"], ["1", "2"], ())
    assert len(load_samples(tmp_path)) == 2
    assert len(load_samples(tmp_path, split="all")) == 5
    with pytest.raises(BerryscopeError, match="no test split"):
        load_samples(tmp_path, split="test")


@pytest.mark.parametrize("val", [TILES[::3], TILES[:1]])
def test_leaked_photos_move_to_one_split(tmp_path, val):
    labels.write_yolo(tmp_path, sorted(set(TILES) - set(val)))
    dataset = load_dataset(labels.write_yolo(tmp_path, val, split="val"))
    assert dataset.val and not get_source_photos(dataset.train) & get_source_photos(dataset.val)
    assert get_stems(dataset.train + dataset.val) == sorted(TILES)
    assert "both train and val" in dataset.notes[-1]


@pytest.mark.parametrize(
    "pattern",
    [
        "row{video}_frame_{number:06}",
        "row{video}_mp4-{number}_jpg.rf.0a1b",
        "{number:04}-row{video}-frame{number}-h0a1b2c3",
    ],
)
@pytest.mark.parametrize("has_given_split", [False, True])
def test_frames_of_one_video_stay_in_one_split(tmp_path, pattern, has_given_split):
    stems = [pattern.format(video=video, number=number) for video in "ABC" for number in range(6)]
    labels.write_yolo(tmp_path, stems[::2] if has_given_split else stems)
    if has_given_split:
        labels.write_yolo(tmp_path, stems[1::2], split="val")
    dataset = load_dataset(tmp_path)
    assert (len(dataset.train), len({stem.partition("row")[2][0] for stem in get_stems(dataset.val)})) == (12, 1)


@pytest.mark.parametrize("is_video", [True, False])
def test_single_video_with_plain_names_is_cut_in_time(tmp_path, is_video):
    stems = [f"out{number:03}" for number in range(20)]
    labels.write_yolo(tmp_path, stems)
    for number, path in enumerate(sorted(tmp_path.rglob("out*.jpg"))):
        noise = np.random.default_rng(0 if is_video else number).integers(0, 255, (60, 200, 3), np.uint8)
        cv2.imwrite(str(path), cv2.resize(noise[:, 5 * number : 5 * number + 80], (320, 240)))
    dataset = load_dataset(tmp_path)
    if is_video:
        assert (get_stems(dataset.train), get_stems(dataset.val)) == (stems[:14], stems[17:])
        assert "3 video frames" in dataset.notes[-1]
    else:
        assert get_stems(dataset.train + dataset.val) == stems


def test_given_split_between_distant_frames_is_kept(tmp_path):
    labels.write_yolo(tmp_path, ["frame_900", "frame_910"])
    dataset = load_dataset(labels.write_yolo(tmp_path, ["frame_1", "frame_2"], split="val"))
    assert (get_stems(dataset.val), dataset.notes) == (["frame_1", "frame_2"], ())


def test_datasets_in_different_formats_are_merged(tmp_path):
    train = labels.write_coco(tmp_path / "coco", "ab", file="masks_train.json")
    val = labels.write_coco(tmp_path / "coco", "c", file="masks_val.json")
    labels.write_labelme(tmp_path / "more", "d")
    dataset = load_dataset([train, val, tmp_path / "more"])
    assert (get_stems(dataset.train), get_stems(dataset.val)) == (["a", "b", "d"], ["c"])
    assert get_stems(load_samples([tmp_path / "coco", tmp_path / "more"])) == ["c", "d"]


def test_voc_image_sets_define_split(tmp_path):
    labels.write_voc(tmp_path, "abc")
    labels.write_label_file(tmp_path / "ImageSets/Main/val.txt", "b\n")
    assert get_stems(load_dataset(tmp_path).val) == ["b"]


@pytest.mark.parametrize(
    ("writer", "image_count", "note"),
    [(labels.write_class_list, 3, "no berries"), (labels.write_labelme, 2, "left out")],
)
def test_image_without_label_file_warns(tmp_path, writer, image_count, note):
    writer(tmp_path, "ab")
    labels.write_blank_image(tmp_path / "c.jpg")
    dataset = load_dataset(tmp_path)
    assert len(dataset.train + dataset.val) == image_count
    assert note in dataset.notes[0]
