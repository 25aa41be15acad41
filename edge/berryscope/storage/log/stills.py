"""The one writer of still records, for streams, the hand-held page and imports."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np

from berryscope.detections import Detections
from berryscope.overlay import OVERLAY_MAX_SIZE, draw_berries
from berryscope.pictures import encode_jpeg
from berryscope.storage.log.recorder import Recorder

if TYPE_CHECKING:
    from berryscope.phenotype import Phenotype

_ORIGINAL_JPEG_QUALITY = 95


def encode_overlay(image: np.ndarray, result: Detections | Phenotype, with_text: bool = True) -> bytes:
    """Draw `result` on a downscaled copy of the BGR `image`, and return it as JPEG."""
    if isinstance(result, Detections):
        return encode_jpeg(draw_berries(image, result, legend=with_text, max_side=OVERLAY_MAX_SIZE), derived=True)
    from berryscope.phenotype import draw_phenotype

    return encode_jpeg(draw_phenotype(image, result, OVERLAY_MAX_SIZE, captions=with_text), derived=True)


def write_still(
    recorder: Recorder,
    result: Mapping[str, Any],
    flaws: Sequence[str],
    overlay: bytes,
    *,
    cultivar: str | None = None,
    original: np.ndarray | None = None,
    fingerprint: str | None = None,
    **options: Any,
) -> str:
    """Log a still and return its id. `result` is `Detections.to_json()` or `Phenotype.to_json()`.

    `original` is a BGR image to store unannotated, and `fingerprint` identifies a file in a watched directory.
    `options` are passed to `Recorder.append_still`.
    """
    fields, jpeg = {**result, "flaws": list(flaws)}, None
    if cultivar:
        fields["cultivar"] = cultivar
    if fingerprint:  # Percent-encoded, because a file name need not be valid UTF-8.
        fields["fingerprint"] = quote(os.fsencode(fingerprint), safe="/:")
    if original is not None:
        fields |= {"width": original.shape[1], "height": original.shape[0]}
        jpeg = encode_jpeg(original, _ORIGINAL_JPEG_QUALITY)
    return recorder.append_still(fields, original=jpeg, overlay=overlay, **options)
