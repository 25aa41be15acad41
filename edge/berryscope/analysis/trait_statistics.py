"""Trait values and statistics of plots and clusters. The CSV files, summary, report and exports all use these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, NamedTuple

from berryscope.analysis.rounds import MAX_ROUND_DAYS
from berryscope.analysis.totals import PlotTotal
from berryscope.detections import MATURITIES
from berryscope.storage.log.observation import CLUSTER_TRAITS
from berryscope.tables.names import natural_sort_key

if TYPE_CHECKING:
    from berryscope.phenotype import Cluster, Phenotype

PLOT_TRAITS = (
    "ripe_share",
    *(f"{prefix}_{maturity}" for prefix in ("berries", "per_still") for maturity in ("visible", *MATURITIES)),
    *(f"cluster_{trait}" for trait in CLUSTER_TRAITS),
    "berries_per_metre",
)
CLUSTER_COLUMNS = ("cultivar", "plot", "cluster", "views", *CLUSTER_TRAITS, "photos", "date", "dated_by", "partial")

TraitRow = dict[str, Any]


def compute_mean_and_sd(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation, or None where `values` are too few."""
    return fmean(values) if values else None, float(stdev(values)) if len(values) > 1 else None


def get_trait_values(clusters: Iterable[Mapping[str, Any]], trait: str) -> list[float]:
    return [cluster[trait] for cluster in clusters if cluster.get(trait) is not None]


def compute_cluster_means(total: PlotTotal) -> dict[str, float]:
    """Return the mean of each measured cluster trait over the used stills of `total`."""
    clusters = [cluster for still in total.used_stills for cluster in still.clusters]
    return {trait: fmean(values) for trait in CLUSTER_TRAITS if (values := get_trait_values(clusters, trait))}


def compute_plot_traits(total: PlotTotal) -> dict[str, float]:
    """Return the `PLOT_TRAITS` that were measured, as integers or rounded to 4 decimals."""
    values = {"ripe_share": total.mature_fraction, "berries_per_metre": total.berries_per_meter}
    values |= {f"cluster_{trait}": mean for trait, mean in compute_cluster_means(total).items()}
    for prefix, counts in (("berries", total.counts), ("per_still", total.mean_still_counts)):
        if counts:
            values |= {f"{prefix}_{name}": count for name, count in {"visible": sum(counts.values()), **counts}.items()}
    measured = {trait: value for trait in PLOT_TRAITS if (value := values.get(trait)) is not None}
    return {trait: int(value) if value == int(value) else round(value, 4) for trait, value in measured.items()}


class PhenotypedImage(NamedTuple):
    path: Path
    phenotype: Phenotype
    incomplete_reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class ClusterGroup:
    """The clusters of one survey round and one cultivar or plot. `by` is `cultivar`, `plot` or `all`."""

    by: str
    name: str
    round_start: str | None
    members: list[TraitRow]

    @property
    def clusters(self) -> list[TraitRow]:
        """The members that enter the statistics. Flagged ones do so only if there are no others."""
        return [cluster for cluster in self.members if not cluster["partial"]] or self.members

    def compute_statistics(self) -> TraitRow:
        """Return a row of `means.csv`, with each trait's mean and standard deviation."""
        clusters = self.clusters
        dates = sorted(cluster["date"] for cluster in clusters if cluster["date"]) or [None]
        row: TraitRow = {"by": self.by, "name": self.name, "clusters": len(clusters)}
        row |= {"date": dates[0], "last_date": dates[-1]}
        for trait in CLUSTER_TRAITS:
            row[trait], row[f"{trait}_sd"] = compute_mean_and_sd(get_trait_values(clusters, trait))
        codes = (code for cluster in clusters for code in (cluster["partial"] or "").split())
        return _round_floats(row | {"partial": _join_codes(codes)})


