"""Cards as cameras, phones and drones write them: one still per shot, and each file's date and plot."""

from pathlib import Path

import cv2
import pytest

from berryscope.importing.media import MetadataOptions, plan_import
from berryscope.simulator import still
from tests.support.cameras import use_time_zone
from tests.support.cards import draw_qr_labels, make_noise_image, write_clip, write_photo

SCENE = still(640, 360, berries=30).picture
IMAGE, TAKEN = SCENE[:, :480], "2026:06:14 10:00:00"
LIVE_PHOTO_TAGS = {"com.apple.quicktime.content.identifier": "1"}
ZONES = ["UTC0", "CET-2", "<-10>10", "<+13>-13"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan_card(**options):
    return plan_import([Path()], MetadataOptions(**options))


def list_files(plan):
    assert not any(file.is_error for file in plan.skipped)
    return sorted(str(item.path) for item in plan.items)


@pytest.mark.parametrize(
    ("name", "tags", "seconds", "is_pass"),
    [
        ("IMG_0001_HEVC.MOV", LIVE_PHOTO_TAGS, 2, False),
        ("clips/renamed.mov", LIVE_PHOTO_TAGS, 3, False),
        ("IMG_0001.MP4", None, 3, False),
        ("IMG_0001.MP4", None, 20, True),
        ("IMG_0002.MOV", LIVE_PHOTO_TAGS, 20, True),
        ("IMG_0002.MOV", None, 3, True),
    ],
)
def test_live_photo_clip_is_no_pass(name, tags, seconds, is_pass):
    files = [write_photo(Path("IMG_0001.JPG"), IMAGE), write_clip(Path(name), [IMAGE] * seconds, fps=1, tags=tags)]
    for plan in (plan_card(label_mode="off"), plan_import(files, MetadataOptions(label_mode="off"))):
        assert list_files(plan) == ["IMG_0001.JPG", name][: 1 + is_pass]


@pytest.mark.parametrize(
    ("name", "image", "taken", "is_copy"),
    [
        ("IMG_E0001.JPG", IMAGE[20:-20, 30:-30], TAKEN, True),
        ("IMG_0001-2.JPG", cv2.convertScaleAbs(IMAGE, alpha=1.2), TAKEN, True),
        ("best/bush.jpg", cv2.resize(IMAGE[60:300, 80:400], None, fx=0.8, fy=0.8), TAKEN, True),
        ("IMG_0001 (small).jpg", cv2.resize(IMAGE, (240, 180)), None, True),
        ("web/IMG_0001.jpg", cv2.resize(IMAGE, (240, 180)), None, True),
        ("IMG_0002.JPG", SCENE[:, 4:484], TAKEN, False),  # a burst
        ("other camera.jpg", SCENE[:300, 200:600], TAKEN, False),
        ("IMG_0001 (2).JPG", IMAGE[20:], "2026:06:21 10:00:00", False),
        ("IMG_0001_2026-06-21.JPG", IMAGE[20:], None, False),
    ],
)
def test_edited_copy_is_one_still_with_its_original(name, image, taken, is_copy):
    write_photo(Path("IMG_0001.JPG"), IMAGE, TAKEN)
    write_photo(Path(name), image, taken)
    assert list_files(plan_card()) == sorted(["IMG_0001.JPG", name][: 2 - is_copy])


def test_untagged_photos_of_fixed_camera_are_not_copies():
    for shift, name in enumerate(("bush.jpg", "bush_2.jpg", "later/bush.jpg")):
        write_photo(Path(name), IMAGE + shift)
    assert len(list_files(plan_card())) == 3


def test_drone_shot_is_one_still():
    counted = ["DJI_20260614100000_0001_D.JPG", "DJI_20260614100100_0002_W.JPG", "DJI_20260614100200_0003_Z.JPG"]
    thermal = ["DJI_20260614100000_0001_T.JPG", "DJI_20260614100000_0001_MS_NIR.TIF", "IRX_0001.JPG"]
    for seed, name in enumerate([*counted, *thermal, "DJI_20260614100101_0002_Z.JPG"]):
        write_photo(Path(name), make_noise_image(seed))
    plan = plan_card()
    assert list_files(plan) == counted
    assert {file.path.name for file in plan.skipped if "thermal" in file.reason} == set(thermal)


@pytest.mark.parametrize(("directory", "pattern"), [("DCIM/100APPLE", "plot/*/*"), ("101GOPRO", "plot/*")])
def test_camera_directory_is_no_plot(directory, pattern):
    write_photo(Path("101NORTH", directory, "IMG_0001.JPG"), IMAGE)
    (skipped,) = plan_card(directory_pattern="plot").skipped
    assert skipped.is_error and f"{Path(directory).name} is a camera's directory" in skipped.reason
    assert repr(pattern) in skipped.reason and plan_card(directory_pattern=pattern).items[0].metadata.plot == "101NORTH"


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("IMG-20260614-WA0001", "06-14 12:00"),
        ("A1_photo_1_2026-06-14-10-00-00", "06-14 10:00"),
        ("A1_01_01_2026-06-14", "06-14 12:00"),
        ("PXL_20260614_103000123", "06-14 10:30"),
        ("IMG20260614103000", "06-14 10:30"),
        ("WhatsApp Image 2026-06-14 at 10.30.00", "06-14 10:30"),
        ("A1 14.06.2026", "06-14 12:00"),
        ("A1 14 June 2026", "06-14 12:00"),
        *((stem, None) for stem in ("06-07-2026", "IMG_2026", "20261399", "120260614", "3f20260614ab")),
    ],
)
def test_date_in_name_dates_untagged_file(stem, expected):
    write_photo(Path(f"{stem}.jpg"), make_noise_image(0))
    origin = plan_card().items[0].origin
    assert (f"{origin.captured:%m-%d %H:%M}" if origin.dated_by == "name" else None) == expected


