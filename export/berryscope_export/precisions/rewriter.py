"""Builds a new ONNX graph from an old one, node by node."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper


class GraphRewriter:
    """`nodes` are the source graph's, in order, without constants. `add_node` and `copy_node` build the new graph."""

    def __init__(self, graph: bytes) -> None:
        self._model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), data_prop=True)
        source = self._model.graph
        values = (*source.input, *source.value_info, *source.output)
        self.types = {value.name: value.type.tensor_type.elem_type for value in values}
        self._inputs, self._outputs = list(source.input), list(source.output)
        self._source_names = {name for node in source.node for name in (node.name, *node.input, *node.output)}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer}
        self.nodes: list[NodeProto] = []
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self._new_nodes: list[NodeProto] = []
        for node in source.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            elif node.op_type == "Identity" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
            # Weights that `compress_weights` stored in fewer bits.
            elif get_attributes(node).get("to") == TensorProto.FLOAT and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]].astype(np.float32)
            elif node.op_type == "Mul" and all(name in self.constants for name in node.input):
                self.constants[node.output[0]] = self.constants[node.input[0]] * self.constants[node.input[1]]
            else:
                self.nodes.append(node)
                for name in node.input:
                    self.consumers[name].append(node)

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self._outputs]

    def replace_interface(self, graph_input: ValueInfoProto, graph_output: ValueInfoProto) -> None:
        self._inputs, self._outputs = [graph_input], [graph_output]

    def _make_unique(self, name: str) -> str:
        """The source may itself be a rewritten graph, with generated names."""
        return self._make_unique(f"{name}_") if name in self._source_names else name

    def add_constant(self, value: np.ndarray | np.generic) -> str:
        name = self._make_unique(f"constant{len(self.constants)}")
        self.constants[name] = np.asarray(value)
        return name

    def add_node(self, op_type: str, inputs: Sequence[str], output: str | None = None, **attributes: Any) -> str:
        name = self._make_unique(f"{op_type}{len(self._new_nodes)}")
        self._new_nodes.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def copy_node(
        self, node: NodeProto, inputs: Sequence[str], outputs: Sequence[str] | None = None, **changes: Any
    ) -> None:
        fields = get_attributes(node) | changes
        self._new_nodes.append(helper.make_node(node.op_type, inputs, outputs or node.output, node.name, **fields))

    def find_ancestor_tensors(self, op_types: Collection[str]) -> set[str]:
        """Return the tensors on which any node of `op_types` depends."""
        ancestors: set[str] = set()
        for node in reversed(self.nodes):
            if node.op_type in op_types or ancestors.intersection(node.output):
                ancestors.update(node.input)
        return ancestors

    def serialize_graph(self) -> bytes:
        """Return the new ONNX model, without the nodes and constants that its outputs do not need."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self._new_nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in needed]
        graph = helper.make_graph(nodes[::-1], self._model.graph.name, self._inputs, self._outputs, constants)
        model = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        onnx.checker.check_model(model)
        return model.SerializeToString()


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
