import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from berryscope.apps.doctor.selftest import compute_matched_fraction
from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import NmsConfig
from berryscope.errors import BerryscopeError
from berryscope.inference.backends import open_runner
from berryscope.inference.cpu.pipeline import CpuPipeline
from berryscope.inference.cuda.pipeline import CudaPipeline
from berryscope.recipe import MAX_CANDIDATES, InferenceConfig
from berryscope.simulator import still
from tests.support import emulated_gpu as emulator
from tests.support.checkout import CHECKOUT
from tests.support.networks import SPEC, HostNetworkAdapter, RandomPredictions

CONFIG = InferenceConfig(SPEC, 0.25)


def make_gray_image(width, height):
    return np.full((height, width, 3), 99, np.uint8)


def detect_on_cpu(network, image, config=CONFIG):
    return CpuPipeline(network, config).submit(image)()


def assert_detections_equal(actual, expected):
    assert actual.classes.tolist() == expected.classes.tolist()
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-2)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    assert actual.capped == expected.capped


@pytest.mark.parametrize(
    ("size", "fraction", "distance"),
    [((200, 150), 0.9, 3), ((333, 77), 0.5, 1), ((1403, 130), 0.1, 4), ((6001, 40), 0.05, 3), ((5, 3), 1, 0.4)],
)
def test_decoding_and_nms_match_cpu(gpu, size, fraction, distance):
    network = RandomPredictions(fraction, distance)
    expected = detect_on_cpu(network, make_gray_image(*size))
    assert len(expected) > 0
    with closing(CudaPipeline(network, CONFIG)) as pipeline:
        for _ in range(3):  # launch, capture, replay
            assert_detections_equal(pipeline.submit(make_gray_image(*size))(), expected)


def test_manifest_classes_strides_and_nms_config_are_applied(gpu):
    nms = NmsConfig(alpha=0.5, threshold=0.3, vote=True)
    changes = {"classes": ("immature",), "strides": (4, 32), "suppression": nms}
    spec = SPEC.model_copy(update=changes)
    network, config = RandomPredictions(0.5, spec=spec), InferenceConfig(spec, 0.8)
    with closing(CudaPipeline(network, config)) as pipeline:
        assert_detections_equal(
            pipeline.submit(make_gray_image(150, 90))(), detect_on_cpu(network, make_gray_image(150, 90), config)
        )


@pytest.mark.parametrize("distance", [3, float("nan"), -1])
def test_empty_or_degenerate_boxes_yield_no_detections(gpu, distance):
    with closing(
        CudaPipeline(RandomPredictions(positive_fraction=distance != 3, max_distance=distance), CONFIG)
    ) as pipeline:
        actual = pipeline.submit(make_gray_image(64, 64))()
    assert (actual.boxes.shape, actual.capped) == ((0, 4), False)


def test_large_dense_image_matches_cpu(real_gpu):
    network = RandomPredictions(0.05)
    expected = detect_on_cpu(network, make_gray_image(6000, 4000))
    assert len(expected) > 2000
    with closing(CudaPipeline(network, CONFIG)) as pipeline:
        for _ in range(3):
            assert_detections_equal(pipeline.submit(make_gray_image(6000, 4000))(), expected)


def test_max_candidates_sets_capped(real_gpu):
    with closing(CudaPipeline(RandomPredictions(1, max_distance=0.4), CONFIG)) as pipeline:
        actual = pipeline.submit(make_gray_image(4000, 3000))()
    assert actual.capped
    assert MAX_CANDIDATES / 2 < len(actual) <= MAX_CANDIDATES


def test_shipped_network_matches_cpu(gpu):
    bundle = Bundle.open_for_task()
    runner, config = open_runner(bundle, "detector", "onnxruntime", "fp32"), InferenceConfig(bundle.manifest, 0.25)
    image = still(705, 317, berries=20).picture
    expected = detect_on_cpu(runner, image, config)
    with closing(CudaPipeline(HostNetworkAdapter(runner), config)) as pipeline:
        actual = pipeline.submit(image)()
    assert len(expected) >= 5
    assert compute_matched_fraction(actual, expected) >= 0.95


def test_two_images_in_flight_keep_separate_results(gpu):
    network = RandomPredictions(0.3)
    widths = [40, 70, 40, 70, 100, 40, 130, 40, 33, 34, 35, 36, 37, 38, 39, 41, 40, 70]
    with closing(CudaPipeline(network, CONFIG)) as pipeline:
        pending, actual = pipeline.submit(make_gray_image(widths[0], 50)), []
        for width in widths[1:]:
            next_result = pipeline.submit(make_gray_image(width, 50))
            actual.append(pending())
            pending = next_result
        actual.append(pending())
    for detections, width in zip(actual, widths, strict=True):
        assert_detections_equal(detections, detect_on_cpu(network, make_gray_image(width, 50)))


def test_overwritten_result_raises_and_later_result_is_correct(gpu):
    network = RandomPredictions(0.3)
    with closing(CudaPipeline(network, CONFIG)) as pipeline:
        first, _, third = (pipeline.submit(make_gray_image(width, 50)) for width in (100, 70, 40))
        with pytest.raises(BerryscopeError, match="more than two"):
            first()
        assert_detections_equal(third(), detect_on_cpu(network, make_gray_image(40, 50)))


def test_steady_state_launches_one_graph_without_allocation(emulated_gpu):
    with closing(CudaPipeline(RandomPredictions(), CONFIG)) as pipeline:
        for _ in range(2):
            pipeline.submit(make_gray_image(700, 64))()
        assert {call for call in emulator.calls if call.startswith("download")} == {"download 12"}
        emulator.calls.clear()
        for _ in range(3):
            pipeline.submit(make_gray_image(700, 64))()
    assert emulator.calls == ["graph"] * 3
    assert set(pipeline.timings) == {"upload", "gpu"}


@pytest.mark.filterwarnings("error")
def test_open_run_and_close_work_from_different_threads(gpu):
    def run_in_new_thread(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    network = RandomPredictions(0.3)
    pipeline = run_in_new_thread(lambda: CudaPipeline(network, CONFIG))
    for _ in range(3):
        assert_detections_equal(
            run_in_new_thread(lambda: pipeline.submit(make_gray_image(90, 60))()),
            detect_on_cpu(network, make_gray_image(90, 60)),
        )
    run_in_new_thread(pipeline.close)
    with pytest.raises(BerryscopeError, match="closed"):
        pipeline.submit(make_gray_image(90, 60))


def test_sigterm_while_another_thread_is_on_the_gpu_exits_cleanly(real_gpu):
    script = """
import os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
from tests.inference.cuda.test_pipeline import CONFIG, CudaPipeline, RandomPredictions, make_gray_image

pipeline = ThreadPoolExecutor(1).submit(CudaPipeline, RandomPredictions(), CONFIG).result()
running = threading.Event()

def submit_forever():
    while True:
        pipeline.submit(make_gray_image(1280, 720))()
        running.set()

threading.Thread(target=submit_forever, daemon=True).start()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
running.wait()
os.kill(os.getpid(), signal.SIGTERM)
threading.Event().wait()
"""
    root = CHECKOUT
    process = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
