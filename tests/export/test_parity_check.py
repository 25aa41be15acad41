import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from berryscope import BerryscopeError, Detector
from berryscope.bundles.bundle import Bundle
from berryscope.deploy.parity import check_bundle_parity, check_model_parity
from berryscope_export.bundling import ExportOptions, export_bundle
from berryscope_export.sampling import ParitySampler
from tests.support.patches import SPEC, VERSION_1_BUNDLE, make_patch_graph, make_patch_image, make_patch_source


@pytest.fixture
def options():
    return ExportOptions(samples=[make_patch_image(seed) for seed in range(10)])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_exported_bundle_passes_parity_on_stored_samples(tmp_path, options):
    bundle, results = export_bundle(make_patch_source(tmp_path / "source"), tmp_path / "out", options)
    bundle.verify_hashes()
    assert {"fp32", "fp16", "int8", "int8 (TensorRT's graph)"} == {result.precision for result in results}
    again = check_bundle_parity(bundle, "onnxruntime", "int8")
    assert again.passed and again in results and again.map50_change is not None
    assert "CC0" in bundle.read("MODEL_CARD.md").decode()


@pytest.mark.parametrize(
    ("graph", "violation"),
    [
        (make_patch_graph(logit_offsets=(0.3, 0.3, 0.3)), r"count \+"),
        (make_patch_graph(logit_offsets=(-0.3, -0.3, -0.3)), "count -"),
        (make_patch_graph(logit_offsets=(-0.4, 0, 0.4)), r"berries: ripe share \+"),
        (make_patch_graph(box_distance=0.4), "berries: misplaced"),
        (make_patch_graph(box_distance=0.3), "mAP50 -"),
    ],
    ids=["more", "fewer", "riper", "smaller", "much smaller"],
)
def test_failed_export_keeps_existing_bundle(tmp_path, options, graph, violation):
    source = make_patch_source(tmp_path / "source", graph)
    Bundle.write(tmp_path / "out", SPEC, {"detector": {"fp32": make_patch_graph()}})
    before = read_files(tmp_path)
    with pytest.raises(BerryscopeError, match=violation):
        export_bundle(source, tmp_path / "out", options)
    assert read_files(tmp_path) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


def test_failed_int8_is_omitted_and_floats_are_written(tmp_path, options):
    too_dark = [make_patch_image(0)[0] // 3]
    bundle, results = export_bundle(
        make_patch_source(tmp_path / "source"), tmp_path / "out", replace(options, calibration=too_dark)
    )
    bundle.verify_hashes()
    assert list(bundle.manifest.graphs["detector"]) == ["fp32", "fp16"] and not bundle.manifest.tensorrt_graphs
    assert [result.precision for result in results if not result.passed] == ["int8"]
    assert b"Failed, and left out: int8" in bundle.read("MODEL_CARD.md")
    assert {path.name for path in bundle.directory.iterdir() if path.is_dir()} == {"samples"}
    assert check_bundle_parity(bundle).passed
    with pytest.raises(BerryscopeError, match="--calibration"):
        export_bundle(
            make_patch_source(tmp_path / "source"),
            tmp_path / "only",
            ExportOptions(["int8"], too_dark, options.samples),
        )
    assert not (tmp_path / "only").exists()


def test_inconclusive_result_is_rechecked_on_more_samples(tmp_path):
    def export_with_shift(name, shift):
        source = make_patch_source(tmp_path / name, make_patch_graph(logit_offsets=(shift,) * 3))
        options = ExportOptions(["fp32"], samples=map(make_patch_image, range(20)))
        bundle, results = export_bundle(source, tmp_path / f"{name}.bundle", options)
        assert check_bundle_parity(bundle, "onnxruntime") in results
        return results[-1].berry_count

    assert export_with_shift("exact", 0) < 800 and export_with_shift("near", 0.13) >= 2000


def test_export_replaces_bundle_but_not_other_files(tmp_path, options):
    source, output_directory = make_patch_source(tmp_path / "source"), tmp_path / "out"
    export_bundle(source, output_directory, options)
    export_bundle(source, output_directory, replace(options, precisions=["fp16"]))
    assert [path.name for path in output_directory.glob("*.onnx")] == ["detector.fp16.onnx"]
    (output_directory / "thesis.txt").write_text("mine")
    with pytest.raises(BerryscopeError, match=r"thesis\.txt"):
        export_bundle(source, output_directory, options)


def test_fewer_than_200_berries_are_rejected(tmp_path):
    image, _ = make_patch_image(0, uncertain_fraction=0)
    with pytest.raises(BerryscopeError, match=r"192 berries.*needs 200"):
        export_bundle(
            make_patch_source(tmp_path / "source"), tmp_path / "out", ExportOptions(samples=[(image[:96], None)])
        )
    assert not (tmp_path / "out").exists()


def test_parity_tolerates_rounding_noise_on_minimal_samples(tmp_path):
    random = np.random.default_rng(0)
    with make_patch_source(tmp_path).open(0.01) as model:
        samples = ParitySampler(model, [(make_patch_image(0)[0], None)], "own").collect_samples(200)
        exact = model.detect

        def detect_with_noise(image):
            detections = exact(image)
            odds = detections.scores / (1 - detections.scores) * np.exp(random.normal(0, 0.1, len(detections)))
            return replace(detections, scores=odds / (1 + odds))

        model.detect = detect_with_noise
        assert all(check_model_parity(model, samples).passed for _ in range(100))


def test_samples_are_extended_with_labeled_flips(tmp_path):
    with make_patch_source(tmp_path).open(0.01) as model:
        samples = ParitySampler(model, [make_patch_image(0, uncertain_fraction=0)], "own").collect_samples(100_000)
    assert samples.description == "1 field images and 7 mirrored copies"
    assert len(set(samples.jpegs.values())) == 8 and samples.references.map50 > 0.99


def test_bundle_without_samples_fails_parity(tmp_path):
    with pytest.raises(BerryscopeError, match="no samples"):
        check_bundle_parity(Bundle.write(tmp_path, SPEC, {"detector": {"fp32": make_patch_graph()}}))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_version_1_bundle_opens_runs_and_passes_parity(precision):
    bundle = Bundle.open(VERSION_1_BUNDLE)
    bundle.verify_hashes()
    assert bundle.manifest.format_version == 1
    image, labels = make_patch_image(5, uncertain_fraction=0)
    assert Detector(bundle, precision=precision).detect(image).counts == labels.counts
    assert check_bundle_parity(bundle, precision=precision).passed


def test_parity_check_needs_only_runtime_dependencies():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "yaml", "pycocotools", "safetensors"]))
from berryscope.bundles.bundle import Bundle
from berryscope.deploy.parity import check_bundle_parity
check_bundle_parity(Bundle.open({str(VERSION_1_BUNDLE)!r})).require_passed()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_bundle_written_by_57f7ed4_keeps_all_fields_and_counts():
    bundle = Bundle.open(VERSION_1_BUNDLE.with_name("release-57f7ed4-bundle"))
    bundle.verify_hashes()
    stored = json.loads((bundle.directory / "manifest.json").read_text())
    assert stored["size_shifts"] and stored["suppression"]["vote"] and stored["trained_on"]
    assert json.loads(bundle.manifest.model_dump_json()) == stored and bundle.label == "patches@5f35f495bdc8"
    assert check_bundle_parity(bundle).passed
    # As that release counted. Without the size logit offsets the counts are 68, 60 and 76.
    assert list(Detector(bundle).detect(make_patch_image(5)[0]).counts.values()) == [75, 73, 82]
