"""Live drivers in their own processes: real RTSP and GStreamer."""

import shutil
import sys

import numpy as np
import pytest

from berryscope.camera import CameraSettings, Frame, Gap, open_camera
from berryscope.errors import BerryscopeError
from tests.support.cameras import encode_video, is_blue, read_next
from tests.support.rtsp import RtspServer

BLUE = np.full((120, 80, 3), (220, 60, 30), np.uint8)
SETTINGS = CameraSettings(width=320, height=240, fps=15, timeout_s=1.5)
needs_gstreamer = pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="GStreamer is not installed")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="devices run Linux")


def read_gap_containing(text, camera):
    """Return the first gap whose reason contains `text`. Gaps from the server's startup may precede it."""
    for _ in range(5):
        if text in (gap := read_next(Gap, camera)).reason:
            return gap
    raise AssertionError(gap.reason)


def test_rtsp_reconnects_after_disconnect_and_hang_without_leaking_password(tmp_path, capfd):
    with RtspServer(tmp_path, password="s3cr3t@#Berry") as server, open_camera(server.url, SETTINGS) as camera:
        assert is_blue(read_next(Frame, camera).picture)
        server.stop()
        disconnect_gap = read_next(Gap, camera)
        server.start()
        assert read_next(Frame, camera).after_gap
        server.freeze()
        timeout_gap = read_gap_containing("no frame for 1.5 s", camera)
        server.stop()
        server.start()
        assert is_blue(read_next(Frame, camera).picture)
    assert "s3cr3t" not in "".join([camera.name, disconnect_gap.reason, timeout_gap.reason, *capfd.readouterr()])


def test_rtsp_distinguishes_auth_failure_from_connection_failure(tmp_path, capfd):
    with RtspServer(tmp_path) as server, open_camera(server.url.replace("s3cr3t", "wr0ng"), SETTINGS) as camera:
        auth_gap = camera.read()
    with open_camera(server.url, SETTINGS) as camera:
        connection_gap = camera.read()
    assert "401" in auth_gap.reason
    assert "Connection refused" in connection_gap.reason
    assert "Berry" not in "".join([auth_gap.reason, connection_gap.reason, *capfd.readouterr()])


@needs_gstreamer
@pytest.mark.parametrize("suffix", ["", " ! videoconvert ! video/x-raw, format=BGR ! appsink drop=true"])
def test_gstreamer_preserves_size_and_colors(suffix):
    with open_camera(
        f"gst:videotestsrc is-live=true pattern=blue ! video/x-raw,width=322,height=201{suffix}"
    ) as camera:
        first, second = camera.read(), camera.read()
    assert first.picture.shape == second.picture.shape == (201, 322, 3)
    assert is_blue(second.picture)


@needs_gstreamer
def test_gstreamer_end_of_stream_yields_gap_and_restarts():
    with open_camera("gst:videotestsrc num-buffers=2") as camera:
        assert "ended" in read_next(Gap, camera).reason
        assert read_next(Frame, camera).after_gap


@needs_gstreamer
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gst:nosuchsrc", 'no element "nosuchsrc"; check its spelling, and install'),
        ("gst:filesrc location=/none/a:hunter2@b ! jpegdec", "not found"),
    ],
)
def test_invalid_pipeline_reports_cause(source, cause, capfd):
    with open_camera(source) as camera:
        reason = camera.read().reason
    assert cause in reason
    assert "hunter2" not in reason + "".join(capfd.readouterr())


@needs_gstreamer
@pytest.mark.parametrize(
    "caps", ["I420,colorimetry=bt709", "NV12,colorimetry=bt601", "I420,colorimetry=1:4:0:0", "YUY2", "RGB"]
)
def test_gstreamer_color_matrix_and_range_are_applied(caps):
    source = "videotestsrc is-live=true pattern=solid-color foreground-color=0xffc03060 ! video/x-raw,format=RGB"
    with open_camera(f"gst:{source} ! videoconvert ! video/x-raw,width=320,height=240,format={caps}") as camera:
        assert camera.read().picture.mean(axis=(0, 1)) == pytest.approx((0x60, 0x30, 0xC0), abs=4)


def test_non_square_pixels_of_network_stream_are_corrected(tmp_path):
    video = encode_video(tmp_path / "a.ts", [BLUE] * 15, options={"x264-params": "sar=2/1", "g": "5"})
    with RtspServer(tmp_path, video, stream_copy=True) as server, open_camera(server.url) as camera:
        image = read_next(Frame, camera).picture
    assert image.shape == (120, 160, 3) and is_blue(image)


@needs_gstreamer
def test_non_square_pixels_of_gstreamer_are_corrected():
    with open_camera(
        "gst:videotestsrc is-live=true ! video/x-raw,width=80,height=120,pixel-aspect-ratio=2/1"
    ) as camera:
        assert read_next(Frame, camera).picture.shape == (120, 160, 3)


def test_missing_gstreamer_error_names_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BerryscopeError, match="apt install gstreamer"):
        open_camera("csi")
