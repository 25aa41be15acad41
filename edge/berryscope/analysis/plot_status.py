"""A plot's survey status, as the handheld page, the report and the exports show it."""

from typing import Literal, NamedTuple

from berryscope.analysis.sides import OPPOSITE_SIDE
from berryscope.analysis.totals import PlotTotal, SideTotal
from berryscope.reasons import sort_reasons


class PlotStatus(NamedTuple):
    sides: dict[str | None, SideTotal]
    """Those of the latest survey round that has a pass."""
    missing_sides: list[str]
    still_total: PlotTotal | None
    """The latest total that has stills."""
    pass_reasons: list[str]
    still_reasons: list[str]

    @property
    def reasons(self) -> tuple[str, ...]:
        """The codes of all reasons why the counts may not represent the whole plot, with `missing_side` last."""
        codes = sort_reasons(self.pass_reasons + self.still_reasons)
        return (*codes, "missing_side") if self.missing_sides else codes

    @property
    def unfinished_reasons(self) -> list[str]:
        """The codes of the reasons to survey the plot again. Stills are considered only if there is no pass."""
        return self.pass_reasons + ["missing_side"] * bool(self.missing_sides) if self.sides else self.still_reasons

    @property
    def progress(self) -> Literal["todo", "unfinished", "done"]:
        return "unfinished" if self.unfinished_reasons else "done" if self.sides or self.still_total else "todo"


def get_plot_status(*totals: PlotTotal) -> PlotStatus:
    """Return one plot's status from its `totals`, oldest first."""
    sides = next((total.sides for total in reversed(totals) if total.sides), {})
    missing_sides = [other for name in sides if (other := OPPOSITE_SIDE.get(name or "")) and other not in sides]
    still_total = next((total for total in reversed(totals) if total.used_stills), None)
    pass_reasons = [code for side in sides.values() for code in side.incomplete_reasons]
    still_reasons = [code for still in still_total.used_stills for code in still.partial] if still_total else []
    return PlotStatus(sides, missing_sides, still_total, pass_reasons, still_reasons)
