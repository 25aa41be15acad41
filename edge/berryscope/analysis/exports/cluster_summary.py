"""The files of `berryscope phenotype`: cluster and mean CSV files, JSON, and an HTML page with box plots."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader

from berryscope.analysis.trait_statistics import ClusterGroup, ClusterTable, TraitRow, get_trait_values
from berryscope.reasons import describe_reasons
from berryscope.storage.log.observation import CLUSTER_TRAITS
from berryscope.system.files import write_atomically
from berryscope.tables.names import format_truncated_list
from berryscope.tables.spreadsheets import format_csv

_SD_COLUMNS = tuple(f"{trait}_sd" for trait in CLUSTER_TRAITS)
_MEAN_COLUMNS = ("by", "name", "clusters", *CLUSTER_TRAITS, "date", *_SD_COLUMNS, "partial", "last_date")
_MAX_BOXES_PER_CHART = 20
"""Longer lists are split into several charts, so that each fits a printed page with its title and axis."""


class _TraitFormat(NamedTuple):
    title: str
    unit: str
    decimals: int
    definition: str
    scale: int = 1


_FORMATS = {
    "count": _TraitFormat("Visible berries", "per cluster", 1, "Berries seen in the cluster's fullest view."),
    "corrected_count": _TraitFormat(
        "Corrected count", "per cluster", 1, "Visible berries, with hidden ones estimated from hand counts."
    ),
    "maturity": _TraitFormat(
        "Maturity", "% ripe", 0, "Mature berries over all berries. Semi-mature berries are not mature.", scale=100
    ),
    "compactness": _TraitFormat(
        "Compactness",
        "0 to 1",
        2,
        "The berries' area over that of the smallest rectangle around them. Higher is tighter.",
    ),
    "diameter_mm": _TraitFormat(
        "Berry diameter", "mm", 1, "The mean of the berries' longer sides, by the calibrated scale."
    ),
}


def write_trait_csv(path: Path, columns: Sequence[str], rows: Sequence[TraitRow], constants: Mapping[str, Any]) -> None:
    """Write `columns` of `rows`, followed by `constants` as columns with the same value in every row."""
    cells = ([*map(row.get, columns), *constants.values()] for row in rows)
    write_atomically(path, format_csv([*columns, *constants], cells).encode("utf-8-sig", errors="replace"))


def write_summary(directory: Path, table: ClusterTable, provenance: Mapping[str, Any], errors: Sequence[str]) -> None:
    """Write means.csv, summary.json and summary.html. `errors` has one sentence per file that was not measured."""
    groups, exclusions = table.group_clusters(), [*_describe_exclusions(table), *errors]
    means = [group.compute_statistics() for group in groups]
    write_trait_csv(directory / "means.csv", _MEAN_COLUMNS, means, {})
    summary = {**provenance, "means": means, "clusters": table.rows, "left_out": exclusions}
    write_atomically(directory / "summary.json", json.dumps(summary, indent=2).encode())
    page = render_summary_page(groups, provenance["model"], exclusions)
    write_atomically(directory / "summary.html", page.encode(errors="replace"))


def _describe_exclusions(table: ClusterTable) -> Iterator[str]:
    if single_count := table.lone_berry_count + len(table.rows) - len(table.summarized_rows):
        yield f"Single berries, which are no clusters: {single_count}."
    if table.paths_without_clusters:
        yield f"Photos that show no cluster: {format_truncated_list(table.paths_without_clusters)}."
    if flagged := [row for row in table.summarized_rows if row["partial"]]:
        reasons = describe_reasons(dict.fromkeys(code for row in flagged for code in row["partial"].split()))
        yield f"Clusters in doubt ({reasons}): {len(flagged)}. They count only in a row that has no others."


def render_summary_page(groups: Sequence[ClusterGroup], model: str, exclusions: Sequence[str]) -> str:
    """Return the HTML. `exclusions` are sentences about the data that the statistics omit."""
    groupings = [by for by in ("cultivar", "plot") if any(group.by == by for group in groups)] or ["all"]
    groups = [group for group in groups if group.by in groupings]
    axes = {
        trait: _compute_ticks(np.concatenate([_get_scaled_values(group, trait) for group in groups]))
        for trait in _list_measured_traits(groups)
    }
    sections = [
        _build_section(list(members), axes) for _, members in groupby(groups, lambda item: (item.round_start, item.by))
    ]
    formats = [_FORMATS[trait] for trait in axes]
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    template = templates.get_template("cluster_summary.html")
    return template.render(sections=sections, traits=formats, model=model, exclusions=exclusions)


def compute_box_plot_stats(values: np.ndarray) -> tuple[float, ...]:
    """Return Tukey's lower whisker, lower quartile, median, upper quartile and upper whisker of `values` (N,)."""
    lower, median, upper = np.percentile(values, (25, 50, 75))
    inliers = values[(values >= lower - 1.5 * (upper - lower)) & (values <= upper + 1.5 * (upper - lower))]
    return min(inliers.min(), lower), lower, median, upper, max(inliers.max(), upper)


