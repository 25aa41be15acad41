"""Warnings about the dates and plots of media items."""

from collections.abc import Iterator, Sequence

from berryscope.importing.media.items import MediaItem, MetadataOptions
from berryscope.tables.names import format_truncated_list


def list_metadata_warnings(items: Sequence[MediaItem], options: MetadataOptions, needs_plots: bool) -> Iterator[str]:
    """Yield one message per kind of warning, with some of the affected files."""
    plot_list, default_day = options.plot_list, options.default_day
    plots = dict.fromkeys(item.metadata.plot for item in items if item.metadata.plot)
    warnings: dict[str, Sequence[object]] = {
        "dated by the modification time, as the tags have no date; if that is wrong, pass --date": [
            item.path for item in items if item.origin.dated_by == "modified"
        ],
        "dated by the tags or name, not by --date; to override them, use a date column in --sheet": [
            item.path for item in items if default_day and not item.metadata.day and item.day != default_day
        ],
        "dated by the spreadsheet or the path, which differs from the tags": [
            item.path for item in items if item.tagged_time and item.tagged_time.date() != item.day
        ],
        "no plot was found; pass --plot, --folders, --names or --sheet": [
            item.path for item in items if (needs_plots or plot_list) and not item.metadata.plot
        ],
        "not in the plot list": [plot for plot in plots if plot_list and not plot_list.find_plot(plot)],
    }
    return (f"{format_truncated_list(names)}: {message}" for message, names in warnings.items() if names)