class ClusterTable:
    """Accumulates one row per cluster, with `CLUSTER_COLUMNS` and any extra metadata."""

    def __init__(self, single_cluster: bool) -> None:
        self._single_cluster = single_cluster
        self.columns = dict.fromkeys(CLUSTER_COLUMNS)
        self.rows: list[TraitRow] = []
        self.summarized_rows: list[TraitRow] = []
        """`rows` without the unnamed clusters of one berry that `single_cluster` produces."""
        self.lone_berry_count = 0
        self.paths_without_clusters: list[Path] = []

    def add_images(self, metadata: Mapping[str, Any], images: Sequence[PhenotypedImage]) -> list[TraitRow]:
        """Add one image, or all views of the cluster named by `metadata["cluster"]`. Return the new rows."""
        self.columns |= dict.fromkeys(metadata)
        self.lone_berry_count += sum(image.phenotype.lone_berries for image in images)
        self.paths_without_clusters += [image.path for image in images if not image.phenotype.clusters]
        if metadata.get("cluster"):
            largest = [(image, image.phenotype.clusters[0]) for image in images if image.phenotype.clusters]
            views = [(image, cluster) for image, cluster in largest if not image.incomplete_reasons] or largest
            rows = [_build_cluster_row(metadata, views)] if views else []
        else:
            (image,), rows = images, []
            for number, cluster in enumerate(image.phenotype.clusters, 1):
                name = image.path.stem + ("" if self._single_cluster else f"#{number}")
                rows.append(_build_cluster_row({**metadata, "cluster": name}, [(image, cluster)]))
        self.rows += rows
        self.summarized_rows += [row for row in rows if row["count"] > 1 or metadata.get("cluster")]
        return rows

    def group_clusters(self) -> list[ClusterGroup]:
        """Return, for each survey round, a group per cultivar, a group per plot, and one of all clusters."""
        members: dict[tuple[str | None, str, str], list[TraitRow]] = defaultdict(list)
        round_starts = _find_round_starts(self.summarized_rows)
        for row in self.summarized_rows:
            for by, name in (("cultivar", row["cultivar"]), ("plot", row["plot"]), ("all", "all")):
                if name:
                    members[round_starts.get(row["date"]), by, name].append(row)
        keys = sorted(members, key=lambda key: (key[0] or "", key[1] == "all", key[1], natural_sort_key(key[2])))
        return [ClusterGroup(by, name, start, members[start, by, name]) for start, by, name in keys]


def _find_round_starts(rows: Iterable[TraitRow]) -> dict[str, str]:
    """Map each ISO date to its round's first. A round ends at a long break, or when its subjects are surveyed again."""
    subjects_by_date = defaultdict(set)
    for row in rows:
        if row["date"]:
            subjects_by_date[row["date"]].add((row["cultivar"], row["plot"]))
    starts, surveyed, previous_day, start = {}, set[object](), date.min, ""
    for text, subjects in sorted(subjects_by_date.items()):
        day = date.fromisoformat(text)
        if (day - previous_day).days > MAX_ROUND_DAYS or len(subjects & surveyed) > len(subjects) / 2:
            start, surveyed = text, set()
        starts[text], surveyed, previous_day = start, surveyed | subjects, day
    return starts


def _build_cluster_row(metadata: Mapping[str, Any], views: Sequence[tuple[PhenotypedImage, Cluster]]) -> TraitRow:
    from berryscope.phenotype import combine_views  # imports the inference code, which reports and exports don't need

    traits = asdict(combine_views([cluster for _, cluster in views]))
    paths = "; ".join(str(image.path) for image, _ in views)
    codes = _join_codes(code for image, _ in views for code in image.incomplete_reasons)
    return _round_floats({**dict.fromkeys(CLUSTER_COLUMNS), **metadata, **traits, "photos": paths, "partial": codes})


def _join_codes(codes: Iterable[str]) -> str | None:
    return " ".join(dict.fromkeys(codes)) or None


def _round_floats(row: TraitRow) -> TraitRow:
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in row.items()}
