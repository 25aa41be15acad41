"""The plot and side that a pass covers."""

from __future__ import annotations

from dataclasses import dataclass, field

from berryscope.tables.names import clean_name, normalize_name


@dataclass(frozen=True)
class PlotSide:
    """Equality compares the normalized names, as the log does. `PlotSide()` is an unnamed pass."""

    plot: str | None = field(default=None, compare=False)
    side: str | None = field(default=None, compare=False)
    cultivar: str | None = field(default=None, compare=False)
    plot_key: str | None = None
    side_key: str | None = None

    @classmethod
    def from_names(cls, plot: object = None, side: object = None, cultivar: object = None) -> PlotSide:
        plot_name, side_name = clean_name(plot), clean_name(side, "side")
        side_name = side_name and side_name.casefold()
        keys = (name and normalize_name(name) for name in (plot_name, side_name))
        return cls(plot_name, side_name, clean_name(cultivar, "cultivar"), *keys)
