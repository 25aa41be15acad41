from pathlib import Path

import numpy as np
import pytest

from berryscope.analysis.exports.cluster_summary import compute_box_plot_stats, render_summary_page
from berryscope.analysis.trait_statistics import ClusterTable, PhenotypedImage
from berryscope.phenotype import Phenotype
from tests.support.discs import make_disc_segmentation


def make_image(name, *sizes, reasons=(), single_cluster=False):
    discs = [(50 + 40 * column, 50 + 200 * row, 20) for row, size in enumerate(sizes) for column in range(size)]
    return PhenotypedImage(
        Path(name), Phenotype.from_segmentation(make_disc_segmentation(discs), single_cluster), reasons
    )


def list_statistics(table, *keys):
    return [tuple(group.compute_statistics()[key] for key in keys) for group in table.group_clusters()]


def test_means_are_per_cluster_and_exclude_lone_berries():
    table = ClusterTable(single_cluster=False)
    table.add_images({"cultivar": "Duke", "plot": "P10"}, [make_image("a.jpg", 4, 2, 1)])
    table.add_images({"cultivar": "Duke", "plot": "P2"}, [make_image("b.jpg", 9)])
    table.add_images({"cultivar": "Duke", "plot": "P2"}, [make_image("empty.jpg")])
    assert [cluster["cluster"] for cluster in table.rows] == ["a#1", "a#2", "b#1"]
    assert (table.lone_berry_count, table.paths_without_clusters) == (1, [Path("empty.jpg")])
    assert list_statistics(table, "by", "name", "clusters", "count", "count_sd") == [
        ("cultivar", "Duke", 3, 5, pytest.approx(13**0.5, abs=1e-3)),
        ("plot", "P2", 1, 9, None),
        ("plot", "P10", 2, 3, pytest.approx(2**0.5, abs=1e-3)),
        ("all", "all", 3, 5, pytest.approx(13**0.5, abs=1e-3)),
    ]


def test_single_berry_image_has_row_but_no_mean():
    table = ClusterTable(single_cluster=True)
    for size in (1, 4):
        table.add_images({}, [make_image(f"{size}.jpg", size, single_cluster=True)])
    assert (len(table.rows), list_statistics(table, "clusters", "count")) == (2, [(1, 4)])


def test_means_are_per_date_with_flagged_images_as_fallback():
    table = ClusterTable(single_cluster=False)
    table.add_images({"date": "2026-06-21"}, [make_image("a.jpg", 2, reasons=("too_small",))])
    table.add_images({"date": "2026-06-14"}, [make_image("b.jpg", 3, reasons=("blurred",))])
    table.add_images({"date": "2026-06-14"}, [make_image("c.jpg", 8)])
    assert list_statistics(table, "date", "count", "partial") == [
        ("2026-06-14", 8, None),
        ("2026-06-21", 2, "too_small"),
    ]


def test_named_cluster_uses_largest_cluster_of_each_view():
    table = ClusterTable(single_cluster=False)
    (record,) = table.add_images(
        {"cluster": "c"}, [make_image("1.jpg", 2, 5), make_image("2.jpg"), make_image("3.jpg", 6)]
    )
    assert (record["views"], record["count"], record["photos"]) == (2, 6, "1.jpg; 3.jpg")


def test_box_plot_whiskers_exclude_outliers():
    assert compute_box_plot_stats(np.array([1, 2, 3, 4, 5, 6, 7, 8, 40])) == (1, 3, 5, 7, 8)


def test_summary_page_shows_units_statistics_escaped_names_and_exclusions():
    table, long_name = ClusterTable(single_cluster=False), "Selection ORUS 10-1 from the 2019 crosses"
    table.add_images({"cultivar": "<script>&"}, [make_image("a.jpg", 4, 2)])
    table.add_images({"cultivar": long_name}, [make_image("b.jpg", 3, reasons=("blurred",))])
    page = render_summary_page(table.group_clusters(), "model", ["Single berries: 3."])
    assert (page.count("<figure"), page.count("<rect"), page.count(long_name)) == (3, 6, 4)
    assert "<script>" not in page and "&lt;script&gt;&amp;" in page
    for expected in ("% ripe", "3.0 <small>± 1.4", "Higher is tighter", "Single berries: 3.", "were blurred</mark>"):
        assert expected in page
    assert "No clusters" in render_summary_page([], "model", [])
