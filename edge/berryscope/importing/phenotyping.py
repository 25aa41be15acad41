"""Batch phenotyping: runs the model on each image, and merges the views of each cluster into one row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

import numpy as np

from berryscope.analysis.trait_statistics import CLUSTER_COLUMNS, ClusterTable, PhenotypedImage
from berryscope.errors import BerryscopeError
from berryscope.importing.image_batch import ImageBatch
from berryscope.importing.media import MediaItem, SkippedFile
from berryscope.importing.traits import TraitImporter
from berryscope.phenotype import Phenotyper
from berryscope.pictures.quality import assess_quality, require_usable
from berryscope.storage.log import FieldLog
from berryscope.storage.log.pass_records import get_still_reasons
from berryscope.storage.log.stills import encode_overlay


def phenotype_images(
    groups: Sequence[Sequence[MediaItem]],
    batch: ImageBatch,
    phenotyper: Phenotyper,
    table: ClusterTable,
    skipped: list[SkippedFile],
    log_directory: Path | None,
    on_image: Callable[[MediaItem, PhenotypedImage, np.ndarray], None],
) -> None:
    """Measure the images of `batch`, and add the clusters to `table` and to the log in `log_directory`, if any.

    Each of `groups` is one image or the views of one cluster. Unreadable and unusable files are appended to `skipped`.
    """
    unread = {item.path: item for group in groups for item in group}
    group_indices = {item: index for index, group in enumerate(groups) for item in group}

    def measure_images() -> Iterator[tuple[MediaItem, PhenotypedImage, bytes]]:
        for path, bgr in batch:
            item = unread.pop(path)
            try:
                quality_flags = require_usable(assess_quality(bgr))
            except BerryscopeError as error:
                skipped.extend(SkippedFile.from_error([path], error))
                batch.report_error(f"{path}: {skipped[-1].reason}")
                continue
            phenotype = phenotyper.measure(bgr, item.metadata.cultivar)
            image = PhenotypedImage(path, phenotype, get_still_reasons({**phenotype.to_json(), "flaws": quality_flags}))
            on_image(item, image, bgr)
            yield item, image, encode_overlay(bgr, phenotype) if log_directory else b""

    with FieldLog(log_directory) if log_directory else nullcontext() as log:
        importer = TraitImporter(log, phenotyper.provenance, list(group_indices)) if log else None
        for _, views in groupby(measure_images(), lambda view: group_indices[view[0]]):
            items, images, overlays = zip(*views, strict=True)
            rows = table.add_images(_merge_metadata(items, {*CLUSTER_COLUMNS, *phenotyper.provenance}), images)
            if importer:
                importer.import_images(items, images, rows, overlays)
    skipped.extend(SkippedFile(path, "could not be read") for path in unread)


def _merge_metadata(views: Sequence[MediaItem], reserved_columns: set[str]) -> dict[str, str]:
    """Return a cluster's metadata columns. Where its `views` differ in an extra column, all values are listed."""
    values: dict[str, dict[str, None]] = {}
    for view in views:
        side = {"side": view.metadata.side} if view.metadata.side else {}
        for header, text in {**side, **view.metadata.extra_columns}.items():
            values.setdefault(f"sheet_{header}" if header in reserved_columns else header, {})[text] = None
    first, extra_columns = views[0], {header: "; ".join(filter(None, texts)) for header, texts in values.items()}
    return {**first.metadata.names, **extra_columns, "date": first.day.isoformat(), "dated_by": first.origin.dated_by}
