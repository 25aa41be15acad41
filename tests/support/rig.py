"""An in-process handheld rig: the real log, pipeline and server, with a fake camera and detector."""

import io
import threading
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta

import numpy as np

from berryscope.apps.handheld.rig import RigController
from berryscope.apps.handheld.server import create_flask_app, serve_page
from berryscope.apps.handheld.settings import PageSection
from berryscope.camera import Shot
from berryscope.pipeline import stream
from berryscope.pipeline.settings import PassSettings
from berryscope.storage.log import FieldLog, Origin
from tests.support.cameras import wait_until
from tests.support.fake_stream import FPS, FakeCamera, GroundTruthDetector, simulate_scenes

ROW = simulate_scenes(24)
STILLS = [simulate_scenes(1, seed)[0] for seed in (1, 2, 3)]
CSRF_HEADERS = {"X-Berryscope": "1"}
CULTIVARS = ("Duke", "O'Neal", "Bluecrop")


def make_plot_list(plot_count):
    """Return a CSV of `plot_count` plots named B1, B2, ..., in rows of 4."""
    rows = (f"B{n + 1},{n // 4 + 1},{n % 4 + 1},{CULTIVARS[n % 3]}\n" for n in range(plot_count))
    return "plot_id,row,column,germplasm\n" + "".join(rows)


def log_pass(log, plot, side, berries=100, days_ago=0, partial=()):
    """Log a finished pass in which a third of `berries` are mature, and return its ID."""
    recorder = log.create_recorder(resumable=False)
    capture_time = datetime.combine(date.today() - timedelta(days_ago), time(9)).astimezone()
    started = recorder.start_pass(plot, side, "earlier", origin=Origin(captured=capture_time))
    recorder.append_berries({"immature": berries - berries // 3, "semi_mature": 0, "mature": berries // 3})
    recorder.end_pass(partial=partial)
    recorder.close()
    return started.id


class RigHarness:
    def __init__(self, controller, pipeline, token):
        self.controller, self.log, self.detector, self.camera = (
            controller,
            pipeline.log,
            pipeline.detector,
            pipeline.camera,
        )
        self.client = create_flask_app(controller, token).test_client()
        self.scene = ROW[0]
        self._camera_lock = threading.RLock()
        self._noise = np.random.default_rng(0).integers(0, 3, (3, *ROW[0].picture.shape), np.uint8)

    def get(self, path, **query):
        return self.client.get(f"/api/{path}", query_string=query).json

    def post(self, path, **body):
        return self.client.post(f"/api/{path}", json=body, headers=CSRF_HEADERS)

    def upload_plot_list(self, text):
        return self.client.post(
            "/api/plots", data={"list": (io.BytesIO(text.encode()), "field.csv")}, headers=CSRF_HEADERS
        )

    def push_frame(self):
        """Push the current scene with sensor noise, without which the camera would be reported frozen."""
        with self._camera_lock:
            if isinstance(self.scene, Exception):
                return self.camera.push_item(self.scene)
            self._noise = np.roll(self._noise, 1, axis=0)
            image = np.minimum(self.scene.picture, 250) + self._noise[0]
            self.camera.push_item(Shot(image, self.camera.seconds + 1 / FPS))
            return image

    def show_scenes(self, *scenes):
        """Show each scene in turn, and wait until its frame has been processed."""
        for scene in scenes:
            with self._camera_lock:
                self.scene = scene
                wait_until(self._is_latest_frame(self.push_frame()))

    def capture_still(self, scene, **body):
        self.show_scenes(scene)
        return self.post("capture", **body)

    def _is_latest_frame(self, image):
        return lambda: (
            (latest := self.controller.viewfinder.latest_result) and np.array_equal(latest.frame.picture, image)
        )


@contextmanager
def open_rig(directory, plots=None, token=None, phenotyper=None, one_side=False, scene=ROW[0]):
    """Yield a running `RigHarness`. `plots` is the CSV text of the configured plot list."""
    page, done = PageSection(one_side=one_side), threading.Event()
    if plots:
        (directory / "plots.csv").write_text(plots, encoding="utf-8")
        page = PageSection(plots=directory / "plots.csv", one_side=one_side)
    settings = PassSettings(start="manual", handheld=True)
    with (
        FieldLog(directory) as log,
        stream(FakeCamera(), detector=GroundTruthDetector([*ROW, *STILLS]), log=log, passes=settings) as pipeline,
    ):
        harness = RigHarness(RigController(page, pipeline, log, phenotyper), pipeline, token)

        def push_frames():
            while not done.wait(0.1):
                harness.push_frame()

        threading.Thread(target=lambda: [harness.controller.handle_event(event) for event in pipeline]).start()
        harness.show_scenes(scene)
        (camera_thread := threading.Thread(target=push_frames)).start()
        try:
            yield harness
        finally:
            done.set()
            camera_thread.join()


@contextmanager
def serve_rig(directory, plots=None, port=0, **options):
    """Like `open_rig`, and serve the page at the harness's `address`."""
    with (
        open_rig(directory, plots, **options) as harness,
        serve_page(harness.controller, PageSection(port=port)) as (address,),
    ):
        harness.address = address
        yield harness
