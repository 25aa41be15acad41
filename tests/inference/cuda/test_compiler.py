import pytest

from berryscope.bundles.manifest import NmsConfig
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda import compiler
from berryscope.preprocess.settings import EnhanceSettings
from berryscope.system import paths
from tests.support.networks import SPEC

needs_nvcc = pytest.mark.skipif(compiler.find_nvcc() is None, reason="nvcc is not installed")
ELF = b"\x7fELF"


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_87", "sm_90", "sm_110"])
def test_kernels_compile_for_orin_h100_and_thor(architecture):
    spec = SPEC.model_copy(update={"suppression": NmsConfig(vote=True)})
    assert compiler.load_or_compile_kernels(spec, architecture).startswith(ELF)


@needs_nvcc
@pytest.mark.parametrize("scales", [None, (3.6,), (4,), (10, 9, 8, 0.1)])
def test_block_layout_fits_shared_memory_at_max_blur(scales):
    spec = SPEC.model_copy(update={"enhance": scales and EnhanceSettings(scales=scales)})
    assert compiler.load_or_compile_kernels(spec, "sm_87").startswith(ELF)


@needs_nvcc
def test_unsupported_architecture_raises():
    with pytest.raises(BerryscopeError, match="can't compile the kernels for sm_11"):
        compiler.load_or_compile_kernels(SPEC, "sm_11")


def test_missing_nvcc_raises(monkeypatch):
    monkeypatch.setattr(compiler, "find_nvcc", lambda: None)
    with pytest.raises(BerryscopeError, match="install the CUDA toolkit"):
        compiler.load_or_compile_kernels(SPEC, "sm_87")


def test_kernels_are_cached_by_spec_and_gpu_and_recompiled_if_truncated(monkeypatch):
    compiled = []
    monkeypatch.setattr(compiler, "_run_nvcc", lambda source, architecture: compiled.append(architecture) or b"cubin")
    plain = SPEC.model_copy(update={"enhance": None})
    for spec, architecture in [(SPEC, "sm_87"), (SPEC, "sm_90"), (plain, "sm_87")] * 2:
        assert compiler.load_or_compile_kernels(spec, architecture) == b"cubin"
    assert compiled == ["sm_87", "sm_90", "sm_87"]
    [path] = paths.get_cache_directory().rglob("*.sm_90.cubin")
    path.write_bytes(path.read_bytes()[:-1])
    assert compiler.load_or_compile_kernels(SPEC, "sm_90") == b"cubin"
    assert len(compiled) == 4
