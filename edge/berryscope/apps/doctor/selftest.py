"""Self-test: compare every installed back end with the CPU reference on simulated frames."""

import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import ModelSpec, Precision
from berryscope.bundles.shipped import DEFAULT_MODELS
from berryscope.deploy.parity import check_bundle_parity
from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.backends import CPU_BACKENDS, list_installed_backends
from berryscope.inference.cuda.gpu import is_gpu_available, open_gpu
from berryscope.inference.cuda.launcher import KernelLauncher
from berryscope.inference.cuda.network import DeviceArray
from berryscope.inference.cuda.structs import pack_batch
from berryscope.inference.metrics.matching import compute_box_overlaps
from berryscope.inference.model import Model
from berryscope.inference.runners.onnxruntime_checks import is_onnxruntime_aborting, require_safe_to_import
from berryscope.inference.runners.precisions import select_precision
from berryscope.preprocess.enhance import Enhancer
from berryscope.recipe import InferenceConfig
from berryscope.segment import Segmenter
from berryscope.segment.factory import open_uncalibrated_model
from berryscope.simulator import still

MIN_MATCHED_FRACTION = 0.9
_MATCH_IOU_THRESHOLD = 0.7
_LIBRARIES = ("berryscope", "numpy", "onnxruntime", "onnxruntime-gpu", "openvino", "pycuda")
# The larger frame is tiled, batched and processed at two scales.
_FRAME_SIZES = {"detect": ((640, 640), (1920, 1080)), "segment": ((640, 640),)}
# The CUDA pipeline launches frame 1, captures a graph on frame 2 and replays it from then on, so a replay is tested.
_WARM_UP_RUNS = {"detect": 2, "segment": 1}
_TIMED_RUNS = {"detect": 5, "segment": 1}
_SLOW_FRAME_S = 3.0
"""A CPU that is slower per frame, such as an emulated one, skips the repeats and the larger frame."""

CheckOutcome = tuple[bool, str]


class SelfTestResult(NamedTuple):
    passed: bool
    text: str


def run_self_test(model: str | Path | None = None) -> SelfTestResult:
    """Test the bundle `model`, or by default the active detection and segmentation models."""
    default_openers = [partial(Bundle.open_for_task, None, task) for task in DEFAULT_MODELS]
    openers = [partial(Bundle.open, model)] if model else default_openers
    lines, passed = list(_describe_machine()), True
    for open_bundle in openers:
        for name, (succeeded, details) in _check_model(open_bundle):
            lines.append(f"{'ok    ' if succeeded else 'FAILED'} {name}: {details}")
            passed &= succeeded
    return SelfTestResult(passed, "\n".join([*lines, f"The self-test {'passed' if passed else 'FAILED'}."]))


def compute_matched_fraction(actual: Detections, expected: Detections, threshold: float = 0) -> float:
    """Return the fraction of detections in either set, scoring at least `threshold`, that match one in the other.

    A match has the same class and an IoU of at least `_MATCH_IOU_THRESHOLD`, at any score.
    """
    pairs = compute_box_overlaps(actual.boxes, expected.boxes, _MATCH_IOU_THRESHOLD)
    pairs = pairs.select_pairs(actual.classes[pairs.detection_indices] == expected.classes[pairs.target_indices])
    sets = ((actual.scores, pairs.detection_indices), (expected.scores, pairs.target_indices))
    matched = np.concatenate([np.isin(np.flatnonzero(scores >= threshold), indices) for scores, indices in sets])
    return float(matched.mean()) if len(matched) else 1.0


def _describe_machine() -> Iterator[str]:
    yield f"System: {platform.platform()}, Python {platform.python_version()}"
    versions = {
        f"{package.name} {package.version}"
        for package in metadata.distributions()
        if package.name in _LIBRARIES or str(package.name).startswith(("opencv", "tensorrt"))
    }
    yield f"Libraries: {', '.join(sorted(versions))}"
    try:
        gpu = open_gpu()
        yield f"GPU: {gpu.name} ({gpu.architecture}), driver for CUDA {gpu.driver.get_driver_version() / 1000:.2f}"
    except BerryscopeError as error:
        yield f"GPU: none in use ({str(error).partition(';')[0]})"


