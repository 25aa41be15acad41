"""Maps class names in label files to maturities. Never by index: datasets number the classes in either order."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from berryscope.detections import MATURITIES
from berryscope.errors import BerryscopeError

IGNORE = "ignore"
_SPELLINGS = {
    "immature": "immature unripe unripened notripe unmature green unblue",
    "semi_mature": "semimature semiripe halfripe halfmature partlyripe partiallyripe turning pink red",
    "mature": "mature ripe ripened fullyripe fullymature blue",
}
_MATURITY_BY_SPELLING = {word: maturity for maturity, words in _SPELLINGS.items() for word in words.split()}


def parse_class_map(pairs: Iterable[str] | None) -> dict[str, str]:
    """Parse the values of repeated `--class NAME=MATURITY` options."""
    mapping = {}
    for pair in pairs or ():
        name, _, maturity = pair.rpartition("=")
        if not name.strip():
            raise BerryscopeError(f"--class {pair}: should be NAME=MATURITY, such as --class purple=semi_mature")
        mapping[name] = maturity
    return mapping


class ClassNameResolver:
    """Resolves the built-in spellings, overridden by the user's `class_map`."""

    def __init__(self, class_map: Mapping[str, str] | None = None) -> None:
        self._overrides: dict[str, str | None] = {}
        self._indices: dict[str, int | None] = {}
        for name, target in (class_map or {}).items():
            maturity = _get_builtin_maturity(target)
            if maturity is None and _normalize_name(target) != IGNORE:
                raise BerryscopeError(f"class {name}={target}: map it to one of {', '.join(MATURITIES)} or {IGNORE}")
            self._overrides[_normalize_name(name)] = maturity

    def is_known(self, name: str) -> bool:
        return _normalize_name(name) in self._overrides or _get_builtin_maturity(name) is not None

    def require_known(self, files_by_name: Mapping[str, Path]) -> None:
        if unknown := sorted(name for name in files_by_name if not self.is_known(name)):
            raise BerryscopeError(
                f"{files_by_name[unknown[0]]}: unknown class names: {', '.join(map(repr, unknown[:10]))}; map each to "
                f"a maturity, such as --class {unknown[0] + '=mature'!r} (or immature, semi_mature, {IGNORE})"
            )

    def get_class_index(self, name: str) -> int | None:
        """Return a known name's index in `MATURITIES`, or None if it is mapped to `IGNORE`."""
        if name not in self._indices:
            maturity = self._overrides.get(_normalize_name(name), _get_builtin_maturity(name))
            self._indices[name] = None if maturity is None else MATURITIES.index(maturity)
        return self._indices[name]


def canonicalize_class_name(name: str) -> str:
    """Return a key that is equal for all spellings of one class."""
    return _get_builtin_maturity(name) or _normalize_name(name)


def resolve_class_name(label: str, attributes: Iterable[object]) -> str:
    """Return `label`, or the maturity among `attributes` if the label is only a fruit word such as blueberry."""
    if _strip_fruit_words(label):
        return label
    values = [value for value in attributes if isinstance(value, str)]
    maturities = {maturity: value for value in values if (maturity := _get_builtin_maturity(value))}
    return maturities.popitem()[1] if len(maturities) == 1 else label


@lru_cache(maxsize=256)
def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


@lru_cache(maxsize=256)
def _strip_fruit_words(name: str) -> str:
    return re.sub(r"(blue)?berr(y|ies)|fruits?", "", _normalize_name(name))


def _get_builtin_maturity(name: str) -> str | None:
    return _MATURITY_BY_SPELLING.get(_strip_fruit_words(name))
