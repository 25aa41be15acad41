"""Video files: corruption, color encodings, rotation, interlacing, tags and chapters."""

import os
import shutil
import struct
import subprocess
import tracemalloc
from datetime import datetime, timezone
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from berryscope.camera import DamagedFile, chapters_of, join_chapters, open_camera
from berryscope.errors import BerryscopeError
from berryscope.pictures import DERIVED_MARKER, list_files, read_picture, read_tags, write_picture
from berryscope.simulator import still
from tests.support.cameras import encode_video, is_blue, use_eastern_time_zone, write_video
from tests.support.colors import CHART, measure_chart_error

BLUE = np.full((120, 160, 3), (220, 60, 30), np.uint8)
H264 = ["-c:v", "libx264", "-preset", "ultrafast", "-crf", "10"]


@pytest.fixture(scope="module")
def images():
    scene = still(680, 180, berries=20).picture
    return [scene[:, left : left + 320].copy() for left in range(0, 360, 6)]


def run_ffmpeg(*arguments):
    if not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is not installed")
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True, stdin=subprocess.DEVNULL)


def test_video_yields_every_frame_in_bgr(tmp_path):
    video = write_video(tmp_path / "video.mp4", [BLUE] * 30).rename(tmp_path / "Reihe 5% ü@a:b.MP4")
    with open_camera(video) as camera:
        frames = list(camera)
        assert (camera.live, camera.frame_count, camera.ended) == (False, 30, True)
    assert [frame.number for frame in frames] == list(range(30))
    assert frames[15].seconds == pytest.approx(1)
    assert all(is_blue(frame.picture) for frame in frames)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "MJPG"), ("a.mkv", "mp4v")])
def test_truncated_video_raises_after_decodable_frames(tmp_path, images, name, codec):
    video = write_video(tmp_path / name, images, codec)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    frames = []
    with open_camera(video) as camera, pytest.raises(BerryscopeError, match=f"{name} is truncated.* of its 60 frames"):
        frames.extend(camera)
    assert 15 < len(frames) < 45


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_truncated_transport_stream_raises_without_stated_duration(tmp_path, images, name):
    run_ffmpeg("-i", write_video(tmp_path / "a.mp4", images), "-c:v", "libx264", video := tmp_path / name)
    with open_camera(video) as camera:
        assert len(list(camera)) == 60
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4 | 1])
    with open_camera(video) as camera, pytest.raises(BerryscopeError, match=f"{name} is truncated"):
        list(camera)


def test_decoding_continues_after_corrupt_region(tmp_path, images):
    video = write_video(tmp_path / "a.mp4", images)
    content = bytearray(video.read_bytes())
    start, length = len(content) // 3, len(content) // 8
    content[start : start + length] = bytes(length)
    video.write_bytes(content)
    frames = []
    with open_camera(video) as camera, pytest.raises(BerryscopeError, match="is corrupt"):
        frames.extend(camera)
    assert 40 < len(frames) < 60


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_unfinalized_mp4_is_rejected(tmp_path, images, kept_fraction):
    video = write_video(tmp_path / "a.mp4", images)
    video.write_bytes(video.read_bytes()[: int(video.stat().st_size * kept_fraction)])
    with pytest.raises(BerryscopeError, match=r"a\.mp4 is not a video, or its recording was cut off"):
        open_camera(video)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("trimmed.mp4", "-ss 0.7", "-c copy"),
        ("uneven.mkv", "", "-vf select=lt(n\\,9)+not(mod(n\\,4))+eq(n\\,59) -vsync vfr"),
        ("stream.ts", "", "-c:v libx264"),
        ("sound.mkv", "-f lavfi -i sine=duration=4.1", "-c:v copy -c:a mp2"),
    ],
)
def test_intact_video_with_inexact_duration_is_accepted(tmp_path, images, name, before, after):
    run_ffmpeg(*before.split(), "-i", write_video(tmp_path / "a.mp4", images), *after.split(), tmp_path / name)
    with open_camera(tmp_path / name) as camera:
        assert len(list(camera)) > 15


def test_text_file_is_rejected(tmp_path):
    (tmp_path / "plots.txt").write_text("row 5\n" * 500)
    with pytest.raises(BerryscopeError, match="not a video"):
        open_camera(tmp_path / "plots.txt")


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mov", "libx265"), ("a.ts", "libx265"), ("a.mkv", "libx264")]
)
def test_zeroed_sector_is_detected(tmp_path, images, name, codec):
    video = encode_video(tmp_path / name, images[::4], codec, options={"crf": "8"})
    assert len(read_all_frames(video)) == 15
    content = bytearray(video.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1024] = bytes(1024)
    video.write_bytes(content)
    with pytest.raises(DamagedFile, match=name):
        read_all_frames(video)


