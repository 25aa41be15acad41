"""Validation of in-memory images."""

import numpy as np

from berryscope.errors import BerryscopeError

MAX_PIXELS = 160_000_000
MAX_DIMENSION = 65_535


def validate_image(image: object) -> None:
    if not isinstance(image, np.ndarray):
        raise BerryscopeError(f"the image is a {type(image).__name__}; expected an array, as from `read_picture`")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise BerryscopeError(f"the image is {image.dtype} of shape {image.shape}; expected H x W x 3 uint8 BGR")
    validate_image_size("the image", image.shape[1], image.shape[0])


def validate_image_size(name: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_DIMENSION:
        raise make_oversize_error(name, f"{width} x {height} pixels")


def make_oversize_error(name: object, size: str) -> BerryscopeError:
    return BerryscopeError(
        f"{name}: is too large ({size}; the limits are {MAX_PIXELS // 10**6} MP and {MAX_DIMENSION} px per side); "
        "downscale or split it"
    )
