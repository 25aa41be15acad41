import numpy as np
import pytest

from berryscope.count import PassCounter, locate_berries
from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.simulator import film, generate_positions
from tests.support.passes import BLACK_IMAGE, THRESHOLD, make_row

INTRINSICS = (500, 500, 50, 50)
BERRY = Detections(np.array([[40, 40, 60, 60]], np.float32), np.ones(1, np.float32), np.ones(1, np.intp))


def make_sphere_depth():
    """Return the depth image of a 16 mm sphere centered 0.4 m away, in front of a distant background."""
    y, x = np.mgrid[:100, :100] - 49.5
    squared_height = 100 - x**2 - y**2
    return np.where(squared_height > 0, 0.4 - 0.0008 * np.sqrt(squared_height.clip(0)), 0.7).astype(np.float32)


def measure_last_frame_errors(depth):
    counter = PassCounter(THRESHOLD)
    for scene in film(make_row(shake=1), generate_positions(14, speed=30), depth=depth):
        tracked = counter.update(scene.picture, scene.berries, intrinsics=scene.intrinsics, depth=scene.depth)
    return np.linalg.norm(tracked.xyz_m - scene.xyz_m, axis=1), np.linalg.norm(scene.xyz_m, axis=1), tracked


def test_position_error_with_noisy_depth_is_below_5_mm():
    errors, _, tracked = measure_last_frame_errors(depth=True)
    assert tracked.depth_measured.mean() > 0.85
    assert np.mean(errors[tracked.depth_measured] < 0.005) > 0.95


def test_position_error_without_depth_is_below_15_percent():
    errors, distances, tracked = measure_last_frame_errors(depth=False)
    assert not tracked.depth_measured.any()
    assert np.mean(errors / distances < 0.15) > 0.9


def test_positions_require_intrinsics():
    assert PassCounter(THRESHOLD).update(BLACK_IMAGE, BERRY).xyz_m is None


@pytest.mark.parametrize(
    "occluder_depth_m", [0, np.nan, np.inf, 0.37, 0.2], ids=["hole", "NaN", "infinite", "leaf", "near leaf"]
)
def test_depth_is_measured_for_half_occluded_berry(occluder_depth_m):
    depth = make_sphere_depth()
    depth[:, :51] = occluder_depth_m
    xyz_m, is_measured = locate_berries(BERRY, INTRINSICS, depth)
    assert is_measured.all()
    assert xyz_m[0] == pytest.approx([0, 0, 0.4], abs=0.001)


def test_low_resolution_uint16_depth_is_accepted():
    depth = (1000 * make_sphere_depth()[::2, ::2]).round().astype(np.uint16)
    assert locate_berries(BERRY, INTRINSICS, depth, size=(100, 100))[0][0] == pytest.approx([0, 0, 0.4], abs=0.002)


@pytest.mark.parametrize("depth", [None, np.zeros((100, 100)), np.full((100, 100), 3.0)], ids=["none", "holes", "sky"])
def test_invalid_depth_falls_back_to_size_estimate(depth):
    xyz_m, is_measured = locate_berries(BERRY, INTRINSICS, depth)
    assert not is_measured.any()
    assert xyz_m[0] == pytest.approx([0, 0, 0.35])


def test_empty_detections_return_no_positions():
    assert locate_berries(Detections.empty(), INTRINSICS, make_sphere_depth())[0].shape == (0, 3)


def test_invalid_depth_and_intrinsics_raise():
    with pytest.raises(BerryscopeError, match="H x W float metres"):
        locate_berries(BERRY, INTRINSICS, BLACK_IMAGE)
    with pytest.raises(BerryscopeError, match=r"invalid intrinsics.*got \(0\.0, 0\.0, 0\.0, 0\.0\)"):
        PassCounter(THRESHOLD).update(BLACK_IMAGE, BERRY, intrinsics=(0, 0, 0, 0))
