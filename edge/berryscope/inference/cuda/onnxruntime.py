"""onnxruntime's CUDA provider inside the CUDA pipeline, bound to the pipeline's device buffers."""

from typing import Any

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.inference.cuda.network import DeviceArray, Launch
from berryscope.inference.runners.base import wrap_backend_errors
from berryscope.inference.runners.onnxruntime import OnnxRuntimeCudaRunner


class OnnxRuntimeNetwork:
    def __init__(self, bundle: Bundle, precision: Precision | None = None) -> None:
        self._runner = OnnxRuntimeCudaRunner(bundle, "detector", precision)
        self.backend, self.precision = self._runner.backend, self._runner.precision
        self._error_context = f"{bundle.directory}: its {self.precision} detector graph does not run on {self.backend}"

    def bind_buffers(self, stream: Any, image: DeviceArray, predictions: DeviceArray) -> Launch:
        session = self._runner.session
        binding = session.io_binding()
        with wrap_backend_errors(self._error_context):
            binding.bind_input("image", "cuda", 0, np.uint8, list(image.shape), image.address)
            binding.bind_output("predictions", "cuda", 0, np.float32, list(predictions.shape), predictions.address)

        def launch() -> None:
            # onnxruntime uses its own stream, and synchronizes that one before it returns.
            stream.synchronize()
            with wrap_backend_errors(self._error_context):
                session.run_with_iobinding(binding)

        return launch

    def capture_launch(self, stream: Any, launch: Launch) -> Launch:
        """Return `launch`: a run allocates and synchronizes, so it cannot be captured."""
        return launch

    def close(self) -> None:
        self._runner.close()