def _list_measured_traits(groups: Sequence[ClusterGroup]) -> list[str]:
    return [trait for trait in _FORMATS if any(get_trait_values(group.clusters, trait) for group in groups)]


def _build_section(groups: Sequence[ClusterGroup], axes: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the table and charts of one round. `axes` has each trait's ticks, which all sections share."""
    traits = _list_measured_traits(groups)
    rows = [
        {
            "name": row["name"],
            "clusters": row["clusters"],
            "dates": _format_dates([row["date"], row["last_date"]]),
            "reasons": row["partial"] and describe_reasons(row["partial"].split()),
            "cells": [[_format_value(row[key], _FORMATS[trait]) for key in (trait, f"{trait}_sd")] for trait in traits],
        }
        for row in (group.compute_statistics() for group in groups)
    ]
    dates = _format_dates([cluster["date"] for group in groups for cluster in group.clusters])
    charts = [_build_box_plot(groups, trait, axes[trait]) for trait in traits]
    return {"by": groups[0].by, "dates": dates, "rows": rows, "charts": charts}


def _format_dates(dates: Sequence[str | None]) -> str:
    known = sorted(set(filter(None, dates)))
    return " to ".join(known[:1] + known[1:][-1:])


def _get_scaled_values(group: ClusterGroup, trait: str) -> np.ndarray:
    return np.array(get_trait_values(group.clusters, trait)) * _FORMATS[trait].scale


def _format_value(value: float | None, trait_format: _TraitFormat) -> str:
    return "" if value is None else f"{value * trait_format.scale:.{trait_format.decimals}f}"


def _build_box_plot(groups: Sequence[ClusterGroup], trait: str, ticks: np.ndarray) -> dict[str, Any]:
    """Return the ticks and one box per group, with positions in percent of the axis."""

    def to_position(value: float) -> float:
        return round(100 * float((value - ticks[0]) / np.ptp(ticks)), 2)

    boxes = []
    for group in groups:
        if len(values := _get_scaled_values(group, trait)):
            stats = compute_box_plot_stats(values)
            outliers = np.unique(values[(values < stats[0]) | (values > stats[-1])])
            boxes.append((group.name, list(map(to_position, stats)), list(map(to_position, outliers))))
    part_size = math.ceil(len(boxes) / math.ceil(len(boxes) / _MAX_BOXES_PER_CHART))
    parts = [boxes[start : start + part_size] for start in range(0, len(boxes), part_size)]
    return {"trait": _FORMATS[trait], "ticks": [(to_position(tick), f"{tick:g}") for tick in ticks], "parts": parts}


def _compute_ticks(values: np.ndarray) -> np.ndarray:
    """Return at least two round numbers that span `values`."""
    span = np.ptp(values) or values[0] or 1
    steps = 10 ** np.floor(np.log10(span / 5)) * np.array([1, 2, 5, 10, 20])
    step = steps[np.argmax(steps * 5 >= span)]
    first = np.floor(values.min() / step)
    return np.arange(first, max(first + 1, np.ceil(values.max() / step)) + 1) * step
