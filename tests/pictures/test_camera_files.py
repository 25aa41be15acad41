"""Camera files: color spaces, HEIC, corruption, raw files, sidecar files and tags."""

import io
import os
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from berryscope.errors import BerryscopeError
from berryscope.pictures import (
    encode_jpeg,
    find_pictures,
    format_skip_warnings,
    list_files,
    read_capture_info,
    read_picture,
    read_tags,
    read_upright_size,
    write_picture,
)
from berryscope.simulator import still
from tests.support.cameras import use_eastern_time_zone
from tests.support.colors import ADOBE_RGB, CHART, DISPLAY_P3, build_icc_profile, convert_chart, measure_chart_error

HEIC = Path(__file__).parent / "heic"
BGR = still(320, 240, berries=10).picture
Tag = ExifTags.Base


def make_jpeg(**options):
    Image.fromarray(BGR[..., ::-1]).save(content := io.BytesIO(), "JPEG", **{"quality": 95, **options})
    return content.getvalue()


def make_exif(details=None, gps=None, **main):
    tags = Image.Exif()
    tags.update({Tag[name]: value for name, value in main.items()})
    tags.update({ifd: fields for ifd, fields in [(ExifTags.IFD.Exif, details), (ExifTags.IFD.GPSInfo, gps)] if fields})
    return tags.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize(
    "profile", [build_icc_profile(DISPLAY_P3), build_icc_profile(ADOBE_RGB, 2.2)], ids=["P3", "Adobe"]
)
def test_icc_profile_is_converted_to_srgb(tmp_path, profile, suffix):
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip("this Pillow has no AVIF")
    chart = convert_chart(profile)
    chart.save(path := tmp_path / f"a.{suffix}", icc_profile=profile, **({} if suffix == "tif" else {"quality": 95}))
    assert measure_chart_error(read_picture(path)) <= 4 < 10 < measure_chart_error(np.asarray(chart)[..., ::-1])


def test_adobe_rgb_is_detected_from_exif(tmp_path):
    tags = make_exif({Tag.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"}})
    convert_chart(build_icc_profile(ADOBE_RGB, 2.2)).save(
        tmp_path / "_DSC0001.JPG", quality=95, exif=tags, icc_profile=None
    )
    assert measure_chart_error(read_picture(tmp_path / "_DSC0001.JPG")) <= 4


def test_invalid_icc_profile_falls_back_to_srgb(tmp_path):
    Image.fromarray(CHART).save(tmp_path / "a.png", icc_profile=build_icc_profile(DISPLAY_P3)[:100])
    assert measure_chart_error(read_picture(tmp_path / "a.png")) == 0


@pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="this Pillow has no AVIF")
def test_avif_nclx_primaries_are_applied(tmp_path):
    convert_chart(build_icc_profile(DISPLAY_P3)).save(content := io.BytesIO(), "AVIF", quality=95, icc_profile=b"")
    assert b"nclx\0\1" in content.getvalue()
    (tmp_path / "a.avif").write_bytes(content.getvalue().replace(b"nclx\0\1", b"nclx\0\x0c"))
    assert measure_chart_error(read_picture(tmp_path / "a.avif")) <= 4


@pytest.mark.parametrize("name", ["tiled.heic", "nclx.heic"])
def test_heic_decodes_complete_upright_and_srgb(name):
    picture = read_picture(HEIC / name)
    assert picture.shape[1::-1] == read_upright_size(HEIC / name) == (256, 128)
    assert measure_chart_error(picture) <= 4


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-60], lambda content: content[:-2000] + bytes(1500) + content[-500:]]
)
def test_truncated_or_zeroed_heic_is_rejected(tmp_path, corrupt):
    (tmp_path / "a.HEIC").write_bytes(corrupt((HEIC / "tiled.heic").read_bytes()))
    with pytest.raises(BerryscopeError, match=r"a\.HEIC: is .*truncated"):
        read_picture(tmp_path / "a.HEIC")


JPEG_VARIANTS = [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"subsampling": 0, "quality": 60}]


@pytest.mark.parametrize("options", JPEG_VARIANTS)
@pytest.mark.parametrize(
    "trailer",
    [
        pytest.param(b"", id="no end marker"),
        pytest.param(b"\0\0\x01\x02\x0e\0\0\0panorama" + bytes(3000) + b"SEFT", id="a panorama's trailer"),
        pytest.param(np.random.default_rng(0).bytes(5000), id="a video in place of the end marker"),
        pytest.param(b"Image_UTC_Data" * 5 + make_jpeg(quality=10), id="another JPEG in place of the end marker"),
        pytest.param(bytes(2000) + b"\xff\xd9", id="padding"),
        pytest.param(b"\x55" * 20 + b"\xff\xd9", id="a webcam's spare bytes"),
    ],
)
def test_jpeg_with_nonstandard_trailer_decodes_identically(tmp_path, capfd, options, trailer):
    (tmp_path / "clean.jpg").write_bytes(make_jpeg(**options))
    (tmp_path / "odd.jpg").write_bytes(make_jpeg(**options)[:-2] + trailer)
    assert np.array_equal(read_picture(tmp_path / "odd.jpg"), read_picture(tmp_path / "clean.jpg"))
    assert capfd.readouterr() == ("", "")