def test_truncated_faststart_mp4_raises(tmp_path, images):
    run_ffmpeg(
        "-i", encode_video(tmp_path / "a.mp4", images), "-c", "copy", "-movflags", "faststart", tmp_path / "b.mp4"
    )
    (tmp_path / "b.mp4").write_bytes((tmp_path / "b.mp4").read_bytes()[: (tmp_path / "b.mp4").stat().st_size * 3 // 4])
    with pytest.raises(DamagedFile, match="of its 60 frames"):
        read_all_frames(tmp_path / "b.mp4")


def read_all_frames(source):
    with open_camera(source) as camera:
        return list(camera)


def build_zscale_filter(target):
    return f"format=gbrp,setparams=color_primaries=bt709:color_trc=bt709:colorspace=gbr:range=pc,zscale={target}"


@pytest.mark.parametrize(
    ("conversion", "tags"),
    [
        ("format=yuv420p", ""),
        ("scale=out_color_matrix=bt709,format=yuv420p", "-colorspace bt709"),
        ("scale=out_color_matrix=bt709:out_range=pc,format=yuv420p", "-colorspace bt709 -color_range pc"),
        ("scale=out_color_matrix=bt709:out_range=pc,format=yuv422p10le", "-colorspace bt709 -color_range pc"),
        *(
            (
                build_zscale_filter(f"p={primaries}:t={transfer}:m={matrix}:r=tv:npl=203,format=yuv420p10le"),
                f"-color_primaries {primaries} -color_trc {transfer} -colorspace {matrix}",
            )
            for primaries, transfer, matrix in [
                ("bt2020", "arib-std-b67", "bt2020nc"),
                ("bt2020", "smpte2084", "bt2020nc"),
                ("bt2020", "bt709", "bt2020nc"),
                ("smpte432", "bt709", "bt709"),
            ]
        ),
    ],
    ids=["601", "709", "709 full", "10 bits full", "HLG", "PQ", "2020", "P3"],
)
def test_all_color_encodings_decode_to_same_srgb(tmp_path, conversion, tags):
    Image.fromarray(CHART).save(tmp_path / "chart.png")
    run_ffmpeg("-i", tmp_path / "chart.png", "-vf", conversion, *H264, *tags.split(), tmp_path / "a.mov")
    assert measure_chart_error(read_all_frames(tmp_path / "a.mov")[0].picture) <= 6


@pytest.mark.parametrize("matrix", ["bt470bg", "bt709"])
def test_yuv_round_trip_is_unbiased(tmp_path, images, matrix):
    write_picture(tmp_path / "a.png", images[0])
    exact = f"zscale=m={matrix}:r=tv,format=yuv420p"
    run_ffmpeg("-i", tmp_path / "a.png", "-vf", exact, *H264, "-colorspace", matrix, tmp_path / "a.mp4")
    assert (
        np.abs((read_all_frames(tmp_path / "a.mp4")[0].picture - images[0].astype(int)).mean(axis=(0, 1))).max() < 0.4
    )


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_display_matrix_rotation_matches_ffmpeg(tmp_path, images, degrees):
    original, rotated = encode_video(tmp_path / "a.mp4", images[:1]), tmp_path / "turned.mp4"
    with av.open(str(original)) as source, av.open(str(rotated), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packet = next(source.demux())
        packet.stream = stream
        target.mux(packet)
    cos, sin = (round(65536 * part(np.radians(degrees))) for part in (np.cos, np.sin))
    upright, matrix = (struct.pack(">5i", a, b, 0, -b, a) for a, b in [(65536, 0), (cos, sin)])
    before, _, after = rotated.read_bytes().rpartition(upright)  # the track's matrix follows the movie's
    rotated.write_bytes(before + matrix + after)
    run_ffmpeg("-i", rotated, tmp_path / "played.png")
    assert np.abs(read_all_frames(rotated)[0].picture - read_picture(tmp_path / "played.png").astype(int)).mean() < 3


def test_anamorphic_video_is_resized_to_square_pixels(tmp_path):
    Image.fromarray(CHART).save(tmp_path / "chart.png")
    run_ffmpeg(
        "-i", tmp_path / "chart.png", "-vf", "scale=192:128,setsar=4/3,format=yuv420p", *H264, tmp_path / "a.mts"
    )
    [frame] = read_all_frames(tmp_path / "a.mts")
    assert frame.picture.shape == CHART.shape and measure_chart_error(frame.picture) <= 6


@pytest.mark.parametrize(
    "coding",
    [
        "-vf tinterlace=interleave_top -flags +ilme+ildct",
        "-vf tinterlace=interleave_bottom -flags +ilme+ildct",
        "-vf tinterlace=interleave_top,setfield=prog",
    ],
    ids=["top first", "bottom first", "not flagged"],
)
def test_interlaced_frame_uses_one_field(tmp_path, images, coding):
    fields = images[0], images[2]
    run_ffmpeg(
        "-i",
        encode_video(tmp_path / "a.mp4", fields, options={"crf": "5"}),
        *coding.split(),
        *H264,
        tmp_path / "b.mp4",
    )
    [frame] = read_all_frames(tmp_path / "b.mp4")
    min_error, max_error = sorted(np.abs(frame.picture[..., 1] - field[..., 1].astype(int)).mean() for field in fields)
    assert min_error < max_error / 3


def test_gray_covered_and_frozen_frames_are_flagged(tmp_path, images):
    gray = [image[..., [1, 1, 1]] for image in images[:3]]
    covered = np.random.default_rng(0).normal(12, 4, (3, *images[0].shape)).clip(0).astype(np.uint8)
    sequence = [*gray, *covered, *images[:3], *[images[9]] * 50, *images[10:13]]
    flaws = [
        frame.flaws[:1] for frame in read_all_frames(encode_video(tmp_path / "a.mp4", sequence, options={"g": "12"}))
    ]
    assert flaws[:9] == [("grey",)] * 3 + [("covered",)] * 3 + [()] * 3
    assert flaws[9:30] == [()] * 21 and flaws[49:] == [("frozen",)] * 10 + [()] * 3


def test_skip_preserves_frame_numbers_and_last_frame(tmp_path, images):
    all_frames = read_all_frames(video := encode_video(tmp_path / "a.mp4", images[:20]))
    with open_camera(video) as camera:
        frames = [camera.read(skip=skip) for skip in (0, 2, 0, 12, 12)]
        assert camera.read(skip=3) is None
    assert [(frame.number, frame.skipped) for frame in frames] == [(0, 0), (3, 2), (4, 0), (17, 12), (19, 1)]
    assert all(np.array_equal(frame.picture, all_frames[frame.number].picture) for frame in frames)


@pytest.mark.parametrize(
    ("tags", "taken", "position"),
    [
        ({"creation_time": "2026-06-14T14:00:00Z", "location": "+42.4000-086.2000/"}, "14:00+00:00", (42.4, -86.2)),
        (
            {
                "creation_time": "2026-07-01T09:00:00Z",
                "com.apple.quicktime.creationdate": "2026-06-14T22:30:00-0400",
                "com.apple.quicktime.location.ISO6709": "-37.8100+175.2500+041.5/",
            },
            "22:30-04:00",
            (-37.81, 175.25),
        ),
        ({"creation_time": "1970-01-01T00:00:05Z", "location": "+00.0000+000.0000/"}, None, None),
    ],
)
def test_read_tags_returns_video_time_and_position(tmp_path, tags, taken, position):
    parsed = read_tags(encode_video(tmp_path / "a.mov", [BLUE], tags=tags))
    assert (parsed.taken, parsed.position) == (taken and datetime.fromisoformat(f"2026-06-14T{taken}"), position)


@use_eastern_time_zone()
@pytest.mark.parametrize(
    ("timecode", "taken"), [("02:10:04:11", "14T02:10"), ("22:10:04:11", "13T22:10"), ("", "13T22:10")]
)
def test_timecode_identifies_local_time_stored_as_utc(tmp_path, timecode, taken):
    tags = {"creation_time": "2026-06-14T02:10:00Z", **({"timecode": timecode} if timecode else {})}
    assert (
        read_tags(encode_video(tmp_path / "a.mp4", [BLUE], tags=tags)).taken.isoformat() == f"2026-06-{taken}:00-04:00"
    )


@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
def test_video_with_non_utf8_tags_opens_and_has_printable_camera_name(tmp_path, name):
    video = encode_video(tmp_path / name, [BLUE] * 3, tags={"com.android.model": "Cam?ra"})
    video.write_bytes(video.read_bytes().replace(b"Cam?ra", "Caméra".encode("latin-1")))
    assert read_tags(video).camera == "Cam\N{REPLACEMENT CHARACTER}ra"
    assert len(read_all_frames(video)) == 3


@pytest.mark.parametrize(("name", "codec"), [("a.h264", "libx264"), ("a.hevc", "libx265")])
def test_elementary_stream_without_timestamps_has_increasing_times(tmp_path, images, name, codec):
    times = [frame.seconds for frame in read_all_frames(encode_video(tmp_path / name, images[:5], codec))]
    assert len(times) == 5 and times[0] == 0 and all(np.diff(times) > 0)


def test_live_photo_videos_and_annotated_videos_are_skipped(tmp_path):
    encode_video(tmp_path / "IMG_1.MOV", [BLUE], tags={"com.apple.quicktime.content.identifier": "7A"})
    encode_video(tmp_path / "A1.mov", [BLUE])
    encode_video(tmp_path / "boxes.mp4", [BLUE], tags={"comment": DERIVED_MARKER})
    for name in ("IMG_1.HEIC", "A1.jpg"):
        (tmp_path / name).touch()
    assert [entry.path.name for entry in list_files([tmp_path]) if entry.kind == "video"] == ["A1.mov"]


def test_read_tags_does_not_load_video_into_memory(tmp_path):
    video = write_recording(tmp_path, "large.mp4", "14T12:00:00")
    os.truncate(video, 64 << 20)
    tracemalloc.start()
    taken, (_, peak) = read_tags(video).taken, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert taken.day == 14 and peak < 16 << 20


def write_recording(directory, name, time, images=(BLUE,) * 6):
    """Write a 2 fps video whose creation_time is day and time `time` of June 2026."""
    return encode_video(directory / name, images, fps=2, tags={"creation_time": f"2026-06-{time}Z"})


def test_chapters_are_grouped_by_gopro_name_or_contiguous_time(tmp_path):
    recordings = [
        {"DJI_0007.MP4": "14T10:00:00", "DJI_0008.MP4": "14T10:00:03"},
        {"DJI_0009.MP4": "14T10:00:09"},
        {"DJI_0010_001.MP4": "14T10:30:00", "DJI_0010_002.MP4": "14T10:30:03"},
        {"GOPR0003.MP4": "14T11:00:00", "GP010003.MP4": "14T11:00:00"},
        {"GX010001.MP4": "14T12:00:00", "GX020001.MP4": "14T12:00:03"},
        {"GX010002.MP4": "14T12:00:06"},
        {"GX020002.MP4": "21T12:00:00"},
        {"plot0001.mp4": "14T13:00:00"},
        {"plot0002.mp4": "14T13:00:03"},
    ]
    expected = [[write_recording(tmp_path, name, time) for name, time in chapters.items()] for chapters in recordings]
    assert join_chapters(sorted(tmp_path.iterdir())) == expected
    assert all(chapters_of(chapter) == chapters for chapters in expected for chapter in chapters)
    assert chapters_of(Path("GX010001.MP4")) == [Path("GX010001.MP4")]


def test_chapters_share_one_timeline_and_missing_chapter_raises(tmp_path):
    chapters = [write_recording(tmp_path, f"GH0{number}0001.MP4", "14T12:00:00") for number in (1, 2, 3)]
    frames, start = read_all_frames(chapters), datetime(2026, 6, 14, 12, tzinfo=timezone.utc).timestamp()
    assert [(frame.number, frame.seconds, frame.captured_at - start) for frame in frames] == [
        (number, number / 2, number / 2) for number in range(18)
    ]
    chapters[1].unlink()
    with pytest.raises(DamagedFile, match=r"GH030001\.MP4: the chapter before it is missing"):
        read_all_frames(chapters_of(chapters[0]))
    (tmp_path / "alone").mkdir()
    for name in ("GH030001.MP4", "GP010002.MP4"):
        with pytest.raises(DamagedFile, match="the chapter before it is missing"):
            read_all_frames(shutil.copy(chapters[2], tmp_path / "alone" / name))
    chapters[2].rename(chapters[1]).write_bytes(b"the battery ran out")
    frames = []
    with open_camera(chapters_of(chapters[0])) as camera, pytest.raises(DamagedFile, match="GH020001"):
        frames.extend(camera)
    assert len(frames) == 6
