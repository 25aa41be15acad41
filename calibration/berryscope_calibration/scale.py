"""Millimetres per pixel from a printed ArUco marker."""

import io
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from berryscope.errors import BerryscopeError
from berryscope.profile import Scale, SensorMode

MARKER_MM = 60
_MARKER_ID = 23
_PAGE_MM = (210, 279)
"""The area common to A4 and US Letter, so that neither rescales the page."""
_DOTS_PER_MM = 12
_MIN_MARKER_PIXELS = 50
_MAX_SKEW = 0.06
_DETECTION_SIZE = 1600


def render_marker_page() -> Image.Image:
    size, (width, height) = MARKER_MM * _DOTS_PER_MM, (mm * _DOTS_PER_MM for mm in _PAGE_MM)
    aruco, dictionary = _load_aruco()
    draw_marker = getattr(aruco, "generateImageMarker", None) or aruco.drawMarker  # renamed in OpenCV 4.7
    page = Image.new("1", (width, height), 1)
    page.paste(Image.fromarray(draw_marker(dictionary, _MARKER_ID, size)), ((width - size) // 2, height // 4))
    ImageDraw.Draw(page).multiline_text(
        (width // 2, height // 4 + size * 3 // 2),
        f"Berryscope scale marker\n\nPrint at actual size, then measure the black square.\n"
        f"If its side is not {MARKER_MM} mm, pass what you measured as --marker-mm.\n"
        "Keep a white margin around it, and hold it flat,\nfacing the camera, as far away as the berries.",
        font=ImageFont.load_default(4 * _DOTS_PER_MM),
        anchor="ma",
        align="center",
        spacing=2 * _DOTS_PER_MM,
    )
    return page


def render_marker_pdf() -> bytes:
    buffer = io.BytesIO()
    render_marker_page().save(buffer, "PDF", resolution=25.4 * _DOTS_PER_MM)
    return buffer.getvalue()


def measure_scale(bgr: np.ndarray, marker_mm: float = MARKER_MM, sensor_mode: SensorMode | None = None) -> Scale:
    corners = _find_marker_corners(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY))
    lengths = np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1)
    if lengths.mean() < _MIN_MARKER_PIXELS:
        raise BerryscopeError(
            f"the marker is {lengths.mean():.0f} pixels wide, too few to measure; print it larger and pass --marker-mm"
        )
    # Tilt foreshortens the marker along one axis only, so the major axis has the true length.
    axes = np.array(
        [corners[1] + corners[2] - corners[0] - corners[3], corners[2] + corners[3] - corners[0] - corners[1]]
    )
    major, minor = np.linalg.svd(axes / 2, compute_uv=False)
    if max(1 - minor / major, 1 - lengths.min() / lengths.max()) > _MAX_SKEW:
        raise BerryscopeError("the marker is tilted or bent; hold it flat and facing the camera")
    mm_per_pixel = round(marker_mm / float(major), 6)
    return Scale(mm_per_pixel=mm_per_pixel, picture_size=(bgr.shape[1], bgr.shape[0]), sensor_mode=sensor_mode)


def _find_marker_corners(gray: np.ndarray) -> np.ndarray:
    """Return (4, 2) subpixel corners. ArUco's thresholds suit video sizes, so a large image is downscaled first."""
    for factor in sorted({max(1, round(max(gray.shape) / _DETECTION_SIZE)), 1}, reverse=True):
        corners, ids = _detect_markers(
            cv2.resize(gray, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
        )
        markers = [marker for marker, marker_id in zip(corners, ids, strict=True) if marker_id == _MARKER_ID]
        if len(markers) > 1:
            raise BerryscopeError(f"the image contains {len(markers)} markers; keep only one in view")
        if markers:
            coarse = (markers[0].reshape(4, 2) + 0.5) * factor - 0.5
            radius = max(2, round(float(np.linalg.norm(coarse[0] - coarse[1])) / 16))  # half of one of its 8 cells
            criteria = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_COUNT, 40, 0.01)
            return cv2.cornerSubPix(gray, coarse.astype(np.float32), (radius, radius), (-1, -1), criteria).reshape(4, 2)
    raise BerryscopeError(
        "no marker was found; print it with `berryscope calibrate marker`, and show all of it, sharp and without glare"
    )


def _detect_markers(gray: np.ndarray) -> tuple[list[np.ndarray], list[int]]:
    aruco, dictionary = _load_aruco()
    if hasattr(aruco, "ArucoDetector"):  # from OpenCV 4.7
        corners, ids, _ = aruco.ArucoDetector(dictionary).detectMarkers(gray)
    else:
        corners, ids, _ = aruco.detectMarkers(gray, dictionary)
    return list(corners), [] if ids is None else ids.ravel().tolist()


def _load_aruco() -> tuple[Any, Any]:
    """Return OpenCV's ArUco module, whose API differs between versions, and the marker dictionary."""
    if not hasattr(cv2, "aruco"):  # before 4.7 only distributions' builds have it
        raise BerryscopeError(f"this OpenCV ({cv2.__version__}) can't read markers; install version 4.7 or later")
    return cv2.aruco, cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_6X6_250)
