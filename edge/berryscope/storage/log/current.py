"""Records for export: corrected, and without those of void or replaced observations."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import tzinfo
from pathlib import Path

from pydantic_core import from_json, to_json

from berryscope.storage.log.observation import Observation
from berryscope.storage.log.observation_index import ObservationIndex
from berryscope.storage.log.origin import format_capture_time
from berryscope.storage.log.queries import SELECT_ALL, Selection
from berryscope.storage.log.records import Record, parse_time
from berryscope.storage.log.redaction import redact_paths
from berryscope.storage.log.store import Store, open_store


def iter_current_lines(
    store: Store,
    selection: Selection = SELECT_ALL,
    kinds: Sequence[str] = (),
    superseded: bool = False,
    zone: tzinfo | None = None,
) -> Iterator[bytes]:
    """Yield records as JSON, boot by boot, in an order independent of how the log was collected.

    With `superseded`, yield every record as it was written.
    """
    observations = {} if superseded else ObservationIndex(zone).refresh(store).get_observations_by_id()
    query = f"SELECT {store.decoder.columns} FROM records r WHERE boot_key = ? "
    query += f"AND kind IN ({','.join('?' * len(kinds))}) ORDER BY seq" if kinds else "ORDER BY seq"
    unmodified_contexts: set[int] = set()  # contexts whose frames are exported unchanged, without parsing
    for boot_key, device in store.fetch_rows(
        "SELECT key, device FROM boots b ORDER BY device, "
        "(SELECT time FROM records WHERE boot_key = b.key ORDER BY seq LIMIT 1), boot"
    ):
        if selection.devices and device not in selection.devices:
            continue
        for row in store.db.execute(query, (boot_key, *kinds)):
            if not (line := store.decoder.decode_line(row)):
                continue
            context_key, is_frame = row[2], row[3].startswith(b"frame")
            if is_frame and context_key in unmodified_contexts:
                yield line
                continue
            record = from_json(line)
            parent = _find_parent(record, observations)
            if not _is_selected(record, parent, selection):
                continue
            redacted = record if superseded or is_frame else redact_paths(record)  # versions 1 and 2 stored full paths
            if parent and parent.corrected:
                yield to_json(_correct_record(redacted, parent))
                continue
            if is_frame and not (selection.since or selection.until):
                unmodified_contexts.add(context_key)
            yield line if redacted == record else to_json(redacted)


def _is_selected(record: Record, parent: Observation | None, selection: Selection) -> bool:
    if (parent and not parent.is_current) or not selection.contains_plot(parent.plot if parent else record["plot"]):
        return False
    return selection.contains_time(parent.time if parent and parent.dated_by != "clock" else parse_time(record["time"]))


def _find_parent(record: Record, observations: Mapping[str, Observation]) -> Observation | None:
    """Return the pass or still that `record` belongs to."""
    if record["kind"] == "still":
        return observations.get(record["id"])
    return observations.get((record["kind"] == "picture" and record["of"]) or record["pass_id"])


def _correct_record(record: Record, parent: Observation) -> Record:
    record.update(plot=parent.plot, side=parent.side)
    if record["kind"] in ("still", "pass_start", "pass_end") and (parent.cultivar or "cultivar" in record):
        record["cultivar"] = parent.cultivar
    if parent.dated_by == "correction":
        record.update(captured=format_capture_time(parent.time), dated_by="given")
    elif "captured" in record:  # It may come from another result of the same file.
        record.update(captured=format_capture_time(parent.time), dated_by=parent.dated_by)
    return record


def read_records(
    directory: Path | str, selection: Selection = SELECT_ALL, superseded: bool = False
) -> Iterator[Record]:
    with open_store(Path(directory)) as store, store.transaction(write=False):
        yield from map(from_json, iter_current_lines(store, selection, superseded=superseded))
