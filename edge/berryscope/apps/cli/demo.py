"""`berryscope demo`"""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berryscope.apps.cli.console import create_app, print_table
from berryscope.apps.cli.licence import print_license_and_exit
from berryscope.apps.cli.options import BackendOption, DetectorOption, LicenseOption
from berryscope.apps.cli.terminal_runner import COUNT_COLUMNS, format_count_cells, run_in_terminal

if TYPE_CHECKING:
    from berryscope.pipeline import Event, FrameResult, PassSummary

app = create_app()


@app.command()
def demo(
    output_directory: Annotated[Path, typer.Option("--out", help="Output directory.")] = Path("berryscope-demo"),
    model: DetectorOption = None,
    backend: BackendOption = None,
    license_only: LicenseOption = False,
) -> None:
    """Run detection, counting and logging on a simulated row with known ground truth."""
    from berryscope.apps.daemon.config import Config
    from berryscope.apps.daemon.run import Daemon
    from berryscope.camera.simulated import simulate_pass
    from berryscope.overlay import draw_berries
    from berryscope.pictures import write_picture
    from berryscope.pipeline import FrameResult
    from berryscope.simulator import true_counts

    if license_only:
        print_license_and_exit(model)
    config = Config().with_options("simulator", log=output_directory / "log", bundle=model, backend=backend)
    daemon = Daemon(config, "simulated row", "left", every_frame=False)
    best_frame: FrameResult | None = None  # the frame with the most detections

    def update_best_frame(event: Event) -> None:
        nonlocal best_frame
        if isinstance(event, FrameResult) and (best_frame is None or len(event.berries) > len(best_frame.berries)):
            best_frame = event

    def print_results(summaries: list[PassSummary]) -> None:
        if daemon.stop_signal or best_frame is None:
            return
        summary, truth = summaries[-1], true_counts(simulate_pass(config.camera))
        rows = [["Counted", *format_count_cells(summary.counts)], ["Known truth", *format_count_cells(truth)]]
        print_table(("", *COUNT_COLUMNS), rows, "Visible berries in the simulated row")
        write_picture(output_directory / "overlay.jpg", draw_berries(best_frame.frame.picture, best_frame.berries))
        detector = daemon.stream.detector
        print(
            f"{summary.frames} frames searched, "
            f"with {detector.spec.name} on {detector.backend} ({detector.precision}).\n"
            f"Overlay:   {output_directory / 'overlay.jpg'}\n"
            f"Field log: {daemon.log.directory}\n"
            f"Next:      berryscope report --log {shlex.quote(str(daemon.log.directory))}\n"
            "           berryscope detect YOUR-PHOTOS"
        )

    introduction = "This row is simulated. The camera walks, stops, backs up and goes on; each berry should count once."
    print(introduction, flush=True)
    run_in_terminal(daemon, False, print_results, update_best_frame)
