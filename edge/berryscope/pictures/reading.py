"""Decoding image files to upright sRGB pixels."""

from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageMode

from berryscope.errors import BerryscopeError
from berryscope.pictures import color
from berryscope.pictures.classification import RAW_FILE_REASON, RAW_SUFFIXES, VIDEO_SUFFIXES
from berryscope.pictures.corruption import validate_heif_tiles
from berryscope.pictures.jpeg import decode_jpeg
from berryscope.pictures.opening import get_exif_tag, open_image

_BAND_ROWS = 128
_REDUCED_RESOLUTION = 1  # the bit of a TIFF page's NewSubfileType that marks a preview
_RAW_TAGS = (ExifTags.Base.DNGVersion, ExifTags.Base.CFAPattern, 0xC5D8)  # the last is Canon's
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14)
_MAX_14_BIT_HIGH_BYTE = 63
_TRANSPARENT_FILL = 114  # the gray that pads tiles
_UNCALIBRATED, _ADOBE_RGB = 0xFFFF, "R03"
# EXIF orientation -> (whether to transpose, the cv2.flip code to apply afterwards)
_ORIENTATIONS = {
    **{2: (False, 1), 3: (False, -1), 4: (False, 0)},
    **{5: (True, None), 6: (True, 1), 7: (True, -1), 8: (True, 0)},
}


def read_picture(path: Path | str) -> np.ndarray:
    """Read `path` as upright (H, W, 3) uint8 sRGB in BGR order. Rejects corrupt, raw, grayscale and oversized files."""
    suffix = Path(path).suffix.lower()
    if suffix in RAW_SUFFIXES:
        raise BerryscopeError(f"{path}: {RAW_FILE_REASON}")
    if suffix in VIDEO_SUFFIXES:
        raise BerryscopeError(f"{path}: is a video; count it with `berryscope run` or `import`")
    with open_image(path) as image:
        if _is_raw(image):
            raise BerryscopeError(f"{path}: {RAW_FILE_REASON}")
        if ImageMode.getmode(image.mode).basemode == "L" and image.mode != "P":
            raise _make_grayscale_error(path)
        bgr = _decode_to_srgb(image, path)
        is_transposed, flip = _get_orientation(image)
    if color.is_grayscale(bgr):
        raise _make_grayscale_error(path)
    if is_transposed:
        bgr = cv2.transpose(bgr)
    return bgr if flip is None else cv2.flip(bgr, flip, bgr)


def read_upright_size(path: Path | str) -> tuple[int, int]:
    """Return (width, height) after EXIF rotation, from the header of `path`."""
    with open_image(path) as image:
        is_transposed, _ = _get_orientation(image)
        return (image.height, image.width) if is_transposed else image.size


def _make_grayscale_error(path: Path | str) -> BerryscopeError:
    return BerryscopeError(f"{path}: is greyscale, and maturity is graded by colour; use the colour original")


def _is_raw(image: Image.Image) -> bool:
    """Detect raw files by content: most are TIFFs whose first page is a small preview."""
    return image.format == "TIFF" and (
        any(tag in image.getexif() for tag in _RAW_TAGS)
        or get_exif_tag(image, ExifTags.Base.NewSubfileType) == _REDUCED_RESOLUTION
    )


def _get_orientation(image: Image.Image) -> tuple[bool, int | None]:
    """Return (whether to transpose, `cv2.flip` code or None). Pillow applies a TIFF's orientation itself."""
    orientation = 1 if image.format == "TIFF" else get_exif_tag(image, ExifTags.Base.Orientation)
    return _ORIENTATIONS.get(orientation, (False, None))


def _decode_to_srgb(image: Image.Image, path: Path | str) -> np.ndarray:
    """Decode to sRGB BGR, by the ICC profile or else the H.273 codes. Transparent pixels become gray."""
    codes = validate_heif_tiles(path) if image.format in ("HEIF", "AVIF") else None
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK":
        return _to_bgr(color.convert_cmyk_to_srgb(image, profile))
    bgr = decode_jpeg(image) if image.format in ("JPEG", "MPO") else _to_bgr(image)
    if image.format in ("TIFF", "PNG") and bgr.max() <= _MAX_14_BIT_HIGH_BYTE:
        bgr = _rescale_sensor_bits(path, bgr)
    transform = color.build_icc_transform(profile) if profile else _build_transform_from_tags(image, codes)
    bgr = transform.to_srgb(bgr) if transform else bgr
    if image.has_transparency_data:
        alpha = np.asarray((image if image.mode == "RGBA" else image.convert("RGBA")).getchannel("A"))
        # Relative to the maximum: some programs leave alpha at 0, and 12-bit alpha ends at 15.
        bgr[alpha < alpha.max() / 8] = _TRANSPARENT_FILL
    return bgr


def _rescale_sensor_bits(path: Path | str, bgr: np.ndarray) -> np.ndarray:
    """Decode `path` again if it stores up to 14 bits in 16-bit samples, of which `bgr` has only the high bytes."""
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    samples = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if samples is None or samples.dtype != np.uint16 or samples.shape != bgr.shape:
        return bgr
    bit_depth = next(depth for depth in _SENSOR_BIT_DEPTHS if samples.max() < 1 << depth)
    return np.right_shift(samples, bit_depth - 8).astype(np.uint8)


def _build_transform_from_tags(image: Image.Image, codes: tuple[int, int] | None) -> color.SrgbTransform | None:
    """Build the transform from the nclx codes of HEIC and AVIF, or from EXIF, where cameras mark Adobe RGB."""
    if nclx := image.info.get("nclx_profile"):
        codes = nclx["color_primaries"], nclx["transfer_characteristics"]
    if codes:
        return color.build_nclx_transform(*codes)
    if get_exif_tag(image, ExifTags.Base.ColorSpace, ExifTags.IFD.Exif) != _UNCALIBRATED:
        return None
    is_adobe = get_exif_tag(image, ExifTags.Interop.InteropIndex, ExifTags.IFD.Interop) == _ADOBE_RGB
    return color.build_adobe_rgb_transform() if is_adobe else None


def _to_bgr(image: Image.Image) -> np.ndarray:
    """Convert in bands, since a single conversion would hold three copies of `image`."""
    image.load()
    bgr = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, _BAND_ROWS):
        band = image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))
        band = band if band.mode in ("RGB", "RGBA") else band.convert("RGBA")
        cv2.cvtColor(np.asarray(band), cv2.COLOR_RGB2BGR, bgr[top : top + _BAND_ROWS])
    return bgr