@pytest.mark.parametrize(
    ("photo_name", "video_name", "first_hour", "utc_offset_hours"),
    [
        ("DSC_{photo:04}.JPG", "DSC_{video:04}.MOV", 8, 0),
        ("IMG_{photo:04}.JPG", "MVI_{video:04}.MOV", 20, 0),
        ("label {plot}.jpg", "walk {plot}.mp4", 8, 0),
        ("IMG_{photo:04}.JPG", "MVI_{video:04}.MOV", 17, -4),
        ("IMG_20260614_{hour:02}0000.jpg", "VID_20260614_{hour:02}0030.mp4", 10, 10),
    ],
)
def test_videos_follow_their_labels_in_any_time_zone(photo_name, video_name, first_hour, utc_offset_hours):
    """A `utc_offset_hours` of 0 is a camera that stores its local time as UTC."""
    for plot in range(3):
        hour, image = first_hour + plot, make_noise_image(plot)
        fields = {"plot": plot, "photo": 2 * plot + 1, "video": 2 * plot + 2, "hour": hour}
        label = draw_qr_labels(image, f"A{plot}")
        write_photo(Path(photo_name.format(**fields)), label, f"2026:06:14 {hour:02}:00:00", offset="")
        taken = f"2026-06-14T{hour - utc_offset_hours:02}:00:30Z"
        write_clip(Path(video_name.format(**fields)), [image] * 2, taken, position=None)
    for zone in ZONES:
        with use_time_zone(zone):
            plan = plan_card(label_mode="following")
        assert len(list_files(plan)) == 3
        assert [(item.metadata.plot, str(item.day)) for item in plan.items] == [
            (f"A{n}", "2026-06-14") for n in range(3)
        ]


@pytest.mark.parametrize(
    ("taken", "position", "expected_day"),
    [
        ("14T07:00", None, 14),
        ("14T17:00", None, 14),
        ("14T01:00", "+45.0-123.0/", 13),
        ("14T19:00", "-37.8+175.2/", 15),
    ],
)
def test_day_of_single_video_is_independent_of_time_zone(taken, position, expected_day):
    write_clip(Path("a.mp4"), [make_noise_image(0)], f"2026-06-{taken}:00Z", position=position)
    for zone in ZONES:
        with use_time_zone(zone):
            assert plan_card(label_mode="off").items[0].day.day == expected_day
