import re

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from typer.testing import CliRunner

from berryscope import BerryscopeError, Detector
from berryscope.camera import CameraSettings, load_camera_profile
from berryscope.pictures import write_picture
from berryscope.profile import Profile, Scale, SensorMode, get_profile_path
from berryscope.simulator import backdrop
from berryscope.system.files import compute_sha256
from berryscope_calibration.cli import app
from berryscope_calibration.scale import MARKER_MM, measure_scale, render_marker_page
from berryscope_calibration.white_balance import measure_gains
from tests.support.cameras import write_video
from tests.support.command import parse_json_lines, run_berryscope
from tests.support.patches import VERSION_1_BUNDLE, make_patch_image

BACKGROUND = backdrop(640, 480, 0)
PAGE = np.array(render_marker_page().convert("RGB").reduce(4))  # 3 dots per millimetre
MARKER = PAGE[180:420, 195:435]


def run_calibrate(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def make_card_image(color, rows=slice(160, 320), columns=slice(220, 420)):
    image = BACKGROUND.copy()
    image[rows, columns] = np.random.default_rng(0).normal(color, 4, image[rows, columns].shape).clip(0, 255)
    return image


def make_marker_image(size, angle=0.0, aspect_ratio=1.0, zoom=1):
    """Return the printed page in front of a bush, with its black square `size` pixels wide."""
    image = cv2.resize(BACKGROUND, None, fx=zoom, fy=zoom)
    transform = cv2.getRotationMatrix2D((0, 0), angle, size / (3 * MARKER_MM))[:, :2] * [1, aspect_ratio]
    matrix = np.column_stack([transform, np.array([320, 240]) * zoom - transform @ [120, 120]])
    cv2.warpAffine(MARKER, matrix, image.shape[1::-1], image, borderMode=cv2.BORDER_TRANSPARENT)
    return cv2.GaussianBlur(image, (0, 0), zoom)


@given(st.floats(0.75, 1.3), st.floats(0.75, 1.3), st.integers(70, 170))
def test_gains_neutralize_tinted_card(blue, red, level):
    color = np.array([blue, 1, red]) * level
    if color[1] < 1.25 * color[::2].mean():
        np.testing.assert_allclose(color * measure_gains(make_card_image(color)), color.mean(), rtol=0.01)


def test_region_selects_off_center_card():
    image = make_card_image((100, 120, 140), slice(0, 50), slice(500, 640))
    np.testing.assert_allclose(measure_gains(image, (500, 0, 640, 50)), (1.2, 1, 0.857), atol=0.005)
    with pytest.raises(BerryscopeError, match="not within"):
        measure_gains(image, (500, 0, 700, 50))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (make_card_image((255, 255, 240)), "overexposed"),
        (make_card_image((10, 12, 14)), "underexposed"),
        (make_card_image((70, 130, 80)), "too saturated"),
        (make_card_image((150, 150, 150), columns=slice(0, 320)), "not uniform"),
        (BACKGROUND, "not uniform|saturated|underexposed"),
    ],
)
def test_unusable_gray_card_raises(image, cause):
    with pytest.raises(BerryscopeError, match=cause):
        measure_gains(image)


@given(st.floats(70, 250), st.floats(0, 360), st.floats(0.96, 1))
def test_scale_is_measured_at_any_marker_angle(size, angle, aspect_ratio):
    assert measure_scale(make_marker_image(size, angle, aspect_ratio)).mm_per_pixel == pytest.approx(
        MARKER_MM / size, rel=0.01
    )


def test_scale_uses_marker_mm_in_large_image():
    scale = measure_scale(make_marker_image(700, 20, zoom=6), marker_mm=56)
    assert (scale.mm_per_pixel, scale.picture_size) == (pytest.approx(0.08, rel=0.005), (3840, 2880))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (BACKGROUND, "no marker"),
        (make_marker_image(150, 30, aspect_ratio=0.8), "tilted"),
        (make_marker_image(44), "too few"),
        (np.hstack([make_marker_image(100)] * 2), "2 markers"),
    ],
)
def test_unusable_marker_raises(image, cause):
    with pytest.raises(BerryscopeError, match=cause):
        measure_scale(image)


def test_scale_adapts_to_resolution_but_not_aspect_ratio(caplog):
    profile = Profile(scale=Scale(mm_per_pixel=0.2, picture_size=(1920, 1080)))
    assert profile.get_mm_per_pixel(1280, 720) == profile.get_mm_per_pixel(720, 1280) == pytest.approx(0.3)
    assert profile.get_mm_per_pixel(1440, 1080) is None
    assert "another aspect ratio" in caplog.text


@pytest.mark.parametrize("text", ["{", '{"gains": [1, 1, 90]}', '{"format_version": 3}', '{"gain": [1, 1, 1]}'])
def test_corrupt_profile_error_names_file(text):
    get_profile_path(None).write_text(text)
    with pytest.raises(BerryscopeError, match=r"profile\.json.*calibrate again"):
        Profile.load()


def test_marker_pdf_has_true_size(tmp_path):
    run_calibrate("marker", tmp_path / "marker.pdf")
    points = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", (tmp_path / "marker.pdf").read_bytes())[1])
    mm_per_dot = points / 72 * 25.4 / PAGE.shape[1]
    assert measure_scale(PAGE).mm_per_pixel == pytest.approx(mm_per_dot, rel=0.002)


