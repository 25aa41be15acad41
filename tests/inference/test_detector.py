"""The shipped model on simulated images, through the Python API."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from berryscope import BerryscopeError, Detections, Detector
from berryscope.inference.backends import list_installed_backends
from berryscope.overlay import COLORS, draw_berries
from berryscope.profile import Profile, Scale
from berryscope.simulator import backdrop, still

CPU_BACKENDS = [backend for backend in list_installed_backends() if backend in ("openvino", "onnxruntime")]
SCENE = still(berries=25)


@pytest.fixture(scope="module")
def detector():
    with Detector(backend="onnxruntime", profile=None) as opened:
        yield opened


def assert_counts_close(detections, truth, tolerance=0.15):
    assert abs(len(detections) - len(truth)) <= max(1, tolerance * len(truth))
    assert abs(detections.counts["mature"] - truth.counts["mature"]) <= max(2, tolerance * len(truth))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_each_backend_counts_accurately(backend, precision):
    with Detector(backend=backend, precision=precision) as detector:
        detections = detector.detect(SCENE.picture)
        assert (detector.provenance["backend"], detector.provenance["precision"]) == (backend, precision)
    assert_counts_close(detections, SCENE.berries)
    assert (np.diff(detections.scores) <= 0).all() and detections.scores.min() >= detector.min_score - 1e-6


@pytest.mark.parametrize(
    ("width", "height", "count", "berry_pixels"),
    [(213, 161, 3, 40), (1280, 720, 60, 40), (1920, 1080, 20, 150), (3000, 2000, 400, 45)],
)
def test_counts_are_accurate_at_any_image_size(detector, width, height, count, berry_pixels):
    scene = still(width, height, count, berry_pixels)
    assert_counts_close(detector.detect(scene.picture), scene.berries)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_detect_all_matches_detect_with_reused_buffer(backend):
    images = [still(320, 256, berries=count, seed=count).picture for count in range(2, 9)]

    def iter_reused_buffer():
        buffer = np.empty_like(images[0])
        for image in images:
            buffer[:] = image
            yield buffer

    with Detector(backend=backend) as detector:
        for detections, image in zip(detector.detect_all(iter_reused_buffer()), images, strict=True):
            expected = detector.detect(image)
            assert detections.maturity == expected.maturity
            np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.5)


def test_counts_are_accurate_on_24_megapixel_close_up(detector):
    scene = still(750, 500, berries=12, berry_pixels=90)
    assert_counts_close(detector.detect(cv2.resize(scene.picture, (6000, 4000))), scene.berries)


def test_no_detections_in_foliage_or_blank_images(detector):
    assert sum(len(detector.detect(backdrop(640, 640, seed))) for seed in range(10)) <= 1
    for size, color in (((1, 1), 0), ((3, 2000), 255), ((700, 700), 114), ((720, 1280), (208, 128, 128))):
        detections = detector.detect(np.full((*size, 3), color, np.uint8))
        assert (len(detections), detections.ripe_share) == (0, None)


def test_detect_accepts_strided_and_read_only_arrays(detector):
    from_rgb = SCENE.picture[..., ::-1].copy()[..., ::-1]
    read_only = np.frombuffer(SCENE.picture.tobytes(), np.uint8).reshape(SCENE.picture.shape)
    for bgr in (from_rgb, read_only):
        assert detector.detect(bgr).to_json() == detector.detect(SCENE.picture).to_json()


@pytest.mark.parametrize(
    "bgr", [None, "a.jpg", SCENE.picture[..., 0], SCENE.picture / 255, SCENE.picture[:0], np.zeros((9, 9, 4), np.uint8)]
)
def test_detect_rejects_non_bgr_input(detector, bgr):
    with pytest.raises(BerryscopeError, match="the image is"):
        detector.detect(bgr)


def test_detector_is_thread_safe():
    images = [still(320, 320, berries=count, seed=count).picture for count in range(1, 7)] * 2
    with Detector() as detector, ThreadPoolExecutor(3) as pool:
        concurrent_counts = [detections.to_json()["counts"] for detections in pool.map(detector.detect, images)]
        assert concurrent_counts == [detector.detect(bgr).counts for bgr in images]
    with pytest.raises(BerryscopeError, match="closed"):
        detector.detect(images[0])


def test_saved_profile_is_applied_and_recorded_in_provenance(detector):
    profile = Profile(gains=(2.0, 1.0, 1.0), scale=Scale(mm_per_pixel=0.3, picture_size=(640, 640)))
    profile.save()
    tinted = SCENE.picture // np.array([2, 1, 1], np.uint8)
    with Detector(backend="onnxruntime") as calibrated:
        detections = calibrated.detect(tinted)
    assert calibrated.provenance["calibration"] == profile.id
    assert (detections.boxes == detector.detect(tinted * np.array([2, 1, 1], np.uint8)).boxes).all()
    assert np.median(detections.diameters_mm) == pytest.approx(0.3 * 44, rel=0.3)


def test_overlay_draws_maturity_colors_on_copy():
    bgr = np.zeros((400, 600, 3), np.uint8)
    detections = Detections(
        np.array([[200, 200, 300, 300], [400, 200, 500, 300]], np.float32), np.ones(2), np.array([0, 2])
    )
    overlay = draw_berries(bgr, detections, labels=[7, 8], max_side=300)
    assert overlay.shape == (200, 300, 3) and not bgr.any()
    assert (tuple(overlay[150, 125]), tuple(overlay[150, 225])) == (COLORS["immature"], COLORS["mature"])


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_detect_imports_no_torch_or_telemetry_and_writes_no_home_files(tmp_path, backend):
    script = f"""
import sys, numpy, berryscope
berryscope.Detector(backend={backend!r}).detect(numpy.zeros((64, 64, 3), "uint8"))
print([name for name in ("torch", "openvino_telemetry") if name in sys.modules])
"""
    environment = {name: os.environ[name] for name in ("PATH", "BERRYSCOPE_HOME")} | {"HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[]\n"
    assert list(tmp_path.iterdir()) == []


def test_shipped_teacher_opens_by_name():
    scene = still(320, 320, berries=8)
    with Detector("blbe-teacher") as teacher:
        assert_counts_close(teacher.detect(scene.picture), scene.berries)
