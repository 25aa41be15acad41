"""JPEG decoding that distinguishes corrupt files from merely non-conforming ones.

JPEG has no checksums, and decoders conceal missing data. libjpeg warns about it, but also about harmless things that
cameras write: no end marker, a trailer, padding. simplejpeg is used because it reports those warnings.
"""

import io
import re
from contextlib import suppress

import cv2
import numpy as np
import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from berryscope.errors import BerryscopeError
from berryscope.pictures.corruption import ZERO_SECTOR

_END_MARKER = b"\xff\xd9"
_LOST_DATA = re.compile("premature end of data|bad Huffman|bad arithmetic|instead of RST")
_EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_SCAN_END_MARKERS = ("d0", "d1", "d2", "d3", "d4", "d5", "d6", "d7", "d9")  # the restart markers, and the end marker
_MAX_PADDING = 32
_ZEROED_MESSAGE = "part of it is overwritten with zeros"
_FILL_LEVEL = 128  # the gray level with which libjpeg fills undecoded blocks


def decode_jpeg(image: Image.Image) -> np.ndarray:
    """Decode an opened JPEG `image` to (H, W, 3) BGR. Raises ValueError or OSError if image data is lost."""
    file = image.fp  # type: ignore[attr-defined]
    file.seek(0)
    content = file.read()
    JpegImageFile(header := io.BytesIO(content))  # seeks past the tags and thumbnail, to the scan data
    data_start = header.tell()
    try:
        simplejpeg.decode_jpeg_header(content, strict=False)
    except (ValueError, KeyError):  # a rare chroma subsampling, which only Pillow decodes
        return np.ascontiguousarray(np.asarray(image.convert("RGB"))[..., ::-1])
    end = content.find(_END_MARKER, data_start)
    try:
        # An end marker is supplied, so that its absence is not mistaken for missing scan data.
        bgr = simplejpeg.decode_jpeg(content if end >= 0 else content + _END_MARKER, "BGR")
    except ValueError as warning:
        return _decode_after_warning(str(warning), content, data_start, image)
    # Zeros are valid codes, and the decoder may resynchronize after them. Only a uniform area is coded that way.
    has_zeros = content.find(ZERO_SECTOR, data_start, end) >= 0
    if has_zeros and not image.info.get("progressive") and _count_uniform_blocks(bgr) < len(ZERO_SECTOR):
        raise ValueError(_ZEROED_MESSAGE)
    return bgr


def decode_frame(content: np.ndarray) -> np.ndarray:
    """Decode a camera's JPEG or PNG bytes to (H, W, 3) BGR. Padding, which many USB cameras add, is accepted."""
    try:
        return simplejpeg.decode_jpeg(content, "BGR")
    except (ValueError, KeyError) as warning:
        is_lost = not content.size or re.search(f"{_LOST_DATA.pattern}|Premature end", str(warning))
        with suppress(ValueError, KeyError):
            if not is_lost and simplejpeg.decode_jpeg_header(content, strict=False):
                return simplejpeg.decode_jpeg(content, "BGR", strict=False)
        if is_lost or (bgr := cv2.imdecode(content, cv2.IMREAD_COLOR)) is None:
            raise BerryscopeError("its frames are corrupt; check the cable, or lower the size or fps") from warning
        return bgr


def _decode_after_warning(warning: str, content: bytes, data_start: int, image: Image.Image) -> np.ndarray:
    """Decode `content` if libjpeg's `warning` is harmless; raise ValueError if image data is lost."""
    extraneous_bytes, marker = (int(match[1]), match[2]) if (match := _EXTRANEOUS_BYTES.search(warning)) else (0, "")
    # A progressive JPEG that lost its later scans still fills the image, so its pixels prove nothing.
    if _LOST_DATA.search(warning) or (image.info.get("progressive") and not 0 < extraneous_bytes <= _MAX_PADDING):
        raise ValueError(warning)
    bgr = _decode_leniently(content, image)
    if (bgr[-1, -2:] == _FILL_LEVEL).all():
        raise ValueError("its scan data ends before the last row")
    zeros_offset = content.find(ZERO_SECTOR, data_start)
    # Zeros that are only padding can be cut off without changing the image.
    if zeros_offset >= 0 and not np.array_equal(bgr, _decode_leniently(content[: zeros_offset + _MAX_PADDING], image)):
        raise ValueError(_ZEROED_MESSAGE)
    end = content.find(_END_MARKER, data_start)
    leftover = content[max(data_start, end - extraneous_bytes) : end] if end >= 0 else b""
    # Leftover scan data means that the decoder lost synchronization. A trailer or padding has runs of zeros.
    if marker in _SCAN_END_MARKERS and len(leftover) > _MAX_PADDING and bytes(8) not in leftover:
        raise ValueError(warning)
    return bgr


def _count_uniform_blocks(bgr: np.ndarray) -> int:
    """Count the 8 x 8 blocks of `bgr` that are uniform, judged by three pixels of each."""
    green = bgr[: len(bgr) // 8 * 8, : bgr.shape[1] // 8 * 8, 1]
    return int(np.count_nonzero((green[::8, ::8] == green[1::8, 1::8]) & (green[::8, ::8] == green[6::8, 5::8])))


def _decode_leniently(content: bytes, image: Image.Image) -> np.ndarray:
    bgr = np.full((image.height, image.width, 3), _FILL_LEVEL, np.uint8)
    return simplejpeg.decode_jpeg(content + _END_MARKER, "BGR", buffer=bgr, strict=False)
