import queue
import threading
import time
from itertools import count

import numpy as np
import pytest

from berryscope.camera import Camera, CameraSettings, Frame, Gap, PendingShot, PushedCamera, Shot
from berryscope.errors import BerryscopeError
from tests.support.cameras import read_next


def make_shot(level):
    return Shot(np.full((48, 64, 3), level, np.uint8))


class FakeDriver:
    """A live driver that yields or raises each step passed to `feed_steps`, which blocks until all are consumed."""

    def __init__(self):
        self._steps = queue.Queue()

    def __call__(self, stop):
        while True:
            step = self._steps.get()
            try:
                if isinstance(step, Exception):
                    raise step
                yield step
            finally:
                self._steps.task_done()

    def feed_steps(self, *steps):
        for step in steps:
            self._steps.put(step)
        self._steps.join()


@pytest.fixture
def live():
    driver = FakeDriver()
    with Camera("test", driver, live=True) as camera:
        yield driver, camera
        driver._steps.put(OSError("unplugged"))


def test_slow_reader_gets_newest_frame_and_dropped_count(live):
    driver, camera = live
    driver.feed_steps(*(make_shot(100 + level) for level in range(5)))
    frame = camera.read()
    assert (frame.picture[0, 0, 0], frame.number, frame.dropped) == (104, 4, 4)
    assert camera.read(timeout=0) is None
    assert not camera.ended


def test_outage_is_one_gap_despite_failed_reconnects(live):
    driver, camera = live
    driver.feed_steps(make_shot(100))
    last = camera.read()
    driver.feed_steps(BerryscopeError("cable"), OSError("still gone"), make_shot(101), make_shot(102))
    gap, frame = camera.read(), camera.read()
    assert (gap.reason, gap.started_at) == ("test: cable", pytest.approx(last.captured_at, abs=0.5))
    assert (frame.after_gap, frame.dropped) == (True, 1)
    assert frame.number > 10  # the frames that were missed during the gap


def test_camera_reconnects_repeatedly(live):
    driver, camera = live
    for _ in range(20):
        driver.feed_steps(OSError("lost"), make_shot(100))
        assert [type(camera.read()), type(camera.read())] == [Gap, Frame]


def test_black_frames_yield_gap_but_covered_lens_is_flagged(live):
    driver, camera = live
    covered = np.random.default_rng(0).integers(0, 9, (48, 64, 3), np.uint8)
    driver.feed_steps(make_shot(0), make_shot(16), Shot(covered))
    assert "black frames" in camera.read().reason
    assert camera.read().flaws == ("covered", "dark")


def test_file_read_ahead_is_bounded_and_drops_no_frame():
    decoded = []

    def iter_shots(stop):
        for number in count():
            decoded.append(number)
            yield make_shot(100)

    with Camera("test", iter_shots, live=False) as camera:
        for number in range(50):
            assert camera.read().number == number
            assert len(decoded) <= number + 5


def test_close_unblocks_reader_of_hung_driver():
    released = threading.Event()

    def iter_shots(stop):
        yield make_shot(100)
        released.wait()

    camera = Camera("test", iter_shots, live=True)
    read_next(Frame, camera)
    threading.Thread(target=camera.close).start()
    assert list(camera) == []
    camera.close()
    assert camera.ended
    released.set()


def test_unexpected_driver_exception_propagates_to_reader(live):
    driver, camera = live
    driver.feed_steps(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        camera.read()


def test_dropped_frames_are_not_converted(live):
    driver, camera = live
    converted = []
    driver.feed_steps(
        *(PendingShot(lambda level=level: converted.append(level) or make_shot(level)) for level in range(100, 105))
    )
    assert (camera.read().dropped, converted) == (4, [104])


def test_single_invalid_frame_is_skipped_and_consecutive_ones_yield_gap(live):
    driver, camera = live
    items = []
    for is_valid in (False, True, False, False, False, False, True):
        driver.feed_steps(make_shot(100) if is_valid else Shot(np.ones((48, 64), np.float32) * 99))
        items.append(camera.read(timeout=0))
    assert [item and type(item) for item in items] == [None, Frame, None, None, Gap, None, Frame]
    assert "expected H x W x 3 uint8" in items[4].reason and items[6].after_gap


def test_depth_is_converted_to_meters_with_zero_holes(live):
    driver, camera = live
    for depth in (np.uint16([[0, 500, 1500, 0]] * 3), np.array([[np.nan, 0.5, 1.5, np.inf]] * 3)):
        driver.feed_steps(Shot(make_shot(100).picture, depth=depth, intrinsics=np.array([60, 60, 32, 24])))
        frame = camera.read()
        assert frame.depth.dtype == np.float32 and frame.depth[0] == pytest.approx([0, 0.5, 1.5, 0])
        assert frame.intrinsics.fx == 60


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"depth": np.ones((48, 48), np.float32)}, "align it"),
        ({"depth": np.ones((48, 64), np.int32)}, "float metres or uint16"),
        ({"intrinsics": np.eye(3)}, "fx, fy, cx and cy"),
        ({"captured_at": 1.8e12}, "expected Unix seconds"),
    ],
)
def test_invalid_depth_intrinsics_and_timestamp_are_rejected(fields, cause):
    camera = Camera("test", lambda stop: (Shot(make_shot(100).picture, **fields) for _ in range(2)), live=False)
    with camera, pytest.raises(BerryscopeError, match=cause):
        camera.read()


def test_pushed_camera_keeps_sensor_time_and_times_out():
    with PushedCamera("arm", CameraSettings(name="left", fov_deg=90, timeout_s=0.2)) as camera:
        assert "no frame for 0.2 s" in camera.read().reason
        camera.push(Shot(make_shot(100).picture, captured_at=(taken := time.time() - 2)))
        frame = read_next(Frame, camera)
    assert (camera.label, frame.captured_at, frame.intrinsics) == ("left", taken, pytest.approx((32, 32, 32, 24)))
    assert time.monotonic() - frame.captured_monotonic >= 2
