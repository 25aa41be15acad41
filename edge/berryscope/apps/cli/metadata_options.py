"""The metadata options that `import` and `phenotype` share, and their messages about input files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from berryscope.apps.cli.batch import track_progress
from berryscope.apps.cli.console import print_error, print_note
from berryscope.errors import BerryscopeError

if TYPE_CHECKING:
    from berryscope.importing.media import ImportPlan, MediaItem, MetadataOptions

PANEL = "File metadata"


def _create_option(name: str, help_text: str, **settings: Any) -> Any:
    return Option(name, help=help_text, rich_help_panel=PANEL, **settings)


PlotOption = Annotated[str | None, _create_option("--plot", "The plot of all files.")]
SideOption = Annotated[str | None, _create_option("--side", "The side of the row, such as left.")]
CultivarOption = Annotated[str | None, _create_option("--cultivar", "The cultivar of all files.")]
DateOption = Annotated[str | None, _create_option("--date", "The date of files without a date tag, as 2026-06-14.")]
DirectoryPatternOption = Annotated[str | None, _create_option("--folders", "Parent directory pattern, as plot/side.")]
NamePatternOption = Annotated[str | None, _create_option("--names", "File name pattern, as '{plot}_{side}_*'.")]
SpreadsheetOption = Annotated[
    Path | None, _create_option("--sheet", "A spreadsheet with each file's plot, cultivar, date, etc.", dir_okay=False)
]
PlotListOption = Annotated[
    Path | None, _create_option("--plot-list", "Supplies cultivars, and plot ids to find in paths.", dir_okay=False)
]
IdColumnOption = Annotated[str | None, _create_option("--id-column", "The plot list's id column. Default: by header.")]
LabelModeOption = Annotated[
    Literal["own", "following", "off"],
    _create_option(
        "--labels",
        "A QR or bar code names the plot of its own file, or of the following files too; off ignores codes.",
        case_sensitive=False,
    ),
]


def parse_metadata_options(
    defaults: dict[str, str | None],
    date: str | None,
    directory_pattern: str | None,
    name_pattern: str | None,
    spreadsheet: Path | None,
    plot_list_path: Path | None,
    id_column: str | None,
    label_mode: Literal["own", "following", "off"],
) -> MetadataOptions:
    from berryscope.importing.media import MetadataOptions, PlotMetadata
    from berryscope.storage.log.plot_list import read_plot_list
    from berryscope.tables.dates import parse_date

    plot_list = read_plot_list(plot_list_path, id_column) if plot_list_path else None
    metadata, day = PlotMetadata.from_strings(defaults), parse_date(date) if date else None
    return MetadataOptions(metadata, spreadsheet, name_pattern, directory_pattern, plot_list, label_mode, day)


def plan_with_progress(
    paths: Sequence[Path], options: MetadataOptions, with_videos: bool, digests_with_plot: Container[str] = ()
) -> ImportPlan:
    """Run `plan_import`. Print one line per skipped file that is an error, and one per reason for the others."""
    from berryscope.importing.media import plan_import
    from berryscope.tables.names import format_truncated_list

    plan = plan_import(paths, options, with_videos, digests_with_plot, track_progress)
    paths_by_reason = defaultdict(list)
    for path, reason, is_error in plan.skipped:
        if is_error:
            print_error(f"{path}: {reason}")
        else:
            paths_by_reason[reason].append(path)
    for reason, skipped in paths_by_reason.items():
        print_note(f"skipped {format_truncated_list(skipped)}: {'each' if skipped[1:] else 'it'} {reason}")
    if not plan.items:
        expected = "photos or videos" if with_videos else "images"
        raise BerryscopeError(f"{', '.join(map(str, paths))}: no {expected} found that can be counted; check the path")
    return plan


def print_metadata_warnings(items: Sequence[MediaItem], options: MetadataOptions, needs_plots: bool) -> None:
    from berryscope.importing.media.metadata_warnings import list_metadata_warnings

    for warning in list_metadata_warnings(items, options, needs_plots):
        print_note(warning)
