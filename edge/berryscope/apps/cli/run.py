"""`berryscope run`"""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berryscope.apps.cli import options
from berryscope.apps.cli.console import create_app
from berryscope.apps.cli.licence import print_license_and_exit
from berryscope.apps.cli.selection import LogOption
from berryscope.apps.cli.terminal_runner import print_passes, run_in_terminal
from berryscope.errors import BerryscopeError

if TYPE_CHECKING:
    from berryscope.apps.daemon.run import Daemon
    from berryscope.pipeline import PassSummary

app = create_app()


@app.command()
def run(
    source: options.SourceOption = None,
    log: LogOption = None,
    config: options.ConfigOption = None,
    plot: options.PlotOption = None,
    side: options.SideOption = None,
    date: Annotated[str | None, typer.Option(help="Capture date if the file has none: 2027-07-01.")] = None,
    camera: options.CameraNameOption = None,
    save_video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a video annotated with boxes, IDs and the count.")
    ] = None,
    page: Annotated[bool, typer.Option("--page", help="Serve the handheld page, by default on loopback.")] = False,
    as_json: options.JsonOption = False,
    model: options.DetectorOption = None,
    backend: options.BackendOption = None,
    precision: options.PrecisionOption = None,
    score_threshold: options.MinScoreOption = None,
    license_only: options.LicenseOption = False,
) -> None:
    """Track and count berries in a camera stream or video, and write the field log.

    Ctrl-C finishes the pass. After SIGTERM or a crash, the next start resumes it.
    """
    from berryscope.apps.daemon.config import load_config
    from berryscope.apps.daemon.run import Daemon
    from berryscope.apps.handheld.settings import PageSection
    from berryscope.tables.dates import parse_date

    model_options = {"bundle": model, "backend": backend, "precision": precision, "min_score": score_threshold}
    settings = load_config(config).with_options(source, camera, log, **model_options)
    if page and not settings.page:
        settings = settings.model_copy(update={"page": PageSection()})
    if license_only:
        print_license_and_exit(settings.model.bundle)
    day = None if date is None else parse_date(date, "--date")
    daemon = Daemon(settings, plot, side, date=day, every_frame=as_json or bool(save_video))
    video_writer = None
    if save_video:
        from berryscope.pipeline.annotated_video import AnnotatedVideoWriter

        video_writer = AnnotatedVideoWriter(save_video)
        daemon.listeners.append(video_writer.write)

    def on_finish(summaries: list[PassSummary]) -> None:
        if video_writer:
            video_writer.close()
        if not as_json:
            print_passes(daemon, summaries)
        _report_incomplete_passes(daemon, summaries)

    run_in_terminal(daemon, as_json, on_finish)


def _report_incomplete_passes(daemon: Daemon, summaries: list[PassSummary]) -> None:
    """Warn about each partial pass, and raise if a file produced no count at all."""
    from berryscope.reasons import REASONS

    camera = daemon.stream.camera
    for summary in summaries:
        codes = [code for code in summary.partial if code != "cut_short" or (summary.finished and not summary.void)]
        causes = "; ".join(f"{REASONS[code].description}: {REASONS[code].remedy}" for code in codes if code in REASONS)
        label = " ".join(filter(None, (summary.plot, summary.side))) or camera.name
        if summary.void and not camera.live:
            raise BerryscopeError(f"{camera.name}: produced no count; {causes or 'it has no frames'}")
        if causes:
            logging.getLogger(__name__).warning("%s: %s; %s", label, "no count" if summary.void else "partial", causes)
