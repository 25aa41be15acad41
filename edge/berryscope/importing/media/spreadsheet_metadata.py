"""Metadata from a spreadsheet with one row per photo or video."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath, PureWindowsPath

from berryscope.errors import BerryscopeError
from berryscope.importing.media.items import METADATA_FIELDS, NAME_FIELDS, PlotMetadata
from berryscope.pictures import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from berryscope.tables.names import normalize_name
from berryscope.tables.spreadsheets import HEADER_ALIASES, TableRow, read_table


def get_file_key(name: str) -> str:
    """Return `name` normalized, without its image or video extension."""
    return normalize_name(name.rpartition(".")[0] if _get_media_type(name) else name)


def read_spreadsheet_metadata(
    spreadsheet: Path, recordings: Sequence[Sequence[Path]], defaults: PlotMetadata
) -> dict[Path, PlotMetadata]:
    """Return metadata by the first file of each of `recordings` that has a row. A row may name any video chapter."""
    optional_columns = {name: HEADER_ALIASES[name] for name in METADATA_FIELDS}
    table = read_table(spreadsheet, {"photo": HEADER_ALIASES["photo"]}, optional_columns)
    if len(table.headers) == 1:
        raise BerryscopeError(f"{spreadsheet}: has only file names; add a column such as {', '.join(METADATA_FIELDS)}")
    rows: dict[tuple[str, ...], list[TableRow]] = defaultdict(list)
    for row in table:
        rows[_get_path_key(PureWindowsPath(row.get_text("photo")))].append(row)  # accepts both separators

    metadata, used_rows, paths_by_line, extra_headers = {}, [], dict[int, Path](), table.extra_headers
    for files in recordings:
        path, matches = files[0], [row for file in files for row in _find_rows(file, rows)]
        if len(set(map(_get_row_values, matches))) > 1:
            raise BerryscopeError(
                f"{matches[-1].location}: contradicts line {matches[0].line_number} about {path.name}; delete one"
            )
        for row in matches[:1]:
            if paths_by_line.setdefault(row.line_number, path) != path:
                raise BerryscopeError(
                    f"{row.location}: matches both {paths_by_line[row.line_number]} and {path}; "
                    "add a row for each with its directory and extension, or rename one"
                )
            used_rows.append(row)
            columns = {header: row.cells.get(header, "") for header in extra_headers}
            names = PlotMetadata.from_strings({name: row.get_optional_text(name) for name in NAME_FIELDS})
            metadata[path] = replace(names, day=row.parse_date("date"), extra_columns=columns)
    if not metadata:
        raise BerryscopeError(
            f"{spreadsheet}: names none of the files, such as {recordings[0][0].name}, "
            f"under {table.columns['photo']!r}; add a row for each"
        )
    _check_no_empty_cells(used_rows, [name for name in METADATA_FIELDS if name not in ("side", *defaults.names)])
    return metadata


def _get_row_values(row: TableRow) -> tuple[object, ...]:
    return *(normalize_name(row.get_text(name)) for name in NAME_FIELDS), row.parse_date("date")


def _check_no_empty_cells(rows: Sequence[TableRow], columns: Sequence[str]) -> None:
    """Reject partly empty `columns`. An empty cell may be a merged one, and would split a plot or a cluster's views."""
    for column in columns:
        empty = [row for row in rows if not row.get_text(column)]
        if 0 < len(empty) < len(rows):
            raise BerryscopeError(
                f"{empty[0].location}: {empty[0].get_text('photo')} has no {column}, though other rows have one; "
                "fill in every row, without merged cells"
            )


def _find_rows(path: Path, rows: dict[tuple[str, ...], list[TableRow]]) -> list[TableRow]:
    """Return the rows that match the longest suffix of `path`. A row for `1.jpg` matches `1.png`, but not `1.mp4`."""
    key, media_types = _get_path_key(path.absolute()), (None, _get_media_type(path.name))
    for start in range(len(key)):
        matches = [row for row in rows.get(key[start:], ()) if _get_media_type(row.get_text("photo")) in media_types]
        if matches:
            exact = [row for row in matches if row.get_text("photo").casefold().endswith(path.suffix.casefold())]
            return exact or matches
    return []


def _get_path_key(path: PurePath) -> tuple[str, ...]:
    return (*(normalize_name(part) for part in path.parent.parts if part != path.anchor), get_file_key(path.name))


def _get_media_type(name: str) -> str | None:
    if name.casefold().endswith(tuple(IMAGE_SUFFIXES)):
        return "image"
    return "video" if name.casefold().endswith(tuple(VIDEO_SUFFIXES)) else None
