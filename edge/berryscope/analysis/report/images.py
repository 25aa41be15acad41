"""The overlay images embedded in the report. Their size falls with their number, so that the file can be e-mailed."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, zip_longest
from pathlib import Path

from PIL import Image

from berryscope.analysis.totals import PlotTotal
from berryscope.storage.log.observation_index import ObservationIndex
from berryscope.storage.log.saved_images import SavedImage, iter_existing_images

_MAX_IMAGES = 600
_MAX_IMAGES_PER_PLOT = 6
_MAX_IMAGES_WITHOUT_PLOT = 12
_MAX_IMAGES_WITH_OLDER = 60
"""Images other than each plot's newest are added only while the page has fewer than this."""
_SIZE_BY_MAX_COUNT = {30: 1280, 100: 800, 250: 480, _MAX_IMAGES: 320}

EmbeddedImages = dict[str | None, list[tuple[SavedImage, str]]]
"""For each plot, its images with their JPEG data URLs, newest first."""


def embed_images(log_directory: Path, index: ObservationIndex, totals: Sequence[PlotTotal]) -> EmbeddedImages:
    """Select and encode the newest overlays of each plot in `totals`, which are in date order."""
    by_plot: dict[str | None, list[PlotTotal]] = defaultdict(list)
    for total in reversed(totals):
        by_plot[total.plot].append(total)
    limits = {plot: _MAX_IMAGES_PER_PLOT if plot else _MAX_IMAGES_WITHOUT_PLOT for plot in by_plot}
    candidates = [islice(_iter_overlays(log_directory, index, by_plot[plot]), limits[plot]) for plot in by_plot]
    selected: list[tuple[str | None, SavedImage]] = []
    for age, images in enumerate(zip_longest(*candidates)):
        free_slots = (_MAX_IMAGES_WITH_OLDER if age else _MAX_IMAGES) - len(selected)
        if free_slots <= 0:
            break
        selected += [(plot, image) for plot, image in zip(by_plot, images, strict=True) if image][:free_slots]
    max_size = next(size for max_count, size in _SIZE_BY_MAX_COUNT.items() if len(selected) <= max_count)
    embedded: EmbeddedImages = defaultdict(list)
    with ThreadPoolExecutor(4) as pool:
        data_urls = pool.map(lambda pair: _encode_thumbnail(pair[1].path, max_size), selected)
        for (plot, image), data_url in zip(selected, data_urls, strict=True):
            if data_url:
                embedded[plot].append((image, data_url))
    return embedded


def _iter_overlays(log_directory: Path, index: ObservationIndex, totals: Sequence[PlotTotal]) -> Iterator[SavedImage]:
    digests = set()
    for observation in chain.from_iterable(reversed(total.used_observations) for total in totals):
        records = [record for segment in observation.segment_ids for record in index.image_records.get(segment, ())]
        overlays = (record for record in reversed(records) if record["role"] == "overlay")
        for image in iter_existing_images(log_directory, overlays, observation, index.timeline):
            if image.sha256 not in digests:
                digests.add(image.sha256)
                yield image


def _encode_thumbnail(path: Path, max_size: int) -> str | None:
    """Return a data URL of at most `max_size` pixels each way, or None if the file is corrupt or was just deleted."""
    jpeg = io.BytesIO()
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            image.thumbnail((max_size, max_size), Image.Resampling.BILINEAR, reducing_gap=1)
            image.convert("RGB").save(jpeg, "JPEG", quality=70)
    except (OSError, Image.DecompressionBombError):
        return None
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
