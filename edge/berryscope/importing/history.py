"""Previous imports of each file in the field log, and which of their values a new import may change."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from berryscope.importing.media.items import MediaItem
from berryscope.storage.log import FieldLog, Observation, Origin
from berryscope.storage.log.corrections import LOGGED_NAME_FIELDS, is_same_name
from berryscope.tables.names import format_truncated_list

_FIELDS = (*LOGGED_NAME_FIELDS, "day")


class ImportHistory:
    """A snapshot of the log at construction. With `overwrite`, every value of an item replaces the logged one."""

    def __init__(self, log: FieldLog, overwrite: bool = False) -> None:
        self._log, self._overwrite, self._counted = log, overwrite, log.reader.get_counted_files()
        current = (observation for observation in log.reader.list_observations() if not observation.replaced)
        self._by_digest = {digest: observation for observation in current for digest in observation.digests}
        self.digests_with_plot = {digest for digest, observation in self._by_digest.items() if observation.plot}
        self._fields_for_new_files: set[str] = set()

    def find_observation(self, origin: Origin) -> Observation | None:
        return next(filter(None, map(self._by_digest.get, origin.digests)), None)

    def is_counted(self, origin: Origin, model: str | None) -> bool:
        """Whether one finished result by `model` covers all files of `origin`."""
        first, *others = (self._counted.get(digest) for digest in origin.digests)
        return first is not None and first.model == model and all(other == first for other in others)

    def register_items(self, items: Sequence[MediaItem]) -> str | None:
        """Call once with all `items` of an import. Return a warning that names those whose logged values are kept.

        A card that was not wiped also holds the files of other plots. So an option for all files, such as --side,
        applies to logged files only if none of `items` is new or has such a value.
        """
        for item in items:
            previous = self.find_observation(item.origin)
            self._fields_for_new_files |= item.default_fields & set(
                _get_logged_values(previous) if previous else _FIELDS
            )
        kept = [item.path for item in items if _find_changes(_get_requested_values(item), self._merge_values(item))]
        message = "imported before, so the logged plot, side, cultivar and date were kept"
        return f"{format_truncated_list(kept)}: {message}" if kept else None

    def fill_metadata(self, item: MediaItem) -> MediaItem:
        """Return `item` with the plot, side, cultivar and date that it has in the log after `apply_corrections`."""
        if not (previous := self.find_observation(item.origin)):
            return item
        values, origin = self._merge_values(item), item.origin
        if "day" not in values:
            origin = replace(origin, captured=previous.time, dated_by="modified")
        elif values["day"] != str(item.day) or origin.dated_by == "modified":
            origin = replace(origin, captured=date.fromisoformat(values["day"]), dated_by="given")
        names: dict[str, Any] = {name: values.get(name) for name in LOGGED_NAME_FIELDS}
        return replace(item, metadata=replace(item.metadata, **names), origin=origin)

    def apply_corrections(self, item: MediaItem) -> bool:
        """Log a correction if `item` adds to or replaces the values of its previous import. Return whether it does."""
        if not (previous := self.find_observation(item.origin)):
            return False
        values = self._merge_values(item)
        changes: dict[str, Any] = _find_changes(values, _get_logged_values(previous))
        if "plot" in changes:  # a move drops the cultivar unless it names one
            changes["cultivar"] = values.get("cultivar")
        if changes.pop("day", None):
            changes["captured"] = item.day
        if changes:
            self._log.append_correction(previous.id, **changes)
        return bool(changes)

    def _merge_values(self, item: MediaItem) -> dict[str, str]:
        """Return the logged values of `item`, updated by those of its own that are permitted."""
        requested = _get_requested_values(item)
        if not (previous := self.find_observation(item.origin)):
            return requested
        values = _get_logged_values(previous)
        for name, text in requested.items():
            if name != "day" and name != "plot" and "plot" in _find_changes(requested, values):
                continue  # it describes another plot
            if not is_same_name(text, values.get(name)) and self._is_permitted(item, previous, name, text):
                if name == "plot" and previous.plot:
                    values.pop("cultivar", None)
                values[name] = text
        return values

    def _is_permitted(self, item: MediaItem, previous: Observation, name: str, text: str) -> bool:
        if self._overwrite:
            return True
        if (
            name == "cultivar"
            and previous.plot
            and not is_same_name(item.metadata.plot or previous.plot, previous.plot)
        ):
            return True  # it moves with the plot
        is_logged = name in _get_logged_values(previous)
        if is_logged and name not in item.explicit_fields:
            return False
        if name in item.default_fields and name in self._fields_for_new_files:
            return False
        # Repeating an earlier import never undoes a correction.
        was_replaced = any(is_same_name(text, str(values.get(name) or "")) for values in previous.earlier_values)
        return not was_replaced or (name == "day" and not is_logged)


def _get_logged_values(observation: Observation) -> dict[str, str]:
    """Return the `_FIELDS` that have a value. A modification time is only a guess, and is omitted."""
    fields = LOGGED_NAME_FIELDS if observation.dated_by == "modified" else _FIELDS
    return {name: str(value) for name in fields if (value := getattr(observation, name))}


def _get_requested_values(item: MediaItem) -> dict[str, str]:
    names = {name: text for name in LOGGED_NAME_FIELDS if (text := getattr(item.metadata, name))}
    is_dated = item.metadata.day or item.origin.dated_by in ("given", "name")
    return names | ({"day": str(item.day)} if is_dated else {})


def _find_changes(new: dict[str, str], old: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in new.items() if not is_same_name(text, old.get(name))}
