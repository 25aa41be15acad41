"""A breeder's plot list, in Field Book's field file format."""

from dataclasses import dataclass
from functools import cached_property

from berryscope.errors import BerryscopeError
from berryscope.tables.names import normalize_name
from berryscope.tables.spreadsheets import HEADER_ALIASES, TableRow, TableSource, read_table

_ID_HEADERS = (
    *("plot_id", "observation unit db id", "unique id", "plot uid", "observation unit name"),
    *("plot name", "plot", "plot number", "plot no", "id"),
)
"""In order of preference."""


@dataclass(frozen=True)
class Plot:
    id: str
    details: dict[str, str]
    """All other columns, including the cultivar."""
    cultivar: str | None = None


@dataclass(frozen=True)
class PlotList:
    id_column: str
    plots: list[Plot]
    cultivar_column: str | None = None

    def find_plot(self, name: str | None) -> Plot | None:
        """Look up a plot by normalized name: `a1` matches `A1`, and `101` matches `0101`."""
        return self._plots_by_key.get(normalize_name(name)) if name else None

    @property
    def cultivars(self) -> dict[str, str | None]:
        """The cultivar by plot id."""
        return {plot.id: plot.cultivar for plot in self.plots}

    @cached_property
    def _plots_by_key(self) -> dict[str, Plot]:
        return {normalize_name(plot.id): plot for plot in self.plots}


def read_plot_list(source: TableSource, id_column: str | None = None, name: str | None = None) -> PlotList:
    """Read a table with one row per plot and unique ids in `id_column` (default: detected by header)."""
    key, *alternatives = [id_column] if id_column else _ID_HEADERS
    table = read_table(source, {key: alternatives}, {"cultivar": HEADER_ALIASES["cultivar"]}, name)
    header = table.columns[key]
    if not table.rows:
        raise BerryscopeError(f"{table.name}: lists no plots; add a row for each under {header!r}")
    plots, first_rows = [], dict[str, TableRow]()
    for row in table:
        if not (plot := row.get_text(key)):
            raise BerryscopeError(
                f"{row.location}: has nothing under {header!r}; give the plot an id or delete the row"
            )
        if (first := first_rows.setdefault(normalize_name(plot), row)) is not row:
            raise BerryscopeError(
                f"{row.location}: repeats {first.get_text(key)!r} from line {first.line_number}; "
                f"give each plot its own id under {header!r}"
            )
        details = {name: row.cells.get(name, "") for name in table.headers if name != header}
        plots.append(Plot(plot, details, row.get_optional_text("cultivar")))
    return PlotList(header, plots, table.columns.get("cultivar"))
