"""Building TensorRT engines. They are strongly typed: a graph's own casts and Q/DQ pairs set each layer's precision."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda.engine_cache import MAX_INPUT_SHAPE, Platform
from berryscope.inference.cuda.tensorrt import get_shared_logger, import_tensorrt
from berryscope.preprocess.tiling import MAX_TILE_SIZE, TILE_ALIGNMENT
from berryscope.system import cache, paths

ProgressCallback = Callable[[str], None]
"""Receives a short description of the current step."""


def build_engine(
    bundle: Bundle, role: str, precision: Precision, platform: Platform, report: ProgressCallback = lambda step: None
) -> bytes:
    """Return the serialized engine of graph `role`. A per-platform timing cache speeds up later, similar builds."""
    library = import_tensorrt()
    failure = f"{bundle.label}: {platform.library} can't build its {precision} {role} graph"
    builder = library.Builder(get_shared_logger(library))
    network = builder.create_network(1 << int(library.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = library.OnnxParser(network, get_shared_logger(library))
    if not parser.parse(bundle.read_graph(role, precision, tensorrt=True)):
        cause = " ".join(parser.get_error(0).desc().split()) if parser.num_errors else "it does not parse"
        raise BerryscopeError(f"{failure} ({cause}); export the model again or choose another precision")

    config = builder.create_builder_config()
    config.max_aux_streams = 0
    if role == "detector":
        size, profile = min(bundle.manifest.input_size, MAX_TILE_SIZE), builder.create_optimization_profile()
        profile.set_shape("image", (1, TILE_ALIGNMENT, TILE_ALIGNMENT, 3), (1, size, size, 3), MAX_INPUT_SHAPE)
        config.add_optimization_profile(profile)
    timings_path = paths.get_cache_directory() / "engines" / f"{platform.key}.timings"
    timings = config.create_timing_cache(cache.read_entry(timings_path) or b"")
    if timings is None or not config.set_timing_cache(timings, False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)

    cancelled = Event()
    # In a worker thread, since Python cannot handle Ctrl-C while TensorRT blocks the main thread.
    with ThreadPoolExecutor(1) as pool:
        report(title := f"Building the {precision} {role} engine")
        config.progress_monitor = _create_monitor(library, lambda phase: report(f"{title}: {phase}"), cancelled)
        try:
            engine = pool.submit(builder.build_serialized_network, network, config).result()
        finally:
            cancelled.set()
    if engine is None:
        raise BerryscopeError(f"{failure} (its own messages are above); free memory or choose another precision")
    cache.write_entry(timings_path, bytes(timings.serialize()))
    return bytes(engine)


def _create_monitor(library: Any, report: ProgressCallback, cancelled: Event) -> Any:
    steps: dict[str, int] = {}

    class Monitor(library.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            report(f"{phase_name}, step {step + 1} of {steps[phase_name]}")
            return not cancelled.is_set()

        def phase_finish(self, phase_name: str) -> None:
            """TensorRT requires this method."""

    return Monitor()
