import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope import Detections
from berryscope.inference.diameters import measure_diameters

TRAY, BERRY, LEAF = (230, 230, 230), (110, 70, 60), (40, 120, 50)


def render_berry(width, axis_ratio=1.0, angle=0, with_leaf=False):
    """Render at four times the size and downscale, for anti-aliased edges."""
    large = np.full((800, 800, 3), TRAY, np.uint8)
    cv2.ellipse(large, ((399.5, 399.5), (4 * width, 4 * width * axis_ratio), angle), BERRY, cv2.FILLED)
    if with_leaf:
        cv2.circle(large, (400 + 3 * width, 400 + width), 3 * width // 2, LEAF, cv2.FILLED)
    return cv2.resize(large, (200, 200), interpolation=cv2.INTER_AREA)


def measure_diameter(image, box_size, offset=0.0):
    box = 100 + offset + np.array([[-1, -1, 1, 1]], np.float32) * box_size / 2
    return measure_diameters(image, Detections(box, np.ones(1), np.zeros(1, int)))[0]


@given(st.integers(24, 120), st.floats(0.88, 1), st.integers(0, 180), st.floats(0.95, 1.2), st.floats(-0.04, 0.04))
def test_diameter_is_independent_of_box_margin(width, axis_ratio, angle, box_scale, offset):
    image = render_berry(width, axis_ratio, angle)
    assert measure_diameter(image, box_scale * width, offset * width) == pytest.approx(width, rel=0.03)


def test_diameter_is_robust_to_occluding_leaf():
    assert measure_diameter(render_berry(60, with_leaf=True), 64) == pytest.approx(60, rel=0.03)


def test_measure_handles_empty_and_multi_batch_input():
    image, box = render_berry(40), np.array([[78, 78, 122, 122]], np.float32)
    assert measure_diameters(image, Detections.empty()).shape == (0,)
    detections = Detections(box.repeat(2500, axis=0), np.ones(2500), np.zeros(2500, int))
    assert measure_diameters(image, detections) == pytest.approx(np.full(2500, 40), rel=0.03)


@pytest.mark.parametrize("angle", [0, 30, 90])
def test_radial_stretch_of_off_axis_sphere_is_removed(angle):
    rays = 0.6 * np.array([[np.cos(np.radians(angle))], [np.sin(np.radians(angle))]])
    detections = Detections(np.array([[67, 67, 133, 133]], np.float32), np.ones(1), np.zeros(1, int))
    image = render_berry(70, 1 / np.hypot(1, 0.6), angle)
    assert measure_diameters(image, detections, rays)[0] == pytest.approx(70 / np.hypot(1, 0.6), rel=0.04)
