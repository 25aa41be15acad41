import os
import time
from contextlib import contextmanager
from unittest.mock import patch

import av
import cv2
import numpy as np

TIMEOUT_S = 60


def read_next(item_type, camera):
    """Return the next item of `camera` that is an `item_type` (Frame or Gap)."""
    deadline = time.monotonic() + TIMEOUT_S
    while not isinstance(item := camera.read(timeout=0.5), item_type):
        assert time.monotonic() < deadline, f"no {item_type.__name__} within {TIMEOUT_S} s"
    return item


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after {TIMEOUT_S} s"
        time.sleep(0.02)


@contextmanager
def use_time_zone(zone):
    """Set the process's time zone to the POSIX string `zone`. Also usable as a decorator."""
    try:
        with patch.dict(os.environ, TZ=zone):
            time.tzset()
            yield
    finally:
        time.tzset()


def use_eastern_time_zone():
    return use_time_zone("EST5EDT")


def is_blue(image):
    blue, green, red = image.mean(axis=(0, 1))
    return image.dtype == np.uint8 and blue > 180 and max(green, red) < 90


def write_video(path, images, codec="mp4v", fps=15):
    images = list(images)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, images[0].shape[1::-1])
    for image in images:
        writer.write(image)
    writer.release()
    return path


def encode_video(path, images, codec="libx264", fps=15, tags=None, options=None):
    """Encode BGR `images` with PyAV, which unlike OpenCV has H.264 and HEVC and writes `tags`."""
    images = list(images)
    flags = (
        {"movflags": "use_metadata_tags"}
        if str(path)[-4:] != ".mkv" and any("." in name for name in tags or ())
        else {}
    )
    with av.open(str(path), "w", options=flags) as container:
        container.metadata.update(tags or {})
        default_options = {"preset": "ultrafast"}
        if codec == "libx265":
            default_options["x265-params"] = "log-level=none:pools=none"
        stream = container.add_stream(codec, fps, {**default_options, **(options or {})})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode())
    return path
