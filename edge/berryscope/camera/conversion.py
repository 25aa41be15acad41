"""Conversion of FFmpeg's decoded frames to upright, progressive sRGB images with square pixels."""

import threading
from fractions import Fraction

import av
import av.filter
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from berryscope.camera import yuv
from berryscope.pictures import color

_PLANAR_EQUIVALENTS = {"nv12": "yuv420p", "nv21": "yuv420p", "yuyv422": "yuv422p", "uyvy422": "yuv422p"}
_COMB_COLUMNS = 48
_COMBING_RATIO = 1.05


class FrameConverter:
    """Converts one stream's frames to (H, W, 3) BGR, in any order and on any thread. `first` provides the rotation."""

    def __init__(self, first: av.VideoFrame | None = None, pixel_aspect: Fraction | None = None) -> None:
        self._pixel_aspect = pixel_aspect or 1
        self._is_transposed, self._flip = _get_orientation(first) if first else (False, None)
        self.changes_geometry = self._pixel_aspect != 1 or self._is_transposed or self._flip is not None
        self._lock = threading.Lock()
        self._resizer, self._reformatter = VideoReformatter(), VideoReformatter()
        self._field_filters: dict[tuple[int, int, str], av.filter.Graph] = {}

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        size = round(frame.width * self._pixel_aspect), frame.height
        encoding = yuv.YuvEncoding.from_frame(frame)
        transform = color.build_nclx_transform(frame.color_primaries, frame.color_trc)
        with self._lock:
            if frame.format.name in _PLANAR_EQUIVALENTS:
                frame = self._reformatter.reformat(frame, format=_PLANAR_EQUIVALENTS[frame.format.name], threads=1)
            if frame.interlaced_frame or _has_combing(frame):
                frame = self._extract_top_field(frame)
            if (frame.width, frame.height) != size:  # a softer filter than Lanczos changes how berries are graded
                frame = self._resizer.reformat(frame, *size, interpolation="LANCZOS", threads=1)
            if planes := yuv.get_planes(frame):
                bgr = yuv.to_bgr(planes, encoding, frame.format.components[0].bits)
            else:
                bgr = self._reformatter.reformat(frame, format="bgr24", threads=1).to_ndarray().copy()
        if transform:
            bgr = transform.to_srgb(bgr)
        if self._is_transposed:
            bgr = cv2.transpose(bgr)
        return bgr if self._flip is None else cv2.flip(bgr, self._flip)

    def _extract_top_field(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Deinterlace by keeping one field. This needs no neighboring frames, so frames can be skipped."""
        shape = frame.width, frame.height, frame.format.name
        if shape not in self._field_filters:
            graph = av.filter.Graph()
            source = graph.add_buffer(width=shape[0], height=shape[1], format=frame.format, time_base=Fraction(1, 1000))
            graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
            self._field_filters = {shape: graph}
        self._field_filters[shape].push(frame)
        field = self._field_filters[shape].pull()
        assert isinstance(field, av.VideoFrame)
        return field


def _has_combing(frame: av.VideoFrame) -> bool:
    """Detect interlacing whose flag an editor dropped: adjacent rows differ more than rows two apart."""
    if not (planes := yuv.get_planes(frame)) or frame.height < 16:
        return False
    columns = np.ascontiguousarray(planes[0][:, :: frame.width // _COMB_COLUMNS + 1])
    near, far = (cv2.norm(columns[distance : distance - 3], columns[:-3], cv2.NORM_L1) for distance in (1, 2))
    return near > _COMBING_RATIO * far + columns.size


def _get_orientation(frame: av.VideoFrame) -> tuple[bool, int | None]:
    """Return (whether to transpose, `cv2.flip` code or None) from the display matrix of `frame`."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, None
    (x_to_x, x_to_y, _), (y_to_x, y_to_y, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    is_transposed = abs(x_to_y) > abs(x_to_x)
    x_scale, y_scale = (y_to_x, x_to_y) if is_transposed else (x_to_x, y_to_y)
    return is_transposed, {(True, False): 1, (False, True): 0, (True, True): -1}.get((x_scale < 0, y_scale < 0))
