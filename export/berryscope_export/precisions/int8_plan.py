"""Chooses which tensors of a detector are quantized, and which of them share a scale."""

from dataclasses import dataclass, field

from onnx import NodeProto, TensorProto

from berryscope_calibration.int8 import find_silu_outputs
from berryscope_export.precisions.rewriter import GraphRewriter, get_attributes

TO_CHANNELS_FIRST = [0, 3, 1, 2]
_DATA_MOVEMENT_OPS = ("Concat", "MaxPool", "Resize", "Split")
"""These only copy values, which integer kernels can do if all their tensors share one scale."""


@dataclass
class QuantizationPlan:
    image_inputs: dict[str, str]
    """The float NCHW form of a uint8 image input -> that input."""
    silu_outputs: dict[str, str]
    """The input of each SiLU -> its output."""
    convolutions: set[str] = field(default_factory=set)
    """Output names of the convolutions to quantize."""
    scale_groups: dict[str, set[str]] = field(default_factory=dict)
    """Each quantized tensor -> all that share its scale."""
    scaled_tensors: dict[str, tuple[str, float]] = field(default_factory=dict)
    """Tensors that are a quantized tensor times a constant, such as a BiFPN weight. Only their scale differs."""

    def add_scale_group(self, *tensors: str) -> None:
        group = set().union(*(self.scale_groups.get(name, {name}) for name in tensors))
        self.scale_groups.update(dict.fromkeys(group, group))


def plan_int8(graph: GraphRewriter, tensorrt: bool) -> QuantizationPlan:
    """Quantize everything except the head's last convolutions and the attention's few pooled values.

    onnxruntime uses an integer kernel only if its inputs and its output are all quantized. TensorRT instead fuses a
    sum or a SiLU into its neighbours, and only if nothing is quantized in between. It also keeps the first layer in
    floats, since its signed integers would cost the pixels their last bit.
    """
    plan = QuantizationPlan(_find_image_inputs(graph), find_silu_outputs(graph.nodes))
    ancestors, pooled = graph.find_ancestor_tensors({"Conv"}), set()
    for node in graph.nodes:
        inputs, output = list(node.input), node.output[0]
        if node.op_type == "ReduceMean" or (node.op_type in ("Conv", "Relu") and inputs[0] in pooled):
            pooled.add(output)
        elif node.op_type == "Conv" and tensorrt and inputs[0] in plan.image_inputs:
            plan.add_scale_group(plan.silu_outputs.get(output) or _get_activation_output(node, graph))
        elif node.op_type == "Conv" and output in ancestors:
            plan.convolutions.add(output)
            plan.add_scale_group(inputs[0])
            if silu_output := plan.silu_outputs.get(output):
                plan.add_scale_group(silu_output)
            if not (tensorrt and (silu_output or graph.consumers[output][0].op_type == "Add")):
                plan.add_scale_group(_get_activation_output(node, graph))
        elif node.op_type in _DATA_MOVEMENT_OPS:
            moved = inputs if node.op_type == "Concat" else inputs[:1]
            if all(name in plan.scale_groups for name in moved):
                plan.add_scale_group(*moved, *node.output)
        elif node.op_type == "Mul" and not tensorrt and inputs[0] in plan.scale_groups:
            factor = graph.constants.get(inputs[1])
            if factor is not None and factor.size == 1 and factor >= 0:
                plan.scaled_tensors[output] = inputs[0], max(factor.item(), 1e-4)  # a scale must not be zero
        elif node.op_type == "Add" and all(name in plan.scale_groups or name in plan.scaled_tensors for name in inputs):
            plan.add_scale_group(_get_activation_output(node, graph))
    return plan


def _get_activation_output(node: NodeProto, graph: GraphRewriter) -> str:
    """Return the node's output after its ReLU, if any, which is where kernels quantize it."""
    consumers = graph.consumers[node.output[0]]
    return consumers[0].output[0] if [consumer.op_type for consumer in consumers] == ["Relu"] else node.output[0]


def _find_image_inputs(graph: GraphRewriter) -> dict[str, str]:
    return {
        transpose.output[0]: cast.input[0]
        for cast in graph.nodes
        if cast.op_type == "Cast" and graph.types.get(cast.input[0]) == TensorProto.UINT8
        for transpose in graph.consumers[cast.output[0]]
        if transpose.op_type == "Transpose" and get_attributes(transpose)["perm"] == TO_CHANNELS_FIRST
    }
