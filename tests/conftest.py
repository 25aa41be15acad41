import os
from pathlib import Path

import pytest
from hypothesis import settings

# For the tests that import onnxruntime themselves.
os.environ.update(ORT_DISABLE_TELEMETRY="1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Tests that start servers, browsers or subprocesses, import torch, or process many frames. `make check` skips them.
SLOW_PATHS = (
    *("apps", "arm", "deploy", "end_to_end", "export", "inference/cuda", "storage/sync", "training"),
    *("camera/test_hardware.py", "camera/test_live.py", "release/test_docs.py", "release/test_terminal.py"),
    *("analysis/report", "count/test_counter.py", "inference/test_detector.py"),
    *("importing/test_cards.py", "importing/test_import.py", "pipeline/test_passes.py"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow the tests in `SLOW_PATHS`, and those that call `run_berryscope`."""
    slow_paths = [Path(__file__).parent / path for path in SLOW_PATHS]
    for item in items:
        if any(map(item.path.is_relative_to, slow_paths)) or "run_berryscope" in item.function.__code__.co_names:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def berryscope_home(tmp_path_factory, monkeypatch):
    """Isolate each test from the user's own models, profile and log."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("BERRYSCOPE_HOME", str(home))
    return home


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape captured output: some tests log file names that are not UTF-8, which xdist cannot serialize."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report
