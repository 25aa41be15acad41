"""A fake of TensorRT's runtime API. An engine is a version and an ONNX graph, which onnxruntime runs.

It rejects what NVIDIA's headers say that TensorRT rejects, in the same way: by returning None or False.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

from berryscope.inference.cuda.engine_cache import MAX_INPUT_SHAPE
from berryscope.inference.runners.libraries import import_onnxruntime
from tests.support import emulated_gpu

__version__ = "10.3.0"
ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)
TensorIOMode = SimpleNamespace(INPUT=1, OUTPUT=2)
nptype = {"tensor(uint8)": np.uint8, "tensor(int32)": np.int32, "tensor(float)": np.float32}.get


def serialize_engine(graph):
    return __version__.encode() + b" " + graph


class Logger:
    ERROR = 1

    def __init__(self, min_severity):
        pass


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, engine):
        version, _, graph = engine.partition(b" ")
        return _Engine(graph) if version.decode() == __version__ else None


class _Engine:
    device_memory_size_v2 = 1024

    def __init__(self, graph):
        self.session = import_onnxruntime().InferenceSession(graph, providers=["CPUExecutionProvider"])
        self.inputs = {tensor.name: tensor for tensor in self.session.get_inputs()}
        self.outputs = {tensor.name: tensor for tensor in self.session.get_outputs()}
        self.num_io_tensors = len(self.inputs) + len(self.outputs)

    def get_tensor_name(self, index):
        return [*self.inputs, *self.outputs][index]

    def get_tensor_dtype(self, name):
        return (self.inputs | self.outputs)[name].type

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self.inputs else TensorIOMode.OUTPUT

    def create_execution_context(self, strategy):
        assert strategy == ExecutionContextAllocationStrategy.USER_MANAGED
        return _Context(self)


class _Context:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses = engine, {}, {}
        self._memory_size, self._ran_with_these_shapes = 0, False

    def set_device_memory(self, memory, size):
        self._memory_size = size

    def set_input_shape(self, name, shape):
        declared = self._engine.inputs[name].shape
        for index, (size, fixed) in enumerate(zip(shape, declared, strict=True)):
            if not (size == fixed if isinstance(fixed, int) else size <= MAX_INPUT_SHAPE[index]):
                return False
        self._shapes, self._ran_with_these_shapes = {**self._shapes, name: shape}, False
        return True

    def get_tensor_shape(self, name):
        if name not in self._shapes:
            zeros = {
                input_name: np.zeros(self._shapes[input_name], self._get_dtype(input_name))
                for input_name in self._engine.inputs
            }
            self._shapes[name] = self._engine.session.run([name], zeros)[0].shape
        return self._shapes[name]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        stream = emulated_gpu.streams[stream_handle]
        if self._memory_size < self._engine.device_memory_size_v2 or len(self._addresses) < self._engine.num_io_tensors:
            return False
        if stream.recording is not None and not self._ran_with_these_shapes:
            return False
        self._ran_with_these_shapes = True
        stream.enqueue(self._run_session)
        return True

    def _run_session(self):
        outputs = self._engine.session.run(None, {name: self._get_array(name) for name in self._engine.inputs})
        for name, output in zip(self._engine.outputs, outputs, strict=True):
            self._get_array(name)[...] = output

    def _get_array(self, name):
        element = np.ctypeslib.as_ctypes_type(self._get_dtype(name))
        return np.ctypeslib.as_array(ctypes.cast(self._addresses[name], ctypes.POINTER(element)), self._shapes[name])

    def _get_dtype(self, name):
        return nptype(self._engine.get_tensor_dtype(name))
