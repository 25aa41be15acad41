"""Converts a source model to each precision, and writes the graphs that pass the parity check as a bundle."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import CHECKPOINT_DELTA_FILE, CHECKPOINT_FILE
from berryscope.bundles.manifest import Precision, Task
from berryscope.deploy.engines import ProgressCallback
from berryscope.deploy.parity import ParityResult, get_parity_min_score
from berryscope.deploy.samples import LabeledImage, ParitySamples, decode_jpeg
from berryscope.errors import BerryscopeError
from berryscope.inference.model import Model
from berryscope_calibration.int8 import ActivationRanges, measure_activation_ranges
from berryscope_export.parity_checker import PARITY_DETECTION_COUNTS, ParityChecker
from berryscope_export.precisions.fp16 import to_fp16
from berryscope_export.precisions.int8 import to_int8
from berryscope_export.precisions.weight_storage import compress_weights
from berryscope_export.sampling import ParitySampler, generate_simulated_images
from berryscope_export.source import ExportSource
from berryscope_export.staging import stage_directory
from berryscope_training.checkpoint_delta import encode_delta

PRECISIONS: dict[Task, tuple[Precision, ...]] = {"detect": ("fp32", "fp16", "int8"), "segment": ("fp32", "fp16")}


@dataclass(frozen=True)
class ExportOptions:
    precisions: Collection[Precision] = ()
    """By default all that the task supports."""
    calibration: ActivationRanges | Iterable[np.ndarray] | None = None
    """INT8 activation ranges, or BGR images to measure them on. By default the samples."""
    samples: Iterable[LabeledImage] | None = None
    """Images for the parity check. By default simulated ones."""
    private_samples: bool = False
    """Check on `samples`, but store simulated images in the bundle."""
    weight_dtype: Literal["fp16", "int8"] | None = None
    """How the FP32 graphs store their weights. By default uncompressed."""
    notes: str = ""


def export_bundle(
    source: ExportSource, output_directory: Path, options: ExportOptions, report: ProgressCallback = lambda step: None
) -> tuple[Bundle, list[ParityResult]]:
    """Write a bundle of the graphs that pass the parity check on every installed CPU back end.

    A failing INT8 graph is omitted and reported in the results. If a float graph fails or no graph remains, this raises
    and leaves `output_directory` unchanged.
    """
    spec, calibration_description = source.spec, None
    precisions = _resolve_precisions(spec.task, options.precisions)
    min_score = get_parity_min_score(spec.score_threshold)
    with stage_directory(output_directory) as directory, source.open(min_score) as model:
        samplers = _create_samplers(model, options)
        checker = ParityChecker(directory, spec, samplers, report)
        graphs_by_precision: dict[Precision, dict[str, bytes]] = {}
        for precision in precisions:
            if precision == "int8":
                report("Calibrating INT8")
                samples = samplers[0].collect_samples(PARITY_DETECTION_COUNTS["int8"])
                ranges, calibration_description = _resolve_int8_ranges(source, options, samples)
                graph = source.graphs["detector"]
                cpu_graph, tensorrt_graph = to_int8(graph, ranges), to_int8(graph, ranges, tensorrt=True)
                checker.check_graphs(precision, {"detector": cpu_graph}, {"detector": tensorrt_graph})
            else:
                graphs_by_precision[precision] = _convert_float_graphs(source, precision, options)
                checker.check_graphs(precision, graphs_by_precision[precision])
        files = _encode_checkpoint(source, precisions[0], graphs_by_precision.get(precisions[0], {}))
        results = checker.write_bundle(options.notes or source.notes, calibration_description, files)
    return Bundle.open(output_directory), results


def _convert_float_graphs(source: ExportSource, precision: Precision, options: ExportOptions) -> dict[str, bytes]:
    if precision == "fp16":
        return {role: to_fp16(graph) for role, graph in source.graphs.items()}
    dtype = options.weight_dtype
    return {role: compress_weights(graph, dtype) if dtype else graph for role, graph in source.graphs.items()}


def _encode_checkpoint(source: ExportSource, precision: Precision, graphs: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the file, by name, that makes the bundle trainable. Without float `graphs` the delta has every tensor."""
    if source.checkpoint:
        return {CHECKPOINT_FILE: source.checkpoint}
    return {CHECKPOINT_DELTA_FILE: encode_delta(source.state_dict, graphs, precision)} if source.state_dict else {}


def _resolve_precisions(task: Task, requested: Collection[Precision]) -> list[Precision]:
    if unsupported := set(requested) - set(PRECISIONS[task]):
        raise BerryscopeError(f"task {task} supports no {min(unsupported)}; choose from {', '.join(PRECISIONS[task])}")
    return [precision for precision in PRECISIONS[task] if precision in requested or not requested]


def _create_samplers(model: Model, options: ExportOptions) -> list[ParitySampler]:
    """Return the sampler of the user's images, if any, then that of simulated images, if needed."""
    samplers = [] if options.samples is None else [ParitySampler(model, options.samples, "own")]
    if options.private_samples or not samplers:
        samplers.append(ParitySampler(model, generate_simulated_images(model.spec.input_size), "simulated"))
    return samplers


def _resolve_int8_ranges(
    source: ExportSource, options: ExportOptions, samples: ParitySamples
) -> tuple[ActivationRanges, str]:
    """Return the activation ranges, and a description of their images for the model card."""
    ranges = options.calibration
    if not isinstance(ranges, ActivationRanges):
        images = map(decode_jpeg, samples.jpegs.values()) if ranges is None else ranges
        ranges = measure_activation_ranges(source.graphs["detector"], source.spec, images)
    return ranges, samples.description if options.calibration is None else f"{ranges.pictures} field images"
