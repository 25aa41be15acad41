"""Terminal output of `berryscope phenotype`."""

from collections.abc import Mapping, Sequence
from typing import Any

from berryscope.analysis.trait_statistics import ClusterTable, PhenotypedImage, TraitRow
from berryscope.apps.cli.console import print_json, print_note, print_table
from berryscope.importing.media import MediaItem
from berryscope.reasons import REASONS
from berryscope.storage.log.observation import CLUSTER_TRAITS


def print_image_result(
    item: MediaItem, image: PhenotypedImage, shape: Sequence[int], provenance: Mapping[str, Any], as_json: bool
) -> None:
    """Print the warnings about `image`, of `shape` (height, width, 3), and its JSON line if `as_json`."""
    if as_json:
        source = {"source": str(image.path), "width": shape[1], "height": shape[0]}
        metadata = {**item.metadata.names, "date": item.day.isoformat(), "dated_by": item.origin.dated_by}
        result = {**image.phenotype.to_json(), "partial": image.incomplete_reasons}
        print_json({**source, **metadata, **provenance, **result})
    elif not image.phenotype.clusters:
        print_note(f"{image.path}: {'only single' if len(image.phenotype.berries) else 'no'} berries, so no cluster")
    for code in image.incomplete_reasons:
        print_note(f"{image.path}: {REASONS[code].description}; {REASONS[code].remedy}")


def print_cluster_tables(table: ClusterTable) -> None:
    _print_rows(("date", "cultivar", "plot", "cluster", "views", *CLUSTER_TRAITS, "partial"), table.rows, "Clusters")
    means = [group.compute_statistics() for group in table.group_clusters()] if len(table.rows) > 1 else []
    _print_rows(("date", "last_date", "by", "name", "clusters", *CLUSTER_TRAITS, "partial"), means, "Means")
    if table.lone_berry_count:
        print(f"Single berries, which are in no cluster: {table.lone_berry_count}")


def _print_rows(columns: Sequence[str], rows: Sequence[TraitRow], title: str) -> None:
    if nonempty := [column for column in columns if any(row[column] is not None for row in rows)]:
        print_table(nonempty, ([row[column] for column in nonempty] for row in rows), title)
