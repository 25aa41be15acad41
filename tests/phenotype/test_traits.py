import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope.phenotype import Phenotype, combine_views, draw_phenotype
from berryscope.phenotype.compactness import compute_compactness
from berryscope.phenotype.grouping import group_berries
from berryscope.segment import Mask
from tests.support.discs import make_disc_segmentation

SQRT_3 = math.sqrt(3)
SHAPES = {
    "one disc": ([(0, 0)], math.pi / 4),
    "three in a row": ([(0, 0), (2, 0), (4, 0)], math.pi / 4),
    "four in a square": ([(0, 0), (2, 0), (0, 2), (2, 2)], math.pi / 4),
    "a triangle": ([(0, 0), (2, 0), (1, SQRT_3)], 3 * math.pi / (4 * (2 + SQRT_3))),
    "two apart": ([(0, 0), (4, 0)], math.pi / 6),
    "two overlapping": ([(0, 0), (1, 0)], (4 * math.pi / 3 + SQRT_3 / 2) / 6),
}


def make_rotated_cluster(centers, radius, degrees):
    rotation = np.exp(1j * math.radians(degrees))
    points = [complex(x, y) * radius * rotation + complex(1000.3, 1000.6) for x, y in centers]
    return Phenotype.from_segmentation(
        make_disc_segmentation([(point.real, point.imag, radius) for point in points]), True
    ).clusters[0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("radius", [12, 15, 20, 30, 150])
def test_compactness_matches_analytic_value_at_every_angle(shape, radius):
    centers, expected = SHAPES[shape]
    values = np.array([make_rotated_cluster(centers, radius, degrees).compactness for degrees in range(0, 180, 7)])
    assert values == pytest.approx(expected, rel=0.01)
    assert values.max() / values.min() < 1.01


def test_mask_overlap_is_counted_once():
    def measure_squares(*corners):
        return compute_compactness([Mask(x, y, np.ones((40, 40), bool)) for x, y in corners])[0]

    assert measure_squares((0, 0), (20, 0), (0, 20), (20, 20), (10, 10)) == pytest.approx(1, abs=0.002)
    assert measure_squares((0, 0), (10, 0), (60, 0)) == pytest.approx(0.9, abs=0.002)


def test_rectangular_mask_has_compactness_1():
    compactness, corners = compute_compactness([Mask(10, 20, np.ones((30, 50), bool))])
    assert compactness == pytest.approx(1, abs=0.002)
    assert (*corners.min(0), *corners.max(0)) == pytest.approx((10, 20, 60, 50), abs=0.05)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 1000))
def test_compactness_of_tiny_masks_is_in_range(height, width, seed):
    pixels = np.random.default_rng(seed).random((height, width)) < 0.7
    pixels[0, 0] = True
    assert 0 < compute_compactness([Mask.from_pixels(pixels)])[0] <= 1


def test_berries_are_grouped_by_proximity_and_size():
    tight = [(100, 100, 20), (138, 100, 20), (119, 133, 20), (157, 133, 20)]
    loose = [(500, 100, 20), (552, 100, 20), (604, 100, 20)]
    distant = [(100, 72, 5)]
    segmentation = make_disc_segmentation(tight + loose + distant, [2, 2, 1, 0, 2, 2, 2, 0])
    clusters = Phenotype.from_segmentation(segmentation).clusters
    assert [(cluster.count, cluster.maturity) for cluster in clusters] == [(4, 0.5), (3, 1)]
    assert Phenotype.from_segmentation(segmentation).to_json()["lone_berries"] == 1
    assert clusters[0].compactness > clusters[1].compactness
    assert [cluster.count for cluster in Phenotype.from_segmentation(segmentation, single_cluster=True).clusters] == [8]


@given(st.integers(0, 500), st.integers(0, 1000))
def test_grouping_is_order_independent_partition(berry_count, seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 2000, (berry_count, 2))
    boxes = np.hstack([corners, corners + rng.integers(10, 70, (berry_count, 1))])
    order = rng.permutation(berry_count)
    groups = group_berries(boxes)
    assert sorted(index for members in groups for index in members) == list(range(berry_count))
    assert {frozenset(order[members]) for members in group_berries(boxes[order])} == set(map(frozenset, groups))


@pytest.mark.parametrize("single_cluster", [False, True])
def test_empty_segmentation_has_no_clusters_or_maturity(single_cluster):
    phenotype = Phenotype.from_segmentation(make_disc_segmentation([]), single_cluster)
    record = json.loads(json.dumps(phenotype.to_json(), allow_nan=False))
    assert (record["clusters"], record["ripe_share"]) == ([], None)
    assert draw_phenotype(np.zeros((50, 60, 3), np.uint8), phenotype).shape == (50, 60, 3)


def test_calibrated_traits_are_omitted_without_calibration():
    discs = [(50, 50, 20), (90, 50, 20)]
    assert not {"diameter_mm", "corrected_count"} & set(
        Phenotype.from_segmentation(make_disc_segmentation(discs)).clusters[0].to_json()
    )
    segmentation = make_disc_segmentation(discs, diameters_mm=np.array([14.0, 16.0]))
    record = Phenotype.from_segmentation(segmentation, correct_count=lambda count: 1.5 * count).clusters[0].to_json()
    assert (record["count"], record["corrected_count"], record["diameter_mm"]) == (2, 3, 15)


def test_combine_views_takes_max_count_and_mean_of_other_traits():
    discs = [(50, 50, 20), (90, 50, 20), (130, 50, 20), (170, 50, 20)]
    views = [
        Phenotype.from_segmentation(segmentation, True, lambda count: count + 1).clusters[0]
        for segmentation in (make_disc_segmentation(discs[::2], [2, 2]), make_disc_segmentation(discs, [2, 0, 0, 1]))
    ]
    traits = combine_views(views)
    assert (traits.views, traits.count, traits.corrected_count, traits.maturity) == (2, 4, 5, 0.625)
    assert traits.compactness == pytest.approx((math.pi / 6 + math.pi / 4) / 2, rel=0.01)


def test_overlay_draws_masks_and_rectangle():
    image = np.zeros((800, 800, 3), np.uint8)
    phenotype = Phenotype.from_segmentation(make_disc_segmentation([(400, 400, 60), (500, 460, 60)]))
    overlay = draw_phenotype(image, phenotype, max_side=400)
    x, y = np.rint(min(phenotype.clusters[0].rectangle, key=lambda corner: corner[1]) / 2).astype(int)
    assert overlay[200, 200].any() and overlay[y, x].min() > 200
    assert not overlay[100, 350].any() and not image.any()
