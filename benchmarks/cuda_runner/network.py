"""A torch network as a `DeviceNetwork`, on the CUDA pipeline's stream and in its graph."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarks.cuda_runner.fusion import fuse_for_cudnn
from berryscope.bundles.manifest import Precision
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda.network import DeviceArray, Launch


class TorchNetwork:
    backend = "torch-cuda"
    precision: Precision = "fp16"

    def __init__(self, module: nn.Module) -> None:
        if not torch.cuda.is_available():
            raise BerryscopeError("torch finds no GPU; check the driver, and that torch is a CUDA build")
        on_gpu = module.to("cuda:0", torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._module = fuse_for_cudnn(on_gpu)
        torch.cuda.synchronize()

    def bind_buffers(self, stream: Any, image: DeviceArray, predictions: DeviceArray) -> Launch:
        torch_stream = torch.cuda.ExternalStream(stream.handle)
        pixels, output, module = _to_tensor(image, "|u1"), _to_tensor(predictions, "<f4"), self._module

        def run_network() -> None:
            with torch.cuda.stream(torch_stream), torch.no_grad():
                output.copy_(module(pixels))

        return run_network

    def capture_launch(self, stream: Any, launch: Launch) -> Launch:
        """Capture through torch, whose allocator must reserve the graph's memory."""
        torch_stream, graph = torch.cuda.ExternalStream(stream.handle), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch_stream, capture_error_mode="thread_local"):
            launch()

        def replay_graph() -> None:
            with torch.cuda.stream(torch_stream):
                graph.replay()

        return replay_graph

    def close(self) -> None:
        del self._module
        torch.cuda.empty_cache()


def _to_tensor(array: DeviceArray, typestr: str) -> torch.Tensor:
    interface = {"data": (array.address, False), "shape": array.shape, "typestr": typestr, "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda:0")