def test_calibration_applies_to_detect(tmp_path):
    write_picture(tmp_path / "card.png", make_card_image((150, 120, 90)))
    write_picture(tmp_path / "marker.png", make_marker_image(120)[:, 80:560])
    write_picture(tmp_path / "patches.png", make_patch_image(0)[0])
    with Detector(VERSION_1_BUNDLE) as detector:
        before = detector.detect(make_patch_image(0)[0])
    run_calibrate("colour", tmp_path / "card.png")
    run_calibrate("scale", tmp_path / "marker.png")
    with pytest.raises(BerryscopeError, match=r"card\.png: no marker"):
        run_calibrate("scale", tmp_path / "card.png")

    [after] = parse_json_lines(
        run_berryscope("detect", tmp_path / "patches.png", "--model", VERSION_1_BUNDLE, "--json").stdout
    )
    assert after["calibration"] == Profile.load().id
    assert after["berries"][0]["diameter_mm"] == pytest.approx(8 * 0.5 * 480 / 128, rel=0.1)
    assert after["counts"]["mature"] > before.counts["mature"]  # that model's mature berries are red
    run_calibrate("clear")
    assert Profile.load() == Profile()


def test_calibration_skips_warmup_frames(tmp_path):
    video = write_video(
        tmp_path / "card.avi", [make_card_image((20, 20, 20))] * 3 + [make_card_image((100, 120, 140))] * 15, "MJPG"
    )
    run_calibrate("colour", video)
    np.testing.assert_allclose(Profile.load().gains, (1.2, 1, 0.857), atol=0.03)


def write_tagged_photo(path, model, color=(150, 120, 90)):
    tags = Image.Exif()
    tags.update({ExifTags.Base.Make: "NIKON CORPORATION", ExifTags.Base.Model: model})
    Image.fromarray(make_card_image(color)[..., ::-1]).save(path, exif=tags)
    return path


def test_calibration_applies_only_to_its_camera(tmp_path, caplog):
    calibrated_photo, other_photo = (
        write_tagged_photo(tmp_path / "a.jpg", "NIKON Z 6"),
        write_tagged_photo(tmp_path / "b.jpg", "NIKON Z 7", (90, 120, 150)),
    )
    run_calibrate("colour", calibrated_photo)
    run_calibrate("colour", other_photo, "--camera", "Left Arm")
    run_calibrate("colour", other_photo, "--camera", "/dev/video2")
    (tmp_path / "corrupt.jpg").touch()
    assert Profile.for_files([calibrated_photo, tmp_path / "corrupt.jpg"]).gains[0] < 1
    assert load_camera_profile(calibrated_photo).camera == "NIKON Z 6"
    assert load_camera_profile("csi", CameraSettings(name="left  arm")).gains[0] > 1
    assert load_camera_profile(2).id == Profile.for_files([calibrated_photo], "LEFT ARM").id
    for uncalibrated in (
        Profile.load(),
        Profile.for_files([other_photo]),
        load_camera_profile("csi"),
        Profile.load("right arm"),
    ):
        assert uncalibrated.id is None
    assert "right arm is not calibrated" in caplog.text
    with pytest.raises(BerryscopeError, match=r"calibrated differently \(NIKON Z 6, NIKON Z 7\)"):
        Profile.for_files([calibrated_photo, other_photo])

    with pytest.raises(BerryscopeError, match=r"pass --camera .* or --all"):
        run_calibrate("clear")
    Profile(gains=(1.1, 1, 1)).save()
    run_calibrate("clear")
    assert Profile.load().id is None
    run_calibrate("clear", "--camera", "left arm")
    assert [line for line in run_calibrate("show").splitlines() if "Camera" in line] == [
        "Camera: /dev/video2",
        "Camera: NIKON Z 6",
    ]
    run_calibrate("clear", "--all")
    assert not Profile.list_saved()


@given(st.text(min_size=1, max_size=200))
def test_profile_path_stays_in_profile_directory(name):
    assert get_profile_path(name).parent == get_profile_path("left").parent and len(get_profile_path(name).name) < 60


VERSION_1_PROFILE = '{"format_version":1,"gains":[1.1,1.0,0.9],"scale":{"mm_per_pixel":0.3,"picture_size":[1280,720]}}'
WHOLE_SENSOR = SensorMode(size=(2304, 1296), area=(4608, 2592))


def test_version_1_profile_keeps_id_and_scope_until_renamed(tmp_path):
    get_profile_path(None).write_text(VERSION_1_PROFILE)
    old_id = compute_sha256(VERSION_1_PROFILE.encode())[:12]
    assert (
        load_camera_profile("csi").id == Profile.for_files([write_tagged_photo(tmp_path / "a.jpg", "Z 6")]).id == old_id
    )
    assert Profile.load("left arm").id is None
    run_calibrate("rename", "csi")
    assert (load_camera_profile("csi:0").id, load_camera_profile("csi:1").id, Profile.load().id) == (old_id, None, None)


def test_scale_is_valid_only_for_same_sensor_area():
    profile = Profile(scale=measure_scale(make_marker_image(120), sensor_mode=WHOLE_SENSOR))
    assert Profile.read(profile.save()).is_scale_valid(SensorMode(size=(4608, 2592), area=(4608, 2592)))
    assert not profile.is_scale_valid(SensorMode(size=(1536, 864), area=(3072, 1728)))
    version_1_profile = Profile.model_validate_json(VERSION_1_PROFILE)
    assert version_1_profile.is_scale_valid(None) and not version_1_profile.is_scale_valid(WHOLE_SENSOR)
