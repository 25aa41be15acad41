"""Opening image files with Pillow, and translating its errors to BerryscopeError."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, UnidentifiedImageError

from berryscope.errors import BerryscopeError
from berryscope.pictures.validation import make_oversize_error, validate_image_size

_STILL_BRANDS = b"heic heix heim heis hevc hevx hevm hevs mif1 mif2 msf1 avif avis".split()

# Pillow warns from 89 MP on, which phones exceed, and about malformed tags that don't matter here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.(Tiff|Jpeg)ImagePlugin")


@contextmanager
def open_image(path: Path | str) -> Iterator[Image.Image]:
    """Read only the header of `path`. Decoding errors inside the block are also raised as BerryscopeError."""
    try:
        with Path(path).open("rb") as file, _open_by_signature(file) as image:
            validate_image_size(path, *image.size)
            yield image
    # Importing Ultralytics patches Pillow to look for a HEIF plug-in whenever a file is not an image.
    except (UnidentifiedImageError, ModuleNotFoundError) as error:
        raise BerryscopeError(
            f"{path}: is not a JPEG, HEIC, AVIF, PNG, WebP, TIFF or BMP image, or is empty or truncated; "
            "copy it again or convert it to JPEG"
        ) from error
    except Image.DecompressionBombError as error:
        raise make_oversize_error(path, "by its header") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # the decoders raise all of these
        if cause := getattr(error, "strerror", None):
            raise BerryscopeError(f"{path}: {cause}; check the path and its permissions") from error
        raise BerryscopeError(
            f"{path}: is truncated or corrupt ({' '.join(str(error).split())}); copy it again, or take it again"
        ) from error


def get_exif_tag(image: Image.Image, tag: int, ifd: int | None = None) -> Any:
    """Return `tag` from the main directory or from `ifd`, or None if it is missing or too corrupt for Pillow."""
    with suppress(LookupError):
        return (image.getexif().get_ifd(ifd) if ifd else image.getexif()).get(tag)
    return None


def _open_by_signature(file: BinaryIO) -> Image.Image:
    header = file.read(32)
    file.seek(0)
    if header[4:8] != b"ftyp":
        return Image.open(file, formats=("JPEG", "PNG", "WEBP", "TIFF", "BMP"))
    # MP4 and MOV begin the same way, and libheif would read all of a video into memory before rejecting it.
    if header[8:12] not in _STILL_BRANDS:
        raise UnidentifiedImageError
    if b"avif" in header:
        return Image.open(file, formats=("AVIF",))
    from pillow_heif import HeifImageFile  # imported late: it loads slowly

    try:
        return HeifImageFile(file)
    except SyntaxError as error:
        raise UnidentifiedImageError from error
