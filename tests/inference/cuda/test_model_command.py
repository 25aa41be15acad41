import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from berryscope import BerryscopeError
from berryscope.apps.daemon.config import Config
from berryscope.apps.service.models import build_missing_engines
from berryscope.bundles.bundle import Bundle
from berryscope.deploy.device import is_missing_engines
from berryscope.deploy.installed import InstalledModels, open_bundle_by_name
from tests.support.command import parse_json_lines, run_berryscope
from tests.support.patches import VERSION_1_BUNDLE, make_patch_graph, write_named_bundle


def get_active_name():
    return Bundle.open_for_task().manifest.name


@pytest.fixture
def models():
    return InstalledModels("detect")


def test_install_list_and_roll_back(tmp_path, models):
    first, second = write_named_bundle("first", tmp_path), write_named_bundle("second", tmp_path)
    models.install_bundle(first)
    assert "Passed the parity check" in run_berryscope("model", "install", second.directory).stdout
    shutil.rmtree(second.directory)
    Bundle.open_for_task().verify_hashes()
    assert get_active_name() == "second"

    states = {row["model"]: row["state"] for row in parse_json_lines(run_berryscope("model", "list", "--json").stdout)}
    shipped = {"blbe-n": None, "blbe-teacher": None, "hppem-edge": "in use"}
    assert states == {first.label: "previous", second.label: "in use", **shipped}
    assert first.label in run_berryscope("model", "rollback").stdout
    assert get_active_name() == "first"
    assert open_bundle_by_name(second.label).digest == second.digest


def test_bundle_failing_parity_check_is_not_installed(tmp_path, berryscope_home):
    drifted = write_named_bundle("drifted", tmp_path, make_patch_graph(logit_offsets=(1, 1, 1)))
    process = run_berryscope("model", "install", drifted.directory, check=False)
    assert process.returncode == 1
    assert "fails the parity check" in process.stderr
    assert get_active_name() == "blbe-n"
    assert not (berryscope_home / "models").exists()


def test_corrupt_bundle_is_not_installed(tmp_path):
    bundle = write_named_bundle("corrupt", tmp_path)
    (bundle.directory / "samples/000.jpg").write_bytes(b"")
    assert "000.jpg: is corrupt" in run_berryscope("model", "install", bundle.directory, check=False).stderr
    assert get_active_name() == "blbe-n"


def test_rollback_reverses_installs_down_to_shipped_model(tmp_path, models):
    for name in "abc":
        models.install_bundle(write_named_bundle(name, tmp_path))
    models.roll_back()
    for name in "dd":
        models.install_bundle(write_named_bundle(name, tmp_path))
    assert [models.roll_back().manifest.name for _ in range(3)] == ["b", "a", "blbe-n"]
    with pytest.raises(BerryscopeError, match="no earlier model"):
        models.roll_back()
    assert get_active_name() == "blbe-n"


def test_rollback_skips_corrupt_bundles(tmp_path, models):
    installed = [models.install_bundle(write_named_bundle(name, tmp_path)) for name in "abc"]
    (installed[1].directory / "detector.fp32.onnx").unlink()
    shutil.rmtree(installed[2].directory)
    assert models.roll_back().manifest.name == "a"


def test_reinstall_repairs_corrupt_copy(tmp_path, models):
    bundle = write_named_bundle("a", tmp_path)
    (models.install_bundle(bundle).directory / "detector.fp32.onnx").write_bytes(b"")
    models.install_bundle(bundle)
    Bundle.open_for_task().verify_hashes()
    assert models.roll_back().manifest.name == "blbe-n"


def test_install_interrupted_at_any_rename_keeps_old_model(tmp_path, models, monkeypatch):
    models.install_bundle(write_named_bundle("older", tmp_path))
    models.install_bundle(write_named_bundle("old", tmp_path))
    new, rename = write_named_bundle("new", tmp_path), Path.replace
    renames = len(new.manifest.files) + 3  # the manifest, the history and the link

    for allowed in range(renames):
        budget = iter(range(allowed))
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(Path, "replace", lambda path, target, budget=budget: (next(budget), rename(path, target)))
            models.install_bundle(new)
        Bundle.open_for_task().verify_hashes()
        assert [directory.name.partition("@")[0] for directory in models.get_history()] == ["blbe-n", "older", "old"]
    models.install_bundle(new)
    assert get_active_name() == "new"


def test_service_builds_each_required_engine_once(emulated_tensorrt):
    bundle = InstalledModels("detect").install_bundle(Bundle.open(VERSION_1_BUNDLE))
    configs = [
        Config().with_overrides("model", **choice) for choice in ({"precision": "fp32"}, {"precision": "int8"}, {})
    ]
    configs.append(Config().with_overrides("model", bundle="blbe-n", backend="onnxruntime"))
    for _ in range(2):
        assert all(result.passed for result in build_missing_engines(configs, print))
    assert emulated_tensorrt == [("detector", "fp32"), ("detector", "int8")] and not is_missing_engines(bundle)


def test_unused_backend_is_not_imported():
    pytest.importorskip("openvino")
    script = f"""
import sys
import berryscope.apps.daemon.run, berryscope.apps.doctor.checks, berryscope.apps.doctor.selftest
import berryscope.apps.service.models
from berryscope.bundles.bundle import Bundle
berryscope.deploy.device.prepare_bundle(Bundle.open({str(VERSION_1_BUNDLE)!r}), backend="openvino")
sys.exit("onnxruntime" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
