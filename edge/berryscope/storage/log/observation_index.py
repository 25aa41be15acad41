"""An in-memory index of a log's passes and stills, updated incrementally."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import tzinfo

from berryscope.storage.log import queries, version1
from berryscope.storage.log.corrections import resolve_observations
from berryscope.storage.log.observation import Observation
from berryscope.storage.log.pass_records import PassRecords, build_still_observation, extract_cluster_traits
from berryscope.storage.log.records import Record
from berryscope.storage.log.redaction import redact_paths
from berryscope.storage.log.store import Store
from berryscope.storage.log.timeline import Timeline

_KINDS = ("boot", "clock", "pass_start", "pass_end", "gap", "still", "correction")


class ObservationIndex:
    """Days are computed in `zone`, by default the local time zone."""

    def __init__(self, zone: tzinfo | None = None, with_images: bool = False) -> None:
        self.zone, self._with_images = zone, with_images
        self._reset()

    def _reset(self) -> None:
        self.timeline = Timeline()
        self.image_records: dict[str | None, list[Record]] = defaultdict(list)
        """Keyed by the id of their still or pass."""
        self.max_correction_timestamp = 0

        self._pass_records: dict[str, PassRecords] = defaultdict(PassRecords)
        self._stills: dict[str, Record] = {}
        self._corrections: dict[str, list[Record]] = defaultdict(list)
        self._last_seqs: dict[int, int] = {}
        self._generation: object = None
        self._cache: dict[str, Observation | None] = {}
        self._resolved: list[Observation] | None = None
        self._excluded_ids: Collection[str] = ()

    def refresh(self, store: Store) -> ObservationIndex:
        """Read the records added since the last call. Call it inside a transaction."""
        # Collected and recovered records may be inserted anywhere. Only the writer thread strictly appends.
        generation = store.get_state("log_id"), store.get_state("merges")
        last_seqs = dict(store.fetch_rows("SELECT key, last_seq FROM boots"))
        if generation != self._generation:
            self._reset()
            records = self._read_all_records(store)
        else:
            updated_keys = [key for key, last in last_seqs.items() if last > self._last_seqs.get(key, 0)]
            batches = (queries.iter_events_after(store, key, self._last_seqs.get(key, 0)) for key in updated_keys)
            records = (record for batch in batches for record in batch)
        changed_ids = set()
        self._generation = None  # If reading fails halfway, the next call rebuilds the index.
        for record in records:
            self._add_record(redact_paths(record) if record.get("source") else record)
            changed_ids.add(record["pass_id"])
        for pass_id in changed_ids & self._pass_records.keys():
            if (pass_records := self._pass_records[pass_id]).is_version_1:
                pass_records.inferred_reasons = version1.infer_reasons(store, pass_records)
        self._generation, self._last_seqs = generation, last_seqs
        return self

    def _read_all_records(self, store: Store) -> Iterator[Record]:
        for kind in (*_KINDS, "picture") if self._with_images else _KINDS:
            yield from queries.iter_events(store, kind)
        yield from queries.iter_last_increments(store)

    def _add_record(self, record: Record) -> None:
        kind, pass_id = record["kind"], record["pass_id"]
        if kind in ("pass_start", "berries", "pass_end", "gap") and pass_id:
            self._pass_records[pass_id].add_record(record)
            self._cache.pop(pass_id, None)
            if pass_id not in self._excluded_ids:
                self._resolved = None
        elif kind == "still":
            record |= version1.infer_origin_fields(record)
            record.pop("berries", None)  # The boxes are most of its size.
            record["clusters"] = extract_cluster_traits(record.get("clusters", []))
            self._stills[record["id"]], self._resolved = record, None
        elif kind == "correction":
            self._corrections[record["of"]].append(record)
            self.max_correction_timestamp, self._resolved = max(self.max_correction_timestamp, record["rank"]), None
        elif kind in ("boot", "clock"):
            self.timeline.add_record(record)
            self._cache, self._resolved = {}, None
        elif kind == "picture" and self._with_images:
            self.image_records[record["of"] or pass_id].append(record)

    def list_observations(self, excluded_ids: Collection[str] = ()) -> list[Observation]:
        """Return observations in time order, void and replaced ones too; the same list object until they change."""
        if self._resolved is None or excluded_ids != self._excluded_ids:
            retakes = {still_id: still["supersedes"] for still_id, still in self._stills.items() if still["supersedes"]}
            observations = [*self._build_passes(excluded_ids), *self._build_stills()]
            observations = resolve_observations(observations, retakes, self._corrections, self.zone)
            self._resolved, self._excluded_ids = sorted(observations, key=_get_sort_key), excluded_ids
        return self._resolved

    def has_observation(self, id: str) -> bool:
        return id in self._pass_records or id in self._stills

    def get_observations_by_id(self) -> dict[str, Observation]:
        """Map every segment id to its observation."""
        return {
            segment_id: item for item in self.list_observations(self._excluded_ids) for segment_id in item.segment_ids
        }

    def _build_passes(self, excluded_ids: Collection[str]) -> list[Observation]:
        for pass_id in self._pass_records.keys() - self._cache.keys():
            self._cache[pass_id] = self._pass_records[pass_id].to_observation(self.timeline, self.zone)
        passes = {
            pass_id: item
            for pass_id in self._pass_records
            if pass_id not in excluded_ids and (item := self._cache[pass_id])
        }
        return version1.merge_undone_plot_changes(passes, self._pass_records.values())

    def _build_stills(self) -> Iterator[Observation]:
        for still_id, still in self._stills.items():
            item = self._cache.get(still_id) or build_still_observation(still, self.timeline, self.zone)
            self._cache[still_id] = item
            yield item


def increment_merge_count(store: Store) -> None:
    """Invalidate every `ObservationIndex` of this log, after records were inserted out of order."""
    store.set_state("merges", (store.get_state("merges") or 0) + 1)


def _get_sort_key(item: Observation) -> tuple[object, ...]:
    boot, _, seq = item.id.rpartition(":")
    return item.time, boot, len(seq), seq
