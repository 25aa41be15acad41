"""Fake networks that return identical predictions to the CPU and CUDA pipelines."""

from functools import partial

import numpy as np

from berryscope.bundles.manifest import ModelSpec
from berryscope.inference.cuda.gpu import open_gpu
from berryscope.inference.cuda.graph import CudaGraph

SPEC = ModelSpec(name="test", task="detect", architecture="blbe-n", classes=("mature", "immature", "semi_mature"))


class RandomPredictions:
    """A `Runner` and `DeviceNetwork` that ignores the pixels, and predicts dense boxes with tied scores."""

    backend, precision = "random", "fp32"

    def __init__(self, positive_fraction=0.02, max_distance=3.0, spec=SPEC):
        self._positive_fraction, self._max_distance, self._spec = positive_fraction, max_distance, spec

    def generate_predictions(self, height, width):
        anchor_count = sum((height // stride) * (width // stride) for stride in self._spec.strides)
        random = np.random.default_rng([height, width])
        logits = random.integers(0, 40, (anchor_count, len(self._spec.classes))) / 8
        logits[random.random(anchor_count) >= self._positive_fraction] -= 20
        return np.hstack([random.uniform(0.6, 1, (anchor_count, 4)) * self._max_distance, logits]).astype(np.float32)

    def infer(self, inputs):
        return {"predictions": self.generate_predictions(*inputs["image"].shape[1:3])[None]}

    def bind_buffers(self, stream, image, predictions):
        driver = open_gpu().driver
        batch = np.broadcast_to(self.generate_predictions(*image.shape[1:3]), predictions.shape)
        stored = driver.to_device(batch.tobytes())
        driver.Context.synchronize()
        return partial(driver.memcpy_dtod_async, predictions.address, stored, batch.nbytes, stream)

    def capture_launch(self, stream, run_network):
        return CudaGraph(stream.handle, run_network)

    def close(self):
        pass


class HostNetworkAdapter:
    """Adapts a `Runner` to `DeviceNetwork`, and records its input images."""

    def __init__(self, runner):
        self._runner, self.backend, self.precision = runner, runner.backend, runner.precision
        self.images = []

    def bind_buffers(self, stream, image, predictions):
        driver = open_gpu().driver

        def run_network():
            pixels = np.empty(image.shape, np.uint8)
            driver.memcpy_dtoh_async(pixels, image.address, stream)
            stream.synchronize()
            self.images.extend(pixels)
            output = np.concatenate(
                [self._runner.infer({"image": tile[None]})["predictions"].copy() for tile in pixels]
            )
            driver.memcpy_htod_async(predictions.address, output, stream)
            stream.synchronize()

        return run_network

    def capture_launch(self, stream, run_network):
        return run_network

    def close(self):
        self._runner.close()
