import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from berryscope.count.association import find_pairs_in_radius, match_greedy


@given(st.sampled_from([0, 1, 30, 1100]), st.integers(0, 40), st.floats(0.01, 2), st.integers(0, 99))
def test_find_pairs_in_radius_returns_each_pair_once(center_count, point_count, radius, seed):
    rng = np.random.default_rng(seed)
    centers, points = rng.uniform(-1, 1, (2, center_count)), rng.uniform(-1, 1, (2, point_count))
    pair_counts, distances = (
        np.zeros((center_count, point_count), int),
        np.hypot(*(centers[:, :, None] - points[:, None])),
    )
    np.add.at(pair_counts, find_pairs_in_radius(centers, points, np.full(center_count, radius)), 1)
    assert (pair_counts[distances < 0.99 * radius] == 1).all()
    assert not pair_counts[distances > 1.01 * radius].any()


def test_match_greedy_assigns_lowest_cost_first():
    rows, columns = np.array([0, 1, 1, 2]), np.array([0, 0, 1, 2])
    assert sorted(match_greedy(rows, columns, np.array([0.1, 0.2, 0.9, 1.0]), max_cost=1)) == [0, 2]
