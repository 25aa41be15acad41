"""Preparing, installing and rolling back a model on this device."""

import logging
from collections.abc import Callable
from importlib.util import find_spec

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision, Task
from berryscope.deploy.engines import ProgressCallback, build_engine
from berryscope.deploy.installed import InstalledModels, open_bundle_by_name
from berryscope.deploy.parity import ParityResult, check_bundle_parity
from berryscope.deploy.samples import ParitySamples
from berryscope.errors import BerryscopeError
from berryscope.inference.backends import list_installed_backends
from berryscope.inference.cuda.engine_cache import EngineCache
from berryscope.inference.cuda.tensorrt import TensorRTRunner, get_current_platform

_logger = logging.getLogger(__name__)


def install_model(name: str, prepare: Callable[[Bundle], object]) -> Bundle:
    """Verify the bundle `name`, and activate it only after `prepare`, which wraps `prepare_bundle`, has returned."""
    bundle = open_bundle_by_name(name)
    bundle.verify_hashes()
    models = InstalledModels(bundle.manifest.task)
    if bundle.label in models.get_withdrawn_labels():
        raise BerryscopeError(f"{bundle.label}: was withdrawn by the office; publish it again, or try it with --model")
    prepare(bundle)
    return models.install_bundle(bundle)


def roll_back_model(task: Task, prepare: Callable[[Bundle], object], on_switch: Callable[[Bundle], object]) -> None:
    """Activate the previous model and call `on_switch`, even if `prepare` fails to rebuild its missing engines."""
    models = InstalledModels(task)
    previous = models.find_previous()
    try:
        if is_missing_engines(previous):  # before the switch, or the daemon would load the model on the CPU
            prepare(previous)
    finally:
        on_switch(models.roll_back())


def prepare_bundle(
    bundle: Bundle,
    precision: Precision | None = None,
    backend: str | None = None,
    report: ProgressCallback = lambda step: None,
) -> list[ParityResult]:
    """Build any TensorRT engines, and run the parity check, which raises on failure.

    Engines that pass are stored, and their precision becomes the bundle's default.
    """
    samples = ParitySamples.from_bundle(bundle)
    if backend.lower() == "tensorrt" if backend else "tensorrt" in list_installed_backends():
        return [_prepare_engines(bundle, precision, samples, report)]
    if not backend and find_spec("tensorrt"):
        _logger.warning('No engine is built, as TensorRT is run through pycuda; run: pip install ".[cuda]"')
    report("Running the parity check")
    # Other back ends select their default precision at each start, so that one must pass too.
    results = [check_bundle_parity(bundle, backend, None, samples)]
    if precision not in (None, results[0].precision):
        results.append(check_bundle_parity(bundle, backend, precision, samples))
    for result in results:
        result.require_passed()
    return results


def is_missing_engines(bundle: Bundle, precision: Precision | None = None) -> bool:
    """Return whether TensorRT is installed, and an engine of `bundle` does not load."""
    return "tensorrt" in list_installed_backends() and not all(
        _can_load_engine(bundle, role, precision) for role in bundle.manifest.graphs
    )


def _prepare_engines(
    bundle: Bundle, precision: Precision | None, samples: ParitySamples, report: ProgressCallback
) -> ParityResult:
    platform = get_current_platform()
    cache = EngineCache(bundle, platform)
    precision = precision or cache.get_default_precision()
    engines = {
        role: cache.read(role, precision)
        if _can_load_engine(bundle, role, precision)
        else build_engine(bundle, role, precision, platform, report)
        for role in bundle.manifest.graphs
    }
    report("Running the parity check")
    with cache.stage_engines(engines, precision):
        result = check_bundle_parity(bundle, "tensorrt", precision, samples)
        result.require_passed()
    return result


def _can_load_engine(bundle: Bundle, role: str, precision: Precision | None) -> bool:
    try:
        TensorRTRunner(bundle, role, precision).close()
    except BerryscopeError:
        return False
    return True
