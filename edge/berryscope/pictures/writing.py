"""Image encoding. Overlays get `DERIVED_MARKER` in their tags, so that they are never counted as photos."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from berryscope.errors import BerryscopeError
from berryscope.pictures.classification import DERIVED_MARKER, DERIVED_STEM_SUFFIXES
from berryscope.system.files import write_atomically

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp")
_FORMATS_WITH_MARKER = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


def write_picture(path: Path | str, bgr: np.ndarray) -> None:
    """Write `bgr` atomically, in the format of the extension. NAME.overlay.* and NAME.enhanced.* get the marker."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise BerryscopeError(f"{path}: has an unsupported extension; use one of {', '.join(_SUFFIXES)}")
    if path.stem.endswith(DERIVED_STEM_SUFFIXES) and suffix in _FORMATS_WITH_MARKER:
        content = _encode_with_marker(bgr, _FORMATS_WITH_MARKER[suffix], quality=95)
    else:
        content = cv2.imencode(suffix.replace("jfif", "jpg"), bgr)[1].tobytes()
    write_atomically(path, content)


def encode_jpeg(bgr: np.ndarray, quality: int = 90, derived: bool = False) -> bytes:
    """Encode (H, W, 3) `bgr`. Pass `derived` for an annotated image, to add the marker."""
    if derived:
        return _encode_with_marker(bgr, "JPEG", quality)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def _encode_with_marker(bgr: np.ndarray, file_format: str, quality: int) -> bytes:
    tags = Image.Exif()
    tags[ExifTags.Base.Software] = DERIVED_MARKER
    image = Image.frombuffer("RGB", (bgr.shape[1], len(bgr)), np.ascontiguousarray(bgr), "raw", "BGR", 0, 1)
    image.save(content := io.BytesIO(), file_format, exif=tags, quality=quality, compress_level=1)
    return content.getvalue()
