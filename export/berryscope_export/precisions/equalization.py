"""Cross-layer equalization of the channel ranges of each feature map, whose channels share one INT8 scale.

Otherwise the widest channel sets the scale and narrow channels get few levels. Scaling a channel up in the filter that
produces it and down in those that read it leaves the output unchanged: ReLU, pooling and sums are scale-equivariant.
"""

import numpy as np

from berryscope_calibration.int8 import ActivationRange
from berryscope_export.precisions.rewriter import GraphRewriter, get_attributes

_EQUALIZATION_STRENGTH = 0.9
"""At 1 all channels would fill the range, and the imbalance would move entirely into the weights."""
_MIN_RELATIVE_RANGE = 0.05
_SCALE_EQUIVARIANT_OPS = ("Relu", "MaxPool", "Resize", "ReduceMean", "Mul")
"""These propagate the channel factors of their first input."""


def equalize_channels(graph: GraphRewriter, ranges: dict[str, ActivationRange]) -> dict[str, ActivationRange]:
    """Rescale the graph's convolution weights in place, and return the resulting activation ranges."""
    channels, fixed = _trace_channels(graph)
    count = 1 + max(channel_ids.max() for channel_ids in channels.values())
    squares, tensor_counts = np.zeros(count), np.zeros(count)
    for name, channel_ids in channels.items():
        # Only a ReLU's output is quantized, and a Concat's inputs take the scale of its output.
        if name in ranges and not any(node.op_type in ("Relu", "Concat") for node in graph.consumers[name]):
            max_abs = ranges[name].max_abs.clip(1e-12)
            np.add.at(squares, channel_ids, (max_abs / max_abs.max()).clip(_MIN_RELATIVE_RANGE) ** 2)
            np.add.at(tensor_counts, channel_ids, 1)
    relative_ranges = np.sqrt(np.divide(squares, tensor_counts, out=np.ones(count), where=tensor_counts > 0))
    gains = relative_ranges**-_EQUALIZATION_STRENGTH
    for name in fixed & channels.keys():
        gains[channels[name]] = 1
    factors = {name: gains[channel_ids] for name, channel_ids in channels.items()}

    for node in graph.nodes:
        if node.op_type == "Conv":
            weights, output_factors = graph.constants[node.input[1]], factors[node.output[0]]
            if node.input[0] in factors:
                weights = weights / broadcast_to_filters(factors[node.input[0]], weights)[:, :, None, None]
            node.input[1] = graph.add_constant((weights * output_factors[:, None, None, None]).astype(np.float32))
            if len(node.input) > 2:
                node.input[2] = graph.add_constant((graph.constants[node.input[2]] * output_factors).astype(np.float32))
    return {
        name: ActivationRange(
            **{field: np.multiply(values, factors.get(name, 1)).tolist() for field, values in channel_ranges}
        )
        for name, channel_ranges in ranges.items()
    }


def broadcast_to_filters(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Expand per-input-channel `values` (C,) to `weights.shape[:2]` of a possibly grouped convolution."""
    groups = values.reshape(-1, weights.shape[1])
    return groups.repeat(len(weights) // len(groups), axis=0)


def _trace_channels(graph: GraphRewriter) -> tuple[dict[str, np.ndarray], set[str]]:
    """Return each tensor's channel IDs, equal where a factor is shared, and the tensors that must not be rescaled."""
    channels: dict[str, np.ndarray] = {}
    fixed, count = set(graph.outputs), 0
    for node in graph.nodes:
        inputs, output = list(node.input), node.output[0]
        traced = all(name in channels for name in inputs)
        if node.op_type == "Conv":
            channels[output] = count + np.arange(len(graph.constants[inputs[1]]))
            count += len(channels[output])
        elif node.op_type in _SCALE_EQUIVARIANT_OPS and inputs[0] in channels:
            channels[output] = channels[inputs[0]]
            fixed.update(inputs[1:])
        elif node.op_type == "Concat" and traced and get_attributes(node)["axis"] == 1:
            channels[output] = np.concatenate([channels[name] for name in inputs])
        elif node.op_type == "Add" and traced:
            renumbered = np.arange(count)
            renumbered[channels[inputs[1]]] = channels[inputs[0]]
            channels = {name: renumbered[channel_ids] for name, channel_ids in channels.items()}
            channels[output] = channels[inputs[0]]
        else:
            fixed.update(inputs)
    return channels, fixed
