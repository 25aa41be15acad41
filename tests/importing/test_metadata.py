import os
from datetime import date, datetime
from pathlib import Path

import cv2
import numpy as np
import pytest

from berryscope.errors import BerryscopeError
from berryscope.importing.media import MetadataOptions, PlotMetadata, plan_import
from berryscope.importing.media.cluster_views import group_views
from berryscope.importing.media.metadata_warnings import list_metadata_warnings
from berryscope.storage.log.plot_list import read_plot_list
from tests.support.cards import draw_qr_labels, make_noise_image, write_clip, write_photo

PHOTOS = ["trial/Duke/a/IMG_1.JPG", "trial/duke/a/IMG_2.JPG", "trial/Elliott/b/007.jpg"]
PLOTS = read_plot_list(b"plot_id,rep,germplasm\nA1,1,Duke\nA10,2,Draper\n0001,3,Legacy\n")
_BARS = "0" * 10 + "0".join(["100101101101", "110101001011", "110100101011", "100101101101"]) + "0" * 9
CODE_39_OF_A1 = np.array([[0 if bar == "1" else 255 for bar in _BARS]], np.uint8)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan_files(files, spreadsheet_text=None, **options):
    for seed, name in enumerate(files):
        if not Path(name).exists():
            write_photo(Path(name), make_noise_image(seed))
    if spreadsheet_text:
        Path("photos.csv").write_text(spreadsheet_text)
    return plan_import(
        list(map(Path, files)), MetadataOptions(spreadsheet=spreadsheet_text and Path("photos.csv"), **options)
    )


def list_names(plan):
    return [tuple(item.metadata.names.values()) for item in plan.items]


def test_directory_pattern_sets_metadata():
    plan = plan_files(PHOTOS, defaults=PlotMetadata(plot="P1"), directory_pattern="cultivar/cluster")
    assert list_names(plan) == [("Duke", "P1", "a"), ("Duke", "P1", "a"), ("Elliott", "P1", "b")]
    assert plan_files(["2026-06-14/x/A1/1.jpg"], directory_pattern="date/*/plot").items[0].day == date(2026, 6, 14)
    with pytest.raises(BerryscopeError, match="such as cultivar/plot"):
        plan_files(PHOTOS, directory_pattern="variety/bush")


def test_name_pattern_sets_metadata():
    plan = plan_files(["R1_P2_Left.jpg", "r1_p2_R_003.jpg", "IMG_0001.jpg"], name_pattern="{plot}_{side}_*")
    assert list_names(plan) == [("R1_P2", "left"), ("R1_P2", "right")]
    assert plan.skipped == [
        (Path("IMG_0001.jpg"), "its name does not match --names '{plot}_{side}_*'; rename it", True)
    ]
    with pytest.raises(BerryscopeError, match="in braces"):
        plan_files(PHOTOS, name_pattern="plot_side")


def test_plot_list_matches_names_but_not_camera_numbers():
    plan = plan_files(["a1_left_2.jpg", "A10/right/IMG_1.jpg", "A100.jpg", "0001.jpg"], plot_list=PLOTS)
    assert list_names(plan) == [("Duke", "A1", "left"), ("Draper", "A10", "right"), (), ()]
    assert plan.items[1].metadata.extra_columns == {"rep": "2"}
    plan = plan_files(["1.jpg", "B7.jpg"], plot_list=PLOTS, name_pattern="{plot}")
    assert list_names(plan) == [("Legacy", "0001"), ("B7",)]
    assert "B7: not in the plot list" in list_metadata_warnings(plan.items, MetadataOptions(plot_list=PLOTS), True)


def test_spreadsheet_accepts_informal_formatting():
    text = "June trial\n\nFile name;Variety;Plot ID\nimg_1;Duke;\na\\IMG_2.jpg;'DUKE' ;P2\n7;Elliott;\nother.jpg;x;y\n"
    plan = plan_files([*PHOTOS, "extra.jpg"], text, defaults=PlotMetadata(plot="P1"))
    assert list_names(plan) == [("Duke", "P1"), ("Duke", "P2"), ("Elliott", "P1")]
    assert plan.skipped == [(Path("extra.jpg"), "has no row in photos.csv; add one", True)]


