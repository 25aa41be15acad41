"""A minimal detector: each 8 x 8 patch is a berry, whose class is its brightest channel."""

from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from berryscope import Detections
from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES
from berryscope.segment.factory import open_uncalibrated_model
from berryscope_export.source import ExportSource

VERSION_1_BUNDLE = Path(__file__).parents[1] / "export" / "version-1-bundle"
SPEC = ModelSpec(
    name="patches",
    task="detect",
    architecture="patches",
    classes=MATURITIES,
    input_size=128,
    enhance=None,
    strides=(8,),
    score_threshold=0.5,
    licence="CC0",
)
_GRID_SIZE = 16


def make_patch_image(seed, uncertain_fraction=0.3):
    """Return an image and its labels. `uncertain_fraction` of its patches score near the threshold."""
    random = np.random.default_rng(seed)
    classes = random.integers(0, 3, _GRID_SIZE**2)
    levels = np.where(random.random(_GRID_SIZE**2) < uncertain_fraction, random.uniform(90, 170, _GRID_SIZE**2), 230)
    colors = np.where(np.arange(3) == classes[:, None], levels[:, None], 20).astype(np.uint8)
    corners = np.indices((_GRID_SIZE, _GRID_SIZE))[::-1].reshape(2, -1).T * np.float32(8)
    labels = Detections(np.hstack([corners, corners + 8]), np.ones(_GRID_SIZE**2), classes)
    return colors.reshape(_GRID_SIZE, _GRID_SIZE, 3).repeat(8, 0).repeat(8, 1), labels


def make_patch_graph(logit_offsets=(0, 0, 0), box_distance=0.5):
    weights = {
        "means": np.eye(3)[:, :, None, None] * np.ones((8, 8)) / 64 / 255,
        "head": np.vstack([np.zeros((4, 3)), 10 * np.eye(3)])[:, :, None, None],
        "bias": np.array([box_distance] * 4 + [offset - 5 for offset in logit_offsets]),
    }
    constants = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    constants.append(numpy_helper.from_array(np.array([0, -1, 7], np.int64), "shape"))
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "means"], ["sums"], kernel_shape=[8, 8], strides=[8, 8], pads=[0] * 4),
        helper.make_node("Relu", ["sums"], ["colors"]),
        helper.make_node("Conv", ["colors", "head", "bias"], ["map"], kernel_shape=[1, 1]),
        helper.make_node("Transpose", ["map"], ["cells"], perm=[0, 2, 3, 1]),
        helper.make_node("Reshape", ["cells", "shape"], ["predictions"]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", "height", "width", 3])
    predictions = helper.make_tensor_value_info("predictions", TensorProto.FLOAT, ["batch", "anchors", 7])
    graph = helper.make_graph(nodes, "patches", [image], [predictions], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def make_patch_source(directory, exported=None):
    """Return an export source. Pass `exported` to simulate a faulty ONNX conversion."""
    bundle = Bundle.write(directory, SPEC, {"detector": {"fp32": make_patch_graph()}})
    return ExportSource(
        SPEC,
        {"detector": exported or make_patch_graph()},
        partial(open_uncalibrated_model, bundle, "onnxruntime", "fp32"),
    )


def write_named_bundle(name, directory, graph=None):
    original = Bundle.open(VERSION_1_BUNDLE)
    samples = {file: original.read(file) for file in original.manifest.files if file.startswith("samples/")}
    graphs = {"detector": {"fp32": graph or original.read_graph("detector", "fp32")}}
    return Bundle.write(directory / name, original.manifest.model_copy(update={"name": name}), graphs, samples)
