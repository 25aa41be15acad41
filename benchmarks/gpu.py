"""Latency of the CUDA pipeline and of Ultralytics in FP16, interleaved, from a host frame to its detections.

python -m benchmarks.gpu IMAGES --model model.safetensors --peer yolo11n.pt --peer yolo26n.pt
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.cuda_runner import open_in_cuda_pipeline
from benchmarks.peers import YOLO
from berryscope import Detector
from berryscope.apps.cli.console import print_table
from berryscope.inference.cuda.gpu import open_gpu
from berryscope.inference.cuda.graph import CudaGraph
from berryscope.inference.cuda.launcher import KernelLauncher
from berryscope.inference.cuda.network import DeviceArray
from berryscope.inference.cuda.structs import pack_batch
from berryscope.pictures import find_pictures, read_picture
from berryscope_training.checkpoint import Checkpoint

SIZES = {"640 x 640": (640, 640), "720p": (1280, 720), "1080p": (1920, 1080)}


def iter_mosaics(images, width, height):
    """Yield `width` x `height` mosaics of the 640 x 640 `images`, with no rescaling."""
    rows, columns = -(-height // 640), -(-width // 640)
    for start in range(len(images)):
        tiles = [images[(start + index) % len(images)] for index in range(rows * columns)]
        mosaic = np.vstack([np.hstack(tiles[row * columns : (row + 1) * columns]) for row in range(rows)])
        yield np.ascontiguousarray(mosaic[:height, :width])


def create_peer_predictor(weights, shape):
    model = YOLO(weights)
    options = {"imgsz": shape, "device": 0, "quantize": 16, "max_det": 3000, "verbose": False}
    return lambda frame: model.predict(frame, **options)[0].boxes.data.cpu()


def create_peer_graph_replay(weights, shape):
    """Return a function that only replays the peer's CUDA graph: no upload, preprocessing, NMS or download."""
    network = (
        YOLO(weights).model.fuse(verbose=False).to("cuda", torch.float16, memory_format=torch.channels_last).eval()
    )
    image = torch.rand(1, 3, *shape, device="cuda").half().contiguous(memory_format=torch.channels_last)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            network(image)
        with torch.cuda.graph(graph):
            network(image)

    def replay_graph(_frame, _keep_alive=(network, image)):
        graph.replay()
        torch.cuda.synchronize()

    return replay_graph


def measure_interleaved_ms(contenders, frames, rounds):
    times = {name: [] for name in contenders}
    for round_index in range(-1, rounds):
        for name, contender in contenders.items():
            for frame in frames:
                start = time.perf_counter()
                contender(frame)
                if round_index >= 0:
                    times[name].append(1000 * (time.perf_counter() - start))
    return times


def measure_overlapped_ms(detector, frames):
    list(detector.detect_all(frames))
    start = time.perf_counter()
    count = sum(1 for _ in detector.detect_all(frames * 10))
    return 1000 * (time.perf_counter() - start) / count


def measure_enhance_kernel_us(config, frames, copies=24):
    """Return the I-MSRCR kernel's median time per frame in µs, cycling through more frames than the GPU caches."""
    height, width = frames[0].shape[:2]
    shape = (1, -(-height // 32) * 32, -(-width // 32) * 32, 3)
    batch = pack_batch([replace(config.get_tiles(width, height)[0], width=width, height=height)])
    with open_gpu() as gpu:
        sources = [gpu.driver.to_device(frames[index % len(frames)]) for index in range(copies)]
        targets = [gpu.driver.mem_alloc(int(np.prod(shape))) for _ in sources]
        stream = gpu.create_stream()
        launcher = KernelLauncher(gpu, config, stream)

        def launch_kernels():
            for source, target in zip(sources, targets, strict=True):
                launcher.enhance_tiles(batch, int(source), width, DeviceArray(int(target), shape))

        launch_kernels()
        replay, start, end, times = CudaGraph(stream.handle, launch_kernels), gpu.driver.Event(), gpu.driver.Event(), []
        for _ in range(50):
            start.record(stream)
            replay()
            end.record(stream).synchronize()
            times.append(1000 * end.time_since(start) / copies)
    return np.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of 640 x 640 images")
    parser.add_argument("--model", type=Path, help="a checkpoint or a bundle; by default the installed or shipped one")
    parser.add_argument("--peer", type=Path, action="append", required=True, help="Ultralytics weights")
    parser.add_argument("--size", choices=SIZES, action="append")
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    images = [read_picture(path) for path in find_pictures([arguments.images])[:8]]
    is_checkpoint = arguments.model and arguments.model.is_file()
    detector = open_in_cuda_pipeline(Checkpoint.load(arguments.model)) if is_checkpoint else Detector(arguments.model)

    rows = []
    for size in arguments.size or SIZES:
        frames = list(iter_mosaics(images, *SIZES[size]))
        shape = [-(-length // 32) * 32 for length in frames[0].shape[:2]]
        contenders = {"Berryscope": detector.detect}
        for peer in arguments.peer:
            contenders[f"{peer.stem} predict"] = create_peer_predictor(peer, shape)
            contenders[f"{peer.stem} bare network, CUDA graph"] = create_peer_graph_replay(peer, shape)
        times = measure_interleaved_ms(contenders, frames, arguments.rounds)
        for name, samples in times.items():
            median, p95 = np.percentile(samples, [50, 95])
            rows.append([size, name, f"{median:.3f}", f"{p95:.3f}", f"{median / np.median(times['Berryscope']):.1f}"])
        rows.append(
            [
                size,
                "Berryscope, uploads overlapped (mean)",
                f"{measure_overlapped_ms(detector, frames):.3f}",
                None,
                None,
            ]
        )
    title = f"{open_gpu().name}, {detector.backend} {detector.precision}"
    print_table(["frame", "contender", "p50 ms", "p95 ms", "times ours"], rows, title)
    full_hd = list(iter_mosaics(images, *SIZES["1080p"]))
    print(f"I-MSRCR kernel on 1080p: {measure_enhance_kernel_us(detector.pipeline.config, full_hd):.1f} µs")
    detector.close()


if __name__ == "__main__":
    main()
