import cv2
import numpy as np
import pytest

from berryscope.simulator import Row, backdrop, film, generate_positions, hesitate, still, true_counts


def make_small_row(**options):
    return Row(width=480, height=270, berry_pixels=20, **options)


def get_centers_by_id(scene):
    boxes = scene.berries.boxes
    return dict(zip(scene.ids.tolist(), (boxes[:, :2] + boxes[:, 2:]) / 2, strict=True))


@pytest.mark.parametrize(
    ("width", "height", "berries", "berry_pixels"),
    [(640, 640, 30, 44), (333, 217, 0, 30), (1200, 900, 2000, 10), (1800, 1800, 1, 1500)],
)
def test_still_has_requested_berry_count_and_size(width, height, berries, berry_pixels):
    scene = still(width, height, berries, berry_pixels, outlines=True)
    assert (scene.picture.shape, scene.picture.dtype) == ((height, width, 3), np.uint8)
    assert len(scene.berries) == len(scene.outlines) == berries
    box_sizes = (scene.berries.boxes[:, 2:] - scene.berries.boxes[:, :2]).max(axis=1)
    assert ((box_sizes > 0.4 * berry_pixels) & (box_sizes < 1.4 * berry_pixels)).all()
    for box, outline in zip(scene.berries.boxes, scene.outlines, strict=True):
        assert ((outline >= box[:2]) & (outline <= box[2:])).all()


def test_still_berry_count_is_limited_by_area():
    assert 4 <= len(still(200, 200, berries=500, berry_pixels=50).berries) <= 30


@pytest.mark.parametrize("render", [lambda: still(berries=40), lambda: Row().view(5000, 3)])
def test_ground_truth_class_matches_box_color(render):
    scene = render()
    is_blue = []
    for x0, y0, x1, y1 in scene.berries.boxes.astype(int):
        blue, green, red = np.median(scene.picture[y0:y1, x0:x1], axis=(0, 1))
        is_blue.append(blue > max(green, red))
    mature = scene.berries.classes == 2
    assert np.mean(np.array(is_blue)[mature]) > 0.85
    assert np.mean(np.array(is_blue)[scene.berries.classes == 0]) < 0.15


def test_seed_determines_image():
    for render in (lambda seed: still(200, 200, 5, 30, seed).picture, lambda seed: backdrop(200, 120, seed)):
        assert np.array_equal(render(1), render(1))
        assert not np.array_equal(render(1), render(2))


def test_view_is_identical_after_cache_eviction():
    row = make_small_row()
    before = row.view(-100, 1)
    row.view(1e7)
    after = row.view(-100, 1)
    assert np.array_equal(before.picture, after.picture)
    assert np.array_equal(before.ids, after.ids)


def test_zero_density_row_has_no_berries():
    assert len(make_small_row(density=0).view(0).berries) == 0


def get_positions_by_id(scene):
    return dict(zip(scene.ids.tolist(), scene.xyz_m, strict=True))


def test_berries_are_static_in_3d_at_varied_depths():
    row = make_small_row(parallax=0.6, sway=0)
    before, after = get_positions_by_id(row.view(0)), get_positions_by_id(row.view(50, closer_m=0.05))
    displacements = np.array([before[berry_id] - after[berry_id] for berry_id in before.keys() & after.keys()])
    assert len(displacements) > 20
    assert np.allclose(displacements, [50 * row.metres_per_pixel, 0, 0.05])
    depths = np.array(list(before.values()))[:, 2]
    assert depths.max() > 1.7 * depths.min()


def test_boxes_and_depth_agree_with_true_positions():
    scene = make_small_row(parallax=0.6, turn=30, shake=2).view(0, 1, depth=True)
    fx, _, cx, cy = scene.intrinsics
    centers = np.array(list(get_centers_by_id(scene).values()))
    assert np.median(np.abs(scene.xyz_m[:, :2] / scene.xyz_m[:, 2:] * fx + (cx, cy) - centers)) < 1
    measured_m = scene.depth[centers[:, 1].astype(int), centers[:, 0].astype(int)]
    assert np.median((scene.xyz_m[:, 2] - measured_m)[measured_m > 0]) == pytest.approx(
        0.007, abs=0.002
    )  # a berry's radius
    assert 0.05 < np.mean(scene.depth == 0) < 0.3


def test_true_counts_exclude_background_row():
    scene = make_small_row(next_row_m=1).view(0)
    assert scene.behind.any()
    assert scene.xyz_m[scene.behind, 2].min() > scene.xyz_m[~scene.behind, 2].max() + 0.5
    assert sum(true_counts([scene]).values()) == np.count_nonzero(~scene.behind)


def test_sway_moves_berries_with_stationary_camera():
    calm, windy = make_small_row(sway=0), make_small_row(sway=8)
    assert cv2.norm(calm.view(0, 0).picture, calm.view(0, 0.5).picture) == 0
    before, after = get_centers_by_id(windy.view(0, 0)), get_centers_by_id(windy.view(0, 0.5))
    assert np.ptp([before[berry_id][0] - after[berry_id][0] for berry_id in before.keys() & after.keys()]) > 3


def test_true_count_is_independent_of_trajectory():
    row = make_small_row()
    steady_count = sum(true_counts(film(row, generate_positions(50, speed=20))).values())
    reversing_count = sum(true_counts(film(row, hesitate(1000, speed=20, back_up=300))).values())
    assert steady_count > 100
    assert reversing_count == pytest.approx(steady_count, rel=0.04)
