"""A fake camera that a test feeds, and a detector that returns the simulator's ground truth."""

import queue
import threading
from contextlib import suppress
from functools import cache

import cv2
import numpy as np

from berryscope.analysis.live_totals import get_live_totals
from berryscope.camera import Camera, CameraSettings, Shot
from berryscope.detections import Detections
from berryscope.pipeline import FrameResult
from berryscope.profile import Profile
from berryscope.simulator import Row, film, generate_positions
from berryscope.storage.log import FieldLog

FPS = 15


@cache
def _render_scenes(frame_count, seed):
    row = Row(seed=seed, width=480, height=320, berry_pixels=24, parallax=0, sway=0)
    return list(film(row, generate_positions(frame_count, 20)))


def simulate_scenes(frame_count, seed=0):
    return list(_render_scenes(frame_count, seed))


class GroundTruthDetector:
    """Identifies a scene by its nearest thumbnail, which survives video and JPEG compression."""

    min_score = 0.25
    profile = Profile()

    def __init__(self, scenes, model="ground-truth"):
        self.provenance = {"model": model, "backend": None, "precision": None, "calibration": None}
        self._thumbnails = np.array([_compute_thumbnail(scene.picture) for scene in scenes])
        self.ground_truth = [scene.berries for scene in scenes]
        self.inference_count = 0
        self.is_responsive = threading.Event()
        self.is_responsive.set()

    def detect(self, bgr):
        self.is_responsive.wait()
        self.inference_count += bool(bgr[::50].any())  # excludes the black warm-up images
        differences = np.abs(self._thumbnails - _compute_thumbnail(bgr)).mean(axis=1)
        return self.ground_truth[differences.argmin()] if differences.min() < 10 else Detections.empty()

    def close(self):
        self.is_closed = True

    def detect_all(self, images):
        return map(self.detect, images)


def _compute_thumbnail(image):
    return cv2.resize(image[::4, ::4], (30, 20), interpolation=cv2.INTER_AREA).ravel().astype(np.float32)


def make_video_camera(scenes, name="video"):
    return Camera(name, lambda stop: (Shot(scene.picture, n / FPS) for n, scene in enumerate(scenes)), live=False)


class FakeCamera(Camera):
    """A live camera with a simulated clock. `push_item` takes a scene, a `Shot`, or an error that causes an outage."""

    def __init__(self, name=None):
        self._items = queue.Queue()
        self.seconds = 0.0
        super().__init__("fake", self._generate_shots, live=True, settings=CameraSettings(name=name))

    def push_item(self, item):
        self.seconds += 1 / FPS
        self._items.put(item if isinstance(item, Exception | Shot) else Shot(item.picture, self.seconds))

    def is_drained(self):
        return self._items.empty() and not self._unread

    def _generate_shots(self, stop):
        while not stop.is_set():
            with suppress(queue.Empty):
                item = self._items.get(timeout=0.05)
                if isinstance(item, Exception):
                    raise item
                yield item


def feed_scenes(pipeline, scenes):
    """Push each scene once the previous one's result has arrived. Returns the last result."""
    results = (event for event in pipeline if isinstance(event, FrameResult))
    for scene in scenes:
        pipeline.camera.push_item(scene)
        last = next(results)
    return last


def read_plot_days(log_directory):
    with FieldLog(log_directory) as log:
        return get_live_totals(log.reader)


def read_plot_totals(log_directory):
    return {day.plot: sum(day.counts.values()) for day in read_plot_days(log_directory) if day.counts}
