"""INT8 quantization as explicit QuantizeLinear and DequantizeLinear nodes, with per-channel weight scales.

TensorRT accepts only signed activations. CPUs get unsigned ones: that doubles the levels after a ReLU, and onnxruntime
would run a ReLU before a signed tensor, and with it the convolution, in floats.
"""

from functools import partial

import numpy as np
from onnx import NodeProto

from berryscope.bundles.manifest import OPTIONAL_QDQ_SUFFIX
from berryscope.errors import BerryscopeError
from berryscope.system.files import compute_sha256
from berryscope_calibration.int8 import ActivationRange, ActivationRanges
from berryscope_export.precisions.equalization import broadcast_to_filters, equalize_channels
from berryscope_export.precisions.int8_plan import TO_CHANNELS_FIRST, plan_int8
from berryscope_export.precisions.rewriter import GraphRewriter, get_attributes

_PIXEL_SCALE = 1 / 255  # At a scale of 1 OpenVINO drops the quantization, and runs the first layer in floats.
# Processors without VNNI add two products in 16 bits. Only pixels are often large enough to overflow that.
_PIXEL_WEIGHT_LIMIT = 64
_WEIGHT_LIMIT = 127
_BIAS_LIMIT = 2**30
_SILU_INPUT_FLOOR = -8.0


def to_int8(graph: bytes, ranges: ActivationRanges, tensorrt: bool = False) -> bytes:
    """Quantize a serialized FP32 detector graph with the `ranges` measured on it, for CPUs or for TensorRT."""
    if ranges.graph != compute_sha256(graph):
        raise BerryscopeError(
            "the INT8 ranges were measured on another model; run `berryscope calibrate int8` with this one as --model"
        )
    rewriter = GraphRewriter(graph)
    return _Quantizer(rewriter, equalize_channels(rewriter, ranges.tensors), tensorrt).run()


