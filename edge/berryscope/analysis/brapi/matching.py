"""Matching of the log's plots and Berryscope's traits to the server's observation units and variables."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from berryscope.analysis.brapi.client import ObservationUnit, ObservationVariable
from berryscope.analysis.trait_statistics import PLOT_TRAITS
from berryscope.errors import BerryscopeError
from berryscope.tables.names import normalize_name

SENDABLE_TRAITS = ("ripe_percent", *PLOT_TRAITS)


def match_plots(
    plots: Collection[str], units: Sequence[ObservationUnit], match_field: str | None = None
) -> dict[str, ObservationUnit]:
    """Map `plots` to `units` by `match_field`, or by the field with most matches.

    All plots use one field, because plot 101 may be one unit's number and another's id.
    """
    fields = [match_field] if match_field else ["name", "number", "id"]
    matches = {field: _match_by_field(field, plots, units) for field in fields}
    (best_field, best), *alternatives = sorted(matches.items(), key=lambda match: -len(match[1]))
    if not best:
        raise BerryscopeError(
            f"none of the log's plots, such as {min(plots)!r}, is in the study, whose first plot is {units[0].name!r}; "
            "check --study, or move the results to the study's plots with `berryscope log`"
        )
    for field, alternative in alternatives:
        if len(alternative) == len(best) and alternative != best:
            raise BerryscopeError(f"the log's plots match the study's by {best_field} or by {field}; pass --match")
    return best


def _match_by_field(field: str, plots: Iterable[str], units: Sequence[ObservationUnit]) -> dict[str, ObservationUnit]:
    keyed = [(normalize_name(value), unit) for unit in units if (value := getattr(unit, field))]
    key_counts = Counter(key for key, _ in keyed)
    unique = {key: unit for key, unit in keyed if key_counts[key] == 1}
    return {plot: unique[normalize_name(plot)] for plot in plots if normalize_name(plot) in unique}


def match_traits(variables: Sequence[ObservationVariable], pairs: Sequence[str]) -> dict[str, ObservationVariable]:
    """Map traits to `variables` by TRAIT=VARIABLE `pairs` or, without any, by the variables' names and synonyms."""
    matched = {}
    for pair in pairs:
        trait, _, name = (part.strip() for part in pair.partition("="))
        if trait not in SENDABLE_TRAITS or not name:
            raise BerryscopeError(f"--variable {pair}: expected TRAIT=VARIABLE; traits: {', '.join(SENDABLE_TRAITS)}")
        matches = [variable for variable in variables if variable.id == name] or _find_variables(variables, name)
        if len(matches) != 1:
            raise BerryscopeError(f"--variable {pair}: matches {len(matches)} of the server's variables; pass an id")
        matched[trait] = matches[0]
    if not pairs:
        candidates = {trait: _find_variables(variables, trait) for trait in SENDABLE_TRAITS}
        matched = {trait: matches[0] for trait, matches in candidates.items() if len(matches) == 1}
    if not matched:
        raise BerryscopeError(
            "no variable on the server has the name of a Berryscope trait; "
            "pass a mapping such as --variable 'ripe_percent=Ripe fruit %'"
        )
    if len({variable.id for variable in matched.values()}) < len(matched):
        raise BerryscopeError("two traits map to one variable; pass a different --variable for each")
    return matched


def _find_variables(variables: Sequence[ObservationVariable], name: str) -> list[ObservationVariable]:
    def is_match(variable: ObservationVariable) -> bool:
        # Breedbase appends the ontology term to the name: "ripe share|CO_123:0000456".
        aliases = (variable.name, *(variable.name or "").split("|"), *(variable.synonyms or ()))
        return any(_normalize_variable_name(alias) == _normalize_variable_name(name) for alias in aliases if alias)

    return list(filter(is_match, variables))


def _normalize_variable_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())
