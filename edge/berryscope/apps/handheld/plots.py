"""The rig's plot list and current plot, persisted across restarts."""

import logging
from contextlib import suppress
from datetime import date
from pathlib import Path

from pydantic import BaseModel, ValidationError

from berryscope.apps.handheld.settings import PageSection
from berryscope.errors import BerryscopeError
from berryscope.storage.log.plot_list import Plot, read_plot_list
from berryscope.system.files import compute_sha256, write_atomically
from berryscope.tables.names import MAX_NAME_LENGTH, normalize_name
from berryscope.tables.spreadsheets import DESIGN_HEADER_ALIASES, TableSource, match_headers

LIST_FILE = "plot-list.json"
CHOICES_FILE = "page-choices.json"
_MAX_PLOTS = 50_000
_POSITION_HEADERS = {
    "block": ("block", *DESIGN_HEADER_ALIASES["block"]),
    "rep": ("rep", *DESIGN_HEADER_ALIASES["rep"]),
    "range": ("range",),
    "row": ("row", *DESIGN_HEADER_ALIASES["row"]),
    "col": ("column", "col", "column number", "col number"),
    "plot": ("plot", "plot number", "plot no"),
}
"""Accepted column headers, by the short label that the page shows."""
_logger = logging.getLogger(__name__)


class PlotEntry(BaseModel):
    cultivar: str | None = None
    details: str = ""
    """The cultivar and field position, as one line for display and search."""


class _ImportedList(BaseModel):
    version: int = 1
    plots: dict[str, PlotEntry]
    instead_of: str | None
    """SHA-256 of the configured list at import time. If that file changes, it takes precedence again."""


class PageChoices(BaseModel):
    plot: str | None = None
    configured: str | None = None
    """SHA-256 of the configured list when `plot` was selected. A new list discards an unlisted `plot`."""
    round_start: date | None = None
    round_chosen_on: date | None = None


class PlotSelector:
    def __init__(self, page: PageSection, directory: Path) -> None:
        self._id_column, self._directory = page.id_column, directory
        self._configured_hash = compute_sha256(page.plots.read_bytes()) if page.plots else None
        imported = self._load_imported_list()
        self._set_entries(imported or (read_plot_entries(page.plots, page.id_column) if page.plots else {}))
        self.choices = PageChoices()
        with suppress(OSError, ValidationError):
            self.choices = PageChoices.model_validate_json((directory / CHOICES_FILE).read_bytes())
        chosen = self.choices.plot
        is_kept = chosen and (self.is_listed(chosen) or self.choices.configured == self._configured_hash)
        self.current = self.get_canonical_name(chosen) if chosen and is_kept else next(iter(self.entries), None)

    def is_listed(self, plot: str) -> bool:
        return normalize_name(plot) in self._indices

    def get_canonical_name(self, plot: str) -> str:
        """Return `plot` as spelled in the list, or unchanged if it is not listed."""
        return self._order[self._indices[normalize_name(plot)]] if self.is_listed(plot) else plot

    def get_entry(self, plot: str) -> PlotEntry:
        return self.entries.get(self.get_canonical_name(plot)) or PlotEntry()

    def get_neighbor(self, plot: str, offset: int) -> str | None:
        index = self._indices[normalize_name(plot)] + offset if self.is_listed(plot) else -1
        return self._order[index] if 0 <= index < len(self._order) else None

    def select_plot(self, plot: str) -> None:
        self.current = self.get_canonical_name(plot)
        self.save_choices(plot=self.current, configured=self._configured_hash)

    def save_choices(self, **choices: object) -> None:
        self.choices = self.choices.model_copy(update=choices)
        with suppress(OSError):  # a full disk is reported in health, and must not block the page
            write_atomically(self._directory / CHOICES_FILE, self.choices.model_dump_json().encode())

    def import_list(self, content: bytes, name: str) -> None:
        entries = read_plot_entries(content, self._id_column, name)
        imported = _ImportedList(plots=entries, instead_of=self._configured_hash)
        write_atomically(self._directory / LIST_FILE, imported.model_dump_json().encode())
        self._set_entries(imported.plots)
        self.select_plot(self.current if self.current and self.is_listed(self.current) else self._order[0])

    def _set_entries(self, entries: dict[str, PlotEntry]) -> None:
        indices = {normalize_name(plot): index for index, plot in enumerate(entries)}
        self.entries, self._order, self._indices = entries, list(entries), indices

    def _load_imported_list(self) -> dict[str, PlotEntry] | None:
        path = self._directory / LIST_FILE
        if not path.exists():
            return None
        try:
            imported = _ImportedList.model_validate_json(path.read_bytes())
        except ValidationError:
            _logger.warning("%s: is corrupt; import the plot list again", path)
            return None
        return imported.plots if imported.instead_of == self._configured_hash else None


def read_plot_entries(source: TableSource, id_column: str | None, name: str | None = None) -> dict[str, PlotEntry]:
    plots, name = read_plot_list(source, id_column, name).plots, name or str(source)
    if len(plots) > _MAX_PLOTS:
        raise BerryscopeError(f"{name}: has over {_MAX_PLOTS:,} plots; split it, and give the rig one part at a time")
    for plot in plots:
        if max(len(plot.id), len(plot.cultivar or "")) > MAX_NAME_LENGTH:
            raise BerryscopeError(
                f"{name}: plot {plot.id[:20]!r} has an id or cultivar of over {MAX_NAME_LENGTH} characters; shorten it"
            )
    position_headers = match_headers(list(plots[0].details), _POSITION_HEADERS)
    return {plot.id: _build_entry(plot, position_headers) for plot in plots}


def _build_entry(plot: Plot, position_headers: dict[str, str]) -> PlotEntry:
    position = [f"{label} {plot.details[header]}" for label, header in position_headers.items() if plot.details[header]]
    details = [*filter(None, [plot.cultivar]), *position] or [*filter(None, plot.details.values())][:2]
    return PlotEntry(cultivar=plot.cultivar, details=" · ".join(details)[:MAX_NAME_LENGTH])
