import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope.bundles.manifest import NmsConfig
from berryscope.inference.decode.nested import resolve_nested_boxes
from berryscope.inference.decode.nms import apply_nms, apply_nms_with_voting
from berryscope.inference.decode.range_search import find_points_in_boxes

seeds = st.integers(0, 2**16)


def run_reference_nms(boxes, config):
    keep, alive = [], np.ones(len(boxes), bool)
    x0, y0, x1, y1 = boxes.astype(float).T
    w, h = x1 - x0, y1 - y0
    for i in range(len(boxes)):
        if alive[i]:
            keep.append(i)
            overlap_w, overlap_h = (
                np.minimum(x1, x1[i]) - np.maximum(x0, x0[i]),
                np.minimum(y1, y1[i]) - np.maximum(y0, y0[i]),
            )
            intersection = overlap_w.clip(0) * overlap_h.clip(0)
            hull_w, hull_h = (
                np.maximum(x1, x1[i]) - np.minimum(x0, x0[i]),
                np.maximum(y1, y1[i]) - np.minimum(y0, y0[i]),
            )
            distance = ((x0 + x1 - x0[i] - x1[i]) ** 2 + (y0 + y1 - y0[i] - y1[i]) ** 2) / 4
            penalty = distance / (hull_w**2 + hull_h**2) + ((w - w[i]) / hull_w) ** 2 + ((h - h[i]) / hull_h) ** 2
            alive &= intersection / (w * h + w[i] * h[i] - intersection) - penalty**config.alpha <= config.threshold
    return keep


def make_random_boxes(count, seed, extent=600):
    random = np.random.default_rng(seed)
    centers, sizes = random.uniform(0, extent, (count, 2)), np.exp(random.uniform(3, 5, (count, 1)))
    sizes = sizes * random.uniform(0.6, 1, (count, 2))
    return np.hstack([centers - sizes / 2, centers + sizes / 2]).astype(np.float32)


@given(seeds, st.integers(0, 600), st.floats(0.05, 1), st.floats(0.5, 4))
def test_nms_matches_reference(seed, count, threshold, alpha):
    boxes, config = make_random_boxes(count, seed), NmsConfig(alpha=alpha, threshold=threshold)
    assert apply_nms(boxes, config).tolist() == run_reference_nms(boxes, config)


def test_nms_matches_reference_with_7000_boxes():
    boxes = make_random_boxes(7000, seed=1, extent=900)
    assert apply_nms(boxes, NmsConfig()).tolist() == run_reference_nms(boxes, NmsConfig())


def test_suppressed_box_does_not_suppress_others():
    chain = np.array([[10 * step, 0, 10 * step + 40, 40] for step in range(400)], np.float32)
    assert apply_nms(chain, NmsConfig()).tolist() == list(range(0, 400, 2))


def test_eiou_penalty_keeps_box_that_iou_would_suppress():
    boxes = np.array([[0, 0, 100, 100], [0, 0, 100, 51]], np.float32)
    assert len(apply_nms(boxes, NmsConfig(alpha=3))) == 2
    assert len(apply_nms(boxes, NmsConfig(alpha=30))) == 1


@given(seeds, st.integers(0, 700), st.integers(0, 700))
def test_range_search_matches_brute_force(seed, box_count, count):
    boxes, points = make_random_boxes(box_count, seed).T, make_random_boxes(count, seed + 1).T[:2]
    inside = ((points[:, None] >= boxes[:2, :, None]) & (points[:, None] <= boxes[2:, :, None])).all(axis=0)
    pairs = np.column_stack(find_points_in_boxes(points, boxes[:2], boxes[2:]))
    assert sorted(pairs.tolist()) == np.argwhere(inside).tolist()


OUTER = [0, 0, 600, 600]
INSIDE, ALSO_INSIDE = [250, 250, 300, 300], [320, 250, 370, 300]


@pytest.mark.parametrize(
    ("scored_boxes", "keep"),
    [
        pytest.param([], [], id="nothing"),
        pytest.param([(OUTER, 0.8), (INSIDE, 0.4), (ALSO_INSIDE, 0.5)], [0], id="spots on a berry"),
        pytest.param([(INSIDE, 0.9), (OUTER, 0.7)], [1], id="calyx detected as berry"),
        pytest.param([(INSIDE, 0.9), (OUTER, 0.3)], [0], id="a leaf behind a berry"),
        pytest.param([(INSIDE, 0.9), (ALSO_INSIDE, 0.6), (OUTER, 0.95)], [0, 1], id="cluster detected as berry"),
        pytest.param([(OUTER, 0.9), ([300, 50, 800, 550], 0.5)], [0, 1], id="a half-hidden neighbor"),
        pytest.param([(OUTER, 0.9), ([10, 10, 60, 60], 0.5)], [0, 1], id="a far berry in the corner of the box"),
        pytest.param([([0, 0, 60, 60], 0.9), ([20, 20, 40, 40], 0.5)], [0, 1], id="two small berries"),
    ],
)
def test_resolve_nested_boxes(scored_boxes, keep):
    boxes = np.array([box for box, _ in scored_boxes], np.float32).reshape(-1, 4)
    assert resolve_nested_boxes(boxes, np.array([score for _, score in scored_boxes])).tolist() == keep


def test_box_voting_returns_score_weighted_mean():
    boxes = np.array([[10, 10, 50, 50], [100, 10, 140, 50], [14, 10, 54, 50]], np.float32)
    scores, config = np.array([0.6, 0.5, 0.2], np.float32), NmsConfig(vote=True)
    assert apply_nms_with_voting(boxes, scores, config)[1] == pytest.approx(
        np.array([[11, 10, 51, 50], [100, 10, 140, 50]])
    )
    assert apply_nms_with_voting(boxes[:0], scores[:0], config)[1].shape == (0, 4)
