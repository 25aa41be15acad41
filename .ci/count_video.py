"""Smoke test of an installation: encode a simulated pass to VIDEO, and count it with the installed command.

usage: .venv/bin/python .ci/count_video.py VIDEO
"""

import json
import subprocess
import sys
from pathlib import Path

import av

from berryscope.camera import open_camera

SOURCE = "simulator:60"
TOLERANCE = 0.1  # relative; compression changes the count a little


def write_video(path: str) -> None:
    with open_camera(SOURCE) as camera, av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "18", "preset": "veryfast"}, width=1280, height=720)
        for frame in camera:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.picture, "bgr24")))
        container.mux(stream.encode())


def count_berries(source: str) -> int:
    command = [Path(sys.executable).with_name("berryscope"), "run", "--source", source, "--json"]
    summary = json.loads(subprocess.check_output(command).splitlines()[-1])
    return sum(summary["counts"].values())


if __name__ == "__main__":
    write_video(sys.argv[1])
    count, expected = count_berries(sys.argv[1]), count_berries(SOURCE)
    print(f"Counted {count} berries in the video, and {expected} in its uncompressed frames.")
    sys.exit(expected == 0 or abs(count - expected) > TOLERANCE * expected)
