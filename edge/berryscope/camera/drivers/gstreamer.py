"""GStreamer pipelines, run by gst-launch-1.0 because OpenCV's wheels are built without GStreamer."""

import re
import shlex
import shutil
import threading
from contextlib import closing
from fractions import Fraction

from berryscope.camera.drivers.process import DriverProcess
from berryscope.camera.drivers.raw import FrameLayout, RawFrameDecoder
from berryscope.camera.frames import ShotGenerator
from berryscope.errors import BerryscopeError
from berryscope.profile import SensorMode

LAUNCHER = "gst-launch-1.0"
ARGUS_CLOSE_TIMEOUT_S = 6.0
"""nvarguscamerasrc may wait 5 s for a frame before it closes. Killing it sooner leaves Argus hung."""

_SINK_CAPS = re.compile(r"GstFdSink:berryscope\.GstPad:sink: caps = ")
_APPSINK = re.compile(r"!\s*appsink\b[^!]*$")
# Common decoder and camera formats pass through unconverted, at the sizes whose rows GStreamer doesn't pad.
_ACCEPTED_CAPS = "video/x-raw,format={I420,NV12},width=[8,32760,8],height=[2,32766,2];video/x-raw,format=BGRx"
_FORMATS = {"I420": "yuv420p", "NV12": "nv12", "BGRx": "bgr0"}
# GStreamer's colorimetry is a name, or the numbers range:matrix:transfer:primaries. FFmpeg's codes differ.
_NAMED_COLORIMETRY = {"bt601": "2:4", "bt709": "2:3", "bt2020": "2:6", "smpte240m": "2:5", "jpeg": "1:4"}
_RANGES, _MATRICES = {"1": 2}, {"2": 4, "3": 1, "5": 7, "6": 9}
_LIMITED_RANGE, _BT601 = 1, 6


def build_launch_command(pipeline: str, name: str) -> list[str]:
    """Return the gst-launch command for `pipeline`, up to the sink. A trailing appsink, as for OpenCV, is removed."""
    if not shutil.which(LAUNCHER):
        raise BerryscopeError(f"{name}: {LAUNCHER} is missing; run `sudo apt install gstreamer1.0-tools`")
    try:
        arguments = shlex.split(_APPSINK.sub("", pipeline))
    except ValueError:
        raise BerryscopeError(f"{name}: a quotation mark in the pipeline is not closed") from None
    return [LAUNCHER, "--verbose", "--no-fault", *arguments, "!", "videoconvert", "!", _ACCEPTED_CAPS, "!"]


def get_close_timeout(pipeline: str) -> float | None:
    return ARGUS_CLOSE_TIMEOUT_S if "nvarguscamerasrc" in pipeline else None


def iter_shots(pipeline: str, timeout_s: float, stop: threading.Event, mode: SensorMode | None = None) -> ShotGenerator:
    layouts: list[FrameLayout] = []
    negotiated, decoder = threading.Event(), RawFrameDecoder()

    def parse_caps_line(line: str) -> None:
        if _SINK_CAPS.search(line) and (caps := dict(re.findall(r'([\w-]+)=\(\w+\)"?([\w:/]+)', line))):
            layouts[1:] = [_parse_layout(caps, mode)]  # keeps the first and the latest
            negotiated.set()

    def build_command(descriptor: int) -> list[str]:
        return [*build_launch_command(pipeline, "the pipeline"), "fdsink", "name=berryscope", f"fd={descriptor}"]

    process = DriverProcess(
        build_command, pipeline, timeout_s, stop, on_line=parse_caps_line, close_timeout_s=get_close_timeout(pipeline)
    )
    with closing(process):
        process.wait_for(negotiated.wait)
        while True:
            data = process.read(layouts[0].image_bytes)
            if layouts[-1][:3] != layouts[0][:3]:
                raise BerryscopeError("the frame size changed")
            yield decoder.to_pending_shot(layouts[-1], data)


def _parse_layout(caps: dict[str, str], mode: SensorMode | None) -> FrameLayout:
    width, height = int(caps["width"]), int(caps["height"])
    colorimetry = caps.get("colorimetry", "bt709" if height > 576 else "bt601")  # as GStreamer itself assumes
    color_range, matrix, *_ = f"{_NAMED_COLORIMETRY.get(colorimetry, colorimetry)}:".split(":")
    tags = {"color_range": _RANGES.get(color_range, _LIMITED_RANGE), "colorspace": _MATRICES.get(matrix, _BT601)}
    aspect = 1 if mode else float(Fraction(caps.get("pixel-aspect-ratio", 1))) or 1  # sensor modes are square
    return FrameLayout(_FORMATS[caps["format"]], width, height, tags, sensor_mode=mode, pixel_aspect=aspect)
