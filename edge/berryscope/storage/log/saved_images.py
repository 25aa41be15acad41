"""A log's stored images and clips, with the corrected plot and time of their pass or still."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path

from berryscope.storage.log.observation import Observation
from berryscope.storage.log.observation_index import ObservationIndex
from berryscope.storage.log.queries import SELECT_ALL, Selection
from berryscope.storage.log.records import Record, Role
from berryscope.storage.log.store import Store, get_image_path, open_store
from berryscope.storage.log.timeline import Timeline


@dataclass(frozen=True)
class SavedImage:
    path: Path
    sha256: str
    role: str
    parent_id: str | None
    """The id of its still or pass."""
    plot: str | None
    device: str
    camera: str | None
    model: str | None
    time: datetime
    uncertainty: float | None
    """The model's uncertainty on an unannotated frame."""


def iter_existing_images(
    directory: Path, records: Iterable[Record], parent: Observation | None, timeline: Timeline
) -> Iterator[SavedImage]:
    """Yield the images of `records` whose files are present: already collected, and not evicted."""
    for record in records:
        path = get_image_path(directory, record["sha256"], record.get("suffix", ".jpg"))
        if path.exists():
            yield SavedImage(
                path,
                record["sha256"],
                record["role"],
                parent_id=parent.id if parent else record["of"] or record["pass_id"],
                plot=parent.plot if parent else record["plot"],
                device=record["device"],
                camera=record.get("camera"),
                model=record["model"],
                time=parent.time if parent and parent.dated_by != "clock" else timeline.resolve_time(record)[0],
                uncertainty=record.get("doubt"),
            )


def select_images(index: ObservationIndex, directory: Path, role: Role, selection: Selection) -> list[SavedImage]:
    """Return images oldest first. Overlays and originals of void or replaced observations are excluded."""
    parents, images = index.get_observations_by_id(), list[SavedImage]()
    for parent_id, records in index.image_records.items():
        parent = parents.get(parent_id or "")
        if not parent or parent.is_current or role in ("clean", "clip"):
            matching = (item for item in records if item["role"] == role)
            images += iter_existing_images(directory, matching, parent, index.timeline)
    images = [item for item in images if selection.matches(item.device, item.plot, item.time)]
    return sorted(images, key=lambda item: (item.time, item.sha256))


def list_saved_images(
    store: Store, role: Role = "overlay", selection: Selection = SELECT_ALL, zone: tzinfo | None = None
) -> list[SavedImage]:
    return select_images(ObservationIndex(zone, with_images=True).refresh(store), store.directory, role, selection)


def read_saved_images(
    directory: Path | str, role: Role = "overlay", selection: Selection = SELECT_ALL
) -> list[SavedImage]:
    with open_store(Path(directory)) as store, store.transaction(write=False):
        return list_saved_images(store, role, selection)
