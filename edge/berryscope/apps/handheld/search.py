"""Plot search by ID, partial ID, cultivar or field position such as "row 2"."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from berryscope.tables.names import normalize_name

_Tokens = tuple[str, ...]
_LABELS = {"block": "block", "rep": "rep", "replicate": "rep", "range": "range", "row": "row", "col": "col"}
_LABELS |= {"column": "col"}
_EXACT, _SAME_TOKENS, _ID_TOKENS, _ID_PREFIX, _WHOLE_TOKENS, _SUBSTRING = range(6)
"""Match ranks, best first."""


class PlotMatches(NamedTuple):
    plots: list[str]
    """Sorted by rank, then in list order."""
    exact_match: str | None
    """The plot whose ID equals the query, if that is unambiguous."""


def search_plots(query: str, details_by_id: Mapping[str, str]) -> PlotMatches:
    key, query_tokens = normalize_name(query), _tokenize_text(query)
    ranks = {}
    for plot, details in details_by_id.items():
        is_exact = normalize_name(plot) == key
        rank = _EXACT if is_exact else _rank_match(query_tokens, _tokenize_text(plot), _tokenize_text(details))
        if rank is not None:
            ranks[plot] = rank
    plots = sorted(ranks, key=ranks.__getitem__)
    best = [plot for plot in plots[:2] if ranks[plot] == ranks[plots[0]] <= _SAME_TOKENS]
    return PlotMatches(plots, best[0] if len(best) == 1 else None)


@lru_cache(maxsize=1 << 17)
def _tokenize_text(text: str) -> _Tokens:
    """Split into letter or digit runs without accents, apostrophes or leading zeros: O'Néal B07 -> oneal, b, 7."""
    plain = "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))
    runs = re.findall(r"\d+|[^\W\d_]+", re.sub(r"['\u2019]", "", plain))
    return tuple(run.lstrip("0") or "0" for run in runs)


def _rank_match(query_tokens: _Tokens, id_tokens: _Tokens, detail_tokens: _Tokens) -> int | None:
    if not query_tokens:
        return None
    if query_tokens == id_tokens:
        return _SAME_TOKENS
    if _contains_sequence(id_tokens, query_tokens):
        return _ID_TOKENS
    if " ".join(id_tokens).startswith(" ".join(query_tokens)):
        return _ID_PREFIX
    rank, rest = _WHOLE_TOKENS, list(query_tokens)
    while rest:
        token = rest.pop(0)
        if token in _LABELS and rest and _LABELS[token] in detail_tokens:  # "row 2" is not row 12, nor column 2
            if not _contains_sequence(detail_tokens, (_LABELS[token], rest.pop(0))):
                return None
        elif len(token) == 1 and token.isalpha() and rest and rest[0].isdigit():  # "B1" is not Bluecrop in row 1
            if f"{token} {rest.pop(0)}" not in " ".join(id_tokens):
                return None
            rank = _SUBSTRING
        elif token not in id_tokens and token not in detail_tokens:
            if token not in " ".join(id_tokens) and (token.isdigit() or token not in "".join(detail_tokens)):
                return None
            rank = _SUBSTRING
    return rank


def _contains_sequence(tokens: _Tokens, sequence: _Tokens) -> bool:
    return f" {' '.join(sequence)} " in f" {' '.join(tokens)} "