@given(
    st.sampled_from([*JPEG_VARIANTS, {"progressive": True}]),
    st.floats(0.1, 0.8),
    st.sampled_from([1024, 4096, 10**6]),
    st.sampled_from([b"\0", b"\xff", b""]),
    st.booleans(),
)
def test_jpeg_with_lost_sectors_is_rejected(tmp_path_factory, options, fraction, length, fill, keeps_end_marker):
    content, path = make_jpeg(**options), tmp_path_factory.mktemp("card") / "a.jpg"
    start = int(fraction * len(content))
    end = min(start + length, len(content) - 2 * keeps_end_marker)
    path.write_bytes(content[:start] + fill * (end - start) + content[end:])
    with pytest.raises(BerryscopeError, match=r"a\.jpg: is truncated or corrupt"):
        read_picture(path)


@pytest.mark.parametrize("file_format", ["JPEG", "MPO"])
def test_zeros_in_maker_notes_and_previews_are_accepted(tmp_path, file_format):
    tags, image = make_exif({Tag.MakerNote: bytes(4000) + make_jpeg(quality=10)}), Image.fromarray(BGR)
    previews = {"save_all": True, "append_images": [image.reduce(2)]} if file_format == "MPO" else {}
    image.save(content := io.BytesIO(), file_format, exif=tags, **previews)
    (tmp_path / "a.jpg").write_bytes(content.getvalue() + bytes(4000))
    assert read_picture(tmp_path / "a.jpg").shape == BGR.shape


def test_white_background_is_not_reported_as_corruption(tmp_path):
    picture = np.full((1200, 1600, 3), 255, np.uint8)
    picture[:240, :320] = BGR
    Image.fromarray(picture).save(tmp_path / "a.jpg", optimize=True)
    assert bytes(512) in (tmp_path / "a.jpg").read_bytes()
    assert read_picture(tmp_path / "a.jpg")[-1].min() == 255


@pytest.mark.parametrize(
    ("name", "tags"),
    [("a.dng", {}), ("a.NEF", {}), ("a.tif", {Tag.DNGVersion: b"\1\4\0\0"}), ("a.jpg", {Tag.NewSubfileType: 1})],
)
def test_raw_file_is_rejected_despite_preview(tmp_path, name, tags):
    Image.fromarray(CHART).save(tmp_path / name, "TIFF", tiffinfo=tags)
    [path] = find_pictures([tmp_path])
    with pytest.raises(BerryscopeError, match=f"{name}: is a raw file"):
        read_picture(path)


def test_list_files_classifies_every_file_with_skip_reason(tmp_path):
    kinds = {
        "picture": ["DCIM/IMG_1.JPG", "DCIM/IMG_2.HEIC", "DCIM/thumb-sized berries.png"],
        "video": ["DCIM/GX010001.MP4", "PRIVATE/00000.MTS"],
        "refused": ["DCIM/IMG_3.CR3", "DCIM/a.jxl"],
        "other": [
            "DCIM/IMG_1.CR3",
            "DCIM/GX010001.THM",
            "DCIM/GL010001.LRV",
            "DCIM/._IMG_1.JPG",
            "a.overlay.mp4",
            "a.xmp",
            "a_thumb.jpg",
        ],
    }
    for name in [name for names in kinds.values() for name in names] + ["PRIVATE/THMBNL/C0001T01.JPG"]:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "pipe.jpg")
    kinds["other"] += ["PRIVATE/THMBNL", "pipe.jpg"]
    infos = list_files([tmp_path])
    assert {info.path: info.kind for info in infos} == {
        tmp_path / name: kind for kind, names in kinds.items() for name in names
    }
    warnings = "\n".join(format_skip_warnings(info for info in infos if info.kind != "picture"))
    assert all(info.path.name in warnings for info in infos if info.kind != "picture")


