"""Selection of the weight and date columns of a table of weighings. Ambiguous columns are named, never guessed."""

import math
import re
from collections.abc import Mapping, Sequence

from berryscope.errors import BerryscopeError
from berryscope.tables.dates import parse_date_candidates
from berryscope.tables.spreadsheets import Table, TableRow

POUND_KG, OUNCE_KG = 0.45359237, 0.45359237 / 16
KILOGRAMS_BY_UNIT = {
    **dict.fromkeys(("kg", "kgs", "kilo", "kilos", "kilogram", "kilograms"), 1.0),
    **dict.fromkeys(("g", "gr", "gram", "grams"), 0.001),
    **dict.fromkeys(("lb", "lbs", "pound", "pounds"), POUND_KG),
    **dict.fromkeys(("oz", "ounce", "ounces"), OUNCE_KG),
}
_HARVEST_WORDS = {"harvest", "harvested", "pick", "picked", "picking"}
_NET_WORDS = {"net", "nett", "netto"}
_PLOT_WEIGHT_WORDS = {"weight", "wt", "mass", "yield", "total", "fruit", "in", "of", *_HARVEST_WORDS, *_NET_WORDS}
_SAMPLE_WORDS = {"sample", "berry", "per", "mean", "average", "avg", "price", "ha", "acre"}
_CONTAINER_WORDS = {"tray", "trays", "crate", "crates", "bucket", "buckets", "box", "boxes", "lug", "lugs", "flats"}


def split_header(header: str) -> set[str]:
    """Return the lowercase words of `header`, as in `NetWeight (kg)` or `weightkg`, without "per plot"."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).casefold()
    text = re.sub(r"(per|/)?[\W_]*plot", " ", re.sub(r"(?<=[a-z]{3})(weight|(kg|lbs?)$)", r" \1", text))
    return set(re.findall(r"[^\W\d_]+|\d+", text))


def select_weight_columns(table: Table) -> dict[str, float]:
    """Return the headers whose sum is a row's net weight, each with its factor to kilograms (negative for a tare)."""
    words = {header: split_header(header) for header in table.headers}
    words = {header: tokens for header, tokens in words.items() if "tare" in tokens or not tokens & _SAMPLE_WORDS}
    units = {header: tokens & KILOGRAMS_BY_UNIT.keys() for header, tokens in words.items()}
    if not any(units.values()):
        raise BerryscopeError(
            f"{table.name}: has no column of plot weights whose header names a unit "
            f"(it has {', '.join(table.headers)}); name it 'kg', 'g' or 'lb'"
        )
    headers = [header for header in words if words[header] & _NET_WORDS] or [
        header for header in words if units[header] or words[header] & {"tare", "gross"}
    ]
    if all(len(units[header]) == 1 for header in headers):
        factors = {header: KILOGRAMS_BY_UNIT[min(units[header])] for header in headers}
        qualifiers = {" ".join(words[header] - units[header] - _PLOT_WEIGHT_WORDS): header for header in headers}
        has_containers = any(tokens & _CONTAINER_WORDS for tokens in words.values())  # the tare may be per container
        if len(headers) == 2 and qualifiers.keys() == {"gross", "tare"} and not has_containers:
            return factors | {qualifiers["tare"]: -factors[qualifiers["tare"]]}
        if qualifiers.keys() == {""} and (selected := _combine_units(table.rows, factors)):
            return selected
    raise BerryscopeError(
        f"{table.name}: the fruit's net weight is ambiguous in {', '.join(map(repr, headers))}; "
        "put it in one column named 'net kg', 'net g' or 'net lb', with one row per plot and date"
    )


def _combine_units(rows: Sequence[TableRow], factors: Mapping[str, float]) -> dict[str, float] | None:
    """Accept one weight in several units, or whole pounds with the remaining ounces."""
    headers = sorted(factors, key=factors.__getitem__, reverse=True)
    values = [[row.parse_float(header) or 0 for header in headers] for row in rows]
    kilograms = [[value * factors[header] for header, value in zip(headers, row, strict=True)] for row in values]
    if all(math.isclose(min(row), max(row), rel_tol=0.05) for row in kilograms):
        return {headers[0]: factors[headers[0]]}
    is_compound = sorted(factors.values()) == [OUNCE_KG, POUND_KG]
    return dict(factors) if is_compound and all(pounds % 1 == 0 and oz < 16 for pounds, oz in values) else None


def select_date_column(table: Table) -> str | None:
    """Return the header of the harvest date, which is recognized by its words or by the column's values."""

    def is_date_column(header: str) -> bool:
        texts = [text for row in table if (text := row.get_optional_text(header))]
        has_dates = any(not re.fullmatch(r"[\d.,]{1,7}", text) and parse_date_candidates(text) for text in texts[:20])
        return has_dates or bool(split_header(header) & {"date", "day"})

    headers = [header for header in table.headers if header != table.columns["plot"] and is_date_column(header)]
    headers = (
        [header for header in headers if split_header(header) & _HARVEST_WORDS]
        or [header for header in headers if split_header(header) == {"date"}]
        or headers
    )
    if len(headers) > 1:
        raise BerryscopeError(
            f"{table.name}: the harvest date is ambiguous in {', '.join(map(repr, headers))}; "
            "keep one date column, or name only one 'harvest date'"
        )
    return next(iter(headers), None)
