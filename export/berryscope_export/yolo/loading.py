"""Reads an Ultralytics detector. Only a checkpoint needs torch and the package `ultralytics`."""

import ast
import copy
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from berryscope.errors import BerryscopeError
from berryscope.inference.runners.libraries import import_onnxruntime
from berryscope_export.source import export_onnx

_DEFAULT_LICENSE = "AGPL-3.0 (https://ultralytics.com/license)"


@dataclass(frozen=True)
class YoloModel:
    graph: onnx.ModelProto
    task: str
    class_names: list[str]
    image_size: tuple[int, int]
    """(height, width) of the network's input in pixels."""
    license: str
    predict: Callable[[np.ndarray], np.ndarray]
    """Maps a BGR image of `image_size` to Ultralytics' own predictions (N, 6): x0, y0, x1, y1, score, class."""
    architecture: str = "yolo"
    dataset_path: Path = Path()
    """The data.yaml that the checkpoint was trained on, as a path on the machine that trained it."""


def load_yolo_model(path: Path) -> YoloModel:
    path.stat()  # Ultralytics would try to download a missing file
    try:
        return _load_onnx(path) if path.suffix.lower() == ".onnx" else _load_checkpoint(path)
    except Exception as error:  # torch, onnx and ultralytics share no exception type
        if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "ultralytics"):
            raise ModuleNotFoundError(name="ultralytics") from error
        cause = f"its metadata has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise BerryscopeError(
            f"{path}: is not a readable Ultralytics model ({cause[:200]}); pass a YOLOv8, YOLO11 or YOLO26 "
            "checkpoint, or the file from `yolo export format=onnx`"
        ) from error


def _load_checkpoint(path: Path) -> YoloModel:
    import torch  # before ultralytics, which would limit it to one thread

    with TemporaryDirectory() as directory:
        # No network access, installation or settings file, and only Ultralytics' own classes are unpickled.
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=directory)
        os.environ.update(YOLO_VERBOSE="0", ULTRALYTICS_SAFE_LOAD="1")
        from ultralytics import YOLO

        from berryscope_training.checkpoint import ExportableGraph

        model: Any = YOLO(shutil.copy(path, Path(directory, "model.pt")))  # it drops apostrophes from paths
    network = copy.deepcopy(model.model)
    size = -(-int(np.max(network.args["imgsz"])) // 32) * 32
    network.model[-1].end2end = False  # like `predict`, use YOLO26's one-to-many head, followed by NMS
    network.model[-1].export = True
    for module in network.fuse().modules():
        module.forward = getattr(module, "forward_split", module.forward)  # `chunk` would export shape arithmetic
    example = {"images": torch.zeros(1, network.yaml.get("channels", 3), 64, 64)}

    def predict(bgr: np.ndarray) -> np.ndarray:
        return model.predict(bgr, imgsz=size, conf=1e-4, device="cpu", verbose=False)[0].boxes.data.numpy()

    return YoloModel(
        onnx.load_from_string(export_onnx(ExportableGraph(network, example, ("output0",)))),
        model.task,
        list(model.names.values()),
        (size, size),
        model.ckpt.get("license") or _DEFAULT_LICENSE,
        predict,
        Path(network.yaml.get("yaml_file") or "yolo").stem,
        Path(str(network.args.get("data") or "")),
    )


def _load_onnx(path: Path) -> YoloModel:
    graph = onnx.load(path, format="protobuf")
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    names, (height, width) = ast.literal_eval(metadata["names"]), ast.literal_eval(metadata["imgsz"])
    session = import_onnxruntime().InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    (port,) = session.get_inputs()

    def predict(bgr: np.ndarray) -> np.ndarray:
        rgb = (bgr.transpose(2, 0, 1)[None, ::-1] / 255).astype(np.float16 if "16" in port.type else np.float32)
        batch = rgb.repeat(port.shape[0] if isinstance(port.shape[0], int) else 1, axis=0)
        output = session.run(None, {port.name: batch})[0][0].astype(np.float32)
        if any(node.op_type in ("TopK", "NonMaxSuppression") for node in graph.graph.node):
            return output[output[:, 4] > 0, :6]
        centers, sizes, scores = output[:2], output[2:4], output[4 : 4 + len(names)]
        return np.vstack([centers - sizes / 2, centers + sizes / 2, scores.max(0), scores.argmax(0)]).T

    license_name = metadata.get("license") or _DEFAULT_LICENSE
    return YoloModel(
        graph, metadata.get("task", "detect"), list(names.values()), (height, width), license_name, predict
    )
