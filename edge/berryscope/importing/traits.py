"""Logs the cluster traits of imported images, once per image."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from berryscope.analysis.trait_statistics import PhenotypedImage, TraitRow
from berryscope.importing.history import ImportHistory
from berryscope.importing.media import MediaItem
from berryscope.storage.log import FieldLog
from berryscope.storage.log.observation import CLUSTER_TRAITS
from berryscope.storage.log.stills import write_still


class TraitImporter:
    def __init__(self, log: FieldLog, provenance: Mapping[str, Any], items: Sequence[MediaItem]) -> None:
        self._log, self._provenance, self._history = log, provenance, ImportHistory(log)
        if warning := self._history.register_items(items):
            logging.getLogger(__name__).warning("%s; `berryscope log move` changes them", warning)

    def import_images(
        self,
        items: Sequence[MediaItem],
        images: Sequence[PhenotypedImage],
        rows: Sequence[TraitRow],
        overlays: Sequence[bytes],
    ) -> None:
        """Log one image, or all views of a cluster, as one still, so that reports count the cluster once."""
        sort_keys = [
            (not image.incomplete_reasons, image.phenotype.clusters[0].count if image.phenotype.clusters else 0)
            for image in images
        ]
        best_index = sort_keys.index(max(sort_keys))
        image, digests = images[best_index], [digest for item in items for digest in item.origin.digests]
        item = replace(items[best_index], origin=replace(items[best_index].origin, digests=digests))
        result = image.phenotype.to_json()
        if item.metadata.cluster:
            result["clusters"] = [
                {name: row[name] for name in ("cluster", "views", *CLUSTER_TRAITS, "photos")} for row in rows
            ]
        self._history.apply_corrections(item)
        if not self._is_logged(item, result):
            item = self._history.fill_metadata(item)
            write_still(
                self._log,
                {**result, "cultivar": item.metadata.cultivar},
                image.incomplete_reasons,
                overlays[best_index],
                plot=item.metadata.plot,
                side=item.metadata.side,
                source=str(image.path),
                provenance=self._provenance,
                origin=item.origin,
            )

    def _is_logged(self, item: MediaItem, result: TraitRow) -> bool:
        """Whether the log has the same traits. New settings or a new calibration change them, and replace the still."""
        previous = self._history.find_observation(item.origin)
        if not previous or not self._history.is_counted(item.origin, self._provenance["model"]):
            return False
        return _extract_trait_values(self._log.reader.get_record(previous.id) or result) == _extract_trait_values(
            result
        )


def _extract_trait_values(result: TraitRow) -> list[Any]:
    return [
        result["counts"],
        *([cluster.get(trait) for trait in CLUSTER_TRAITS] for cluster in result.get("clusters", ())),
    ]
