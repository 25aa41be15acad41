"""Infers the fields that format version 1 did not record."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pydantic_core import to_json

from berryscope.reasons import sort_reasons
from berryscope.storage.log.observation import Observation
from berryscope.storage.log.pass_records import PassRecords, get_still_reasons
from berryscope.storage.log.queries import find_first_frame
from berryscope.storage.log.records import Record, add_counts, parse_time, to_epoch_ms
from berryscope.storage.log.store import Store
from berryscope.system.files import compute_sha256

_SAMPLED_FRAMES = 5
_UNDO_WINDOW_S = 5.0
_MAX_PAUSE_S = 1.0
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|tiff?|bmp|webp|hei[cf])$", re.IGNORECASE)


def infer_origin_fields(still: Record) -> Record:
    """Return a synthetic digest and rank, so that stills of a plot with identical boxes and scores count once.

    The earliest ranks highest, because its log date is closest to the capture date.
    """
    if "partial" in still or not still.get("berries") or not _IMAGE_NAME.search(still["source"] or ""):
        return {}
    return {
        "digests": [compute_sha256(to_json([still["plot"], still["berries"]]))],
        "rank": -to_epoch_ms(parse_time(still["time"])),
    }


def infer_reasons(store: Store, pass_records: PassRecords) -> set[str]:
    """Return "gap" and any quality flag of most sampled frames. Reading every frame would slow each report."""
    start, last = pass_records.start, pass_records.last
    if not start or not last:
        return set()
    # A gap straight after the start is the camera starting up.
    reasons = {"gap" for gap in pass_records.gaps if (gap["boot"], gap["seq"]) != (start["boot"], start["seq"] + 1)}
    if start["boot"] == last["boot"]:
        step = (last["seq"] - start["seq"]) / _SAMPLED_FRAMES
        sample_seqs = (start["seq"] + int((index + 0.5) * step) for index in range(_SAMPLED_FRAMES))
        frames = (find_first_frame(store, start["device"], start["boot"], seq, last["seq"]) for seq in sample_seqs)
        flaws = Counter(flaw for frame in frames if frame for flaw in get_still_reasons(frame))
        reasons |= {flaw for flaw, count in flaws.items() if count > _SAMPLED_FRAMES / 2}
    return reasons


def merge_undone_plot_changes(passes: dict[str, Observation], all_records: Iterable[PassRecords]) -> list[Observation]:
    """Merge passes separated by a plot change that was undone within seconds, and void the pass between them."""
    merged_into: dict[str, str] = {}
    for first, undone, resumed in _find_undone_changes(all_records):
        if undone in passes:
            passes[undone] = replace(passes[undone], void=True)
        merged = merged_into.get(first, first)
        if merged in passes and resumed in passes:
            passes[merged], merged_into[resumed] = _merge_passes(passes[merged], passes.pop(resumed)), merged
    return list(passes.values())


def _merge_passes(first: Observation, resumed: Observation) -> Observation:
    return replace(
        first,
        segment_ids=(*first.segment_ids, resumed.id),
        counts=add_counts([first.counts, resumed.counts]),
        seconds=(first.seconds or 0) + (resumed.seconds or 0),
        partial=sort_reasons([*first.partial, *resumed.partial]),
        finished=resumed.finished,
        end_position=resumed.end_position,
    )


def _find_undone_changes(all_records: Iterable[PassRecords]) -> Iterator[tuple[str, str, str]]:
    """Yield the ids of the passes before, during and after each undone plot change, in the order written."""
    by_boot: dict[str, list[tuple[Record, Record]]] = defaultdict(list)
    for pass_records in all_records:
        if pass_records.is_version_1 and pass_records.start and pass_records.last and pass_records.seconds is not None:
            by_boot[pass_records.start["boot"]].append((pass_records.start, pass_records.last))
    for passes in by_boot.values():
        passes.sort(key=lambda records: records[0]["seq"])
        last_undone = None
        for (first, first_end), (undone, undone_end), (resumed, _) in zip(passes, passes[1:], passes[2:], strict=False):
            is_return = first["plot"] == resumed["plot"] != undone["plot"]
            is_return &= first["side"] == undone["side"] == resumed["side"]
            pause_s = max(_compute_interval_s(first_end, undone), _compute_interval_s(undone_end, resumed))
            is_immediate = pause_s < _MAX_PAUSE_S and _compute_interval_s(undone, resumed) < _UNDO_WINDOW_S
            # The short pass between two undone changes is not itself an undone change.
            if is_return and is_immediate and first["id"] != last_undone:
                last_undone = undone["id"]
                yield first["id"], undone["id"], resumed["id"]


def _compute_interval_s(earlier: Record, later: Record) -> float:
    return later["elapsed"] - earlier["elapsed"]
