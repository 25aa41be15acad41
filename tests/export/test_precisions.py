from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from berryscope import BerryscopeError
from berryscope.inference.runners.libraries import import_onnxruntime, import_openvino
from berryscope.inference.runners.precisions import has_exact_int8
from berryscope.simulator import still
from berryscope_calibration.int8 import measure_activation_ranges
from berryscope_export.precisions.equalization import equalize_channels
from berryscope_export.precisions.fp16 import to_fp16
from berryscope_export.precisions.int8 import to_int8
from berryscope_export.precisions.rewriter import GraphRewriter
from berryscope_export.precisions.weight_storage import compress_weights
from berryscope_export.source import ExportSource
from tests.support.patches import make_patch_graph

IMAGES = np.stack([still(256, 256, 9, seed=seed).picture for seed in range(4)])
FLOAT_CONVOLUTIONS = 3 + 4  # the heads' last, and the attention's


@pytest.fixture(scope="module")
def source(untrained_checkpoint):
    return ExportSource.from_checkpoint(untrained_checkpoint)


@pytest.fixture(scope="module")
def graph(source):
    return source.graphs["detector"]


@pytest.fixture(scope="module")
def ranges(source, graph):
    return measure_activation_ranges(graph, source.spec.model_copy(update={"enhance": None}), IMAGES)


def run_graph(graph, images=IMAGES):
    return import_onnxruntime().InferenceSession(graph).run(None, {"image": images})[0]


def compute_relative_error(rewritten, graph):
    """Return the error of `rewritten` as a fraction of the standard deviation of `graph`'s predictions."""
    exact = run_graph(graph)
    return (run_graph(rewritten) - exact).std() / (exact - exact.mean(axis=(0, 1))).std()


@pytest.mark.parametrize("rewrite", [to_fp16, compress_weights])
def test_fp16_halves_size_with_small_error(graph, rewrite):
    assert len(rewrite(graph)) < 0.53 * len(graph)
    assert compute_relative_error(rewrite(graph), graph) < 0.02


def test_fp16_graph_has_single_input_cast(graph):
    nodes = onnx.load_from_string(to_fp16(graph)).graph.node
    assert sum(node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT16 for node in nodes) == 1


@pytest.mark.parametrize("tensorrt", [False, True])
def test_int8_approximates_source_at_any_input_size(graph, ranges, tensorrt):
    quantized = to_int8(graph, ranges, tensorrt)
    assert compute_relative_error(quantized, graph) < 0.5  # random weights amplify noise as trained ones don't
    assert run_graph(quantized, IMAGES[:1, :96, :160].copy()).shape == (1, 315, 7)


def test_equalization_changes_ranges_but_not_output(graph, ranges):
    rewriter = GraphRewriter(graph)
    equalized = equalize_channels(rewriter, ranges.tensors)
    for node in rewriter.nodes:
        rewriter.copy_node(node, node.input)
    assert compute_relative_error(rewriter.serialize_graph(), graph) < 1e-3

    def compute_range_usage(tensors):
        return np.mean([item.max_abs.mean() / item.max_abs.max() for item in tensors.values()])

    assert compute_range_usage(equalized) > compute_range_usage(ranges.tensors)


def test_tensorrt_graph_is_signed_and_symmetric(graph, ranges):
    model = onnx.load_from_string(to_int8(graph, ranges, tensorrt=True)).graph
    constants = {tensor.name: tensor for tensor in model.initializer}
    zero_points = [constants[node.input[2]] for node in model.node if node.op_type.endswith("uantizeLinear")]
    assert {item.data_type for item in zero_points} == {TensorProto.INT8}
    assert not any(numpy_helper.to_array(item).any() for item in zero_points)


def test_onnxruntime_runs_int8_in_integer_kernels(graph, ranges, tmp_path):
    options = import_onnxruntime().SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    import_onnxruntime().InferenceSession(to_int8(graph, ranges), options)
    kernels = Counter(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)
    assert kernels["Conv"] + kernels["FusedConv"] == FLOAT_CONVOLUTIONS
    assert (kernels["Add"], kernels["QuantizeLinear"]) == (0, 1)


def test_openvino_runs_int8_in_integer_kernels(graph, ranges):
    try:
        core = import_openvino().Core()
    except ImportError:
        pytest.skip("OpenVINO is not installed")
    if not has_exact_int8():
        pytest.skip("this processor has no integer dot products")
    model = core.read_model(to_int8(graph, ranges))
    model.reshape([1, 256, 256, 3])
    layers = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).get_runtime_model().get_ops()
    kinds = Counter(tuple(op.rt_info[key].astype(str) for key in ("layerType", "runtimePrecision")) for op in layers)
    assert kinds["Convolution", "f32"] == FLOAT_CONVOLUTIONS
    assert (kinds["Concatenation", "f32"], kinds["Pooling", "f32"], kinds["Interpolate", "f32"]) == (1, 0, 0)


def test_ranges_of_another_model_are_rejected(ranges):
    with pytest.raises(BerryscopeError, match="another model"):
        to_int8(make_patch_graph(), ranges)


@pytest.mark.parametrize("dtype", ["fp16", "int8"])
def test_graph_with_compressed_weights_converts_again(source, graph, dtype):
    compressed = compress_weights(graph, dtype)
    ranges = measure_activation_ranges(compressed, source.spec.model_copy(update={"enhance": None}), IMAGES)
    assert compute_relative_error(to_int8(compressed, ranges), compressed) < 0.5
    assert compute_relative_error(to_fp16(compressed), compressed) < 0.02
