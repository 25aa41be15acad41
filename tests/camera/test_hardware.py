"""The drivers of attached cameras, in their own processes, with fake hardware."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from berryscope.camera import CameraSettings, Frame, Gap, open_camera
from berryscope.camera.drivers.modes import ReadoutMode, select_widest_mode
from berryscope.errors import BerryscopeError
from berryscope.pictures import read_picture, write_picture
from berryscope.simulator import still
from tests.support.cameras import is_blue, read_next, wait_until

FAKES = Path(__file__).parent / "fakes"
SETTINGS = CameraSettings(width=320, height=180, fps=15)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="devices run Linux")


def has_sensor_time(frame, min_age_s):
    """Return whether both timestamps of `frame` are consistent and more than `min_age_s` old."""
    ages = time.time() - frame.captured_at, time.monotonic() - frame.captured_monotonic
    return ages[0] > min_age_s and ages[0] == pytest.approx(ages[1], abs=0.5) and ages[1] > min_age_s


@pytest.fixture(scope="module")
def uvc(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    library = tmp_path_factory.mktemp("uvc") / "uvc.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, FAKES / "uvc.cpp"], check=True)
    return str(library)


def test_usb_camera_uses_mjpeg_and_drops_corrupt_frames(uvc, tmp_path, monkeypatch):
    write_picture(jpeg_path := tmp_path / "frame.jpg", still(320, 180, berries=5).picture)
    monkeypatch.setenv("LD_PRELOAD", uvc)
    monkeypatch.setenv("UVC_JPEG", str(jpeg_path))
    with open_camera("/dev/zero", SETTINGS) as camera:
        frames = [read_next(Frame, camera) for _ in range(10)]
    assert all(np.array_equal(frame.picture, read_picture(jpeg_path)) for frame in frames)
    assert frames[-1].number >= 13 and has_sensor_time(frames[-1], 0.05)


def test_usb_camera_without_mjpeg_uses_native_format(uvc, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", uvc)
    with open_camera("/dev/zero", SETTINGS) as camera:
        picture = camera.read().picture
    assert picture.shape == (180, 320, 3) and is_blue(picture)


def test_missing_usb_camera_yields_gap():
    with open_camera("/dev/v4l/by-id/unplugged") as camera:
        assert "no such device" in camera.read().reason


IMX219 = [
    ReadoutMode((640, 480), (1280, 960), 206),
    ReadoutMode((1640, 1232), (3280, 2464), 41),
    ReadoutMode((1920, 1080), (1920, 1080), 47),
    ReadoutMode((3280, 2464), (3280, 2464), 21),
]
IMX477 = [
    ReadoutMode((1332, 990), (2664, 1980), 120),
    ReadoutMode((2028, 1080), (4056, 2160), 50),
    ReadoutMode((2028, 1520), (4056, 3040), 40),
]


@pytest.mark.parametrize(
    ("modes", "width", "height", "fps", "size"),
    [
        (IMX219, 640, 480, 120, (1640, 1232)),
        (IMX219, 1280, 720, 30, (1640, 1232)),
        (IMX219, 1920, 1080, 30, (3280, 2464)),
        (IMX477, 1920, 1080, 50, (2028, 1520)),
    ],
)
def test_mode_selection_prefers_field_of_view_to_size_and_fps(modes, width, height, fps, size):
    assert modes[select_widest_mode(modes, CameraSettings(width=width, height=height, fps=fps))].size == size


@pytest.fixture
def pi_camera(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FAKES)
    monkeypatch.setenv("PYTHONPATH", str(FAKES), prepend=os.pathsep)
    monkeypatch.setenv("PI_CAMERA_STATE", str(tmp_path))
    return tmp_path


def test_pi_camera_yields_bgr_from_full_sensor_with_limited_exposure(pi_camera):
    def has_settings(**expected):
        settings = json.loads((pi_camera / "settings").read_text())
        return {name: settings[name] for name in expected} == pytest.approx(expected)

    with open_camera("picamera2", SETTINGS) as camera:
        frame = camera.read()
        assert has_sensor_time(frame, 0.06)
        (pi_camera / "light").write_text("20000")
        wait_until(lambda: has_settings(ExposureTime=4000, AnalogueGain=5 * 1.12))
        (pi_camera / "light").write_text("800")
        wait_until(lambda: has_settings(ExposureTime=800))
        assert camera.read().dropped  # their slots were freed, and the first frame's pixels were copied
    assert frame.picture.shape == (180, 320, 3) and is_blue(frame.picture)
    assert json.loads((pi_camera / "settings").read_text())["size"] == [2304, 1296]
    assert (frame.sensor_mode.size, frame.sensor_mode.area) == ((2304, 1296), (4608, 2592))
    with open_camera("picamera2:1", SETTINGS) as camera:
        assert "ribbon cable" in camera.read().reason


def test_hung_pi_camera_is_killed_and_reopened(pi_camera):
    with open_camera("picamera2", SETTINGS.model_copy(update={"timeout_s": 1.5})) as camera:
        read_next(Frame, camera)
        (pi_camera / "loose").touch()
        assert "no frame" in read_next(Gap, camera).reason
        (pi_camera / "loose").unlink()
        assert read_next(Frame, camera).after_gap
        (pi_camera / "loose").touch()
        driver = Path("/proc", (pi_camera / "owner").read_text())
    wait_until(lambda: not driver.exists())


@pytest.fixture
def jetson(monkeypatch, tmp_path):
    if not (launcher := shutil.which("gst-launch-1.0")):
        pytest.skip("GStreamer is not installed")
    (tmp_path / "gst-inspect-1.0").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", f"{FAKES}{os.pathsep}{tmp_path}", prepend=os.pathsep)
    monkeypatch.setenv("REAL_GST_LAUNCH", launcher)
    monkeypatch.setenv("ARGUS_STATE", str(tmp_path))
    monkeypatch.delenv("RUNTIME_DIRECTORY", raising=False)
    return tmp_path


def test_jetson_camera_keeps_field_of_view_and_aspect_and_closes_cleanly(jetson):
    with open_camera("csi:1", SETTINGS.model_copy(update={"fps": 60})) as camera:
        frame = camera.read()
    assert (jetson / "closed").exists()
    assert frame.picture.shape == (180, 320, 3) and is_blue(frame.picture)
    assert (frame.sensor_mode.size, frame.sensor_mode.area) == ((1640, 1232), (3280, 1845))
    arguments = (jetson / "arguments").read_text()
    assert "sensor-id=1 sensor-mode=3 exposuretimerange=13000 4000000" in arguments
    assert "width=320,height=240,framerate=30/1 ! nvvidconv left=0 right=320 top=30 bottom=210" in arguments


@pytest.mark.parametrize(
    ("error", "remedy"),
    [("No cameras available", "ribbon cable"), ("Failed to create CaptureSession", "systemctl restart nvargus-daemon")],
)
def test_argus_error_is_reported_with_remedy(jetson, error, remedy):
    (jetson / "error").write_text(error)
    with open_camera("csi") as camera:
        reason = camera.read().reason
    assert reason.startswith(f"csi: {error}; ") and remedy in reason


def test_service_requests_restart_of_hung_argus(jetson, monkeypatch):
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(jetson))
    (jetson / "error").write_text("Failed to create CaptureSession")
    with open_camera("csi", SETTINGS) as camera:
        wait_until((jetson / "restart-argus").exists)
        (jetson / "error").unlink()
        assert read_next(Frame, camera).after_gap


@pytest.mark.skipif(not shutil.which("gst-inspect-1.0") or Path("/etc/nv_tegra_release").exists(), reason="a Jetson")
def test_csi_raises_without_nvidia_plugin():
    with pytest.raises(BerryscopeError, match="plug-in nvarguscamerasrc is missing"):
        open_camera("csi")


@pytest.fixture
def realsense(monkeypatch):
    pytest.importorskip("pyrealsense2")
    monkeypatch.setenv("PYTHONPATH", str(FAKES / "realsense"), prepend=os.pathsep)
    monkeypatch.setenv("REALSENSE_SERIALS", "111 222")


def test_realsense_yields_aligned_depth_intrinsics_and_timestamp(realsense):
    with open_camera("realsense:222") as camera:
        frame = camera.read()
        assert isinstance(frame, Frame), frame
        assert has_sensor_time(frame, 0.04)
    assert is_blue(frame.picture) and frame.intrinsics == (300, 300, 160, 120)
    assert frame.depth[93:147, 193:247] == pytest.approx(0.4)
    assert frame.depth[120, [100, 185, 280]] == pytest.approx(0.8)


def test_multiple_realsenses_require_serial_number(realsense):
    with open_camera("realsense") as camera:
        assert "use one of realsense:111, realsense:222" in camera.read().reason
