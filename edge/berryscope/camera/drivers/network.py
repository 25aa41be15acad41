"""RTSP and HTTP cameras, through PyAV."""

from collections.abc import Iterator
from contextlib import suppress

import av

from berryscope.camera.conversion import FrameConverter
from berryscope.camera.drivers.raw import YUV_420, FrameLayout, RawFrame
from berryscope.camera.frames import CameraSettings
from berryscope.camera.yuv import get_planes
from berryscope.errors import BerryscopeError
from berryscope.pictures.containers import open_container, to_fraction
from berryscope.system.passwords import escape_password

# UDP smears frames when packets are lost.
_OPTIONS = {"rtsp_transport": "tcp", "analyzeduration": "500000"}
_COLOR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")


def capture_frames(url: str, settings: CameraSettings) -> Iterator[RawFrame]:
    converter = None
    try:
        with open_container(escape_password(url), _OPTIONS) as container:
            if not container.streams.video:
                raise BerryscopeError("no video stream; check the address")
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "SLICE"  # frame threading adds one frame of latency per thread
            for packet in container.demux(stream):
                with suppress(av.InvalidDataError):  # the decoder recovers at the next keyframe
                    for frame in stream.decode(packet):
                        # Over RTSP, only the decoder may know the pixel aspect ratio.
                        aspect = to_fraction(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio)
                        converter = converter or FrameConverter(frame, aspect)
                        if not frame.is_corrupt:
                            yield _to_raw_frame(frame, converter)
    except av.FFmpegError as error:
        raise BerryscopeError(error.strerror) from error


def _to_raw_frame(frame: av.VideoFrame, converter: FrameConverter) -> RawFrame:
    is_yuv420 = frame.format.name in YUV_420 and not (frame.width % 2 or frame.height % 2 or frame.interlaced_frame)
    if converter.changes_geometry or not (is_yuv420 and (planes := get_planes(frame))):
        bgr = converter(frame)
        return RawFrame(FrameLayout("bgr24", bgr.shape[1], len(bgr)), [bgr])
    tags = {name: getattr(frame, name) for name in _COLOR_TAGS}
    return RawFrame(FrameLayout(frame.format.name, frame.width, frame.height, tags), planes)
