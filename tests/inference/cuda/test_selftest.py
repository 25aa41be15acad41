import pytest

from berryscope.apps.doctor import selftest
from berryscope.bundles.bundle import Bundle
from berryscope.deploy.device import prepare_bundle
from berryscope.inference.backends import list_installed_backends
from berryscope.inference.cuda.engine_cache import EngineCache
from berryscope.inference.cuda.tensorrt import get_current_platform
from tests.support import emulated_tensorrt as tensorrt
from tests.support.command import run_berryscope
from tests.support.patches import SPEC, VERSION_1_BUNDLE, make_patch_graph


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setitem(selftest._FRAME_SIZES, "detect", ((384, 256),))
    monkeypatch.setitem(selftest._TIMED_RUNS, "detect", 1)


def find_line(check_name, result):
    [line] = [line for line in result.text.splitlines() if f" {check_name}: " in line]
    return line


def test_self_test_reports_each_backend_for_both_models():
    lines = run_berryscope("doctor", "--self-test", check=False).stdout.splitlines()
    assert [line.partition(":")[0] for line in lines[:3]] == ["System", "Libraries", "GPU"]
    for name in ("blbe-n", "hppem-edge"):
        for backend in {"onnxruntime", "openvino"} & set(list_installed_backends()):
            [line] = [line for line in lines if f"{Bundle.open(name).label} {backend}:" in line]
            assert line.startswith("ok") and "ms at 640 x 640" in line


def test_valid_engine_and_kernel_pass(emulated_tensorrt, small_frames):
    bundle = Bundle.open_for_task()
    engines = {"detector": tensorrt.serialize_engine(bundle.read_graph("detector", "fp32"))}
    with EngineCache(bundle, get_current_platform()).stage_engines(engines, "fp32"):
        pass
    result = selftest.run_self_test(bundle.directory)
    assert find_line("tensorrt", result).startswith("ok")
    assert find_line("CUDA I-MSRCR", result).startswith("ok")
    assert "Emulated GPU (sm_87)" in result.text


def test_missing_engine_fails_without_skipping_other_checks(emulated_tensorrt, small_frames):
    result = selftest.run_self_test("blbe-n")
    assert not result.passed
    assert "berryscope export" in find_line("tensorrt", result)
    assert find_line("onnxruntime", result).startswith("ok")


def test_engine_with_mismatched_detections_fails(emulated_tensorrt, monkeypatch, tmp_path):
    monkeypatch.setitem(selftest._FRAME_SIZES, "detect", ((64, 64),))
    bundle = Bundle.write(tmp_path, SPEC, {"detector": {"fp32": make_patch_graph(logit_offsets=(9, 9, 9))}})
    engines = {"detector": tensorrt.serialize_engine(make_patch_graph(logit_offsets=(9, 9, 9), box_distance=0.3))}
    with EngineCache(bundle, get_current_platform()).stage_engines(engines, "fp32"):
        pass
    result = selftest.run_self_test(tmp_path)
    assert find_line("tensorrt", result).startswith("FAILED")
    assert "% match" in find_line("tensorrt", result)


def test_invalid_bundle_is_reported_as_failure(tmp_path):
    result = selftest.run_self_test(tmp_path)
    assert not result.passed
    assert "is not a model bundle" in result.text


def test_parity_check_is_used_where_onnxruntime_aborts(emulated_tensorrt, monkeypatch):
    prepare_bundle(Bundle.open(VERSION_1_BUNDLE))
    monkeypatch.setattr(selftest, "is_onnxruntime_aborting", lambda: True)
    result = selftest.run_self_test(VERSION_1_BUNDLE)
    assert result.passed and "count" in find_line("tensorrt", result) and " onnxruntime:" not in result.text
