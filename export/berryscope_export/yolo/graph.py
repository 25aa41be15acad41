"""Rewrites an Ultralytics detector's ONNX graph to the `detector` interface in docs/reference/bundles.md.

The network is kept up to its head's last convolutions. The input, the decoding and the fixed shapes are replaced.
"""

import re
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from berryscope.preprocess.tiling import TILE_ALIGNMENT
from berryscope_export.precisions.int8_plan import TO_CHANNELS_FIRST
from berryscope_export.precisions.rewriter import GraphRewriter, get_attributes
from berryscope_export.source import OPSET

_HEAD_WEIGHTS = re.compile(r"model\.\d+\.(?:one2one_)?cv([23])\.(\d)\.2\.weight$")
"""The last convolution of the box (2) or class (3) branch, and its pyramid level."""
_IGNORED_LOGIT = -30.0


def rewrite_yolo_graph(
    model: onnx.ModelProto, class_groups: Sequence[Sequence[int]], ignored_classes: Sequence[int]
) -> tuple[bytes, tuple[int, ...]]:
    """Return the graph and its strides. Output class i is the maximum logit of the classes in `class_groups[i]`.

    Raises `ValueError` if `model` is not a supported detector.
    """
    graph = GraphRewriter(_convert_to_fp32_opset(model))
    convolutions = [node for node in graph.nodes if node.op_type == "Conv"]
    heads = {match.groups(): node for node in convolutions if (match := _HEAD_WEIGHTS.search(node.input[1]))}
    if not heads or any(node.op_type == "QuantizeLinear" for node in graph.nodes):
        raise ValueError("it has no unquantized YOLO detection head")
    box_heads, class_heads = ([heads[key] for key in sorted(heads) if key[0] == branch] for branch in "23")
    stem, stem_weights = convolutions[0], graph.constants[convolutions[0].input[1]]
    if stem_weights.shape[1] != 3:
        raise ValueError(f"it takes {stem_weights.shape[1]} color channels, not 3")

    pixels = graph.add_node("Cast", ["image"], to=TensorProto.FLOAT)
    stem.input[0] = graph.add_node("Transpose", [pixels], perm=TO_CHANNELS_FIRST)
    stem.input[1] = graph.add_constant(stem_weights[:, ::-1] / np.float32(255))  # it expected RGB from 0 to 1
    strides = _copy_with_dynamic_shapes(graph, class_heads)
    if max(strides) > TILE_ALIGNMENT:
        raise ValueError(f"its stride of {max(strides)} exceeds {TILE_ALIGNMENT}, as in P6 models")
    distances, logits = _decode_distances(graph, box_heads), _concatenate_levels(graph, class_heads)
    if ignored_classes or any(len(group) > 1 for group in class_groups):
        logits = _merge_classes(graph, logits, class_groups, ignored_classes)
    graph.add_node("Transpose", [graph.add_node("Concat", [distances, logits], axis=1)], "predictions", perm=[0, 2, 1])
    graph.replace_interface(
        helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", "height", "width", 3]),
        helper.make_tensor_value_info("predictions", TensorProto.FLOAT, ["batch", "cells", 4 + len(class_groups)]),
    )
    return graph.serialize_graph(), strides


def _convert_to_fp32_opset(model: onnx.ModelProto) -> bytes:
    """Return `model` in `OPSET`, with FP32 weights. Later opsets only added optional attributes to YOLO's operators."""
    if next(opset.version for opset in model.opset_import if not opset.domain) < OPSET:
        model = onnx.version_converter.convert_version(model, OPSET)
    nodes = []
    for node in model.graph.node:
        known = onnx.defs.get_schema(node.op_type, OPSET).attributes
        attributes = {name: value for name, value in get_attributes(node).items() if name in known}
        if attributes.get("to") == TensorProto.FLOAT16:
            attributes["to"] = TensorProto.FLOAT
        nodes.append(helper.make_node(node.op_type, node.input, node.output, node.name, **attributes))
    graph = helper.make_graph(nodes, "yolo", model.graph.input, [], model.graph.initializer)
    for tensor in (*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8).SerializeToString()


def _copy_with_dynamic_shapes(graph: GraphRewriter, heads: Sequence[NodeProto]) -> tuple[int, ...]:
    """Copy all nodes, and return the strides of `heads`.

    Only attention blocks have fixed shapes: they flatten a convolution's output, and later restore its grid.
    """
    strides: dict[str, float] = {}
    convolution_outputs, flattened = {node.output[0] for node in graph.nodes if node.op_type == "Conv"}, ""
    for node in graph.nodes:
        inputs, stride = list(node.input), next((strides[name] for name in node.input if name in strides), 1)
        shape = graph.constants.get(inputs[1], np.empty(0)) if node.op_type == "Reshape" else np.empty(0)
        if len(shape) == 4 and inputs[0] in convolution_outputs:
            flattened, inputs[1] = inputs[0], graph.add_constant(np.array([0, *shape[1:3], -1], np.int64))
        elif len(shape) == 4 and flattened:
            grid = graph.add_node("Shape", [flattened], start=2)
            inputs[1] = graph.add_node("Concat", [graph.add_constant(np.array([0, -1], np.int64)), grid], axis=0)
        elif node.op_type == "Conv":
            stride *= get_attributes(node).get("strides", [1])[0]
        elif node.op_type == "Resize":
            stride /= graph.constants[inputs[2]][-1]
        strides |= dict.fromkeys(node.output, stride) if stride != 1 else {}
        graph.copy_node(node, inputs)
    return tuple(int(strides[node.output[0]]) for node in heads)


def _reshape_tensor(graph: GraphRewriter, tensor: str, *shape: int) -> str:
    return graph.add_node("Reshape", [tensor, graph.add_constant(np.array(shape, np.int64))])


def _concatenate_levels(graph: GraphRewriter, heads: Sequence[NodeProto]) -> str:
    """Return the outputs of the convolutions `heads` as (batch, channels, cells)."""
    return graph.add_node("Concat", [_reshape_tensor(graph, node.output[0], 0, 0, -1) for node in heads], axis=2)


def _decode_distances(graph: GraphRewriter, heads: Sequence[NodeProto]) -> str:
    """Return (batch, 4, cells). Before YOLO26, a distance is the mean of a distribution over bins (DFL)."""
    bin_count, output = len(graph.constants[heads[0].input[1]]) // 4, _concatenate_levels(graph, heads)
    if bin_count == 1:
        return output
    probabilities = graph.add_node("Softmax", [_reshape_tensor(graph, output, 0, 4, bin_count, -1)], axis=2)
    weighted = graph.add_node("Mul", [probabilities, graph.add_constant(np.arange(bin_count, dtype="f4")[:, None])])
    return graph.add_node("ReduceSum", [weighted, graph.add_constant(np.array([2], np.int64))], keepdims=0)


def _merge_classes(graph: GraphRewriter, logits: str, groups: Sequence[Sequence[int]], ignored: Sequence[int]) -> str:
    """Return each group's maximum logit. A cell whose top class is `ignored` predicts nothing."""

    def reduce_group(indices: Sequence[int]) -> str:
        selected = graph.add_node("Gather", [logits, graph.add_constant(np.array(indices, np.int64))], axis=1)
        return graph.add_node("ReduceMax", [selected], axes=[1])

    merged = graph.add_node("Concat", list(map(reduce_group, groups)), axis=1)
    if not ignored:
        return merged
    is_ignored = graph.add_node("Greater", [reduce_group(ignored), merged])
    return graph.add_node("Where", [is_ignored, graph.add_constant(np.float32(_IGNORED_LOGIT)), merged])
