"""Image file I/O. In memory an image is an upright (H, W, 3) uint8 array in sRGB, in BGR order."""

from berryscope.pictures.classification import (
    DERIVED_MARKER,
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    FileInfo,
    classify_file,
    find_pictures,
    format_skip_warnings,
    list_files,
)
from berryscope.pictures.reading import read_picture, read_upright_size
from berryscope.pictures.tags import read_capture_info, read_tags
from berryscope.pictures.validation import validate_image, validate_image_size
from berryscope.pictures.writing import encode_jpeg, write_picture

__all__ = [
    "DERIVED_MARKER",
    "IMAGE_SUFFIXES",
    "VIDEO_SUFFIXES",
    "FileInfo",
    "classify_file",
    "encode_jpeg",
    "find_pictures",
    "format_skip_warnings",
    "list_files",
    "read_capture_info",
    "read_picture",
    "read_tags",
    "read_upright_size",
    "validate_image",
    "validate_image_size",
    "write_picture",
]