@pytest.mark.parametrize(
    ("text", "photos", "cause"),
    [
        ("photo,plot\nIMG_9,a\n", PHOTOS, "names none of the files"),
        ("photo,plot\nIMG_1,a\nIMG_1,b\n", PHOTOS[:1], "line 3: contradicts line 2"),
        ("photo,plot\n1,a\n", ["a/1.jpg", "b/1.jpg"], "matches both"),
        ("photo,cultivar,cluster\nIMG_1,Duke,1\nIMG_2,,1\n", PHOTOS[:2], "line 3: .*no cultivar.*merged cells"),
        ("photo,date\nIMG_1,06/07/2026\n", PHOTOS[:1], "could be 7 June 2026 or 6 July 2026"),
        ("photo\nIMG_1\n", PHOTOS[:1], "add a column"),
    ],
)
def test_ambiguous_spreadsheet_is_rejected(text, photos, cause):
    with pytest.raises(BerryscopeError, match=cause):
        plan_files(photos, text)


def test_date_precedence_is_spreadsheet_tags_option_mtime():
    write_photo(Path("tagged.jpg"), make_noise_image(7), taken="2026:06:28 23:30:00")
    write_photo(Path("bare.jpg"), make_noise_image(8))
    os.utime("bare.jpg", (datetime(2026, 8, 1, 12).timestamp(),) * 2)

    def resolve_dates(spreadsheet_text=None, **options):
        items = plan_files(["tagged.jpg", "bare.jpg"], spreadsheet_text, **options).items
        return [f"{item.day:%m-%d} {item.origin.dated_by}" for item in items], [
            *list_metadata_warnings(items, MetadataOptions(**options), False)
        ]

    actual, (warning,) = resolve_dates()
    assert actual == ["06-28 tags", "08-01 modified"] and warning.startswith("bare.jpg: dated by the modification time")
    actual, (warning,) = resolve_dates(default_day=date(2026, 7, 5))
    assert actual == ["06-28 tags", "07-05 given"] and warning.startswith("tagged.jpg: dated by the tags or name")
    actual, (warning,) = resolve_dates("photo,date\ntagged,14.6.2026\nbare,1.7.2026\n")
    assert actual == ["06-14 given", "07-01 given"] and warning.startswith("tagged.jpg: dated by the spreadsheet")


def test_qr_label_sets_plot_of_photo_or_video():
    for name, texts in {
        "1": ["a1"],
        "2": ["https://nursery.test/duke"],
        "3": ["A1", "A10"],
        "4": ["A1", "Crate"],
    }.items():
        write_photo(Path(f"{name}.jpg"), draw_qr_labels(make_noise_image(0), *texts))
    write_clip(Path("5.mp4"), [make_noise_image(0)] * 6 + [draw_qr_labels(make_noise_image(0), "A10")] * 8)
    files = ["1.jpg", "2.jpg", "3.jpg", "4.jpg", "5.mp4"]

    plan = plan_files(files)
    assert list_names(plan) == [("a1",), (), ("A10",)]
    assert [file.reason.partition(";")[0] for file in plan.skipped] == [
        *("shows the labels of A1 and A10", "shows the labels of A1 and Crate")
    ]
    assert list_names(plan_files(files, plot_list=PLOTS)) == [("Duke", "A1"), (), ("Duke", "A1"), ("Draper", "A10")]
    assert list_names(plan_files(files, label_mode="off")) == [()] * 5


def test_barcode_requires_plot_list():
    image = make_noise_image(0)
    image[20:80, 20:300] = cv2.resize(CODE_39_OF_A1, (280, 60), interpolation=cv2.INTER_NEAREST)[..., None]
    write_photo(Path("1.jpg"), image)
    assert [list_names(plan_files(["1.jpg"], plot_list=plots)) for plots in (PLOTS, None)] == [[("Duke", "A1")], [()]]


