"""CUDA kernel launches. Addresses are integers, and all calls are made inside `with gpu:`."""

import math
from typing import Any

from berryscope.inference.cuda.compiler import BlockLayout, load_or_compile_kernels
from berryscope.inference.cuda.gpu import Gpu
from berryscope.inference.cuda.network import DeviceArray
from berryscope.inference.cuda.structs import BATCH_BYTES, CANDIDATE, COUNTERS, pack_tables
from berryscope.recipe import MAX_CANDIDATES, InferenceConfig

_BLOCK = (256, 1, 1)
_BLOCKS_PER_MULTIPROCESSOR = 4
_BATCH = f"{BATCH_BYTES}s"


class KernelLauncher:
    """Launches the kernels before and after the network, and owns their intermediate buffers."""

    def __init__(self, gpu: Gpu, config: InferenceConfig, stream: Any) -> None:
        self._driver, self._stream = gpu.driver, stream
        self._layout, self._min_logit = BlockLayout.from_settings(config.spec.enhance), float(config.min_logit)
        self._box_grid = (gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, 1)
        self._module = gpu.driver.module_from_buffer(load_or_compile_kernels(config.spec, gpu.architecture))
        self._halve = self._module.get_function("halve_image").prepare("PPi")
        self._enhance = self._module.get_function("enhance_tiles").prepare(_BATCH + "PPPiii")
        self._decode = self._module.get_function("decode_boxes").prepare(_BATCH + "PPPiiifff")
        self._rank = self._module.get_function("rank_boxes").prepare("PPPP")
        self._nms = self._module.get_function("apply_nms").prepare("PPPP")
        self._tables = gpu.driver.to_device(pack_tables(config.white_balance_lut))
        self._candidates = gpu.driver.mem_alloc(MAX_CANDIDATES * CANDIDATE.itemsize)
        self._ranked = gpu.driver.mem_alloc(MAX_CANDIDATES * CANDIDATE.itemsize)
        self._states = gpu.driver.mem_alloc(MAX_CANDIDATES * 4)
        self._counters = gpu.driver.mem_alloc(len(COUNTERS) * 4)
        gpu.driver.Context.synchronize()  # the tables were uploaded on the default stream, which `stream` ignores

    def reset_counters(self) -> None:
        self._driver.memset_d32_async(int(self._counters), 0, len(COUNTERS), self._stream)

    def halve_image(self, source: int, target: int, width: int, height: int) -> None:
        grid = (height // 2, math.ceil(3 * (width // 2) / _BLOCK[0]))
        self._halve.prepared_async_call(grid, _BLOCK, self._stream, source, target, width)

    def enhance_tiles(self, batch: bytes, level: int, level_width: int, image: DeviceArray) -> None:
        count, height, width, _ = image.shape
        grid = (math.ceil(width / self._layout.width), math.ceil(height / self._layout.height), count)
        arguments = (batch, level, int(self._tables), image.address, level_width, width, height)
        self._enhance.prepared_async_call(grid, (self._layout.threads, 1, 1), self._stream, *arguments)

    def decode_boxes(self, batch: bytes, image: DeviceArray, predictions: DeviceArray, size: tuple[int, int]) -> None:
        count, height, width, _ = image.shape
        anchors = predictions.shape[1]
        addresses = (predictions.address, int(self._candidates), int(self._counters))
        arguments = (batch, *addresses, width, height, anchors, *size, self._min_logit)
        self._decode.prepared_async_call((math.ceil(anchors / _BLOCK[0]), count), _BLOCK, self._stream, *arguments)

    def apply_nms(self, output: int, pinned_counters: Any) -> None:
        """Write the kept boxes to the address `output`, unordered but with their ranks, and download the counters."""
        counters, ranked, states = int(self._counters), int(self._ranked), int(self._states)
        launch = (self._box_grid, _BLOCK, self._stream)
        self._rank.prepared_async_call(*launch, int(self._candidates), counters, ranked, states)
        self._nms.prepared_async_call(*launch, ranked, counters, states, output)
        self._driver.memcpy_dtoh_async(pinned_counters, counters, self._stream)
