"""The checkpoint delta: the part of a state dict that a bundle's ONNX graphs lack. Needs no torch.

Export transposes weights, folds batch norm into them and may quantize them. Each large tensor is therefore a graph
initializer times one scale per output channel, and only those scales are stored. Other tensors are stored verbatim.
"""

import io
import json
from collections.abc import Mapping

import numpy as np
import onnx

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import CHECKPOINT_DELTA_FILE
from berryscope.bundles.manifest import Precision

_INDEX_KEY = "__index__"
_MIN_REFERENCED_SIZE = 256
_MAX_RELATIVE_ERROR = 0.05
"""INT8 storage causes an error of about 0.01, and an unrelated initializer one of about 1."""

_InitializerKey = tuple[str, str, bool]
"""The graph's role, the initializer's name, and whether it is transposed."""


def encode_delta(state_dict: Mapping[str, np.ndarray], graphs: Mapping[str, bytes], precision: Precision) -> bytes:
    """Return an NPZ file with what `graphs` (by role, stored in the bundle as `precision`) lack of `state_dict`."""
    initializers = _read_initializers(graphs)
    arrays, references = dict(state_dict), {}
    for name, tensor in state_dict.items():
        if tensor.size >= _MIN_REFERENCED_SIZE and (match := _match_initializer(tensor, initializers)):
            references[name], arrays[name] = match
    arrays[_INDEX_KEY] = np.array(json.dumps({"precision": precision, "initializers": references}))
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def rebuild_state_dict(bundle: Bundle) -> dict[str, np.ndarray]:
    """Combine the bundle's delta with its graphs. The result has the rounding of the graphs' stored weights."""
    with np.load(io.BytesIO(bundle.read(CHECKPOINT_DELTA_FILE))) as archive:
        state_dict = dict(archive)
    index = json.loads(state_dict.pop(_INDEX_KEY).item())
    roles = {role for role, _, _ in index["initializers"].values()}
    initializers = _read_initializers({role: bundle.read_graph(role, index["precision"]) for role in roles})
    for name, key in index["initializers"].items():
        state_dict[name] = np.ascontiguousarray(initializers[tuple(key)] * state_dict[name])
    return state_dict


def _read_initializers(graphs: Mapping[str, bytes]) -> dict[_InitializerKey, np.ndarray]:
    """Return the initializers with two or more axes as float32, and each matrix transposed too."""
    initializers = {}
    for role, graph in graphs.items():
        for tensor in onnx.load_from_string(graph).graph.initializer:
            if len(tensor.dims) >= 2:
                initializers[role, tensor.name, False] = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            if len(tensor.dims) == 2:
                initializers[role, tensor.name, True] = initializers[role, tensor.name, False].T
    return initializers


def _match_initializer(
    tensor: np.ndarray, initializers: Mapping[_InitializerKey, np.ndarray]
) -> tuple[_InitializerKey, np.ndarray] | None:
    """Return the initializer that best reproduces `tensor`, and its least-squares scales of shape (C, 1, ...)."""
    best_match, best_error = None, _MAX_RELATIVE_ERROR * np.linalg.norm(tensor)
    axes = tuple(range(1, tensor.ndim))
    for key, candidate in initializers.items():
        if candidate.shape == tensor.shape:
            squared_norms = np.square(candidate).sum(axes, keepdims=True).clip(1e-30)
            scales = (candidate * tensor).sum(axes, keepdims=True) / squared_norms
            if (error := np.linalg.norm(candidate * scales - tensor)) < best_error:
                best_match, best_error = (key, scales), error
    return best_match
