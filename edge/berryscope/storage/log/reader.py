"""Queries on a field log that this process has open for writing."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from berryscope.errors import BerryscopeError
from berryscope.storage.log import queries
from berryscope.storage.log.observation import Observation
from berryscope.storage.log.observation_index import ObservationIndex
from berryscope.storage.log.recorder import FINGERPRINT_PREFIX
from berryscope.storage.log.records import Record
from berryscope.storage.log.saved_images import SavedImage, iter_existing_images
from berryscope.storage.log.session import LogSession


class CountedFile(NamedTuple):
    id: str
    """The id of the pass or still."""
    model: str | None


class LogReader:
    """Thread-safe. Each query first waits for the session's pending records, except frames and count increments."""

    def __init__(self, session: LogSession) -> None:
        self._session = session
        self._index, self._index_lock = ObservationIndex(with_images=True), threading.RLock()
        self._open_pass_ids: frozenset[str] = frozenset()

    @contextmanager
    def lock_index(self) -> Iterator[ObservationIndex]:
        """Refresh the observation index and yield it under its lock."""
        with self._index_lock:
            with self._session.lock:
                self._open_pass_ids = frozenset(self._session.open_passes)
            with self._session.open_for_reading() as store:
                self._index.refresh(store)
            yield self._index

    def list_observations(self, plot: str | None = None) -> list[Observation]:
        """Return all stills and closed passes in time order, including void and replaced ones.

        Without `plot`, the same list object is returned until the observations change.
        """
        with self.lock_index() as index:
            observations = index.list_observations(self._open_pass_ids)
        selection = queries.Selection(plots=[plot]) if plot else None
        return [item for item in observations if selection.contains_plot(item.plot)] if selection else observations

    def get_record(self, record_id: str) -> Record | None:
        with self._session.open_for_reading() as store:
            return queries.get_record(store, record_id)

    def list_images(self, observation_id: str) -> list[SavedImage]:
        """Return the images of a pass or still in time order, even if it is void."""
        with self.lock_index() as index:
            observations = index.list_observations(self._open_pass_ids)
            parent = next((item for item in observations if observation_id in item.segment_ids), None)
            parent_ids = parent.segment_ids if parent else [observation_id]
            records = [record for parent_id in parent_ids for record in index.image_records.get(parent_id, ())]
            records.sort(key=lambda record: (record["time"], record["seq"]))
            return list(iter_existing_images(self._session.directory, records, parent, index.timeline))

    def read_overlay(self, observation_id: str) -> bytes | None:
        """Return the latest overlay of a pass or still as JPEG."""
        for image in reversed(self.list_images(observation_id)):
            if image.role == "overlay":
                with suppress(FileNotFoundError):
                    return image.path.read_bytes()
        return None

    def get_counted_files(self, model: str | None = None) -> dict[str, CountedFile]:
        """Return, by digest, the files whose latest finished result is from `model` (None: from any model)."""
        with suppress(BerryscopeError), self._session.open_for_reading() as store:
            rows = store.fetch_rows("SELECT digest, id, model FROM files WHERE ? IS NULL OR model = ?", model, model)
            return {digest: CountedFile(*result) for digest, *result in rows}
        return {}

    def has_counted(self, digest: str, model: str | None = None) -> bool:
        with suppress(BerryscopeError), self._session.open_for_reading() as store:
            rows = store.fetch_rows("SELECT model FROM files WHERE digest = ?", digest)
            return bool(rows) and model in (None, rows[0][0])
        return False

    def list_fingerprints(self) -> list[str]:
        """Return the fingerprint of each file from a watched directory that was logged as a still."""
        with suppress(BerryscopeError), self._session.open_for_reading() as store:
            return [os.fsdecode(unquote_to_bytes(name)) for name in store.list_state_names(FINGERPRINT_PREFIX)]
        return []
