"""Errors that an operator can fix, as opposed to bugs, and their formatting."""

from __future__ import annotations

import errno
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_MODULES_BY_EXTRA = {
    "train": ("torch", "torchvision", "timm", "safetensors", "transformers"),
    "export": ("onnx", "pycocotools"),
    "ultralytics": ("ultralytics",),
    "cuda": ("pycuda",),
    "field": ("fsspec", "paho", "flask", "waitress", "werkzeug", "segno", "ifaddr", "gpsdclient", "s3fs", "paramiko"),
    "ros": ("rosbags", "mcap", "zstandard"),
    "realsense": ("pyrealsense2",),
    "parquet": ("pyarrow",),
}
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
_MAX_MESSAGE_LENGTH = 200
_ALLOCATION_FAILURE = re.compile(r"(failed to|cannot|can't) allocate|bad.alloc|(out of|insufficient) memory", re.I)
OUT_OF_MEMORY_MESSAGE = "ran out of memory; close other programs, or use a smaller image"


class BerryscopeError(Exception):
    """An error that the operator can fix. Its one-line message names the subject, the cause and the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a failed allocation. OpenCV, onnxruntime and CUDA raise their own types for it."""
    return isinstance(error, MemoryError) or bool(_ALLOCATION_FAILURE.search(str(error)))


def format_user_error(error: BaseException) -> str | None:
    """Return a one-line message if the operator can fix `error`, or None if it is a bug."""
    if isinstance(error, BerryscopeError):
        return str(error)
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY_MESSAGE
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}; check the path, its permissions and the disk"
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:  # a failed write has no filename
        return f"{error.strerror}; check the output disk"
    if isinstance(error, ModuleNotFoundError):
        module = (error.name or "").partition(".")[0]
        for extra, modules in _MODULES_BY_EXTRA.items():
            if module in modules:
                return f'{module} is not installed; in the Berryscope checkout, run: pip install ".[{extra}]"'
    return None


def format_validation_error(error: ValidationError) -> str:
    """Return "field: reason" for the first error. The input value is omitted, since it may be a password."""
    first = error.errors(include_input=False)[0]
    field, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    return (f"{field}: {reason}" if field else reason)[:_MAX_MESSAGE_LENGTH]
