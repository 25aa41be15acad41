"""Compiling the CUDA kernels for one model and GPU architecture. Settings become constants, so loops unroll."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from berryscope.bundles.manifest import ModelSpec
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda.structs import MAX_BATCH
from berryscope.preprocess.settings import EnhanceSettings
from berryscope.preprocess.tiling import PADDING_GRAY, TRUNCATED_MIN_OVERHANG, TRUNCATED_MIN_SIZE
from berryscope.recipe import MAX_CANDIDATES
from berryscope.system import cache, paths
from berryscope.system.files import compute_sha256

_KERNEL_DIRECTORY = Path(__file__).parent / "kernels"
_SOURCES = ("structs.cu", "enhance.cu", "decode.cu", "nms.cu")
_FLAGS = ("--cubin", "--std=c++17", "--ftz=true")
# JetPack installs the toolkit here, and leaves it off the PATH.
_TOOLKIT_BIN = "/usr/local/cuda/bin"
_MAX_TALL_BLOCK_RADIUS = 11


@dataclass(frozen=True)
class BlockLayout:
    """The enhancement kernel's layout: `width` x `height` pixels per block, `run` adjacent pixels per thread."""

    width: int
    height: int
    run: int = 8

    @classmethod
    def from_settings(cls, settings: EnhanceSettings | None) -> BlockLayout:
        """Choose the height at which a block's pixels and blur halo fit in 48 kB of shared memory."""
        return cls(64, 32 if max(map(len, _get_taps(settings))) // 2 <= _MAX_TALL_BLOCK_RADIUS else 8)

    @property
    def threads(self) -> int:
        return self.width // self.run * self.height


def generate_kernel_source(spec: ModelSpec) -> str:
    sources = (f'#line 1 "{name}"\n{(_KERNEL_DIRECTORY / name).read_text()}' for name in _SOURCES)
    return _format_constants(spec) + "".join(sources)


def find_nvcc() -> str | None:
    return shutil.which("nvcc", path=os.pathsep.join([*os.get_exec_path(), _TOOLKIT_BIN]))


def load_or_compile_kernels(spec: ModelSpec, architecture: str) -> bytes:
    """Return the cubin for `architecture` (such as `sm_87`), from the cache if it has a valid entry."""
    source = generate_kernel_source(spec)
    key = compute_sha256(f"{_FLAGS}{source}".encode())[:16]
    path = paths.get_cache_directory() / "kernels" / f"{key}.{architecture}.cubin"
    if (cubin := cache.read_entry(path)) is None:
        cubin = _run_nvcc(source, architecture)
        with contextlib.suppress(OSError):  # a full or read-only disk only costs the next start a few seconds
            cache.write_entry(path, cubin)
    return cubin


def _run_nvcc(source: str, architecture: str) -> bytes:
    if (nvcc := find_nvcc()) is None:
        raise BerryscopeError(
            "nvcc, which compiles the CUDA kernels, is not on the PATH; install the CUDA toolkit "
            "(on a Jetson: sudo apt install nvidia-jetpack)"
        )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernels.cu").write_text(source)
        command = [nvcc, *_FLAGS, f"--gpu-architecture={architecture}", "kernels.cu"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise BerryscopeError(
                f"{nvcc}: can't compile the kernels for {architecture} ({' '.join(process.stderr.split())[:300]}); "
                "install a CUDA toolkit that supports this GPU, and g++"
            )
        return Path(directory, "kernels.cubin").read_bytes()


def _get_taps(settings: EnhanceSettings | None) -> list[list[float]]:
    """Return each scale's taps. Without enhancement, one tap: the identity."""
    return settings.compute_gaussian_kernels() if settings else [[1.0]]


def _format_constants(spec: ModelSpec) -> str:
    settings, layout, gaussians = spec.enhance, BlockLayout.from_settings(spec.enhance), _get_taps(spec.enhance)
    radii = [len(taps) // 2 for taps in gaussians]
    constants = {
        "int MAX_BATCH": MAX_BATCH,
        "unsigned MAX_CANDIDATES": MAX_CANDIDATES,
        "unsigned PADDING_GRAY": PADDING_GRAY,
        "int BLOCK_WIDTH": layout.width,
        "int BLOCK_HEIGHT": layout.height,
        "int RUN": layout.run,
        "int SCALES": len(radii),
        "int RADIUS": max(radii),
        "int RADII[]": radii,
        "float TAPS[][2 * RADIUS + 1]": gaussians,
        "float GAINS[]": [3 * weight for weight in settings.weights[::-1]] if settings else [1, 1, 1],
        "float LOG2_ALPHA": math.log2(settings.alpha) if settings else 0,
        "float BETA": settings.beta if settings else 0,
        "float TRUNCATED_MIN_SIZE": TRUNCATED_MIN_SIZE,
        "float TRUNCATED_MIN_OVERHANG": TRUNCATED_MIN_OVERHANG,
        "int CLASSES": len(spec.classes),
        "int STRIDES[]": list(spec.strides),
        "bool VOTE": int(spec.suppression.vote),
        "float NMS_ALPHA": spec.suppression.alpha,
        "float NMS_THRESHOLD": spec.suppression.threshold,
    }
    braces = str.maketrans("[]", "{}")
    return "".join(
        f"{'__device__ ' if '[' in name else ''}constexpr {name} = {str(value).translate(braces)};\n"
        for name, value in constants.items()
    )
