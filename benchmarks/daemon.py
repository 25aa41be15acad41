"""The daemon's cost, latency, memory, recovery and stopping time.

    python -m benchmarks.daemon [cost] [skipping] [age] [memory] [losses] [stop] [--frames 50000]

Without a name it runs the first three, in about a minute. `cost`, `losses` and `stop` need mediamtx and ffmpeg, and
`cost`, `memory` and `stop` need mosquitto, as the tests do.
"""

import argparse
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections import deque
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
import psutil

from berryscope import Detector
from berryscope.apps.cli.console import print_table
from berryscope.camera import Camera, Shot
from berryscope.pipeline import FrameResult, stream
from berryscope.simulator import Row, film, generate_positions
from tests.support.broker import Broker, Subscriber
from tests.support.command import parse_json_lines
from tests.support.daemon import DaemonProcess, read_records_of_kind
from tests.support.rtsp import RtspServer


def make_paced_camera(width, height, fps=30):
    """Return a live camera that replays pre-rendered frames at `fps`, so that rendering is not measured."""
    images = [scene.picture for scene in film(Row(width=width, height=height), generate_positions(45))]

    def generate_frames(stop):
        for image in cycle(images + images[::-1]):
            if stop.wait(-time.monotonic() % (1 / fps)):
                return
            yield Shot(image)

    return Camera("paced", generate_frames, live=True, fps=fps)


