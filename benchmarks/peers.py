"""Ultralytics models on each CPU back end. Import this before anything that imports OpenVINO."""

import io
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", ORT_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None  # OpenVINO's converter and NNCF then use their no-op stubs.

import openvino  # noqa: E402  (with its converter, which Berryscope omits)
from ultralytics import YOLO  # noqa: E402

BACKENDS = {
    "pytorch": None,
    "onnxruntime": ("{}.onnx", {"format": "onnx", "simplify": False}),
    "openvino": ("{}_openvino_model", {"format": "openvino"}),
    "openvino-int8": ("{}_int8_openvino_model", {"format": "openvino", "quantize": 8}),
}


def export_model(weights, backend, size, cache, image_paths):
    """Export `weights` at `size` (height, width) into `cache` and return the path. INT8 uses `image_paths`."""
    if BACKENDS[backend] is None:
        return weights
    pattern, options = BACKENDS[backend]
    name = f"{weights.stem}-{size[1]}x{size[0]}"
    exported = cache / pattern.format(name)
    if not exported.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            model = YOLO(shutil.copy(weights, directory / f"{name}.pt"))
            if "quantize" in options:
                options = {**options, "data": _write_calibration_set(directory, image_paths, model.names)}
            with (
                patch("torch.jit.trace", lambda network, *_, **__: network, create=True),
                patch("openvino.convert_model", _convert_through_onnx),
            ):
                shutil.move(model.export(imgsz=list(size), device="cpu", **options), exported)
    return exported


def _convert_through_onnx(network, example_input, convert_model=openvino.convert_model, **_):
    """Ultralytics converts to OpenVINO through `torch.jit.trace`, which torch 2.16 lacks."""
    torch.onnx.export(network, example_input, file := io.BytesIO(), dynamo=False)
    converted = convert_model(file)
    for operation in converted.get_ops():  # its INT8 export finds the head's decoding by names like MODULE.PATH/OP
        scope, _, name = operation.friendly_name.lstrip("/").rpartition("/")
        operation.friendly_name = f"{scope.replace('/', '.')}/{name}"
    return converted


def load_predictor(path, size):
    """Return a function from a BGR image to its detection count."""
    model = YOLO(path, task="detect")
    return lambda bgr: len(model.predict(bgr, imgsz=list(size), device="cpu", max_det=3000, verbose=False)[0])


def load_sahi_predictor(weights):
    """Return a function from an image path to the classes that SAHI detects."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained(model_type="ultralytics", model_path=str(weights), device="cpu")

    def predict_classes(path):
        result = get_sliced_prediction(str(path), model, slice_height=640, slice_width=640, verbose=0)
        return np.array([berry.category.id for berry in result.object_prediction_list], int)

    return predict_classes


def _write_calibration_set(directory, image_paths, names):
    (directory / "images").mkdir()
    for path in image_paths:
        shutil.copy(path, directory / "images")
    data = directory / "data.yaml"
    data.write_text(f"train: images\nval: images\nnames: {list(names.values())}\n")
    return str(data)
