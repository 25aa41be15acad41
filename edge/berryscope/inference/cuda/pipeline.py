"""The detection pipeline on the GPU: it uploads one image, and downloads only the detections."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from time import perf_counter

import numpy as np

from berryscope.detections import Detections
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda.gpu import Gpu, open_gpu
from berryscope.inference.cuda.launcher import KernelLauncher
from berryscope.inference.cuda.network import DeviceArray, DeviceNetwork, Launch
from berryscope.inference.cuda.structs import CANDIDATE, COUNTERS, MAX_BATCH, pack_batch
from berryscope.preprocess.tiling import MAX_TILE_SIZE
from berryscope.recipe import MAX_CANDIDATES, InferenceConfig

# One chunk is uploaded while the next is copied into pinned memory.
_UPLOAD_CHUNK_BYTES = 1 << 20
# One core copies far slower than the bus, but waking more threads is faster only for a large image.
_COPY_THREADS, _PARALLEL_COPY_BYTES = 4, 12 << 20
_MAX_CACHED_SIZES = 4


@dataclass
class _Program:
    """All launches for one image size. They are captured as a graph at the second image of that size."""

    launch: Launch
    replay: Launch | None = None


class _Slot:
    """The buffers of one image in flight."""

    def __init__(self, gpu: Gpu, image_bytes: int) -> None:
        driver = gpu.driver
        self.pinned = driver.pagelocked_empty(image_bytes, np.uint8)
        self.pyramid = driver.mem_alloc(image_bytes + image_bytes // 3)  # the image, then each halving of it
        # The last kernel writes here directly, so that only detections cross the bus.
        self.detections = driver.pagelocked_empty(
            MAX_CANDIDATES * CANDIDATE.itemsize, np.uint8, mem_flags=driver.host_alloc_flags.DEVICEMAP
        )
        self.counters = driver.pagelocked_empty(len(COUNTERS), np.uint32)
        self.uploaded, self.finished = gpu.create_event(), gpu.create_event()
        self.image_number = 0
        self.started_at = self.uploaded_at = 0.0
        self.programs: OrderedDict[tuple[int, int], _Program] = OrderedDict()


class CudaPipeline:
    """Double-buffered: one image is uploaded while the previous one is in the network."""

    def __init__(self, network: DeviceNetwork, config: InferenceConfig) -> None:
        self.config, self.backend, self.precision = config, network.backend, network.precision
        self.timings: dict[str, float] = {}
        """Seconds per stage for the last image. All GPU steps are one graph, and so one stage."""
        self._network, self._maturities = network, config.maturity_indices
        self._slots: dict[int, _Slot] = {}
        self._slot_index, self._latest_in_flight = 0, False
        self._submitted = 0
        self._closed = False
        self._copiers = ThreadPoolExecutor(_COPY_THREADS, "berryscope-upload")
        with open_gpu() as self._gpu:
            self._compute, self._upload = self._gpu.create_stream(), self._gpu.create_stream()
            self._launcher = KernelLauncher(self._gpu, config, self._compute)
            self._image = self._gpu.driver.mem_alloc(MAX_BATCH * MAX_TILE_SIZE * MAX_TILE_SIZE * 3)
            self._predictions = self._gpu.driver.mem_alloc(
                MAX_BATCH * self._count_anchors(MAX_TILE_SIZE, MAX_TILE_SIZE) * (4 + len(config.spec.classes)) * 4
            )

    def submit(self, bgr: np.ndarray) -> Callable[[], Detections]:
        with self._gpu:
            self._require_open()
            if self._latest_in_flight:
                self._slot_index = 1 - self._slot_index
            slot = self._acquire_slot(bgr.nbytes)
            slot.started_at = perf_counter()
            self._upload_image(bgr.reshape(-1), slot)
            slot.uploaded_at = perf_counter()
            self._run_program(slot, (bgr.shape[1], bgr.shape[0]))
            slot.finished.record(self._compute)
            self._latest_in_flight = True
            slot.image_number = self._submitted = self._submitted + 1
            return partial(self._collect_detections, self._slot_index, self._submitted)

    def close(self) -> None:
        with self._gpu:
            if not self._closed:
                self._closed = True
                self._gpu.driver.Context.synchronize()
                self._copiers.shutdown()
                self._slots.clear()
                self._network.close()
                del self._launcher, self._image, self._predictions, self._compute, self._upload

    def _require_open(self) -> None:
        if self._closed:
            raise BerryscopeError("the detector is closed; create a new one")

    def _acquire_slot(self, image_bytes: int) -> _Slot:
        if self._slot_index in self._slots:
            self._slots[self._slot_index].finished.synchronize()  # its last result may never have been collected
            if self._slots[self._slot_index].pinned.size < image_bytes:
                del self._slots[self._slot_index]
        if self._slot_index not in self._slots:
            self._slots[self._slot_index] = _Slot(self._gpu, image_bytes)
        return self._slots[self._slot_index]

    def _upload_image(self, values: np.ndarray, slot: _Slot) -> None:
        def pin_chunk(start: int) -> slice:
            chunk = slice(start, min(start + _UPLOAD_CHUNK_BYTES, values.size))
            slot.pinned[chunk] = values[chunk]
            return chunk

        map_chunks = self._copiers.map if values.size >= _PARALLEL_COPY_BYTES else map
        for chunk in map_chunks(pin_chunk, range(0, values.size, _UPLOAD_CHUNK_BYTES)):
            self._gpu.driver.memcpy_htod_async(int(slot.pyramid) + chunk.start, slot.pinned[chunk], self._upload)
        slot.uploaded.record(self._upload)
        self._compute.wait_for_event(slot.uploaded)

    def _run_program(self, slot: _Slot, size: tuple[int, int]) -> None:
        if program := slot.programs.get(size):
            slot.programs.move_to_end(size)
            program.replay = program.replay or self._network.capture_launch(self._compute, program.launch)
            program.replay()
        else:
            if len(slot.programs) == _MAX_CACHED_SIZES:
                slot.programs.popitem(last=False)
            slot.programs[size] = _Program(partial(_launch_all, self._plan_launches(slot, size)))
            slot.programs[size].launch()

    def _plan_launches(self, slot: _Slot, size: tuple[int, int]) -> list[Launch]:
        launcher = self._launcher
        bind = cache(partial(self._network.bind_buffers, self._compute))
        launches: list[Launch] = [launcher.reset_counters]
        level, (width, height), level_factor, first_anchor = int(slot.pyramid), size, 1, 0
        for factor, group in groupby(self.config.get_tiles(*size), lambda tile: tile.factor):
            while level_factor < factor:
                halved = level + width * height * 3
                launches.append(partial(launcher.halve_image, level, halved, width, height))
                level, width, height, level_factor = halved, width // 2, height // 2, level_factor * 2
            tiles = list(group)
            anchor_count = self._count_anchors(tiles[0].input_width, tiles[0].input_height)
            for start in range(0, len(tiles), MAX_BATCH):
                count = min(MAX_BATCH, len(tiles) - start)
                batch = pack_batch(tiles[start : start + count], first_anchor, anchor_count)
                image = DeviceArray(int(self._image), (count, tiles[0].input_height, tiles[0].input_width, 3))
                predictions = DeviceArray(int(self._predictions), (count, anchor_count, 4 + len(self._maturities)))
                launches += [
                    partial(launcher.enhance_tiles, batch, level, width, image),
                    bind(image, predictions),
                    partial(launcher.decode_boxes, batch, image, predictions, size),
                ]
                first_anchor += count * anchor_count
        return [*launches, partial(launcher.apply_nms, slot.detections.base.get_device_pointer(), slot.counters)]

    def _count_anchors(self, width: int, height: int) -> int:
        return sum((width // stride) * (height // stride) for stride in self.config.spec.strides)

    def _collect_detections(self, slot_index: int, number: int) -> Detections:
        with self._gpu:
            self._require_open()
            slot = self._slots[slot_index]
            if slot.image_number != number:
                raise BerryscopeError("more than two images were in flight; wait for one before submitting a third")
            slot.finished.synchronize()
            self.timings = {"upload": slot.uploaded_at - slot.started_at, "gpu": perf_counter() - slot.uploaded_at}
            if number == self._submitted:
                self._latest_in_flight = False
            candidate_count, _, count = slot.counters.tolist()
            detections = slot.detections.view(CANDIDATE)[:count]
            order = detections["order"].argsort()
            return Detections(
                detections["box"][order],
                detections["score"][order],
                self._maturities[detections["label"][order]],
                capped=candidate_count > MAX_CANDIDATES,
            )


def _launch_all(launches: list[Launch]) -> None:
    for launch in launches:
        launch()
