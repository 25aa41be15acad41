"""Plot totals of a log that is open for writing, cached until its observations change."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from berryscope.analysis.totals import PlotTotal, compute_plot_totals
from berryscope.storage.log import LogReader, Observation
from berryscope.storage.log.queries import Selection

_cache: WeakKeyDictionary[LogReader, tuple[list[Observation], list[PlotTotal]]] = WeakKeyDictionary()


def get_live_totals(
    reader: LogReader, plot: str | None = None, listed_plots: Mapping[str, str | None] | None = None
) -> list[PlotTotal]:
    """Return the totals of `plot`, or of all plots, without open passes. `listed_plots` maps plot ids to cultivars."""
    observations, cached = reader.list_observations(), _cache.get(reader)
    if not cached or cached[0] is not observations:
        cached = _cache[reader] = observations, compute_plot_totals(observations)
    totals = compute_plot_totals(observations, listed_plots) if listed_plots else cached[1]
    return [total for total in totals if Selection(plots=[plot]).contains_plot(total.plot)] if plot else totals
