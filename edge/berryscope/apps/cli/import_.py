"""`berryscope import`. The module name has an underscore because `import` is a keyword."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from berryscope.apps.cli import metadata_options
from berryscope.apps.cli.console import create_app, print_note
from berryscope.apps.cli.metadata_options import plan_with_progress, print_metadata_warnings
from berryscope.apps.cli.options import (
    BackendOption,
    CameraOption,
    DetectorOption,
    JsonOption,
    MinScoreOption,
    PrecisionOption,
)

app = create_app()
_EXIT_INTERRUPTED = 130


@app.command("import")
def import_files(
    paths: Annotated[list[Path], Argument(exists=True, help="Photos and videos, or directories of them.")],
    log: Annotated[Path | None, Option(file_okay=False, help="The field log. Default: this device's.")] = None,
    plot: metadata_options.PlotOption = None,
    side: metadata_options.SideOption = None,
    cultivar: metadata_options.CultivarOption = None,
    date: metadata_options.DateOption = None,
    directory_pattern: metadata_options.DirectoryPatternOption = None,
    name_pattern: metadata_options.NamePatternOption = None,
    spreadsheet: metadata_options.SpreadsheetOption = None,
    plot_list: metadata_options.PlotListOption = None,
    id_column: metadata_options.IdColumnOption = None,
    label_mode: metadata_options.LabelModeOption = "own",
    dry_run: Annotated[bool, Option("--dry-run", help="Print each file's date and plot, and write nothing.")] = False,
    again: Annotated[bool, Option("--again", help="Recount files that this model has already counted.")] = False,
    correct: Annotated[bool, Option("--correct", help="Apply plots and dates to files imported before.")] = False,
    json: JsonOption = False,
    camera: CameraOption = None,
    score_threshold: MinScoreOption = None,
    model: DetectorOption = None,
    backend: BackendOption = None,
    precision: PrecisionOption = None,
) -> None:
    """Count a card's photos and videos into a field log, each file once. Run it again to resume."""
    from berryscope.apps.cli.import_output import ImportPrinter, print_plan
    from berryscope.importing.history import ImportHistory
    from berryscope.importing.importer import Importer, group_by_calibration
    from berryscope.importing.media.copies import link_logged_copies
    from berryscope.inference.detector import Detector
    from berryscope.storage.log import FieldLog

    defaults = {"plot": plot, "side": side, "cultivar": cultivar}
    options = metadata_options.parse_metadata_options(
        defaults, date, directory_pattern, name_pattern, spreadsheet, plot_list, id_column, label_mode
    )
    if dry_run:
        plan = plan_with_progress(paths, options, with_videos=True)
        print_metadata_warnings(plan.items, options, needs_plots=True)
        print_plan(plan, json)
        raise typer.Exit(any(file.is_error for file in plan.skipped))

    with FieldLog(log) as field_log:
        history = ImportHistory(field_log, correct)
        plan = plan_with_progress(paths, options, with_videos=True, digests_with_plot=history.digests_with_plot)
        plan.items = link_logged_copies(plan.items, field_log)
        if warning := history.register_items(plan.items):
            print_note(f"{warning}; to change them, import only those files with --correct")
        print_metadata_warnings([history.fill_metadata(item) for item in plan.items], options, needs_plots=True)
        try:
            with ImportPrinter(plan, json) as printer:
                importer = Importer(field_log, history, again, printer.update_progress)
                for profile, items in group_by_calibration(plan.items, camera):
                    with Detector(model, backend, precision, score_threshold, profile=profile) as detector:
                        for result in importer.import_items(items, detector):
                            printer.print_result(result)
        except KeyboardInterrupt:
            print_note("interrupted; run the same command again to resume")
            raise typer.Exit(_EXIT_INTERRUPTED) from None
        printer.print_summary(field_log)
    raise typer.Exit(printer.has_errors)
