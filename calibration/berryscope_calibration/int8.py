"""INT8 calibration: per-channel activation ranges of a detector, on field images preprocessed as at run time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import helper
from pydantic import BaseModel, ConfigDict, ValidationError

from berryscope.bundles.manifest import ModelSpec, Precision
from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.inference.cpu.pipeline import CpuPipeline
from berryscope.inference.runners.libraries import import_onnxruntime
from berryscope.recipe import NEUTRAL_GAINS, InferenceConfig
from berryscope.system.files import compute_sha256, write_atomically

MAX_PIXELS = 50_000_000
MIN_IMAGES = 20
"""Calibration stops once both limits are reached, as more images barely change the ranges."""
_MEASURED_OPS = ("Conv", "Relu", "Add", "Concat", "MaxPool", "Resize", "Split")
_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")


class ActivationRange(BaseModel):
    """Minimum, maximum and mean of one tensor, per channel."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    low: list[float]
    high: list[float]
    mean: list[float]

    @property
    def max_abs(self) -> np.ndarray:
        return np.maximum(self.high, np.negative(self.low))


class ActivationRanges(BaseModel):
    format_version: Literal[1] = 1
    graph: str
    """The SHA-256 of the FP32 graph that was measured."""
    pictures: int
    tensors: dict[str, ActivationRange]

    @classmethod
    def load(cls, path: Path) -> ActivationRanges:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise BerryscopeError(
                f"{path}: invalid INT8 ranges ({format_validation_error(error)}); run `berryscope calibrate int8` again"
            ) from error

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json().encode())


def measure_activation_ranges(
    graph: bytes, spec: ModelSpec, images: Iterable[np.ndarray], gains: tuple[float, float, float] | None = None
) -> ActivationRanges:
    """Run the FP32 ONNX `graph` on BGR `images`. Uses min and max, as clipping rare large values clips berries."""
    observer = _RangeObserver(graph)
    pipeline = CpuPipeline(observer, InferenceConfig(spec, spec.score_threshold, gains or NEUTRAL_GAINS))
    image_count = pixel_count = 0
    for image in images:
        pipeline.submit(image)()
        image_count, pixel_count = image_count + 1, pixel_count + image.shape[0] * image.shape[1]
        if image_count >= MIN_IMAGES and pixel_count >= MAX_PIXELS:
            break
    pipeline.close()
    if not image_count:
        raise BerryscopeError("no images for INT8 calibration; expected a directory of field images")
    return ActivationRanges(graph=compute_sha256(graph), pictures=image_count, tensors=observer.compute_ranges())


def find_silu_outputs(nodes: Sequence[onnx.NodeProto]) -> dict[str, str]:
    """Map the input of each SiLU, x * sigmoid(x), to its output."""
    gates = {node.output[0]: node.input[0] for node in nodes if node.op_type == "Sigmoid"}
    products = (node for node in nodes if node.op_type == "Mul")
    return {node.input[0]: node.output[0] for node in products if gates.get(node.input[1]) == node.input[0]}


class _RangeObserver:
    """A runner that also records each feature map's per-channel minimum, maximum and mean."""

    backend = "onnxruntime"
    precision: Precision = "fp32"

    def __init__(self, graph: bytes) -> None:
        model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), data_prop=True)
        feature_maps = {node.input[0] for node in model.graph.node if node.op_type == "Conv"}
        feature_maps |= {name for node in model.graph.node if node.op_type in _MEASURED_OPS for name in node.output}
        feature_maps.update(find_silu_outputs(model.graph.node).values())
        self._names = [
            value.name
            for value in model.graph.value_info
            if value.name in feature_maps
            and value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            and len(value.type.tensor_type.shape.dim) == 4
        ]
        for name in self._names:
            for reduction in _REDUCTIONS:
                output = f"{name}/{reduction}"
                model.graph.node.append(helper.make_node(reduction, [name], [output], axes=[0, 2, 3], keepdims=0))
                model.graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None))
        self._outputs = [output.name for output in model.graph.output]
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the next image needs the cores
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._statistics: dict[str, list[np.ndarray]] = {}

    def infer(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = dict(zip(self._outputs, self._session.run(None, dict(inputs)), strict=True))
        for name in self._names:
            for reduction in _REDUCTIONS:
                self._statistics.setdefault(f"{name}/{reduction}", []).append(outputs[f"{name}/{reduction}"])
        return outputs

    def close(self) -> None:
        self._session = None

    def compute_ranges(self) -> dict[str, ActivationRange]:
        if not all(np.isfinite(values).all() for values in self._statistics.values()):
            raise BerryscopeError("the network has NaN or infinite activations; its training diverged, so train again")
        return {
            name: ActivationRange(
                low=np.min(self._statistics[f"{name}/ReduceMin"], axis=0).tolist(),
                high=np.max(self._statistics[f"{name}/ReduceMax"], axis=0).tolist(),
                mean=np.mean(self._statistics[f"{name}/ReduceMean"], axis=0).tolist(),
            )
            for name in self._names
        }
