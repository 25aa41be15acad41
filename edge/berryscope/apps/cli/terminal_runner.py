"""Run a daemon in the terminal and print its pass summaries, for `run`, `demo` and `ros`."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from berryscope.apps.cli.console import create_progress_bar, print_error, print_json, print_table
from berryscope.errors import format_user_error

if TYPE_CHECKING:
    from berryscope.apps.daemon.run import Daemon
    from berryscope.pipeline import Event, PassSummary

COUNT_COLUMNS = ("Immature", "Semi-mature", "Mature", "All", "Ripe share")
_MAX_SUMMARIES = 100


def run_in_terminal(
    daemon: Daemon,
    as_json: bool,
    on_finish: Callable[[list[PassSummary]], None],
    on_event: Callable[[Event], None] = lambda event: None,
) -> None:
    """Run `daemon` with a progress bar, then call `on_finish` with the latest summaries, once they are logged."""
    from berryscope.apps.daemon.run import exit_immediately
    from berryscope.pipeline import FrameResult, PassSummary

    logging.basicConfig(format="%(message)s")
    logging.getLogger("berryscope").setLevel(logging.INFO)
    summaries: dict[object, PassSummary] = {}

    def handle_event(event: Event) -> None:
        on_event(event)
        if as_json:
            print_json(event.to_json())
        if isinstance(event, PassSummary):
            summaries[event.id or object()] = event  # a resumed pass replaces its earlier summary
            if len(summaries) > _MAX_SUMMARIES:
                del summaries[next(iter(summaries))]
        elif isinstance(event, FrameResult):
            description = f"{sum(event.so_far.counts.values())} berries"
            progress.update(task, completed=event.frame.number + 1, description=description)

    try:
        with daemon, create_progress_bar() as progress:
            task = progress.add_task("Starting", total=daemon.stream.camera.frame_count)
            daemon.run(handle_event)
    except Exception as error:
        if not daemon.stop_signal:
            if summaries and format_user_error(error):  # the readable part of a corrupt video was logged
                on_finish(list(summaries.values()))
            raise
        print_error(format_user_error(error) or repr(error))
        exit_immediately(1)
    on_finish(list(summaries.values()))
    if daemon.stop_signal:
        exit_immediately(0)


def format_count_cells(counts: dict[str, int]) -> list[object]:
    """Return the table cells for `COUNT_COLUMNS` from `counts` by maturity class."""
    from berryscope.detections import MATURITIES, compute_mature_fraction

    fraction = compute_mature_fraction(counts)
    percent = None if fraction is None else f"{fraction:.0%}"
    return [*(counts[maturity] for maturity in MATURITIES), sum(counts.values()), percent]


def print_passes(daemon: Daemon, summaries: list[PassSummary]) -> None:
    camera = daemon.stream.camera
    valid = [summary for summary in summaries if (summary.id or summary.frames) and not summary.void]
    columns = ("Plot", "Side", "Frames", *COUNT_COLUMNS)
    rows = [[summary.plot, summary.side, summary.frames, *format_count_cells(summary.counts)] for summary in valid]
    optional_columns: dict[str, list[Any]] = {
        "Metres": [f"{summary.metres:.1f}" if summary.berries_per_metre else None for summary in valid],
        "Per metre": [summary.berries_per_metre and f"{summary.berries_per_metre:.0f}" for summary in valid],
        "Date": [summary.captured_at and f"{summary.captured_at:%Y-%m-%d}" for summary in valid],
        "Partial": [", ".join(summary.partial) for summary in valid],
    }
    optional_columns = {name: cells for name, cells in optional_columns.items() if any(cells)}
    if rows:
        title = "Berries in all stills" if camera.stills else "Visible berries, each counted once"
        rows = [[*row, *(cells[index] for cells in optional_columns.values())] for index, row in enumerate(rows)]
        print_table((*columns, *optional_columns), rows, title)
    if camera.name.lower().startswith("simulator"):
        print("This row is simulated.")
    print(f"Field log: {daemon.log.directory}", flush=True)
