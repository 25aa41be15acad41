"""Selecting a graph's precision for this machine."""

import platform
from collections.abc import Sequence

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.system.cores import get_cpu_features

GPU_PRECISIONS: tuple[Precision, ...] = ("fp16", "fp32", "int8")


def get_cpu_precisions() -> tuple[Precision, ...]:
    """Return the precisions in order of preference. FP16 is never faster on a CPU."""
    return ("int8", "fp32", "fp16") if has_exact_int8() else ("fp32", "fp16", "int8")


def select_precision(bundle: Bundle, role: str, preferred: Sequence[Precision]) -> Precision:
    available = bundle.manifest.graphs.get(role, {})
    return next((precision for precision in preferred if precision in available), preferred[0])


def has_exact_int8() -> bool:
    """Return false on x86 without VNNI, which sums INT8 products in 16 bits that can saturate and change counts."""
    return platform.machine().lower() in ("aarch64", "arm64") or bool({"avx512_vnni", "avx_vnni"} & get_cpu_features())
