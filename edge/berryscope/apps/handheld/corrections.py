"""Expands a correction from the page into log corrections, including those of the passes that it conflicts with."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from berryscope.analysis.totals import compute_plot_totals
from berryscope.storage.log import Observation
from berryscope.storage.log.queries import Selection
from berryscope.tables.names import normalize_name

ConflictAction = Literal["replace", "swap", "keep"]
Correction = tuple[Observation, dict[str, Any]]
"""An observation, and its new field values."""


def plan_corrections(
    correction: Correction, observations: Iterable[Observation], action: ConflictAction | None
) -> tuple[list[Correction], list[Observation]]:
    """Return the corrections to log, or else the conflicting passes, for which the user must choose an `action`."""
    original, changes = correction
    corrected = replace(original, **{name: changes[name] for name in ("void", "plot", "side") if name in changes})
    is_new_at_target = original.void or not _is_same_side(original, corrected)
    conflicts = _find_conflicts(corrected, observations) if is_new_at_target and original.kind == "pass" else []
    if action is None:
        return ([], conflicts) if conflicts else ([correction], [])
    other_changes = {"void": True} if action == "replace" else invert_changes(correction)
    return [correction, *((other, other_changes) for other in conflicts if action != "keep")], []


def invert_changes(correction: Correction) -> dict[str, Any]:
    original, changes = correction
    return {name: getattr(original, name) for name in changes}


def _is_same_side(first: Observation, second: Observation) -> bool:
    """A pass without a side covers the whole plot, and so both sides."""
    is_same_plot = normalize_name(first.plot or "") == normalize_name(second.plot or "")
    return is_same_plot and not (first.side and second.side and first.side.casefold() != second.side.casefold())


def _find_conflicts(corrected: Observation, observations: Iterable[Observation]) -> list[Observation]:
    """Return the passes of the same side and survey round, which the totals would average with `corrected`."""
    passes = {item.id: item for item in observations if item.kind == "pass"} | {corrected.id: corrected}
    totals = compute_plot_totals(passes.values(), selection=Selection(plots=[corrected.plot or ""]))
    rounds = ([key for item in total.observations for key in item.segment_ids] for total in totals)
    round_ids = next((ids for ids in rounds if corrected.id in ids), [])
    others = (item for item in passes.values() if item.id in round_ids and item is not corrected)
    return [item for item in others if _is_same_side(corrected, item)]
