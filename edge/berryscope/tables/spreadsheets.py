"""Reading CSV and workbooks by column aliases, and writing CSV with formulas escaped."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, TextIO
from zipfile import BadZipFile, ZipFile

from berryscope.errors import BerryscopeError
from berryscope.tables.dates import DATE_ORDERS, describe_date_error, parse_date_candidates

MAX_FILE_BYTES = 20_000_000
MAX_UNPACKED_BYTES = 200_000_000
MAX_CELLS = 5_000_000
MAX_TITLE_ROWS = 50
FILE_TOO_LARGE_MESSAGE = f"is over {MAX_FILE_BYTES // 10**6} MB; keep only the rows and columns needed"
HEADER_ALIASES = {
    "photo": ("photo name", "picture", "image", "image name", "file", "file name", "video", "source"),
    "cultivar": (
        *("cultivar name", "variety", "variety name", "genotype", "germplasm name", "germplasm"),
        *("accession name", "accession", "selection", "seed name"),
    ),
    "plot": ("plot id", "plot name", "plot number", "plot no"),
    "side": ("row side",),
    "cluster": ("cluster id", "cluster name", "cluster no", "cluster number", "sample", "sample id"),
    "date": ("photo date", "date taken", "capture date", "sampling date", "observation date"),
}
"""Column name -> its alternative headers, in order of preference."""
DESIGN_HEADER_ALIASES = {
    "rep": ("replicate", "replication", "rep number"),
    "block": ("block number",),
    "bush": ("plant", "bush id", "plant id", "plant number"),
    "row": ("row number",),
    "treatment": (),
    "site": ("location",),
}
"""The same for experimental design columns, which distinguish samples with the same name."""

_SEPARATORS = ",;\t|"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_END_SENTINEL = "\uffff"  # appended to the CSV text: it ends up inside a cell only if a quote is unterminated
_CODE_FENCE = "```"  # around a table that was copied from a chat or a Markdown page
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_TOTAL_LABEL = re.compile(r"(grand ?)?totals?( (plots|rows))?( ?[:=].*| \(.*\)|\W*)|sum\W*", re.IGNORECASE)
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "."}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_GROUPED_NUMBER_TEMPLATE = r"[+-]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{point}\d*)?"

TableSource = Path | str | bytes
_Lines = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class TableRow:
    location: str  # file name and line number, for messages
    line_number: int
    cells: dict[str, str]  # keyed by the file's own headers
    columns: Mapping[str, str]
    infer_date_orders: Callable[[str], set[str]]  # returns the `DATE_ORDERS` that match every date in a column

    def get_text(self, column: str) -> str:
        return self.cells.get(self.columns.get(column, ""), "")

    def get_optional_text(self, column: str) -> str | None:
        """Return None for an empty cell or a missing-value marker such as NA."""
        return None if (text := self.get_text(column)).casefold() in _MISSING_VALUES else text

    def parse_float(self, column: str) -> float | None:
        candidates = self._parse_number_candidates(column)
        if len(candidates) > 1:
            raise self._build_cell_error(column, "is ambiguous; write it without a thousands separator")
        return candidates[0] if candidates else None

    def parse_int(self, column: str) -> int | None:
        """In an integer, the mark in `1,234` or `1.234` is a thousands separator. `2.000` is ambiguous, and raises."""
        candidates = self._parse_number_candidates(column)
        integers = [int(value) for value in candidates if value.is_integer()]
        if candidates and len(integers) != 1:
            raise self._build_cell_error(column, "is not an unambiguous integer; write it with digits only")
        return integers[0] if integers else None

    def parse_date(self, column: str) -> date | None:
        """06/07/2026 raises unless another date in `column`, such as 14/07/2026, determines the order."""
        if not (text := self.get_optional_text(column)):
            return None
        candidates = parse_date_candidates(text)
        orders = self.infer_date_orders(column) & candidates.keys()
        dates = {candidates[order] for order in orders or candidates}
        if len(dates) != 1:
            raise self._build_cell_error(column, describe_date_error(dates))
        return dates.pop()

    def _parse_number_candidates(self, column: str) -> list[float]:
        if not (text := self.get_optional_text(column)):
            return []
        text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text).replace("\u2212", "-")
        variants = {text.replace(",", ".")}
        for group, point in (",.", ".,"):
            if re.fullmatch(_GROUPED_NUMBER_TEMPLATE.format(group=group, point=point), text):
                variants.add(text.replace(group, "").replace(point, "."))
        candidates = sorted({float(variant) for variant in variants if _NUMBER.fullmatch(variant)})
        if not candidates:
            raise self._build_cell_error(column, "is not a number; correct it or leave the cell empty")
        return candidates

    def _build_cell_error(self, column: str, cause: str) -> BerryscopeError:
        return BerryscopeError(f"{self.location}: {self.get_text(column)!r} under {self.columns[column]!r} {cause}")


@dataclass(frozen=True)
class Table:
    name: str
    headers: list[str]
    columns: dict[str, str]  # requested column name -> its header in the file, for the columns that are present
    rows: list[TableRow]

    @property
    def extra_headers(self) -> list[str]:
        """Headers of the columns that were not requested."""
        return [header for header in self.headers if header not in self.columns.values()]

    def __iter__(self) -> Iterator[TableRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)


def read_table(
    source: TableSource,
    required: Mapping[str, Sequence[str]],
    optional: Mapping[str, Sequence[str]] | None = None,
    name: str | None = None,
) -> Table:
    """Read CSV or a workbook. `required` and `optional` map column names to aliases, in order of preference."""
    name = name or ("the sheet" if isinstance(source, bytes) else str(source))
    aliases = {column: (column, *names) for column, names in {**required, **(optional or {})}.items()}
    best: tuple[tuple[int, bool], _Lines] | None = None
    first_line: list[str] = []
    for lines in _read_candidate_tables(source, name):
        first_line = max(first_line, *(cells for _, cells in lines[:5]), [], key=len)
        for index, (_, cells) in enumerate(lines[:MAX_TITLE_ROWS]):
            matched = match_headers(cells, aliases)
            # A single cell that matches a column name may be a title.
            rank = (len(matched), sum(map(bool, cells)) > 1)
            if matched.keys() >= required.keys() and (best is None or rank > best[0]):
                best = (rank, lines[index:])
    if best is None:
        expected = " and ".join(f"{column!r}" for column in required)
        actual = ", ".join(first_line)[:200] or "nothing"
        raise BerryscopeError(f"{name}: has no header row with {expected} (it begins with: {actual}); rename them")
    return _build_table(name, best[1], aliases)


def _build_table(name: str, lines: _Lines, aliases: Mapping[str, Sequence[str]]) -> Table:
    (_, headers), *body = lines
    columns = match_headers(headers, aliases)
    header_counts = Counter(map(_normalize_header, headers))
    for header in columns.values():
        if header_counts[_normalize_header(header)] > 1:
            raise BerryscopeError(f"{name}: has two columns named {header!r}; rename or delete one")
    if body and _TOTAL_LABEL.fullmatch(next(filter(None, body[-1][1]))):
        body.pop()
    rows: list[TableRow] = []

    @cache
    def infer_date_orders(column: str) -> set[str]:
        candidates = map(parse_date_candidates, {row.get_text(column) for row in rows})
        return set(DATE_ORDERS).intersection(*filter(None, candidates))

    for line_number, cells in body:
        location = f"{name}, line {line_number}"
        if cells[-1].endswith(_END_SENTINEL):
            raise BerryscopeError(f"{name}: has an unclosed quote at {cells[-1][:20]!r}; close or remove it")
        if any(cells[len(headers) :]):
            raise BerryscopeError(f"{location}: has more cells than the header; quote text that has a separator")
        if cells != headers:
            by_header = {header: cell for header, cell in zip(headers, cells, strict=False) if header}
            rows.append(TableRow(location, line_number, by_header, columns, infer_date_orders))
    return Table(name, [header for header in headers if header], columns, rows)


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.casefold())


def match_headers(headers: Sequence[str], aliases: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Map each column in `aliases` to the entry of `headers` that matches its most preferred alias, if any."""
    header_by_key = {_normalize_header(header): header for header in headers}
    matches = {
        column: [header_by_key[key] for key in map(_normalize_header, names) if key in header_by_key]
        for column, names in aliases.items()
    }
    return {column: matched[0] for column, matched in matches.items() if matched}


