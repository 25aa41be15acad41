import shutil
from datetime import datetime
from pathlib import Path

import cv2
import numpy as np
import pytest

from berryscope.camera import CameraSettings, Frame, Gap, open_camera
from berryscope.camera.simulated import simulate_pass
from berryscope.errors import BerryscopeError
from berryscope.pictures import encode_jpeg, read_picture
from tests.support.cameras import is_blue, read_next

BLUE = np.full((120, 160, 3), (220, 60, 30), np.uint8)
FAST_SETTINGS = CameraSettings(width=320, height=180, timeout_s=0.5)


@pytest.mark.parametrize("name", ["IMG_0001.HEIC", "without an extension"])
def test_tiled_heic_opens_as_one_complete_still(tmp_path, name):
    shutil.copy(Path(__file__).parents[1] / "pictures/heic/tiled.heic", tmp_path / name)
    with open_camera(tmp_path / name) as camera:
        [frame] = camera
    assert camera.stills and frame.picture.shape == (128, 256, 3)
    assert frame.captured_at == datetime(2026, 6, 28, 10).timestamp()


def test_watcher_skips_overlays_and_warns_once_per_skipped_file(tmp_path, caplog):
    (tmp_path / "logged.jpg").write_bytes(encode_jpeg(BLUE, derived=True))
    (tmp_path / "thumbnails").mkdir()
    for name in ("thumbnails/a.jpg", "a.overlay.jpg", "a.jpg", "a.dng", "b.dng", "walk.mp4"):
        (tmp_path / name).write_bytes(encode_jpeg(BLUE))
    with open_camera(tmp_path, FAST_SETTINGS) as camera:
        items = [camera.read() for _ in range(3)]
        assert camera.read(timeout=0.5) is None
    assert [item.path.name for item in items if isinstance(item, Frame)] == ["a.jpg"]
    reasons = " ".join(item.reason for item in items if isinstance(item, Gap))
    assert "b.dng: is a raw file" in reasons and "walk.mp4: is a video" in reasons
    assert [caplog.text.count(name) for name in ("logged.jpg", "/thumbnails", "a.overlay.jpg", "a.dng")] == [1] * 4


def test_watcher_yields_each_image_once_after_it_is_complete(tmp_path):
    content = cv2.imencode(".png", BLUE)[1].tobytes()
    (tmp_path / "old.PNG").write_bytes(content)
    (tmp_path / "._old.png").write_bytes(b"resource fork")
    (tmp_path / "notes.txt").write_text("row 5")
    (tmp_path / "slow.png").write_bytes(content[:100])
    with open_camera(tmp_path, CameraSettings(timeout_s=600)) as camera:
        assert camera.stills
        first = camera.read()
        (tmp_path / "slow.png").write_bytes(content)
        second = camera.read()
    assert [first.path.name, second.path.name] == ["old.PNG", "slow.png"]
    assert is_blue(second.picture)

    (tmp_path / "today").mkdir()
    (tmp_path / "today" / "old.PNG").write_bytes(content)
    with open_camera(tmp_path, skip=[first.fingerprint, second.fingerprint]) as camera:
        assert camera.read().path == tmp_path / "today" / "old.PNG"
        assert camera.read(timeout=0.5) is None


def test_image_modified_between_scan_and_read_is_yielded_once(tmp_path, monkeypatch):
    content = cv2.imencode(".png", BLUE)[1].tobytes()
    (tmp_path / "a.png").write_bytes(content[:100])

    def finish_then_read(path):
        if path.stat().st_size < len(content):
            path.write_bytes(content)
        return read_picture(path)

    monkeypatch.setattr("berryscope.camera.directory.read_picture", finish_then_read)
    with open_camera(tmp_path) as camera:
        assert f":{len(content)}:" in camera.read().fingerprint
        assert camera.read(timeout=0.6) is None


def test_corrupt_images_and_missing_directory_yield_gaps(tmp_path):
    directory = tmp_path / "inbox"
    directory.mkdir()
    for name in ("a.jpg", "b.jpg"):
        (directory / name).write_bytes(b"not a picture")
    with open_camera(directory, FAST_SETTINGS) as camera:
        reasons = camera.read().reason + camera.read().reason
        assert "a.jpg" in reasons and "b.jpg" in reasons
        cv2.imwrite(str(directory / "c.png"), BLUE)
        read_next(Frame, camera)
        directory.rename(tmp_path / "elsewhere")
        assert "directory no longer exists" in read_next(Gap, camera).reason
        cv2.imwrite(str(tmp_path / "elsewhere" / "d.png"), BLUE)
        (tmp_path / "elsewhere").rename(directory)
        assert read_next(Frame, camera).path.name == "d.png"


def test_simulator_source_matches_ground_truth():
    with open_camera("simulator:4", FAST_SETTINGS) as camera:
        for frame, scene in zip(camera, simulate_pass(FAST_SETTINGS, 4), strict=True):
            assert np.array_equal(frame.picture, scene.picture)
    x, y = ((scene.berries.boxes[:, :2] + scene.berries.boxes[:, 2:]) / 2).astype(int).T
    assert np.abs(frame.depth[y, x] - scene.xyz_m[:, 2]).min() < 0.01 and frame.intrinsics == scene.intrinsics
    with open_camera("simulator:live", FAST_SETTINGS) as camera:
        assert camera.live and camera.read().number < camera.read().number


@pytest.mark.parametrize("source", ["", "missing.mp4", "simulator:0", "x" * 5000, "a\0b", "~nobody-here/a.mp4"])
def test_unknown_source_error_lists_source_types(source):
    with pytest.raises(BerryscopeError, match="no such file or camera; expected a video"):
        open_camera(source)
