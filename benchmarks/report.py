"""Write and interaction times of a report of 10,200 plot-days. Usage: python -m benchmarks.report"""

import resource
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from berryscope.pictures import encode_jpeg
from berryscope.simulator import still
from tests.support.browser import launch_chromium
from tests.support.command import COMMAND
from tests.support.farms import simulate_farm

RUNS = 3
# Two frames later, the browser has painted what the action changed.
TIMED = """(action) => new Promise((done) => {
    const start = performance.now();
    action();
    setTimeout(() => requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now() - start))));
})"""
ACTIONS = {
    "Show the table of plots": "location.hash = '#view=plots'",
    "Sort it": "document.querySelector('#sort-plot-table-2').click()",
    "Search": "search.value = 'B1'; search.dispatchEvent(new Event('input'))",
    "Open a plot": "search.value = ''; search.dispatchEvent(new Event('input')); location.hash = '#plot=B17'",
    "Show the map": "location.hash = '#view=map'",
}


def time_report_command(directory: Path, plot_list: Path) -> tuple[float, float]:
    """Return the wall and CPU seconds of the whole command."""
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [*COMMAND, "report", "--log", directory, "--plot-list", plot_list, "-o", directory / "report.html"]
    subprocess.run([*command, "--until", "2027-08-18"], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - start, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    jpeg = encode_jpeg(still(1280, 720, 120, 30, 0).picture, quality=80)
    # Bytes after a JPEG's end give each plot a distinct digest.
    overlays = {"no images": None, "one image per plot": lambda number: jpeg + str(number).encode()}
    with tempfile.TemporaryDirectory() as name:
        print("| 600 plots on 17 days | Written in, s | CPU s | File, MB |\n|---|---|---|---|")
        for case, overlay in overlays.items():
            directory = Path(name) / case
            plot_list = simulate_farm(directory, rows=20, plots_in_row=30, days=17, distance_m=5, overlay=overlay)
            wall, cpu = map(median, zip(*(time_report_command(directory, plot_list) for _ in range(RUNS)), strict=True))
            print(f"| With {case} | {wall:.1f} | {cpu:.1f} | {(directory / 'report.html').stat().st_size / 1e6:.1f} |")
        print("\n| In Chromium, with images | ms |\n|---|---|")
        with launch_chromium() as open_page, open_page(1100, 800) as page:
            page.goto((directory / "report.html").as_uri())
            page.wait_for_selector("#ready .card")
            loaded = page.evaluate("performance.getEntriesByType('navigation')[0].domContentLoadedEventEnd")
            print(f"| Open the file | {loaded:.0f} |")
            for title, action in ACTIONS.items():
                print(f"| {title} | {page.evaluate(f'({TIMED})(() => {{ {action} }})'):.0f} |")


if __name__ == "__main__":
    main()
