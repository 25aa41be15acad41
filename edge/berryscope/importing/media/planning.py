"""Import planning: from input paths to media items with metadata, and a reason for every skipped file."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from berryscope.camera import chapters_of, join_chapters
from berryscope.errors import BerryscopeError
from berryscope.importing.media.barcode_labels import assign_plots_from_labels
from berryscope.importing.media.copies import merge_copies
from berryscope.importing.media.items import (
    NAME_FIELDS,
    ImportPlan,
    MediaItem,
    MetadataOptions,
    PlotMetadata,
    ProgressTracker,
    SkippedFile,
)
from berryscope.importing.media.path_metadata import DirectoryPattern, NamePattern, find_listed_plot
from berryscope.importing.media.spreadsheet_metadata import read_spreadsheet_metadata
from berryscope.importing.media.video_clocks import align_video_clocks
from berryscope.pictures import list_files
from berryscope.storage.log import Origin
from berryscope.storage.log.file_origins import read_origin
from berryscope.tables.names import NameCanonicalizer, normalize_name

_Files = tuple[Path, ...]


def plan_import(
    paths: Sequence[Path],
    options: MetadataOptions,
    with_videos: bool = True,
    digests_with_plot: Container[str] = (),
    track_progress: ProgressTracker = lambda items, _: items,
) -> ImportPlan:
    """List, date and deduplicate the files under `paths`. Those in `digests_with_plot` need no label search."""
    plan = ImportPlan()
    photos, videos = _list_media_files(paths, with_videos, plan.skipped)
    unread_items = list(_resolve_metadata([*photos, *videos], set(videos), options, plan.skipped))
    by_digests: dict[tuple[str, ...], MediaItem] = {}
    for item in track_progress(unread_items, "Reading tags"):
        try:
            item = _add_origin(item, options)
        except OSError as error:
            plan.skipped += SkippedFile.from_error(item.files, error)
            continue
        first = by_digests.setdefault(tuple(item.origin.digests), item)
        if first is not item:
            if item.metadata.plot and not first.metadata.plot:  # of two duplicates, keep the one with a plot
                first, item = item, first
                by_digests[tuple(item.origin.digests)] = first
            plan.skipped += _skip_duplicate(item, first)
    plan.items = align_video_clocks(merge_copies(list(by_digests.values()), plan.skipped))
    if options.label_mode != "off":
        assign_plots_from_labels(plan, options, digests_with_plot, track_progress)
    plan.items = list(_apply_plot_list(plan.items, options))
    return plan


def _list_media_files(
    paths: Sequence[Path], with_videos: bool, skipped: list[SkippedFile]
) -> tuple[list[_Files], list[_Files]]:
    """Return (photos, videos) as tuples of files: one per photo, and all chapters per video."""
    photos, videos, explicit = list[_Files](), dict[Path, None](), set(paths)
    for path, kind, reason in list_files(paths):
        if kind == "picture":
            photos.append((path,))
        elif kind == "video" and with_videos:
            videos |= dict.fromkeys(chapters_of(path) if path in explicit else [path])
        else:
            reason = "is a video, which `berryscope import` counts" if kind == "video" else reason or ""
            skipped.append(
                SkippedFile(path, reason, is_error=kind == "refused" or (kind == "video" and path in explicit))
            )
    return photos, [tuple(chapters) for chapters in join_chapters(list(videos))]


def _resolve_metadata(
    recordings: Sequence[_Files], videos: Container[_Files], options: MetadataOptions, skipped: list[SkippedFile]
) -> Iterator[MediaItem]:
    """Yield an item for each of `recordings`, with an empty origin."""
    name_pattern = NamePattern(options.name_pattern) if options.name_pattern else None
    directory_pattern = DirectoryPattern(options.directory_pattern) if options.directory_pattern else None
    from_spreadsheet = {}
    if options.spreadsheet and recordings:
        from_spreadsheet = read_spreadsheet_metadata(options.spreadsheet, recordings, options.defaults)
    for files in recordings:
        path = files[0]
        try:
            if options.spreadsheet and path not in from_spreadsheet:
                raise BerryscopeError(f"has no row in {options.spreadsheet}; add one")
            explicit = from_spreadsheet.get(path, PlotMetadata())
            explicit = explicit.with_defaults(name_pattern.parse_path(path)) if name_pattern else explicit
            metadata = explicit.with_defaults(directory_pattern.parse_path(path)) if directory_pattern else explicit
        except BerryscopeError as error:
            skipped += SkippedFile.from_error(files, error)
            continue
        default_fields, metadata = options.defaults.fields - metadata.fields, metadata.with_defaults(options.defaults)
        if options.plot_list and not metadata.plot:
            metadata = metadata.with_defaults(find_listed_plot(path, options.plot_list))
        yield MediaItem(
            files, files in videos, metadata, Origin(), explicit_fields=explicit.fields, default_fields=default_fields
        )


def _add_origin(item: MediaItem, options: MetadataOptions) -> MediaItem:
    origin = read_origin(item.files, options.default_day)
    tagged_time = origin.captured if origin.dated_by == "tags" and isinstance(origin.captured, datetime) else None
    if item.metadata.day and item.metadata.day != (tagged_time and tagged_time.date()):
        origin = replace(origin, captured=item.metadata.day, dated_by="given")
    elif origin.dated_by == "given":
        item = replace(item, default_fields=item.default_fields | {"day"})
    return replace(item, origin=origin, tagged_time=tagged_time)


def _skip_duplicate(item: MediaItem, first: MediaItem) -> list[SkippedFile]:
    plots = {normalize_name(plot) for plot in (item.metadata.plot, first.metadata.plot) if plot}
    conflict = f", which is counted for plot {first.metadata.plot}; delete the wrong one" if len(plots) > 1 else ""
    return [SkippedFile(path, f"is a copy of {first.path}{conflict}", is_error=bool(conflict)) for path in item.files]


def _apply_plot_list(items: Sequence[MediaItem], options: MetadataOptions) -> Iterator[MediaItem]:
    """Add the plot list's columns, and unify each name's spelling: the plot list's, or else the first."""
    canonicalizers = {name: NameCanonicalizer() for name in NAME_FIELDS}
    for item in items:
        metadata = item.metadata
        if options.plot_list and (plot := options.plot_list.find_plot(metadata.plot)):
            cultivar_column = options.plot_list.cultivar_column
            columns = {header: text for header, text in plot.details.items() if header != cultivar_column}
            metadata = replace(metadata, plot=plot.id).with_defaults(PlotMetadata(plot.cultivar, extra_columns=columns))
        names = {name: canonicalizers[name](text) for name, text in metadata.names.items()}
        yield replace(item, metadata=PlotMetadata(**names, day=metadata.day, extra_columns=metadata.extra_columns))
