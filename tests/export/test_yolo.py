"""Ultralytics checkpoints and their ONNX exports as bundles."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from berryscope import BerryscopeError, Detector
from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import find_checkpoint
from berryscope.deploy.engines import build_engine
from berryscope.inference.backends import CPU_BACKENDS, list_installed_backends, open_runner
from berryscope.inference.cuda.engine_cache import Platform
from berryscope.pictures import write_picture
from berryscope.simulator import still
from berryscope_calibration.int8 import measure_activation_ranges
from berryscope_export.precisions.fp16 import to_fp16
from berryscope_export.precisions.int8 import to_int8
from berryscope_export.yolo import conversion
from berryscope_export.yolo.conversion import convert_yolo_model
from berryscope_training.evaluation.model_loading import open_model
from tests.support.command import run_berryscope
from tests.support.labels import write_label_file

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="needs the extra `ultralytics`")
CLASS_MAP = {"flower": "ignore"}
IMAGES = np.stack([still(160, 96, 5, 20, seed).picture for seed in range(4)])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("yolo")
    settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(directory)}
    script = Path(__file__).with_name("write_yolo_models.py")
    subprocess.run([sys.executable, script], cwd=directory, env=os.environ | settings, check=True)
    return directory


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n", "half"])
def test_onnx_export_reproduces_its_predictions_at_any_size(models, tmp_path, name):
    source = convert_yolo_model(models / f"{name}.onnx", CLASS_MAP, None, False, tmp_path)
    assert source.spec.classes == ("mature", "immature") and source.spec.enhance is None
    assert "AGPL-3.0" in source.spec.licence and "not calibrated" in source.notes
    with source.open(0.01) as model:
        assert len(model.detect(still(300, 70, 5, 20).picture))


def test_wrong_conversion_is_rejected(models, tmp_path, monkeypatch):
    rewrite = conversion.rewrite_yolo_graph
    monkeypatch.setattr(
        conversion, "rewrite_yolo_graph", lambda model, groups, rest: rewrite(model, groups[::-1], rest)
    )
    with pytest.raises(BerryscopeError, match=r"reproduces \d+ of Ultralytics"):
        convert_yolo_model(models / "yolo11n.onnx", CLASS_MAP, None, False, tmp_path)


def test_checkpoint_becomes_calibrated_bundle(models, tmp_path):
    for seed in range(6):
        scene = still(256, 256, 60, 18, seed)
        write_picture(tmp_path / f"photos/{seed}.png", scene.picture)
        boxes = scene.berries.boxes.reshape(-1, 2, 2).tolist()
        shapes = [{"label": "ripe", "shape_type": "rectangle", "points": box} for box in boxes]
        write_label_file(tmp_path / f"photos/{seed}.json", {"shapes": shapes})
    shutil.copy(models / "yolo26n.pt", tmp_path / "Ann's best.pt")
    options = ("--class", "flower=ignore", "--labels", "photos", "--precision", "fp32", "--out", "bundle")
    assert "AGPL-3.0" in run_berryscope("export", "Ann's best.pt", *options, cwd=tmp_path).stdout
    bundle = Bundle.open(tmp_path / "bundle")
    assert (bundle.manifest.name, bundle.manifest.architecture) == ("bundle", "yolo26n")
    assert {Path(name).suffix for name in bundle.manifest.files} == {".onnx", ".jpg", ".json", ".md"}
    metrics = json.loads(run_berryscope("evaluate", "photos", "--model", "bundle", "--json", cwd=tmp_path).stdout)
    assert abs(metrics["count_bias"]) < 0.03
    with pytest.raises(BerryscopeError, match="adapt --teacher"):
        find_checkpoint(tmp_path / "bundle")


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_reduced_precisions_approximate_fp32_and_build_in_tensorrt(models, tmp_path):
    source = convert_yolo_model(models / "yolo11n.onnx", {"flower": "semi_mature"}, None, False, tmp_path / "fp32")
    graph = source.graphs["detector"]
    ranges = measure_activation_ranges(graph, source.spec, IMAGES)
    graphs = {"detector": {"fp32": graph, "fp16": to_fp16(graph), "int8": to_int8(graph, ranges)}}
    tensorrt_graphs = {"detector": {"int8": to_int8(graph, ranges, tensorrt=True)}}
    bundle = Bundle.write(tmp_path / "all", source.spec, graphs, None, tensorrt_graphs)
    for backend in set(CPU_BACKENDS) & set(list_installed_backends()):
        exact, half, quantized = (
            open_runner(bundle, "detector", backend, precision).infer({"image": IMAGES})["predictions"][..., 4:].copy()
            for precision in graphs["detector"]
        )
        assert (half - exact).std() < 0.05 * exact.std() and (quantized - exact).std() < 0.6 * exact.std()
    if find_spec("tensorrt_rtx"):
        assert build_engine(bundle, "detector", "int8", Platform("tensorrt_rtx", "no GPU"))


@pytest.mark.parametrize(
    ("metadata", "class_map", "cause"),
    [
        ({}, {}, "unknown class names: 'flower'"),
        ({"names": "{0: 'ripe'}"}, {}, "has no immature class"),
        ({"names": "{0: 'ripe'}"}, {"ripe": "ignore"}, "all of its classes"),
        ({"task": "obb"}, CLASS_MAP, "its task is obb"),
        ({"names": ""}, CLASS_MAP, "not a readable Ultralytics model"),
    ],
)
def test_unsupported_model_is_rejected(models, tmp_path, metadata, class_map, cause):
    model = onnx.load(models / "yolov8n.onnx")
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | metadata)
    onnx.save(model, tmp_path / "changed.onnx")
    with pytest.raises(BerryscopeError, match=cause):
        convert_yolo_model(tmp_path / "changed.onnx", class_map, None, False, tmp_path / "bundle")


def test_other_commands_name_the_conversion(models):
    path = str(models / "yolov8n.pt")
    for open_path in (Detector, find_checkpoint, lambda model: open_model(model, None, None, 0.5)):
        with pytest.raises(BerryscopeError, match="convert it first: berryscope export"):
            open_path(path)
