"""Applies retakes, recounts and user corrections to observations, independently of the records' arrival order."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import tzinfo

from berryscope.storage.log.observation import Observation, parse_capture_fields
from berryscope.storage.log.records import Record
from berryscope.tables.names import normalize_name

LOGGED_NAME_FIELDS = ("plot", "side", "cultivar")
_DATE_PRIORITIES = {"given": 3, "tags": 2, "name": 1}


def resolve_observations(
    observations: Sequence[Observation],
    retakes: Mapping[str, str],
    corrections: Mapping[str, list[Record]],
    zone: tzinfo | None,
) -> list[Observation]:
    """Return `observations` with `corrections` (keyed by target id) applied and `replaced` set."""
    recounted_ids, predecessors = _find_recounts(observations)
    resolved = []
    for observation in observations:
        results = (observation, *predecessors.get(observation.id, ()))
        if results[1:]:
            observation = _inherit_metadata(observation, sorted(results, key=lambda result: result.logical_timestamp))
        ids = [segment_id for result in results for segment_id in result.segment_ids]
        if applicable := [correction for target_id in ids for correction in corrections.get(target_id, ())]:
            observation = _apply_corrections(observation, applicable, zone)
        resolved.append(observation)
    replaced_ids = recounted_ids | _find_retaken_ids(resolved, retakes)
    return [replace(item, replaced=True) if item.id in replaced_ids else item for item in resolved]


def _find_retaken_ids(observations: Sequence[Observation], retakes: Mapping[str, str]) -> set[str]:
    """Return the ids of stills with a later retake that is not void. `retakes` maps each to the id it supersedes."""
    retaken_ids = set()
    for observation in observations:
        still_id = observation.id
        while not observation.void and still_id in retakes and (still_id := retakes[still_id]) not in retaken_ids:
            retaken_ids.add(still_id)
    return retaken_ids


def _find_recounts(observations: Sequence[Observation]) -> tuple[set[str], dict[str, list[Observation]]]:
    """Return the ids replaced by another result of the same file, and each replacing result's predecessors."""
    results_by_run: dict[str, list[Observation]] = defaultdict(list)
    for result in observations:
        if result.digests:
            results_by_run[result.import_run_id or result.id].append(result)
    best_by_digest: dict[str, list[Observation]] = {}
    recounted_ids: set[str] = set()
    predecessors: dict[str, list[Observation]] = defaultdict(list)
    for results in sorted(results_by_run.values(), key=_rank_import_run, reverse=True):
        results.sort(key=lambda result: result.logical_timestamp[1:])
        digests = [digest for result in results for digest in result.digests]
        preferred = next((best_by_digest[digest] for digest in digests if digest in best_by_digest), None)
        if preferred is None:
            best_by_digest |= dict.fromkeys(digests, results)
            continue
        recounted_ids.update(result.id for result in results)
        if len(preferred) == len(results):  # Otherwise the video was split differently, and no results correspond.
            for new, old in zip(preferred, results, strict=True):
                predecessors[new.id].append(old)
    return recounted_ids, predecessors


def _rank_import_run(results: Sequence[Observation]) -> tuple[bool, int, tuple[int, str, int]]:
    """Return an import run's sort key: finished first, then the most video chapters, then the newest."""
    chapters = {digest for result in results if result.kind == "pass" for digest in result.digests}
    is_finished = all(result.finished for result in results)
    return is_finished, max(len(chapters), 1), max(result.logical_timestamp for result in results)


def is_same_name(first: str | None, second: str | None) -> bool:
    return normalize_name(first or "") == normalize_name(second or "")


def _get_values(observation: Observation) -> Record:
    return {name: getattr(observation, name) for name in (*LOGGED_NAME_FIELDS, "day")}


def _inherit_metadata(current: Observation, results: Sequence[Observation]) -> Observation:
    """Return `current` with the first plot, side, cultivar and date that `results` (oldest first) were assigned.

    A later result replaces a value only if it changes that of the previous result in its own log.
    """
    names: Record = dict.fromkeys(LOGGED_NAME_FIELDS)
    dated, previous_by_log = results[0], dict[str, Observation]()
    for result in results:
        previous = previous_by_log.get(log_id := result.log_id or result.device)
        previous_by_log[log_id] = result
        for name in LOGGED_NAME_FIELDS:
            value = getattr(result, name)
            if value and (not names[name] or (previous and not is_same_name(value, getattr(previous, name)))):
                if name == "plot" and names["plot"]:
                    names["cultivar"] = None
                names[name] = value
            if result.plot and not is_same_name(result.plot, names["plot"]):
                break  # Its side and cultivar belong to another plot.
        priority, best_priority = (_DATE_PRIORITIES.get(item.dated_by, 0) for item in (result, dated))
        # Copying only advances a modification time.
        wins_tie = previous is dated if priority else result.time < dated.time
        if priority > best_priority or (priority == best_priority and wins_tie):
            dated = result
    fields = names | {name: getattr(dated, name) for name in ("time", "day", "dated_by", "time_trusted")}
    is_changed = any(fields[name] != value for name, value in _get_values(current).items())
    return replace(current, **fields, earlier_values=tuple(map(_get_values, results)), corrected=is_changed)


def sort_corrections(corrections: Iterable[Record]) -> list[Record]:
    """Sort by logical timestamp, oldest first. Ties are broken by id, so that all logs agree."""
    return sorted(corrections, key=lambda record: (record["rank"], record["id"]))


def _apply_corrections(observation: Observation, corrections: Sequence[Record], zone: tzinfo | None) -> Observation:
    """Apply the latest correction of each field, so that a move and a void from different logs both take effect."""
    change: Record = {}
    for correction in sort_corrections(corrections):
        if "plot" in correction["change"]:
            change.pop("cultivar", None)
        change |= correction["change"]
    fields: Record = {name: change[name] for name in ("void", *LOGGED_NAME_FIELDS) if name in change}
    if not is_same_name(change.get("plot", observation.plot), observation.plot):
        fields.setdefault("cultivar", None)  # The logged cultivar belongs to the old plot.
    if "captured" in change:
        fields |= parse_capture_fields(change["captured"], "correction", zone)
    changes = (item["change"] | {"day": item["change"].get("captured", "")[:10]} for item in corrections)
    earlier_values = (*observation.earlier_values, _get_values(observation), *changes)
    return replace(observation, **fields, earlier_values=earlier_values, corrected=True)
