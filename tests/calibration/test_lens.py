"""Lens distortion: its sources, and its effect on counts, row length and positions."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from berryscope import BerryscopeError, stream
from berryscope.camera.ros_messages import to_pending_shot
from berryscope.count import PassCounter
from berryscope.lens import Distortion
from berryscope.profile import Lens, Profile
from berryscope.simulator import Row, film
from berryscope_calibration.cli import app
from tests.support.cameras import write_video
from tests.support.fake_stream import GroundTruthDetector, make_video_camera
from tests.support.passes import select_berries

SIZE = (480, 270)
INTRINSICS = (300.0, 300.0, 240.0, 135.0)
MATRIX = np.array([[300.0, 0, 240], [0, 300, 135], [0, 0, 1]])
FISHEYE = Distortion((0.03, -0.01, 0, 0), fisheye=True)
PIXELS = np.mgrid[: SIZE[0], : SIZE[1]].T.reshape(1, -1, 2).astype(float)
RAYS = cv2.fisheye.undistortPoints(PIXELS, MATRIX, np.array(FISHEYE.coefficients)).reshape(*SIZE[::-1], 2)
ROS_YAML = """image_width: 960
image_height: 540
camera_name: narrow_stereo/left
camera_matrix:
  rows: 3
  cols: 3
  data: [600.,   0.  , 480.,
           0.  , 600., 270.,
           0.  ,   0.  ,   1.  ]
distortion_model: equidistant
distortion_coefficients:
  rows: 1
  cols: 4
  data: [0.03, -0.01, 0, 0]
