"""Plot names from QR labels and barcodes in the images."""

import math
import re
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
import zxingcpp

from berryscope.camera import Frame, open_camera
from berryscope.errors import BerryscopeError
from berryscope.importing.media.items import ImportPlan, MediaItem, MetadataOptions, ProgressTracker, SkippedFile
from berryscope.importing.media.path_metadata import get_card_directory
from berryscope.pictures.opening import open_image
from berryscope.storage.log.plot_list import PlotList
from berryscope.system.cores import get_thread_count
from berryscope.tables.names import MAX_NAME_LENGTH, natural_sort_key, normalize_name

_VIDEO_SEARCH_S = 3.0
"""Only the start of a video is searched. Later labels belong to neighboring plots."""
_VIDEO_SEARCH_FPS = 3
_MAX_SEARCH_SIZE = 2600
_READ_TIMEOUT_S = 30.0
_LINK_OR_MESSAGE = re.compile(r"://|^www\.|^(wifi|mailto|tel|begin):|[\x00-\x1f]", re.IGNORECASE)
_MATRIX_FORMATS = "QRCode,DataMatrix"
_LINEAR_FORMATS = "Code128,Code39"


def assign_plots_from_labels(
    plan: ImportPlan, options: MetadataOptions, digests_with_plot: Container[str], track_progress: ProgressTracker
) -> None:
    """Set the plot of each item of `plan` that has none. Items with an ambiguous label move to `plan.skipped`."""
    propagates = options.label_mode == "following"
    candidates = [
        item
        for item in plan.items
        if not item.metadata.plot and (propagates or item.origin.digests[0] not in digests_with_plot)
    ]
    labels: dict[MediaItem, str | None] = {}
    skipped: dict[MediaItem, list[SkippedFile]] = {}
    pool = ThreadPoolExecutor(get_thread_count())
    try:
        futures = [(item, pool.submit(read_label, item.path, item.is_video, options.plot_list)) for item in candidates]
        for item, future in track_progress(futures, "Looking for labels"):
            try:
                labels[item] = future.result()
            except BerryscopeError as error:
                skipped[item] = SkippedFile.from_error(item.files, error)
    finally:
        pool.shutdown(cancel_futures=True)
    if propagates:
        for _, items in groupby(sorted(candidates, key=_get_capture_order), _get_card_and_day):
            _propagate_labels(list(items), labels, skipped)
    plan.items = [item.with_label(labels.get(item)) for item in plan.items if item not in skipped]
    plan.skipped += [file for files in skipped.values() for file in files]


def _propagate_labels(
    items: list[MediaItem], labels: dict[MediaItem, str | None], skipped: dict[MediaItem, list[SkippedFile]]
) -> None:
    """Apply each label to the `items` captured after it. A photo of a label is not a sample, and is skipped."""
    plot, label_photos = None, []
    for item in items:
        if item in skipped:  # it shows two labels, so the following items are ambiguous
            plot = None
        elif label := labels[item]:
            plot = label
            label_photos += [] if item.is_video else [item]
        elif plot:
            labels[item] = plot
        else:
            reason = "follows no clear label of that day; set its plot with --plot or --sheet"
            skipped[item] = [SkippedFile(path, reason) for path in item.files]
    used_labels = {labels[item] for item in set(items) - skipped.keys() - set(label_photos)}
    for item in label_photos:
        is_unused = labels[item] not in used_labels
        warning = ", but no photo or video follows it; check the files' times" if is_unused else ""
        skipped[item] = [SkippedFile(item.path, f"shows the label of {labels[item]}{warning}", is_error=is_unused)]


def _get_card_and_day(item: MediaItem) -> tuple[object, ...]:
    return get_card_directory(item.path), item.day


def _get_capture_order(item: MediaItem) -> tuple[object, ...]:
    """Order by the camera's clock. The UTC offset of a photo is often only this machine's."""
    captured = item.tagged_time or (item.origin.captured if item.origin.dated_by == "name" else None)
    clock = captured.replace(tzinfo=None).isoformat() if isinstance(captured, datetime) else ""
    return *_get_card_and_day(item), clock, natural_sort_key(str(item.path))


def read_label(path: Path, is_video: bool, plots: PlotList | None) -> str | None:
    """Return the plot on the label in the file, or None. Raise `BerryscopeError` if several labels are visible.

    With `plots`, only its ids are accepted. Otherwise barcodes and URLs, as on nursery tags and crates, are ignored.
    """
    for gray in _iter_gray_images(path, is_video):
        names = {normalize_name(name): name for name in _decode_labels(gray, plots)}
        if len(names) > 1:
            raise BerryscopeError(
                f"{path}: shows the labels of {' and '.join(sorted(names.values()))}; "
                "set its plot with --plot or --sheet"
            )
        if names:
            return names.popitem()[1]
    return None


def _decode_labels(gray: np.ndarray, plots: PlotList | None) -> Iterator[str]:
    formats = zxingcpp.barcode_formats_from_str(f"{_MATRIX_FORMATS},{_LINEAR_FORMATS}" if plots else _MATRIX_FORMATS)
    for code in zxingcpp.read_barcodes(_downscale_image(gray), formats):
        text = code.text.strip()
        if plots and (plot := plots.find_plot(text)):
            yield plot.id
        elif not plots and 0 < len(text) <= MAX_NAME_LENGTH and not _LINK_OR_MESSAGE.search(text):
            yield text


def _downscale_image(gray: np.ndarray) -> np.ndarray:
    factor = 1 / math.ceil(max(gray.shape) / _MAX_SEARCH_SIZE)
    return gray if factor == 1 else cv2.resize(gray, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def _iter_gray_images(path: Path, is_video: bool) -> Iterator[np.ndarray]:
    with suppress(BerryscopeError, MemoryError, cv2.error):  # an unreadable file is reported when it is counted
        if not is_video:
            with open_image(path) as image:
                # Orientation is irrelevant, and a JPEG decodes much faster in grayscale and at half size.
                image.draft("L", (_MAX_SEARCH_SIZE // 2, _MAX_SEARCH_SIZE // 2))
                gray = np.asarray(image.convert("L"))
            yield gray
            return
        with closing(open_camera(path)) as camera:
            frame = camera.read(_READ_TIMEOUT_S)
            while isinstance(frame, Frame) and frame.seconds <= _VIDEO_SEARCH_S:
                yield cv2.cvtColor(frame.picture, cv2.COLOR_BGR2GRAY)
                frame = camera.read(_READ_TIMEOUT_S, skip=int((camera.fps or 30) / _VIDEO_SEARCH_FPS))
