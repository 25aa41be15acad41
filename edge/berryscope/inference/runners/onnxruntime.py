"""Running a graph with onnxruntime, on the CPU or on a GPU."""

from collections.abc import Mapping

import numpy as np

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.inference.runners.base import wrap_backend_errors
from berryscope.inference.runners.libraries import import_onnxruntime
from berryscope.inference.runners.onnxruntime_checks import require_single_build
from berryscope.inference.runners.precisions import GPU_PRECISIONS, get_cpu_precisions, select_precision

_FATAL_ONLY = 4  # Errors reach the user as exceptions.


class OnnxRuntimeRunner:
    backend, provider = "onnxruntime", "CPUExecutionProvider"

    def __init__(self, bundle: Bundle, role: str, precision: Precision | None = None, cores: int | None = None) -> None:
        self.precision = precision or select_precision(bundle, role, self._get_precisions())
        graph = bundle.read_graph(role, self.precision)
        self._error_context = f"{bundle.directory}: its {self.precision} {role} graph does not run on {self.backend}"

        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = cores or 0
        # Between runs the cores are needed for the camera, the next image and a bundle's other graphs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        provider = self.provider
        if provider not in onnxruntime.get_available_providers():
            require_single_build()
        with wrap_backend_errors(self._error_context):
            if provider not in onnxruntime.get_available_providers():
                raise RuntimeError("this build of onnxruntime has no CUDA")
            # By default onnxruntime falls back to the CPU whenever a GPU fails, at load time or in a run.
            self.session = onnxruntime.InferenceSession(graph, options, providers=[provider], enable_fallback=False)
            self.session.disable_fallback()
            if provider not in self.session.get_providers():
                raise RuntimeError("CUDA or cuDNN did not load")
        self._output_names = [output.name for output in self.session.get_outputs()]

    def infer(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with wrap_backend_errors(self._error_context):
            return dict(zip(self._output_names, self.session.run(self._output_names, dict(inputs)), strict=True))

    def close(self) -> None:
        self.session = None

    def _get_precisions(self) -> tuple[Precision, ...]:
        return get_cpu_precisions()


class OnnxRuntimeCudaRunner(OnnxRuntimeRunner):
    backend, provider = "onnxruntime-cuda", "CUDAExecutionProvider"

    def _get_precisions(self) -> tuple[Precision, ...]:
        return GPU_PRECISIONS