def _check_model(open_bundle: Callable[[], Bundle]) -> Iterator[tuple[str, CheckOutcome]]:
    try:
        bundle = open_bundle()
        if is_onnxruntime_aborting():
            yield from _check_parity(bundle)
            return
        spec = bundle.manifest
        frames, expected = [], []
        precision = select_precision(bundle, next(iter(spec.graphs), ""), ("fp32", "fp16", "int8"))
        with closing(_open_model(bundle, "onnxruntime", precision)) as reference:
            for size in _FRAME_SIZES[spec.task]:
                frames.append(still(*size, berries=60, seed=1).picture)
                start = time.perf_counter()
                expected.append(reference.detect(frames[-1]))
                if time.perf_counter() - start > _SLOW_FRAME_S:
                    break
    except BerryscopeError as error:
        yield "the reference", (False, str(error))
        return
    count = _count_detections(expected, spec)
    yield f"{bundle.label} reference", (count > 0, f"onnxruntime {precision} finds {count} simulated berries")
    if spec.task == "detect" and is_gpu_available():
        yield f"{bundle.label} CUDA I-MSRCR", _run_check(partial(_check_kernel, spec, frames[0]))
    for backend in list_installed_backends():
        yield f"{bundle.label} {backend}", _run_check(partial(_check_backend, bundle, backend, frames, expected))


def _check_parity(bundle: Bundle) -> Iterator[tuple[str, CheckOutcome]]:
    """Where onnxruntime cannot be the reference, compare with the expected detections stored in `bundle`."""

    def check_backend(backend: str) -> CheckOutcome:
        result = check_bundle_parity(bundle, backend)
        return result.passed, result.summary

    backends = [backend for backend in list_installed_backends() if not backend.startswith("onnxruntime")]
    if not backends:
        require_safe_to_import()
    for backend in backends:
        yield f"{bundle.label} {backend}", _run_check(partial(check_backend, backend))


def _run_check(check: Callable[[], CheckOutcome]) -> CheckOutcome:
    try:
        return check()
    except Exception as error:  # report any back-end failure
        return False, str(error) if isinstance(error, BerryscopeError) else repr(error)


def _open_model(bundle: Bundle, backend: str, precision: Precision | None = None) -> Model:
    """Open `bundle` at half its score threshold, so that detections rounded to just below it can still match."""
    return open_uncalibrated_model(bundle, backend, precision, bundle.manifest.score_threshold / 2)


def _count_detections(results: Sequence[Detections], spec: ModelSpec) -> int:
    return sum(int((detections.scores >= spec.score_threshold).sum()) for detections in results)


def _check_backend(
    bundle: Bundle, backend: str, frames: Sequence[np.ndarray], expected: Sequence[Detections]
) -> CheckOutcome:
    spec, actual, timings = bundle.manifest, [], []
    with closing(_open_model(bundle, backend)) as model:
        for frame in frames:
            seconds = []
            for _ in range(_WARM_UP_RUNS[spec.task] + _TIMED_RUNS[spec.task]):
                start = time.perf_counter()
                detections = model.segment(frame).berries if isinstance(model, Segmenter) else model.detect(frame)
                seconds.append(time.perf_counter() - start)
                if backend in CPU_BACKENDS and seconds[-1] > _SLOW_FRAME_S:
                    break
            actual.append(detections)
            median = np.median(seconds[_WARM_UP_RUNS[spec.task] :] or seconds[-1:])
            timings.append(f"{1000 * median:.1f} ms at {frame.shape[1]} x {frame.shape[0]}")
    fraction = min(compute_matched_fraction(*pair, spec.score_threshold) for pair in zip(actual, expected, strict=True))
    details = f"{model.precision}, {_count_detections(actual, spec)} berries, {fraction:.0%} match"
    return fraction >= MIN_MATCHED_FRACTION, f"{details}; {', '.join(timings)}"


def _check_kernel(spec: ModelSpec, frame: np.ndarray) -> CheckOutcome:
    """Compare the CUDA and CPU I-MSRCR outputs on `frame`, to tell kernel errors from engine errors."""
    config, (height, width) = InferenceConfig(spec, spec.score_threshold), frame.shape[:2]
    enhanced = np.empty_like(frame)
    with open_gpu() as gpu:
        stream, source, target = gpu.create_stream(), gpu.driver.to_device(frame), gpu.driver.mem_alloc(frame.nbytes)
        launcher, batch = KernelLauncher(gpu, config, stream), pack_batch(config.get_tiles(width, height)[:1])
        launcher.enhance_tiles(batch, int(source), width, DeviceArray(int(target), (1, *frame.shape)))
        gpu.driver.memcpy_dtoh_async(enhanced, int(target), stream)
        stream.synchronize()
        del stream, source, target, launcher
    difference = np.abs(enhanced.astype(int) - Enhancer(spec.enhance)(frame)).max()
    return bool(difference <= 1), f"at most {difference} grey levels from the CPU's"
