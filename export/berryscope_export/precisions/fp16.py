"""Mixed precision: FP16 in and between the layers with weights. Coordinates and scores stay FP32."""

import numpy as np
from onnx import NodeProto, TensorProto

from berryscope_export.precisions.rewriter import GraphRewriter

WEIGHTED_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_FP16_SAFE_OPS = frozenset(
    {"Relu", "Sigmoid", "Erf", "Add", "Mul", "Div", "LayerNormalization", "ReduceMean", "MaxPool", "Resize"}
    | {"Concat", "Split", "Transpose", "Reshape", "Flatten"}
)
_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_HALF_MAX = float(np.finfo(np.float16).max)


def to_fp16(graph: bytes) -> bytes:
    """Convert a serialized FP32 ONNX graph. Inputs and outputs keep their types."""
    rewriter = GraphRewriter(graph)
    ancestors = rewriter.find_ancestor_tensors(WEIGHTED_OPS)
    fp16_names: dict[str, str] = {}
    fp16_outputs: set[str] = set()

    def get_fp16_name(name: str) -> str:
        if name not in fp16_names and name in rewriter.constants:
            fp16_names[name] = rewriter.add_constant(to_float16(rewriter.constants[name]))
        elif name not in fp16_names:
            fp16_names[name] = rewriter.add_node("Cast", [name], to=_HALF)
        return fp16_names[name]

    for node in rewriter.nodes:
        operands = _get_float_operands(node, rewriter)
        variables = [name for name in operands if name not in rewriter.constants]
        is_inner = node.op_type in _FP16_SAFE_OPS and node.output[0] in ancestors
        has_weights = node.op_type in WEIGHTED_OPS and node.input[1] in rewriter.constants
        if variables and (has_weights or (is_inner and fp16_outputs.issuperset(variables))):
            fp16_names.update({output: f"{output}/half" for output in node.output})
            inputs = [get_fp16_name(name) if name in operands else name for name in node.input]
            rewriter.copy_node(node, inputs, [fp16_names[output] for output in node.output])
            for output in node.output:
                rewriter.add_node("Cast", [fp16_names[output]], output, to=_FLOAT)
            fp16_outputs.update(node.output)
        elif node.op_type == "Cast" and rewriter.types.get(node.input[0]) == TensorProto.UINT8:
            rewriter.copy_node(node, node.input)
            fp16_names[node.output[0]] = rewriter.add_node("Cast", node.input, to=_HALF)  # uint8 is exact in FP16
            fp16_outputs.add(node.output[0])
        else:
            rewriter.copy_node(node, node.input)
    return rewriter.serialize_graph()


def _get_float_operands(node: NodeProto, rewriter: GraphRewriter) -> list[str]:
    names = node.input[:1] if node.op_type == "Resize" else node.input  # its scales are always FP32
    constants = rewriter.constants
    return [
        n for n in names if (constants[n].dtype == np.float32 if n in constants else rewriter.types.get(n) == _FLOAT)
    ]


def to_float16(values: np.ndarray) -> np.ndarray:
    return values.clip(-_HALF_MAX, _HALF_MAX).astype(np.float16)
