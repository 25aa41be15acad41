import pytest

from berryscope.storage.log import FieldLog
from berryscope.storage.log.current import read_records
from berryscope.storage.log.redaction import strip_directories

COUNTS = {"immature": 1, "semi_mature": 0, "mature": 0}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/Jo Smith/June 14, 2026/a 1.jpg", "a 1.jpg"),
        ("~/card/a.mp4", "a.mp4"),
        ("../../jo/a.bag#/left/image_raw", "a.bag#/left/image_raw"),
        ("/media/jo/1.jpg; /media/jo/2.jpg", "1.jpg; 2.jpg"),
        ("/home/jo/a.jpg: is corrupt; copy and/or retake it", "a.jpg: is corrupt; copy and/or retake it"),
        ("gst:filesrc location=/home/jo/a.mp4 ! video/x-raw", "gst:filesrc location=a.mp4 ! video/x-raw"),
        ("gst:uridecodebin uri=file:///home/jo/a.mp4", "gst:uridecodebin uri=file://a.mp4"),
        *((text, text) for text in ("A1/left/1.jpg", "/dev/v4l/by-id/usb-0", "rtsp://***@camera/main/1", "csi:1")),
    ],
)
def test_strip_directories(text, expected):
    assert strip_directories(text) == expected


@pytest.mark.parametrize("is_released_format", [False, True])
def test_records_and_exports_have_no_directories(tmp_path, monkeypatch, is_released_format):
    if is_released_format:
        monkeypatch.setattr("berryscope.storage.log.session.redact_paths", lambda record: record)
    with FieldLog(tmp_path) as log:
        log.start_pass("A1", source="/home/jo/row.mp4")
        log.append_berries(COUNTS)
        log.start_outage("/home/jo/b.jpg: is corrupt")
        log.end_pass()
        log.append_still({"counts": COUNTS, "clusters": [{"photos": "/home/jo/a.jpg"}]}, source="/home/jo/a.jpg")
        assert [observation.source for observation in log.reader.list_observations()] == ["row.mp4", "a.jpg"]
    assert "/home" not in str(list(read_records(tmp_path)))
    assert ("/home" in str(list(read_records(tmp_path, superseded=True)))) == is_released_format