def _read_candidate_tables(source: TableSource, name: str) -> Iterator[_Lines]:
    """Yield each worksheet of a workbook, or the CSV text parsed with each candidate separator."""
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise BerryscopeError(f"{name}: {FILE_TOO_LARGE_MESSAGE}")
    if content.startswith(_WORKBOOK_SIGNATURES):
        yield from _read_worksheets(content, name)
        return
    try:
        text = content.decode("utf-8-sig")
        for separator in _SEPARATORS:
            stream = io.StringIO(f"{text}\n{_END_SENTINEL}", newline="")
            rows = csv.reader(stream, delimiter=separator, skipinitialspace=True)
            yield _clean_lines((rows.line_num, cells) for cells in rows if cells != [_END_SENTINEL])
    except (UnicodeDecodeError, csv.Error) as error:
        raise BerryscopeError(
            f"{name}: is neither a workbook nor CSV in UTF-8; "
            "open it in your spreadsheet program, and save it as 'CSV UTF-8' or .xlsx"
        ) from error


def _read_worksheets(content: bytes, name: str) -> Iterator[_Lines]:
    import python_calamine
    from python_calamine import CalamineError, CalamineWorkbook

    # The releases for Python 3.10 lack this argument, and later ones warn without it.
    options = {"load_merged_cells": False} if hasattr(python_calamine, "MergedCellsNotLoaded") else {}
    size_error = BerryscopeError(f"{name}: is too large a workbook; keep only the sheet, rows and columns needed")
    try:
        if content.startswith(b"PK"):
            with ZipFile(io.BytesIO(content)) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                    raise size_error
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for sheet in (workbook.get_sheet_by_name(title, **options) for title in workbook.sheet_names):
            if sheet.height * sheet.width > MAX_CELLS:
                raise size_error
            yield _clean_lines(enumerate(sheet.to_python(skip_empty_area=False), 1))
    except (CalamineError, BadZipFile) as error:
        raise BerryscopeError(f"{name}: can't be read as a workbook; save it again as .xlsx") from error


def _clean_lines(lines: Iterable[tuple[int, Sequence[Any]]]) -> _Lines:
    cleaned = ((number, [_format_cell(cell) for cell in cells]) for number, cells in lines)
    return [(number, cells) for number, cells in cleaned if any(cells) and not cells[0].startswith(_CODE_FENCE)]


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        # A fourth decimal prevents 1.234 from being parsed as having a thousands separator.
        return f"{cell:.0f}" if cell.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
    text = unicodedata.normalize("NFC", str(cell)).replace("\0", "").strip()
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_PREFIXES) else text


def write_csv(stream: TextIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Open `stream` with `newline=""`. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    writer = csv.writer(stream)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def format_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    stream = io.StringIO(newline="")
    write_csv(stream, columns, rows)
    return stream.getvalue()


def _escape_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
