"""Intrinsics and distortion, from a video of a chessboard or from the calibration file of ROS or OpenCV."""

import json
import re
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from berryscope.camera import Frame, open_camera
from berryscope.errors import BerryscopeError
from berryscope.lens import Distortion
from berryscope.profile import Lens

_MIN_VIEWS, _MAX_VIEWS = 10, 60
_MIN_COVERAGE = 0.7  # of the image's width and height, which the corners of all views must span
_MAX_ERROR = 0.002  # RMS reprojection error, in image widths


def read_lens_file(path: Path) -> Lens:
    """Read the YAML of ROS's camera_calibration or of OpenCV's calibration sample."""
    text = path.read_text(encoding=json.detect_encoding(path.read_bytes()), errors="replace")
    text = re.sub(r"(?m)^( *- )", r"  \1", text)  # OpenCV requires list items to be indented
    with suppress(cv2.error, SystemError, ValueError):  # OpenCV's parser raises the first two
        storage = cv2.FileStorage("%YAML:1.0\n" + text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        arrays = (storage.getNode(key).getNode("data") for key in ("camera_matrix", "distortion_coefficients"))
        (fx, _, cx, _, fy, cy, *_), coefficients = ([node.at(i).real() for i in range(node.size())] for node in arrays)
        width, height = (int(storage.getNode(key).real()) for key in ("image_width", "image_height"))
        model = "fisheye" if storage.getNode("fisheye_model").real() else storage.getNode("distortion_model").string()
        distortion = Distortion.from_model_name(model, coefficients)
        return Lens(intrinsics=(fx, fy, cx, cy), image_size=(width, height), distortion=distortion)
    raise BerryscopeError(
        f"{path}: is not a camera calibration; expected YAML with camera_matrix, distortion_coefficients, "
        "image_width and image_height"
    )


def fit_lens(video: Path, corner_counts: tuple[int, int]) -> Lens:
    """Fit OpenCV's fisheye model, which suits narrow lenses too, to a chessboard with `corner_counts` inner corners."""
    views, size = [], (1, 1)
    with open_camera(video) as camera:
        while isinstance(frame := camera.read(skip=(camera.frame_count or 0) // _MAX_VIEWS), Frame):
            is_found, corners = cv2.findChessboardCornersSB(frame.picture, corner_counts)
            views += [corners.reshape(1, -1, 2).astype(float)] if is_found else []
            size = frame.picture.shape[1], len(frame.picture)
    if len(views) < _MIN_VIEWS or (np.ptp(np.hstack(views)[0], axis=0) / size).min() < _MIN_COVERAGE:
        raise BerryscopeError(
            f"{video}: shows a chessboard of {corner_counts[0]} x {corner_counts[1]} inner corners in {len(views)} "
            f"sampled frames; expected {_MIN_VIEWS} or more that reach every edge of the image, or other --corners"
        )
    board = np.mgrid[: corner_counts[0], : corner_counts[1], :1].T.reshape(1, -1, 3).astype(float)
    flags = cv2.fisheye.CALIB_RECOMPUTE_EXTRINSIC | cv2.fisheye.CALIB_FIX_SKEW
    with suppress(cv2.error):
        error, matrix, coefficients, *_ = cv2.fisheye.calibrate(
            [board] * len(views), views, size, np.eye(3), np.zeros(4), flags=flags
        )
        if error < _MAX_ERROR * size[0]:
            distortion = Distortion(tuple(coefficients.ravel().tolist()), fisheye=True)
            return Lens(intrinsics=matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist(), image_size=size, distortion=distortion)
    raise BerryscopeError(f"{video}: fits no lens model; keep the board flat, tilt it, and turn stabilization off")
