"""Grouping of photos into the views of each cluster."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from berryscope.errors import BerryscopeError
from berryscope.importing.media.items import MediaItem, PlotMetadata
from berryscope.tables.names import natural_sort_key, normalize_name
from berryscope.tables.spreadsheets import DESIGN_HEADER_ALIASES, match_headers


def group_views(items: Sequence[MediaItem], view_count: int = 1) -> list[list[MediaItem]]:
    """Group photos of one day with the same cluster name, or runs of `view_count` photos. Others stay single."""
    if view_count > 1:
        return _group_consecutive(items, view_count)
    same_name = _group_by_key(items, lambda item: _get_unlabeled_key(item) if item.metadata.cluster else item)
    labeled = (item for group in same_name for item in _propagate_label(group))
    return _group_by_key(labeled, lambda item: _get_cluster_key(item) if item.metadata.cluster else item)


def _group_by_key(items: Iterable[MediaItem], key: Callable[[MediaItem], Hashable]) -> list[list[MediaItem]]:
    groups: dict[Hashable, list[MediaItem]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _collect_labels(views: Sequence[MediaItem]) -> dict[str | None, PlotMetadata]:
    return {item.metadata.plot: item.metadata for item in views if item.metadata_before_label}


def _propagate_label(views: list[MediaItem]) -> list[MediaItem]:
    """Apply a label to all `views`, because it is often visible in only one."""
    labels = list(_collect_labels(views).values())
    return [item.with_defaults(labels[0]) for item in views] if len(labels) == 1 else views


def _get_unlabeled_key(item: MediaItem) -> Hashable:
    return _get_cluster_key(replace(item, metadata=item.metadata_before_label or item.metadata))


def _get_cluster_key(item: MediaItem) -> Hashable:
    """Return a key that is equal for the views of one cluster. Each replicate or bush may have its own cluster 1."""
    columns = item.metadata.extra_columns
    design = [
        normalize_name(columns[header]) for header in match_headers(list(columns), DESIGN_HEADER_ALIASES).values()
    ]
    # The side is omitted: with a cluster name, it denotes the viewpoint.
    names = [normalize_name(item.metadata.names.get(name, "")) for name in ("cultivar", "plot", "cluster")]
    return item.day, *names, *design


def _group_consecutive(items: Sequence[MediaItem], view_count: int) -> list[list[MediaItem]]:
    """Within a directory, each run of `view_count` photos is one cluster, named after its first photo."""
    if any(item.metadata.cluster for item in items):
        raise BerryscopeError("the clusters are already named by the spreadsheet or the paths; omit --views")
    sorted_items = sorted(items, key=lambda item: natural_sort_key(str(item.path)))
    runs, used_names = [], set()
    for photos in _group_by_key(sorted_items, lambda item: (item.path.parent, _get_unlabeled_key(item))):
        if len(photos) % view_count:
            raise BerryscopeError(
                f"{photos[0].path.parent}: {len(photos)} photos of {photos[0].day} don't form sets of {view_count} "
                "views; remove the extra ones, or name each photo's cluster with --sheet"
            )
        for start in range(0, len(photos), view_count):
            run = _propagate_label(photos[start : start + view_count])
            first = run[0]
            if len(labels := _collect_labels(run)) > 1:
                raise BerryscopeError(
                    f"{first.path}: begins {view_count} views with the labels of {' and '.join(map(str, labels))}; "
                    "remove extra photos, or name each photo's cluster with --sheet"
                )
            name = (
                first.path.as_posix() if (_get_cluster_key(first), first.path.stem) in used_names else first.path.stem
            )
            used_names.add((_get_cluster_key(first), name))
            runs.append([item.with_defaults(PlotMetadata(cluster=name)) for item in run])
    return runs
