import pytest

from berryscope.storage.sync import batch
from berryscope.storage.sync.directory import prepare_directory


@pytest.fixture
def device_log(tmp_path):
    return tmp_path / "device"


@pytest.fixture
def collector_log(tmp_path):
    return tmp_path / "office"


@pytest.fixture
def drive(tmp_path):
    prepare_directory(tmp_path / "drive")
    return tmp_path / "drive"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(batch, "MAX_RECORDS", 10)
