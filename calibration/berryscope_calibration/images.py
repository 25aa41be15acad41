"""Calibration inputs: a random sample of a directory, or one frame from a file or a camera."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from pydantic import ValidationError

from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.pictures import find_pictures, read_picture

if TYPE_CHECKING:
    from berryscope.camera import Frame

Item = TypeVar("Item")
_WARMUP_FRAMES = 15
"""Auto-exposure is still converging in a camera's first frames."""


def shuffle_deterministically(items: Sequence[Item]) -> list[Item]:
    """Return `items` shuffled with a fixed seed, since files with adjacent names show the same bush."""
    return random.Random(0).sample(items, len(items))


def read_shuffled_images(paths: Sequence[Path]) -> Iterator[np.ndarray]:
    if not (files := find_pictures(paths)):
        raise BerryscopeError(f"{', '.join(map(str, paths))}: no images found; expected a directory of field images")
    return map(read_picture, shuffle_deterministically(files))


@contextmanager
def capture_calibration_frame(source: str, size: tuple[int, int] | None) -> Iterator[Frame]:
    """Yield one frame of `source`, a file or camera, and prefix any `BerryscopeError` in the block with its name."""
    from berryscope.system.passwords import redact_source

    frame = _capture_frame(source, size)
    try:
        yield frame
    except BerryscopeError as error:
        raise BerryscopeError(f"{redact_source(source)}: {error}") from error


def _capture_frame(source: str, size: tuple[int, int] | None) -> Frame:
    from berryscope.camera import CameraSettings, Gap, is_watched_directory, open_camera

    if is_watched_directory(source):
        raise BerryscopeError(f"{source}: is a directory; expected one image or a camera")
    try:
        settings = CameraSettings(width=size[0], height=size[1]) if size else CameraSettings()
    except ValidationError as error:
        raise BerryscopeError(f"--size: {format_validation_error(error)}; expected width and height") from error
    frame = None
    with open_camera(source, settings) as camera:
        for item in islice(camera, _WARMUP_FRAMES):
            if isinstance(item, Gap):
                raise BerryscopeError(f"{item.reason}, and stop the daemon if that is using it")
            frame = item
        if frame is None:
            raise BerryscopeError(f"{camera.name}: returned no frame; choose another source")
    return frame
