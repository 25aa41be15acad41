"""The names of a plot's sides: their synonyms, opposites and misspellings."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache

from berryscope.storage.log.observation import Observation
from berryscope.tables.names import NameCanonicalizer, normalize_name

_SIDE_PAIRS = (("left", "right"), ("north", "south"), ("east", "west"), ("a", "b"))
OPPOSITE_SIDE = {side: other for pair in _SIDE_PAIRS for side, other in (pair, pair[::-1])}
_SIDE_BY_SPELLING = {spelling: side for side in OPPOSITE_SIDE for spelling in (side, side[0])}
_MIN_SPELLING_SIMILARITY = 0.75


@lru_cache(maxsize=1024)
def _find_standard_side(name: str) -> str | None:
    matches = get_close_matches(normalize_name(name), _SIDE_BY_SPELLING, 1, _MIN_SPELLING_SIMILARITY)
    return _SIDE_BY_SPELLING[matches[0]] if matches else None


def group_passes_by_side(observations: Iterable[Observation]) -> dict[str | None, list[Observation]]:
    """Group passes in their order. An initial or a misspelling of a standard side joins that side."""
    sides: dict[str | None, list[Observation]] = defaultdict(list)
    canonicalize = NameCanonicalizer()
    for observation in observations:
        if observation.kind == "pass":
            name = observation.side
            sides[(_find_standard_side(name) or canonicalize(name).casefold()) if name else None].append(observation)
    return sides


def find_unknown_sides(plots: Iterable[Iterable[Observation]]) -> set[str]:
    """Return the ids of passes whose side is misspelt, or is neither standard nor usual beside a plot's other sides."""
    sides_by_plot = [{name: passes for name, passes in group_passes_by_side(plot).items() if name} for plot in plots]
    plot_counts = Counter(name for sides in sides_by_plot for name in sides)
    min_usual_count, unknown_ids = max(2, max(plot_counts.values(), default=0) / 2), set[str]()
    for sides in sides_by_plot:
        rare = {name for name in sides if name not in OPPOSITE_SIDE and plot_counts[name] < min_usual_count}
        for name, passes in sides.items():
            if name in OPPOSITE_SIDE:
                unknown_ids.update(
                    item.id for item in passes if normalize_name(item.side or "") not in _SIDE_BY_SPELLING
                )
            elif name in rare and (len(sides) > 2 or len(rare) < len(sides)):
                unknown_ids.update(item.id for item in passes)
    return unknown_ids
