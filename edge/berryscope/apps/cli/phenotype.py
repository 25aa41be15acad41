"""`berryscope phenotype`"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from berryscope.apps.cli import metadata_options
from berryscope.apps.cli.batch import open_image_batch
from berryscope.apps.cli.console import create_app
from berryscope.apps.cli.licence import print_license_and_exit
from berryscope.apps.cli.options import (
    BackendOption,
    CameraOption,
    JsonOption,
    LicenseOption,
    MinScoreOption,
    PrecisionOption,
    SegmenterOption,
)

if TYPE_CHECKING:
    import numpy as np

app = create_app()
_MetadataOption = partial(Option, rich_help_panel=metadata_options.PANEL)
_OutputOption = partial(Option, rich_help_panel="Results")


@app.command()
def phenotype(
    paths: Annotated[list[Path] | None, typer.Argument(help="Image files, or directories of them.")] = None,
    single_cluster: Annotated[
        bool, _MetadataOption("--single-cluster", help="Treat each image as one cluster.")
    ] = False,
    views: Annotated[int, _MetadataOption(min=1, help="Number of consecutive views per cluster.")] = 1,
    cultivar: metadata_options.CultivarOption = None,
    plot: metadata_options.PlotOption = None,
    date: metadata_options.DateOption = None,
    directory_pattern: metadata_options.DirectoryPatternOption = None,
    name_pattern: metadata_options.NamePatternOption = None,
    spreadsheet: metadata_options.SpreadsheetOption = None,
    plot_list: metadata_options.PlotListOption = None,
    id_column: metadata_options.IdColumnOption = None,
    label_mode: metadata_options.LabelModeOption = "own",
    json: JsonOption = False,
    csv: Annotated[Path | None, _OutputOption(dir_okay=False, help="CSV file with one row per cluster.")] = None,
    summary: Annotated[Path | None, _OutputOption(file_okay=False, help="Directory for statistics.")] = None,
    overlay: Annotated[Path | None, _OutputOption(file_okay=False, help="Directory for overlays.")] = None,
    log: Annotated[Path | None, _OutputOption(file_okay=False, help="Add the results to this field log.")] = None,
    camera: CameraOption = None,
    score_threshold: MinScoreOption = None,
    model: SegmenterOption = None,
    backend: BackendOption = None,
    precision: PrecisionOption = None,
    show_license: LicenseOption = False,
) -> None:
    """Measure the count, maturity and compactness of berry clusters in photos."""
    if show_license:
        print_license_and_exit(model, "segment")
    if not paths:
        raise typer.BadParameter("pass at least one image or directory", param_hint="PATHS")
    if csv and any(path and csv.resolve() == path.resolve() for path in (spreadsheet, plot_list)):
        raise typer.BadParameter("would overwrite the input spreadsheet; choose another file", param_hint="--csv")

    from berryscope.analysis.exports.cluster_summary import write_summary, write_trait_csv
    from berryscope.analysis.trait_statistics import ClusterTable, PhenotypedImage
    from berryscope.apps.cli.count_table import check_csv_path
    from berryscope.apps.cli.phenotype_output import print_cluster_tables, print_image_result
    from berryscope.importing.media import MediaItem
    from berryscope.importing.media.cluster_views import group_views
    from berryscope.importing.phenotyping import phenotype_images
    from berryscope.phenotype import Phenotyper, draw_phenotype
    from berryscope.pictures import write_picture
    from berryscope.profile import Profile

    defaults = {"plot": plot, "cultivar": cultivar}
    options = metadata_options.parse_metadata_options(
        defaults, date, directory_pattern, name_pattern, spreadsheet, plot_list, id_column, label_mode
    )
    plan = metadata_options.plan_with_progress(paths, options, with_videos=False)
    groups, table = group_views(plan.items, views), ClusterTable(single_cluster)
    metadata_options.print_metadata_warnings(plan.items, options, needs_plots=bool(log))
    profile = Profile.for_files([item.path for item in plan.items], camera)

    def output_image(item: MediaItem, image: PhenotypedImage, bgr: np.ndarray) -> None:
        print_image_result(item, image, bgr.shape, phenotyper.provenance, json)
        if overlay:
            write_picture(batch.reserve_output_path(image.path, ".jpg"), draw_phenotype(bgr, image.phenotype))

    with Phenotyper(model, backend, precision, score_threshold, single_cluster, profile) as phenotyper:
        check_csv_path(csv)
        check_csv_path(summary and summary / "means.csv")
        try:
            batch = open_image_batch([item.path for group in groups for item in group], overlay)
            phenotype_images(groups, batch, phenotyper, table, plan.skipped, log, output_image)
        finally:  # The results so far are written after an interruption too.
            errors = [f"{file.path}: {file.reason}." for file in plan.skipped if file.is_error]
            if not json:
                print_cluster_tables(table)
            if csv:
                write_trait_csv(csv, list(table.columns), table.rows, phenotyper.provenance)
            if summary:
                write_summary(summary, table, phenotyper.provenance, errors)
    raise typer.Exit(bool(errors))
