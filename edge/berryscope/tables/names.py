"""Validation, normalization and sorting of user-entered plot, side, camera and cultivar names."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated

from pydantic import StringConstraints

from berryscope.errors import BerryscopeError

MAX_NAME_LENGTH = 200
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH)]

_STRIPPED_CHARACTERS = " .'\"\u2018\u2019"
_SPACE_NOT_BETWEEN_DIGITS = re.compile(r"(?<!\d) | (?!\d)")
_INTEGER = re.compile(r"0*(\d+)(\.0)?")


def clean_name(text: object, kind: str = "plot") -> str | None:
    """Return `text` stripped, or None if it is empty. Raise if it is too long; `kind` names it in the error."""
    name = "" if text is None else str(text).strip()
    if len(name) > MAX_NAME_LENGTH:
        raise BerryscopeError(f"the {kind}'s name {name[:20]!r}... has over {MAX_NAME_LENGTH} characters; shorten it")
    return name.encode(errors="replace").decode() or None  # a file name can contain undecodable bytes


@lru_cache(maxsize=1 << 16)
def normalize_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, spacing, Unicode form, quotes and number formatting.

    `Row 1` equals `row1`, and `0101` equals `101` and `101.0`. But `1 11` is not `11 1`, and `1.1` is not `1.10`.
    """
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).replace("\u2019", "'")
    visible = "".join(character for character in folded if unicodedata.category(character) != "Cf")
    key = _SPACE_NOT_BETWEEN_DIGITS.sub("", " ".join(visible.split()).strip(_STRIPPED_CHARACTERS))
    number = _INTEGER.fullmatch(key)
    return number[1] if number else key or name


def natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that compares digit runs as integers, so that 2 precedes 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]


class NameCanonicalizer:
    """Maps each name to the first spelling seen with the same `normalize_name` key."""

    def __init__(self) -> None:
        self._spelling_by_key: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        return self._spelling_by_key.setdefault(normalize_name(name), name)


def format_truncated_list(items: Sequence[object], max_items: int = 3) -> str:
    """Join up to `max_items` of `items`, as in `a, b, c and 7 more`."""
    omitted_count = len(items) - max_items
    return ", ".join(map(str, items[:max_items])) + (f" and {omitted_count} more" if omitted_count > 0 else "")
