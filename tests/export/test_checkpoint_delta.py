"""Rebuilding a checkpoint from a bundle's ONNX graphs and its checkpoint delta."""

import pytest
import torch

from berryscope import BerryscopeError
from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import CHECKPOINT_DELTA_FILE, find_checkpoint
from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES
from berryscope_export.bundling import ExportOptions, export_bundle
from berryscope_export.precisions.weight_storage import compress_weights
from berryscope_export.retuning import write_retuned_bundle
from berryscope_export.source import ExportSource
from berryscope_training.checkpoint import Checkpoint, read_spec
from berryscope_training.checkpoint_delta import encode_delta
from berryscope_training.models.blbe import network as blbe
from berryscope_training.models.hppem import network as hppem


def assert_weights_close(checkpoint_path, expected, tolerance):
    state_dict = Checkpoint.load(checkpoint_path).network.state_dict()
    for name, tensor in expected.network.state_dict().items():
        assert (state_dict[name] - tensor).float().norm() <= tolerance * tensor.float().norm(), name


@pytest.mark.parametrize(
    ("architecture", "task", "weight_dtype", "tolerance"),
    [
        ("blbe-n", "detect", None, 1e-5),
        ("blbe-teacher", "detect", "int8", 0.02),
        ("hppem-edge", "segment", "fp16", 1e-3),
    ],
)
def test_checkpoint_round_trips_through_small_delta(tmp_path, architecture, task, weight_dtype, tolerance):
    spec = ModelSpec(name="random", task=task, architecture=architecture, classes=MATURITIES, input_size=128)
    torch.manual_seed(0)
    checkpoint = Checkpoint(spec, (blbe if task == "detect" else hppem).build_network(spec).eval())
    for module in checkpoint.network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # so that folding scales each channel differently
            module.weight.data.normal_()
            module.running_var.uniform_(0.1, 10)
    checkpoint.save(tmp_path / "model.safetensors")
    source = ExportSource.from_checkpoint(tmp_path / "model.safetensors")
    graphs = source.graphs
    if weight_dtype:
        graphs = {role: compress_weights(graph, weight_dtype) for role, graph in graphs.items()}
    delta = encode_delta(source.state_dict, graphs, "fp32")
    graphs_by_role = {role: {"fp32": graph} for role, graph in graphs.items()}
    Bundle.write(tmp_path / "bundle", spec, graphs_by_role, {CHECKPOINT_DELTA_FILE: delta})

    assert len(delta) < 0.05 * (tmp_path / "model.safetensors").stat().st_size
    assert read_spec(find_checkpoint(tmp_path / "bundle")) == spec
    assert_weights_close(find_checkpoint(tmp_path / "bundle"), checkpoint, tolerance)


def test_bundle_stays_trainable_after_export_retuning_and_reexport(tmp_path):
    checkpoint = Checkpoint.load(find_checkpoint("blbe-n"))
    source = ExportSource.from_checkpoint(find_checkpoint("blbe-n"))
    bundle, _ = export_bundle(source, tmp_path / "exported", ExportOptions(["fp32"]))
    assert "model.safetensors" not in bundle.manifest.files
    bundle, _ = write_retuned_bundle(bundle, 0.3, "for a test", tmp_path / "retuned")
    bundle, _ = export_bundle(ExportSource.from_bundle(bundle), tmp_path / "fp16", ExportOptions(["fp16"]))
    assert read_spec(find_checkpoint(bundle.directory)).score_threshold == 0.3
    assert_weights_close(find_checkpoint(bundle.directory), checkpoint, 0.01)

    (bundle.directory / "detector.fp16.onnx").write_bytes(b"corrupt")
    with pytest.raises(BerryscopeError, match="hash"):
        Checkpoint.load(find_checkpoint(bundle.directory))
