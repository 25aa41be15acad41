"""Smaller FP32 graphs: weights are stored in fewer bits, and back ends widen them to FP32 on loading."""

from typing import Literal

import numpy as np
from onnx import NodeProto, TensorProto

from berryscope_export.precisions.fp16 import WEIGHTED_OPS, to_float16
from berryscope_export.precisions.rewriter import GraphRewriter, get_attributes

_MIN_INT8_SIZE = 50_000
"""Smaller tensors save little space, and include the first and last layers, which are the most sensitive."""


def compress_weights(graph: bytes, dtype: Literal["fp16", "int8"] = "fp16") -> bytes:
    """Store weights as FP16. With "int8", store the large ones as INT8 with a scale per output channel."""
    rewriter = GraphRewriter(graph)
    widened: dict[str, str] = {}
    for node in rewriter.nodes:
        inputs = list(node.input)
        if node.op_type in WEIGHTED_OPS and (name := inputs[1]) in rewriter.constants:
            if name not in widened:
                widened[name] = _store_weights(rewriter, node, dtype)
            inputs[1] = widened[name]
        rewriter.copy_node(node, inputs)
    return rewriter.serialize_graph()


def _store_weights(rewriter: GraphRewriter, node: NodeProto, dtype: Literal["fp16", "int8"]) -> str:
    """Add the node's weights as a compressed constant, and return the name of their FP32 form."""
    weights = rewriter.constants[node.input[1]]
    if dtype == "fp16" or weights.size < _MIN_INT8_SIZE or node.op_type == "ConvTranspose":
        return rewriter.add_node("Cast", [rewriter.add_constant(to_float16(weights))], to=TensorProto.FLOAT)
    is_output_first = node.op_type == "Conv" or get_attributes(node).get("transB")
    input_axes = tuple(range(1, weights.ndim)) if is_output_first else (0,)
    scales = (np.abs(weights).max(input_axes, keepdims=True) / 127).clip(1e-12)
    integers = rewriter.add_constant(np.rint(weights / scales).astype(np.int8))
    floats = rewriter.add_node("Cast", [integers], to=TensorProto.FLOAT)
    return rewriter.add_node("Mul", [floats, rewriter.add_constant(scales)])
