"""Times `evaluate`, `calibrate threshold` and `label draft` at a typical input size and at ten times that."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.field_log import measure_command

PHOTO_COUNT, FRAME_COUNT, VIDEO_SECONDS, DRAFT_COUNT = 50, 100, 20, 10
_SCENE_COUNT = 25


def make_inputs(directory: Path, scale: int) -> None:
    """Write labelled 640 x 640 photos, a 720p video and a log to `directory`. Scenes repeat, shifted sideways."""
    import av
    import numpy as np

    from berryscope.pictures import encode_jpeg, write_picture
    from berryscope.simulator import still
    from berryscope.storage.log import FieldLog

    scenes = [still(640, 640, 40, 36, seed) for seed in range(_SCENE_COUNT)]
    for number in range(PHOTO_COUNT * scale):
        scene = scenes[number % _SCENE_COUNT]
        write_picture(directory / f"photos/photo{number}.jpg", scene.picture)
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": box.reshape(2, 2).tolist()}
            for box, name in zip(scene.berries.boxes, scene.berries.maturity, strict=True)
        ]
        (directory / f"photos/photo{number}.json").write_text(json.dumps({"shapes": shapes}))
    row = np.pad(np.hstack([scene.picture for scene in scenes]), ((40, 40), (0, 0), (0, 0)), "reflect")

    def crop_frame(left: int) -> np.ndarray:
        return row[:, left % (row.shape[1] - 1280) :][:, :1280].copy()

    with FieldLog(directory / "log") as log:
        for number in range(FRAME_COUNT * scale):
            log.append_unannotated_frame(encode_jpeg(crop_frame(number * 151)), number * 37 % 100 / 100)
            log.flush(60)
    with av.open(str(directory / "walk.mp4"), "w") as video:
        stream = video.add_stream("libx264", 30, {"preset": "ultrafast"}, width=1280, height=720)
        for number in range(VIDEO_SECONDS * scale * 30):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(crop_frame(number * 8), "bgr24")))
        video.mux(stream.encode())


def build_commands(directory: Path, scale: int) -> dict[str, list[object]]:
    photos, limit = directory / "photos", ["--boxes", "--limit", DRAFT_COUNT * scale]
    return {
        f"evaluate, {PHOTO_COUNT * scale} photos": ["evaluate", photos],
        "evaluate --against": ["evaluate", photos, "--against", "blbe-n"],
        "calibrate threshold": ["calibrate", "threshold", photos],
        "label draft --boxes": ["label", "draft", photos, "--boxes", "--out", directory / "all"],
        f"{DRAFT_COUNT * scale} drafts of {VIDEO_SECONDS * scale} s of video": [
            *("label", "draft", directory / "walk.mp4", *limit, "--out", directory / "video-drafts")
        ],
        f"{DRAFT_COUNT * scale} drafts of {FRAME_COUNT * scale} logged frames": [
            *("label", "draft", directory / "log", *limit, "--out", directory / "log-drafts")
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="multiples of the typical size")
    parser.add_argument("--make", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make:
        make_inputs(options.make, options.times[0])
        return
    print("| Command | Wall | CPU | Peak memory |\n|---|---|---|---|")
    for scale in options.times:
        with tempfile.TemporaryDirectory() as name:
            os.environ["BERRYSCOPE_HOME"] = f"{name}/home"
            # In a child, since a command's peak memory would include this process's.
            subprocess.run([sys.executable, "-m", __spec__.name, "--make", name, "--times", str(scale)], check=True)
            for title, arguments in build_commands(Path(name), scale).items():
                wall, cpu, peak = measure_command(*arguments)
                print(f"| {title} | {wall:.1f} s | {cpu:.1f} s | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