class _Quantizer:
    def __init__(self, graph: GraphRewriter, ranges: dict[str, ActivationRange], tensorrt: bool) -> None:
        self._graph, self._ranges, self._tensorrt = graph, ranges, tensorrt
        self._plan = plan_int8(graph, tensorrt)
        self._quantized: dict[str, str] = {}
        self._dequantized: dict[tuple[str, float], str] = {}

    def run(self) -> bytes:
        for node in self._graph.nodes:
            if node.output[0] in self._plan.convolutions:
                self._quantize_convolution(node)
            else:
                self._graph.copy_node(node, [self._resolve_input(name) for name in node.input])
        return self._graph.serialize_graph()

    def _get_scale_and_zero_point(self, tensor: str) -> tuple[float, np.generic]:
        ranges = [self._ranges[name] for name in self._plan.scale_groups[tensor]]
        max_abs = max(1e-6, *(channels.max_abs.max() for channels in ranges))
        if self._tensorrt:
            return max_abs / 127, np.int8(0)
        if self._plan.silu_outputs:  # SiLU's output is barely negative, and about 0 for all inputs below its floor
            low = min(0, *(min(channels.low) for channels in ranges))
            low = max(low, _SILU_INPUT_FLOOR) if tensor in self._plan.silu_outputs else low
            scale = (max(1e-6, *(max(channels.high) for channels in ranges)) - low) / 255
            return scale, np.uint8(round(-low / scale))
        is_signed = any(min(channels.low) < 0 for channels in ranges)
        return (max_abs / 127, np.uint8(128)) if is_signed else (max_abs / 255, np.uint8(0))

    def _resolve_input(self, name: str) -> str:
        """Return the tensor that replaces the FP32 graph's `name`, adding its Q/DQ nodes on first use."""
        tensor, factor = self._plan.scaled_tensors.get(name, (name, 1.0))
        if tensor not in self._plan.scale_groups:
            return name
        scale, zero_point = self._get_scale_and_zero_point(tensor)
        if tensor not in self._quantized:
            self._quantized[tensor] = self._emit_qdq("QuantizeLinear", tensor, scale, zero_point)
        if (tensor, factor) not in self._dequantized:
            integers = self._quantized[tensor]
            output = tensor + OPTIONAL_QDQ_SUFFIX if tensor in self._plan.silu_outputs else None
            dequantized = self._emit_qdq("DequantizeLinear", integers, scale * factor, zero_point, output)
            self._dequantized[tensor, factor] = dequantized
        return self._dequantized[tensor, factor]

    def _emit_qdq(
        self, op_type: str, tensor: str, scale: float, zero_point: np.generic, name: str | None = None
    ) -> str:
        parameters = map(self._graph.add_constant, (np.float32(scale), zero_point))
        return self._graph.add_node(op_type, [tensor, *parameters], name)

    def _add_dequantized(self, integers: np.ndarray, scales: np.ndarray) -> str:
        """Add a constant with one scale per output channel, and return the name of its float form."""
        operands = (integers, scales.astype(np.float32), np.zeros(len(scales), integers.dtype))
        return self._graph.add_node("DequantizeLinear", list(map(self._graph.add_constant, operands)), axis=0)

    def _quantize_convolution(self, node: NodeProto) -> None:
        source, weights = node.input[0], self._graph.constants[node.input[1]].astype(float)
        bias = self._graph.constants[node.input[2]] if len(node.input) > 2 else np.zeros(len(weights))
        means = broadcast_to_filters(np.array(self._ranges[source].mean), weights)
        if source in self._plan.image_inputs:
            scale, limit = _PIXEL_SCALE, _PIXEL_WEIGHT_LIMIT
            weights, means = weights / scale, means * scale
        else:
            scale, limit = self._get_scale_and_zero_point(source)[0], _WEIGHT_LIMIT

        steps = np.maximum(np.abs(weights).max(axis=(1, 2, 3)) / limit, np.abs(bias) / scale / _BIAS_LIMIT).clip(1e-12)
        exact = weights / steps[:, None, None, None]
        integers = _round_kernels(exact)
        # Bias correction: rounded weights shift each filter's mean output, and with it every score.
        bias = bias - ((integers - exact).sum(axis=(2, 3)) * means).sum(axis=1) * steps
        if self._tensorrt:
            bias_name = self._graph.add_constant(bias.astype(np.float32))
        else:
            bias_name = self._add_dequantized(np.rint(bias / steps / scale).astype(np.int32), steps * scale)

        if source in self._plan.image_inputs:
            self._quantize_stem(node, integers, steps, bias_name)
        else:
            inputs = [self._resolve_input(source), self._add_dequantized(integers, steps), bias_name]
            self._graph.copy_node(node, inputs)

    def _quantize_stem(self, node: NodeProto, integers: np.ndarray, weight_scales: np.ndarray, bias: str) -> None:
        """Feed the first convolution from the uint8 image, through Q/DQ nodes that back ends need and then cancel."""
        graph, tensor, changes = self._graph, self._plan.image_inputs[node.input[0]], {}
        attributes, (filters, channels, rows, columns) = get_attributes(node), integers.shape
        if attributes["strides"][1] == columns and not any(attributes.get("pads", ())):
            # Non-overlapping patches: a patch row, contiguous in memory, fills SIMD vectors better than 3 channels do.
            shape = graph.add_constant(np.array([0, 0, -1, columns * channels], np.int64))
            tensor = graph.add_node("Reshape", [tensor, shape])
            integers = integers.transpose(0, 3, 1, 2).reshape(filters, columns * channels, rows, 1)
            changes = {"kernel_shape": [rows, 1], "strides": [attributes["strides"][0], 1]}
        convert_pixels = partial(self._emit_qdq, scale=_PIXEL_SCALE, zero_point=np.uint8(0))
        tensor = graph.add_node("Transpose", [convert_pixels("DequantizeLinear", tensor)], perm=TO_CHANNELS_FIRST)
        tensor = convert_pixels("DequantizeLinear", convert_pixels("QuantizeLinear", tensor))
        graph.copy_node(node, [tensor, self._add_dequantized(integers, weight_scales), bias], None, **changes)


def _round_kernels(weights: np.ndarray) -> np.ndarray:
    """Round to int8 so that each kernel keeps its sum. Neighboring inputs are similar, so the errors then cancel."""
    kernels = weights.reshape(*weights.shape[:2], -1)
    integers = np.rint(kernels)
    excess = np.rint((integers - kernels).sum(axis=2, keepdims=True))
    is_nearest_tie = ((kernels - integers) * np.sign(excess)).argsort(axis=2).argsort(axis=2) < np.abs(excess)
    integers -= np.sign(excess) * is_nearest_tie
    return integers.clip(-_WEIGHT_LIMIT, _WEIGHT_LIMIT).astype(np.int8).reshape(weights.shape)
