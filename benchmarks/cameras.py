"""CPU time and memory of decoding a 24 MP photo, a video file, and live cameras at 1080p.

python -m benchmarks.cameras

The live rows need GStreamer, ffmpeg and mediamtx.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
from PIL import ExifTags, Image

from berryscope.camera import Frame, open_camera
from berryscope.simulator import still
from tests.support.cameras import encode_video, read_next
from tests.support.colors import DISPLAY_P3, build_icc_profile
from tests.support.rtsp import RtspServer

# Runs in a subprocess, to measure its peak memory.
READ_PHOTO = """
import re, sys, time
from berryscope.pictures import read_picture
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before, started = peak(), time.process_time()
read_picture(sys.argv[1])
print(f"{1000 * (time.process_time() - started):.0f} ms | {peak() - before:.0f} MB")
"""
LIVE_SECONDS, LIVE_FPS, READ_FPS = 4, 30, 10


def benchmark_photos(directory: Path) -> None:
    print("| A photo of 24 MP | CPU time | Memory |\n|---|---|---|")
    image = Image.fromarray(cv2.resize(still(1920, 1440, berries=150).picture, (5712, 4284))[..., ::-1])
    rotation_tags = Image.Exif()
    rotation_tags[ExifTags.Base.Orientation] = 6
    variants = {
        "JPEG": {},
        "JPEG, rotated": {"exif": rotation_tags},
        "JPEG, Display P3": {"icc_profile": build_icc_profile(DISPLAY_P3)},
    }
    for name, options in variants.items():
        image.save(path := directory / "photo.jpg", quality=92, **options)
        print(f"| {name} | {subprocess.check_output([sys.executable, '-c', READ_PHOTO, path], text=True).strip()} |")


def write_panning_video(path: Path, width: int, height: int, frames: int, megabits: int) -> Path:
    scene = still(width + 8 * frames, height, berries=150).picture
    images = (np.ascontiguousarray(scene[:, 8 * number :][:, :width]) for number in range(frames))
    return encode_video(path, images, fps=30, options={"preset": "veryfast", "b": f"{megabits}M"})


def benchmark_video(path: Path) -> None:
    print("\n| H.264 at 720p and 8 Mbit/s | CPU time for each frame of the file |\n|---|---|")
    for name, skip in {"Every frame": 0, "Every third": 2}.items():
        started = time.process_time()
        for _ in range(3):
            with open_camera(path) as camera:
                while camera.read(skip=skip):
                    pass
        print(f"| {name} | {1000 * (time.process_time() - started) / (3 * camera.frame_count):.1f} ms |")


def benchmark_live_source(name: str, source: str) -> None:
    def get_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    existing_children = psutil.Process().children()
    with open_camera(source) as camera:
        first = last = read_next(Frame, camera)
        processes = [
            psutil.Process(),
            *(child for child in psutil.Process().children() if child not in existing_children),
        ]
        started = get_cpu_seconds()
        for _ in range(LIVE_SECONDS * READ_FPS):
            time.sleep(1 / READ_FPS)
            last = read_next(Frame, camera)
        print(f"| {name} | {1000 * (get_cpu_seconds() - started) / (last.number - first.number):.1f} ms |")


def benchmark_live_cameras(directory: Path) -> None:
    print(f"\n| Live, 1080p at {LIVE_FPS} fps, read at {READ_FPS} | CPU time for each frame sent |\n|---|---|")
    if shutil.which("gst-launch-1.0"):
        caps = f"video/x-raw,format=I420,width=1920,height=1080,framerate={LIVE_FPS}/1"
        benchmark_live_source(
            "GStreamer", f"gst:videotestsrc num-buffers=1 ! {caps} ! imagefreeze is-live=true ! {caps}"
        )
    if shutil.which("mediamtx") and shutil.which("ffmpeg"):
        with RtspServer(
            directory, write_panning_video(directory / "1080p.mp4", 1920, 1080, 30, 8), stream_copy=True
        ) as server:
            benchmark_live_source("RTSP, H.264 at 8 Mbit/s, decoding included", server.url)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        benchmark_photos(Path(scratch))
        benchmark_video(write_panning_video(Path(scratch, "720p.mp4"), 1280, 720, 90, 8))
        benchmark_live_cameras(Path(scratch))
