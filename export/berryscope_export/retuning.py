"""Rewrites a bundle with the same graphs and another score threshold. Needs neither torch nor onnx."""

from dataclasses import replace
from pathlib import Path

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import CHECKPOINT_DELTA_FILE, CHECKPOINT_FILE
from berryscope.deploy.engines import ProgressCallback
from berryscope.deploy.parity import ParityResult, get_parity_min_score
from berryscope.deploy.samples import ParitySamples
from berryscope.segment.factory import open_uncalibrated_model
from berryscope_export.model_card import read_calibration_description, read_card_notes
from berryscope_export.parity_checker import ParityChecker
from berryscope_export.sampling import ParitySampler, generate_simulated_images
from berryscope_export.staging import stage_directory


def replace_threshold(bundle: Bundle, threshold: float, name: str | None = None) -> Bundle:
    """Return an in-memory copy. Of `accuracy` it keeps the average precisions, which hold at any threshold."""
    accuracy = {key: value for key, value in bundle.manifest.accuracy.items() if "AP" in key or key == "measured_on"}
    manifest = bundle.manifest.model_copy(
        update={"name": name or bundle.manifest.name, "score_threshold": threshold, "accuracy": accuracy}
    )
    return replace(bundle, manifest=manifest)


def write_retuned_bundle(
    bundle: Bundle,
    threshold: float,
    reason: str,
    output_directory: Path,
    report: ProgressCallback = lambda step: None,
    name: str | None = None,
) -> tuple[Bundle, list[ParityResult]]:
    """Write `bundle` with a new threshold and `name`, and record `reason` in the model card.

    The parity check runs again on the bundle's samples, since other detections now lie near the threshold.
    """
    retuned, samples = replace_threshold(bundle, threshold, name), ParitySamples.from_bundle(bundle)
    spec, origin = retuned.manifest, samples.references.origin
    images = generate_simulated_images(spec.input_size) if origin == "simulated" else samples.iter_images()
    files = {file: bundle.read(file) for file in spec.files if file in (CHECKPOINT_FILE, CHECKPOINT_DELTA_FILE)}
    with (
        stage_directory(output_directory) as directory,
        open_uncalibrated_model(retuned, "onnxruntime", "fp32", get_parity_min_score(threshold)) as model,
    ):
        checker = ParityChecker(directory, spec, [ParitySampler(model, images, origin)], report)
        for precision in next(iter(spec.graphs.values())):
            tensorrt_roles = [role for role, files in spec.tensorrt_graphs.items() if precision in files]
            checker.check_graphs(
                precision,
                {role: bundle.read_graph(role, precision) for role in spec.graphs},
                {role: bundle.read_graph(role, precision, tensorrt=True) for role in tensorrt_roles},
            )
        change = f"The threshold of {bundle.label} was changed to {threshold:g}, {reason}."
        notes = f"{read_card_notes(bundle).strip()}\n\n{change}"
        results = checker.write_bundle(notes, read_calibration_description(bundle), files)
    return Bundle.open(output_directory), results