@pytest.mark.parametrize(("second", "kind"), [("00", "other"), ("05", "picture")])
def test_heic_and_its_jpeg_copy_count_once(tmp_path, second, kind):
    for name, taken in (
        ("IMG_1.jpg", "00"),
        ("IMG_1.HEIC", second),
    ):  # tags are read by content, whatever the extension
        (tmp_path / name).write_bytes(make_jpeg(exif=make_exif({Tag.DateTimeOriginal: f"2026:06:28 10:00:{taken}"})))
    assert [info.kind for info in list_files([tmp_path])] == [kind, "picture"]


def test_renamed_overlays_are_skipped_unless_listed_explicitly(tmp_path):
    for suffix in (".jpg", ".png"):
        write_picture(tmp_path / f"a.overlay{suffix}", BGR)
        (tmp_path / f"a.overlay{suffix}").rename(tmp_path / f"renamed{suffix}")
    (tmp_path / "logged.jpg").write_bytes(encode_jpeg(BGR, derived=True))
    (tmp_path / "clean.jpg").write_bytes(encode_jpeg(BGR))
    assert find_pictures([tmp_path]) == [tmp_path / "clean.jpg"]
    assert [np.array_equal(read_picture(path), BGR) for path in find_pictures([tmp_path / "renamed.png"])] == [True]


@pytest.mark.parametrize(
    ("exif_time", "zone", "taken"),
    [
        ("2026:06:28 23:30:00", "+12:00", "2026-06-28T23:30:00+12:00"),
        ("2026:06:28 23:30:00", "   :  ", "2026-06-28T23:30:00-04:00"),
        ("2026-01-05 08:00:00\0", "", "2026-01-05T08:00:00-05:00"),
        ("0000:00:00 00:00:00", "", None),
        ("2000:01:01 00:03:12", "", None),
        ("2026:13:45 10:00:00", "", None),
    ],
)
@use_eastern_time_zone()
def test_exif_time_uses_offset_or_local_zone(tmp_path, exif_time, zone, taken):
    tags = make_exif({Tag.DateTimeOriginal: exif_time, Tag.OffsetTimeOriginal: zone}, DateTime="2026:12:24 10:00:00")
    (tmp_path / "a.jpg").write_bytes(make_jpeg(exif=tags))
    timestamp = read_tags(tmp_path / "a.jpg").taken
    assert (timestamp and timestamp.isoformat()) == taken


@pytest.mark.parametrize(
    ("gps", "position"),
    [
        ({1: "S", 2: (37.0, 48.0, 36.0), 3: "W", 4: (72.0, 30.0, 0.0)}, pytest.approx((-37.81, -72.5))),
        ({1: "N", 2: (0.0, 0.0, 0.0), 3: "E", 4: (0.0, 0.0, 0.0)}, None),
        ({1: "N", 2: (42.0, 0.0, 0.0), 3: "E", 4: (8.0, 0.0, 0.0), 9: "V"}, None),
        ({1: "N", 2: (42.0, 0.0, 0.0)}, None),
    ],
)
def test_read_tags_returns_gps_position(tmp_path, gps, position):
    (tmp_path / "a.jpg").write_bytes(make_jpeg(exif=make_exif(gps=gps)))
    assert read_tags(tmp_path / "a.jpg").position == position


@example(offset=26, noise=b"\x01")  # an IFD pointer with no value
@given(st.integers(0, 250), st.binary(min_size=1, max_size=4))
def test_corrupt_exif_does_not_prevent_decoding(tmp_path_factory, offset, noise):
    details = {Tag.DateTimeOriginal: "2026:06:28 10:00:00", Tag.ColorSpace: 0xFFFF}
    tags = bytearray(make_exif(details, {1: "N", 2: (42.0, 0.0, 0.0), 3: "E", 4: (8.0, 0.0, 0.0)}, Make="Apple"))
    tags[6 + offset : 6 + offset + len(noise)] = noise
    (path := tmp_path_factory.mktemp("tags") / "a.jpg").write_bytes(make_jpeg(exif=bytes(tags)))
    assert read_picture(path).size == BGR.size
    assert read_capture_info(path).time.tzinfo


@use_eastern_time_zone()
def test_capture_time_prefers_tags_then_fallback_then_mtime(tmp_path):
    write_picture(untagged := tmp_path / "a.png", BGR)
    os.utime(untagged, (0, datetime(2026, 7, 2, 9).timestamp()))
    captures = read_capture_info(HEIC / "tiled.heic", date(2026, 7, 1)), read_capture_info(untagged, date(2026, 7, 1))
    assert [
        (capture.time.date().isoformat(), capture.source) for capture in (*captures, read_capture_info(untagged))
    ] == [
        ("2026-06-28", "tags"),
        ("2026-07-01", "given"),
        ("2026-07-02", "modified"),
    ]
    assert read_tags(HEIC / "tiled.heic").camera == "Apple iPhone 15"
