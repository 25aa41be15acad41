"""Runs the parity check on a model's graphs, one precision at a time, and writes those that pass."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import ModelSpec, Precision
from berryscope.deploy.engines import ProgressCallback
from berryscope.deploy.parity import ParityResult, check_bundle_parity
from berryscope.deploy.samples import ParitySamples
from berryscope.inference.backends import CPU_BACKENDS, list_installed_backends
from berryscope_export.model_card import CARD_FILE, render_model_card
from berryscope_export.sampling import ParitySampler

PARITY_DETECTION_COUNTS: dict[Precision, int] = {"fp32": 500, "fp16": 500, "int8": 2000}
"""INT8 rounding moves far more scores across the threshold than FP16 does, so its metrics need more detections."""
_INCONCLUSIVE_RANGE = (0.6, 2.0)
_RECHECK_MULTIPLIER = 4
"""A result within that range of fractions of a limit is measured again on this many times the detections."""

GraphsByRole = Mapping[str, bytes]


class ParityChecker:
    """Every graph must pass on each sampler's images. The bundle stores those of the last sampler."""

    def __init__(
        self, directory: Path, spec: ModelSpec, samplers: Sequence[ParitySampler], report: ProgressCallback
    ) -> None:
        self._directory, self._spec, self._samplers, self._report = directory, spec, samplers, report
        self._graphs: dict[str, dict[Precision, bytes]] = {}
        self._tensorrt_graphs: dict[str, dict[Precision, bytes]] = {}
        self._results: list[tuple[str, ParityResult]] = []
        self._bundled_samples: ParitySamples | None = None

    def check_graphs(
        self, precision: Precision, graphs: GraphsByRole, tensorrt_graphs: GraphsByRole | None = None
    ) -> None:
        """Keep `graphs` if they pass. A failure raises, unless they are INT8 and another precision has passed."""
        backends = [backend for backend in list_installed_backends() if backend in CPU_BACKENDS]
        if not self._check_candidate(precision, precision, graphs, backends, self._graphs):
            if precision != "int8" or not self._graphs:
                self._results[-1][1].require_passed()
        elif tensorrt_graphs:
            # A CPU verifies TensorRT's graph; only the device can verify the engine built from it.
            name = f"{precision} (TensorRT's graph)"
            self._check_candidate(name, precision, tensorrt_graphs, ["onnxruntime"], self._tensorrt_graphs)

    def write_bundle(
        self, notes: str, calibration_description: str | None, extra_files: Mapping[str, bytes]
    ) -> list[ParityResult]:
        assert self._bundled_samples is not None
        by_samples: dict[str, list[ParityResult]] = {}
        for description, result in self._results:
            by_samples.setdefault(description, []).append(result)
        has_int8 = any("int8" in precisions for precisions in self._graphs.values())
        card = render_model_card(self._spec, notes, calibration_description if has_int8 else None, by_samples)
        files = {**extra_files, **self._bundled_samples.to_files(), CARD_FILE: card}
        Bundle.write(self._directory, self._spec, self._graphs, files, self._tensorrt_graphs)
        return [result for _, result in self._results]

    def _check_candidate(
        self,
        name: str,
        precision: Precision,
        graphs: GraphsByRole,
        backends: Sequence[str],
        passed: dict[str, dict[Precision, bytes]],
    ) -> bool:
        """Return whether `graphs` pass, and if so add them to `passed`. Otherwise only the failure is recorded."""
        candidate = Bundle.write(
            self._directory / "candidate", self._spec, {role: {precision: graph} for role, graph in graphs.items()}
        )
        try:
            results = []
            for sampler in self._samplers:
                for backend in backends:
                    self._report(f"Checking {name} on {backend}")
                    samples, result = _measure_parity(candidate, backend, precision, sampler)
                    results.append((samples.description, replace(result, precision=name)))
                    if not result.passed:
                        self._results.append(results[-1])
                        return False
        finally:
            shutil.rmtree(candidate.directory)
        self._results += results
        self._bundled_samples = samples
        for role, graph in graphs.items():
            passed.setdefault(role, {})[precision] = graph
        return True


def _measure_parity(
    bundle: Bundle, backend: str, precision: Precision, sampler: ParitySampler
) -> tuple[ParitySamples, ParityResult]:
    """Return the samples used and the result, after a recheck on more samples if the first was inconclusive."""
    samples = sampler.collect_samples(PARITY_DETECTION_COUNTS[precision])
    result = check_bundle_parity(bundle, backend, precision, samples)
    if _INCONCLUSIVE_RANGE[0] < result.max_limit_ratio < _INCONCLUSIVE_RANGE[1]:
        larger_samples = sampler.collect_samples(PARITY_DETECTION_COUNTS[precision] * _RECHECK_MULTIPLIER)
        if len(larger_samples.jpegs) > len(samples.jpegs):
            return larger_samples, check_bundle_parity(bundle, backend, precision, larger_samples)
    return samples, result