def test_label_propagates_to_later_files_of_same_day():
    captures = [("28 08", None), ("28 09", "A1"), ("28 10", None), ("28 11", "A2"), ("28 12", None), ("29 08", None)]
    names = [f"{9 - number}.jpg" for number in range(len(captures))]
    for seed, (name, (time, label)) in enumerate(zip(names, captures, strict=True)):
        write_photo(
            Path(name), draw_qr_labels(make_noise_image(seed), *filter(None, [label])), taken=f"2026:06:{time}:00:00"
        )
    plan = plan_files(names, label_mode="following")
    assert [(item.path.name, item.metadata.plot) for item in plan.items] == [("7.jpg", "A1"), ("5.jpg", "A2")]
    assert {file.path.name: file.is_error for file in plan.skipped} == {"9.jpg": 1, "8.jpg": 0, "6.jpg": 0, "4.jpg": 1}


def test_duplicate_counts_once_and_is_error_under_another_plot():
    for name in ("A1/1.jpg", "A1/1 copy.jpg", "A2/1.jpg"):
        write_photo(Path(name), make_noise_image(0))
    plan = plan_files(["A1/1.jpg", "A1/1 copy.jpg", "A2/1.jpg"], directory_pattern="plot")
    assert (list_names(plan), [file.is_error for file in plan.skipped]) == ([("A1",)], [False, True])


def test_views_share_date_and_replicate():
    rows = [(1, "2026-06-14"), (1, "14 Jun 2026"), (2, "2026-06-14"), (1, "2026-06-21")]
    spreadsheet_text = "photo,cluster,Replicate,date\n" + "".join(
        f"{n},T7,{rep},{day}\n" for n, (rep, day) in enumerate(rows)
    )
    groups = group_views(plan_files([f"{n}.jpg" for n in range(4)], spreadsheet_text).items)
    assert [[item.path.stem for item in group] for group in groups] == [["0", "1"], ["2"], ["3"]]


def test_views_from_several_sides_are_one_cluster():
    plan = plan_files(["1.jpg", "2.jpg"], "photo,cluster,side\n1,T7,front\n2,T7,left\n")
    assert list(map(len, group_views(plan.items))) == [2]


def test_consecutive_views_follow_natural_order_within_directory():
    items = plan_files([f"{directory}/{number}.jpg" for directory in "ab" for number in (10, 11, 8, 9)]).items
    groups = group_views(items, view_count=2)
    assert [(group[0].metadata.cluster, group[1].path.stem) for group in groups] == [
        *(("8", "9"), ("10", "11"), ("b/8.jpg", "9"), ("b/10.jpg", "11"))
    ]
    with pytest.raises(BerryscopeError, match=r"4 photos of .* don't form sets of 3"):
        group_views(items, view_count=3)


def test_label_in_one_view_applies_to_all_views():
    files = ["a/1.jpg", "a/2.jpg", "a/3.jpg", "a/4.jpg"]
    for seed, plot in ((1, "A1"), (2, "A10")):
        write_photo(Path(files[seed]), draw_qr_labels(make_noise_image(seed), plot))

    def list_plots(groups):
        return [[(item.metadata.plot, item.metadata.cultivar) for item in group] for group in groups]

    first, second = [("A1", "Duke")] * 2, [("A10", "Draper")] * 2
    assert list_plots(group_views(plan_files(files[:2], directory_pattern="cluster", plot_list=PLOTS).items)) == [first]
    assert len(group_views(plan_files(files[1:3], directory_pattern="cluster").items)) == 2
    items = plan_files(files, plot_list=PLOTS).items
    assert list_plots(group_views(items, view_count=2)) == [first, second]
    with pytest.raises(BerryscopeError, match="labels of A1 and A10"):
        group_views(items, view_count=4)