def write_simulated_video(path, width, height, frames, fps=30, round_trip=False):
    """Write an H.264 video of a pass at 0.3 image widths per second."""
    row = Row(width=width, height=height, berry_pixels=46 * width / 1280)
    images = [scene.picture for scene in film(row, generate_positions(frames, 0.3 * width / fps), fps)]
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", fps, {"preset": "ultrafast", "crf": "23", "g": str(fps)})
        video.codec_context.width, video.codec_context.height = width, height
        for image in images + images[::-1] * round_trip:
            file.mux(video.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        file.mux(video.encode())
    return path


@contextmanager
def simulate_phone(daemon):
    """Poll the live view continuously, and the state twice per second."""
    page, done = daemon.health["page"][0], threading.Event()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def poll_page():
        after, last_poll = -1, 0
        while not done.is_set():
            request = urllib.request.Request(f"{page}api/live.jpg?after={after}", headers={"X-Berryscope": "1"})
            with opener.open(request) as response:
                response.read()
                after = response.headers.get("X-Frame", after)
            if time.monotonic() - last_poll > 0.5:
                last_poll = time.monotonic()
                daemon.request_api("state")

    (phone := threading.Thread(target=poll_page)).start()
    yield
    done.set()
    phone.join()


def measure_cost(directory, options):
    """Measure 1080p RTSP to MQTT. CPU time is the daemon's only; the decoder is a separate process."""
    video = write_simulated_video(directory / "row.mp4", 1920, 1080, 30, round_trip=True)
    # Re-encoding 1080p would take a core from the daemon.
    with RtspServer(directory, video, stream_copy=True) as server, Broker(directory) as broker, Subscriber(broker):
        sections = {"camera": {"source": server.url, "fov_deg": 68}, "mqtt": broker.settings, "page": {"port": 0}}
        for case, extra in (("page closed", {}), ("page open", {}), ("page open, with [clips]", {"clips": {}})):
            with DaemonProcess(directory, "--plot", "A1", **sections, **extra) as daemon:
                daemon.wait_for_frames(10)
                process = psutil.Process(daemon.process.pid)
                with nullcontext() if "closed" in case else simulate_phone(daemon):
                    before, cpu_s = daemon.wait_for_frames(5), sum(process.cpu_times()[:2])
                    time.sleep(options.seconds)
                    after, cpu_s = daemon.wait_for_frames(1), sum(process.cpu_times()[:2]) - cpu_s
                megabytes = process.memory_info().rss / 1e6
            yield (
                f"1080p, {case}",
                f"{after['fps']} frames/s; detection {after['inference_ms']} ms, age {after['age_ms']} ms; "
                f"{1000 * cpu_s / (after['frames'] - before['frames']):.0f} ms of CPU a frame; {megabytes:.0f} MB",
            )


def measure_skipping(directory, _options):
    for fps in (30, 60):
        video = write_simulated_video(directory / f"{fps}.mp4", 1280, 720, 4 * fps, fps)
        with Detector() as detector:
            outcomes = {}
            for every_frame in (False, True, False):  # the first run compiles the model
                started = time.monotonic()
                (summary,) = deque(stream(video, detector=detector, every_frame=every_frame), maxlen=1)
                seconds, berries = time.monotonic() - started, sum(summary.counts.values())
                outcomes[every_frame] = f"{seconds:.2f} s, {summary.frames} frames, {berries} berries"
        yield f"4 s of 720p at {fps} fps", f"every frame: {outcomes[True]}; skipping: {outcomes[False]}"


def measure_age(directory, _options):
    """Measure frame age. FP32 on onnxruntime represents a small device, whose model is slower than its camera."""
    for width, height in ((1280, 720), (1600, 900), (1920, 1080)):
        with (
            Detector(backend="onnxruntime", precision="fp32") as detector,
            stream(make_paced_camera(width, height), detector=detector, log=directory) as pipeline,
        ):
            results = islice((event for event in pipeline if isinstance(event, FrameResult)), 3, 153)
            ages, inferences = np.array(
                [(time.monotonic() - result.frame.captured_monotonic, result.inference_s) for result in results]
            ).T
        ratios = np.percentile(ages / inferences, (50, 95, 100)).round(2)
        yield (
            f"age at {width} x {height}, 30 fps",
            f"inference {1000 * np.median(inferences):.0f} ms; age in inferences: "
            "median {}, p95 {}, max {}".format(*ratios),
        )


def measure_memory(directory, options):
    """Measure RSS on an endless row through the whole daemon: model, counter, log, MQTT and JSON."""
    camera = {"source": f"simulator:{2 * options.frames}", "width": options.width, "height": options.width * 9 // 16}
    with (
        Broker(directory) as broker,
        DaemonProcess(directory, "--json", stdout=subprocess.DEVNULL, camera=camera, mqtt=broker.settings) as daemon,
    ):
        process, sizes = psutil.Process(daemon.process.pid), []
        for tenth in range(1, 11):
            while daemon.wait_for_health(lambda health: True)["frames"] < tenth * options.frames / 10:
                time.sleep(0.5)
            sizes.append(f"{process.memory_info().rss / 1e6:.0f}")
        berries = sum(daemon.health["so_far"]["counts"].values())
    yield f"MB at each tenth of {options.frames:,} frames", f"{' '.join(sizes)} ({berries:,} berries counted)"


def measure_losses(directory, _options):
    """Measure recovery while the RTSP server is alternately killed and frozen."""
    video = write_simulated_video(directory / "row.mp4", 480, 320, 30)
    with (
        RtspServer(directory, video) as server,
        DaemonProcess(directory, camera={"source": server.url, "timeout_s": 2}) as daemon,
    ):
        process, recoveries, resources = psutil.Process(daemon.process.pid), [], []
        daemon.wait_for_frames(3)
        for loss in range(20):
            (server.freeze if loss % 2 else server.stop)()
            daemon.wait_for_health(lambda health: health["state"] == "bad")
            server.stop()
            server.start()
            started = time.monotonic()
            daemon.wait_for_health(lambda health: health["camera"]["state"] == "up")
            recoveries.append(time.monotonic() - started)
            daemon.wait_for_frames(3)
            resources.append((process.num_fds(), process.num_threads(), len(process.children())))
        daemon.stop()
    yield "20 camera losses", f"{len(read_records_of_kind(daemon.log, 'gap_end'))} gaps logged and closed"
    yield "recovery after server restart", f"median {np.median(recoveries):.1f} s, max {max(recoveries):.1f} s"
    yield "files, threads, children", f"{resources[0]} after the first loss, {resources[-1]} after the last"


def measure_stop(directory, _options):
    video = write_simulated_video(directory / "row.mp4", 480, 320, 30)
    for case in ("no fault", "camera hangs", "camera and broker hang"):
        seconds, is_complete = [], True
        for attempt in range(3):
            (run_directory := directory / f"{case} {attempt}").mkdir()
            with RtspServer(run_directory, video) as server, Broker(run_directory) as broker:
                settings = {"camera": {"source": server.url}, "mqtt": broker.settings, "page": {"port": 0}}
                with DaemonProcess(run_directory, "--json", "--plot", "A1", **settings) as daemon:
                    daemon.wait_for_frames(10)
                    for name, component in (("camera", server), ("broker", broker)):
                        if name in case:
                            component.freeze()
                    time.sleep(0.5)
                    started = time.monotonic()
                    is_complete &= daemon.stop() == 0
                    seconds.append(time.monotonic() - started)
            is_complete &= (
                len(read_records_of_kind(daemon.log, "frame")) == parse_json_lines(daemon.stdout)[-1]["frames"]
            )
        yield f"SIGTERM, {case}", f"max of 3: {max(seconds):.2f} s; log complete: {is_complete}"


def main():
    measures = {name: globals()[f"measure_{name}"] for name in ("cost", "skipping", "age", "memory", "losses", "stop")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(measures)[:3])
    parser.add_argument("--seconds", type=float, default=8, help="duration of each case of `cost`")
    parser.add_argument("--frames", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=320, help="frame width for `memory`")
    options = parser.parse_args()
    rows = []
    for name in options.measures:
        with tempfile.TemporaryDirectory() as directory:
            rows += measures[name](Path(directory), options)
    print_table(("Measure", "Result"), rows)


if __name__ == "__main__":
    main()