"""


def run_calibrate_lens(*arguments):
    CliRunner().invoke(app, ["lens", *map(str, arguments), "--camera", "wide"], catch_exceptions=False)
    return Profile.load("wide")


def project_points(points, distortion, matrix=MATRIX):
    """Return the (N, 2) pixels of (N, 3) `points`, by OpenCV."""
    project = cv2.fisheye.projectPoints if distortion.fisheye else cv2.projectPoints
    arguments = np.zeros(3), np.zeros(3), matrix, np.array(distortion.coefficients, float)
    return project(points.reshape(1, -1, 3).astype(float), *arguments)[0].reshape(-1, 2)


def distort_scene(scene):
    """Return a pinhole `scene` as the fisheye lens shows it."""
    focal, _, cx, cy = scene.intrinsics
    image = cv2.remap(scene.picture, (RAYS * focal + (cx, cy)).astype(np.float32), None, cv2.INTER_LINEAR)
    centers, radii = np.hstack([scene.xyz_m[:, :2] / scene.xyz_m[:, 2:], np.ones((len(scene.ids), 1))]), []
    for axis in np.eye(3)[:2]:
        offsets = axis * scene.berries.box_sizes[:, None] / focal / 2
        radii.append(
            (project_points(centers + offsets, FISHEYE) - project_points(centers - offsets, FISHEYE)) @ axis[:2] / 2
        )
    pixels = project_points(centers, FISHEYE)
    boxes = np.hstack([pixels - np.transpose(radii), pixels + np.transpose(radii)]).astype(np.float32)
    is_visible = ((boxes[:, :2] > 0) & (boxes[:, 2:] < SIZE)).all(axis=1)
    return select_berries(replace(scene, picture=image, berries=replace(scene.berries, boxes=boxes)), is_visible)


@pytest.mark.parametrize(
    "distortion",
    [FISHEYE, Distortion((-0.3, 0.09, 0.004, -0.003, -0.01)), Distortion((0.5, 0.02, 0, 0, 0, 0.85, 0.1, 0.003))],
)
def test_undistortion_inverts_opencv_projection(distortion):
    rays = np.random.default_rng(0).uniform((-1.1, -0.6, 1), (1.1, 0.6, 1), (50, 3))
    points, _ = distortion.undistort_points(project_points(rays, distortion, np.eye(3)).T)
    assert np.abs(points.T - rays[:, :2]).max() < 0.003


def test_calibrated_wide_lens_yields_true_count_length_and_positions(tmp_path, monkeypatch):
    monkeypatch.setattr("berryscope.simulator.row._FOCAL_LENGTH", 0.375)
    row = Row(width=800, height=450, berry_pixels=30, sway=0)
    scenes = list(map(distort_scene, film(row, range(0, 1500, 75))))
    (path := tmp_path / "wide.yaml").write_text(ROS_YAML)
    detector = GroundTruthDetector(scenes)
    detector.profile = run_calibrate_lens(path)
    with stream(make_video_camera(scenes), detector=detector) as pipeline:
        *_, last, summary = pipeline

    view_m = np.ptp(RAYS[SIZE[1] // 2, :, 0]) * np.median(scenes[-1].xyz_m[:, 2])
    assert summary.partial == ()
    assert sum(summary.counts.values()) == pytest.approx(len({i for scene in scenes for i in scene.ids}), rel=0.1)
    assert summary.metres == pytest.approx(1425 * row.metres_per_pixel + view_m, rel=0.15)
    rays = scenes[-1].xyz_m / scenes[-1].xyz_m[:, 2:]
    assert last.xyz_m / last.xyz_m[:, 2:] == pytest.approx(rays, abs=0.01)


def test_chessboard_video_yields_lens(tmp_path):
    board = np.pad(np.kron(np.indices((7, 10)).sum(axis=0) % 2 * 200, np.ones((20, 20))), 20, constant_values=200)
    images, rays = [], np.dstack([RAYS, np.ones(SIZE[::-1])])
    for x, y in np.ndindex(4, 3):
        rotation = cv2.Rodrigues(np.array([0.3 - 0.3 * y, 0.35 * (x - 1.5), 0.1]))[0]
        center = np.array([(x - 1.5) * 100, (y - 1) * 42, 300])
        on_board = rays @ np.linalg.inv(np.c_[rotation[:, :2], center]).T
        coordinates = (on_board[..., :2] / on_board[..., 2:] + (120, 90)).astype(np.float32)
        gray = cv2.remap(board.astype(np.uint8), coordinates, None, cv2.INTER_LINEAR, borderValue=200)
        images.append(cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR))
    write_video(path := tmp_path / "board.mp4", images)

    lens = run_calibrate_lens(path).lens
    assert lens.intrinsics == pytest.approx(INTRINSICS, rel=0.03)
    points, _ = lens.distortion.undistort_points((np.array([[20.0], [135]]) - [[240], [135]]) / lens.intrinsics[0])
    assert points[0, 0] == pytest.approx(RAYS[135, 20, 0], rel=0.04)
    with pytest.raises(BerryscopeError, match="in 0 sampled frames"):
        run_calibrate_lens(path, "--corners", 12, 11)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_resaved_calibration_file_yields_same_lens(tmp_path, encoding):
    text = ROS_YAML.replace("[0.03, -0.01, 0, 0]", "\n  - 0.03\n  - -0.01\n  - 0\n  - 0")
    (path := tmp_path / "wide.yaml").write_text(text, encoding, newline="\r\n")
    assert run_calibrate_lens(path).lens.distortion == FISHEYE


@pytest.mark.parametrize("text", ["", "a: [", ROS_YAML.replace("image_width", "width"), ROS_YAML.replace("600.", "0.")])
def test_invalid_calibration_file_is_rejected(tmp_path, text):
    (path := tmp_path / "wide.yaml").write_text(text)
    with pytest.raises(BerryscopeError, match="is not a camera calibration"):
        run_calibrate_lens(path)


def test_lens_is_not_applied_at_another_aspect_ratio_or_without_intrinsics():
    assert Lens(intrinsics=INTRINSICS, image_size=SIZE, distortion=FISHEYE).scale_intrinsics(640, 480) is None
    scene = Row(width=SIZE[0], height=SIZE[1]).view(0)
    with pytest.raises(BerryscopeError, match="requires intrinsics"):
        PassCounter(0.25).update(scene.picture, scene.berries, distortion=FISHEYE)


@pytest.mark.parametrize(
    ("topic", "expected"), [("/direct/image_raw", (INTRINSICS, FISHEYE)), ("/image_rect_color", ((9, 9, 8, 7), None))]
)
def test_camera_info_distortion_applies_only_to_raw_topics(topic, expected):
    pytest.importorskip("rosbags")
    from tests.support.ros import make_camera_messages

    scene = replace(Row(width=SIZE[0], height=SIZE[1]).view(0, depth=True), intrinsics=INTRINSICS)
    messages = make_camera_messages(scene, 0, "camera")
    projection = np.array([9, 0, 8, 0, 0, 9, 7, 0, 0, 0, 1, 0])
    info = replace(messages["camera_info"], distortion_model="equidistant", d=FISHEYE.coefficients, p=projection)
    shot = to_pending_shot(messages["image"], info=info, topic=topic).convert()
    assert (shot.intrinsics, shot.distortion) == expected
