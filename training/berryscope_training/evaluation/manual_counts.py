"""Reads a spreadsheet of manual berry counts per image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from berryscope.errors import BerryscopeError
from berryscope.pictures import find_pictures
from berryscope.tables.names import normalize_name
from berryscope.tables.spreadsheets import HEADER_ALIASES, TableRow, read_table
from berryscope_training.datasets.split import infer_source_photo
from berryscope_training.evaluation.threshold import CountedImage

MAX_BERRY_COUNT = 100_000
_COUNT_HEADERS = ("manual count", "true count", "actual count", "count", "counts", "berry count", "berries", "total")


def read_manual_counts(spreadsheet: Path, image_paths: Sequence[Path]) -> tuple[list[CountedImage], list[str]]:
    """Return the counted images under `image_paths`, and warnings about rows without a count.

    A row names its image in any letter case, with or without the extension, and with enough directories to be unique.
    """
    by_name = defaultdict(list)
    for path in find_pictures(image_paths):
        for name in {normalize_name(path.name), normalize_name(path.stem)}:
            by_name[name].append(path)
    counted: dict[Path, tuple[TableRow, int]] = {}
    warnings = []
    for row in read_table(spreadsheet, {"photo": (*HEADER_ALIASES["photo"], "frame"), "hand count": _COUNT_HEADERS}):
        if (berry_count := row.parse_int("hand count")) is None:
            warnings.append(f"{row.location}: has no count, and is left out")
            continue
        if not 0 <= berry_count <= MAX_BERRY_COUNT:
            raise BerryscopeError(f"{row.location}: {berry_count} is not a valid count; correct or clear the cell")
        first, _ = counted.setdefault(_find_image(row, by_name, image_paths), (row, berry_count))
        if first is not row:
            raise BerryscopeError(f"{row.location}: counts the image of line {first.line_number} again; keep one row")
    images = [CountedImage(path, n, str(path.parent / infer_source_photo(path))) for path, (_, n) in counted.items()]
    return images, warnings


def _find_image(row: TableRow, by_name: dict[str, list[Path]], image_paths: Sequence[Path]) -> Path:
    *directories, name = map(normalize_name, row.get_text("photo").replace("\\", "/").split("/"))
    matches = by_name.get(name, [])
    for depth, directory in enumerate(reversed(directories)):
        if len(matches) > 1:
            narrowed = [path for path in matches if normalize_name(Path(*path.parts[: -1 - depth]).name) == directory]
            matches = narrowed or matches
    if not matches:
        raise BerryscopeError(
            f"{row.location}: there is no image {row.get_text('photo')!r} in {', '.join(map(str, image_paths))}; "
            "correct the name, or pass the directory that contains it"
        )
    if len(matches) > 1:
        raise BerryscopeError(f"{row.location}: could be {matches[0]} or {matches[1]}; add its directory and extension")
    return matches[0]
