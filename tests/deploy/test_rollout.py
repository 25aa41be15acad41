"""Staged rollout, withdrawal, rig reports and deletion of superseded bundles."""

import json
import shutil
import socket

import pytest
from cryptography.exceptions import InvalidSignature
from typer.testing import CliRunner

from berryscope import BerryscopeError
from berryscope.apps.cli import build_app
from berryscope.apps.cli.model_updates import fetch_models, install_fetched_models
from berryscope.bundles.bundle import Bundle
from berryscope.deploy import device as device_module
from berryscope.deploy.installed import list_installed_directories
from berryscope.deploy.keys import compute_key_id, generate_key_pair, read_private_key
from berryscope.storage.log.device import get_device_name
from berryscope.system.files import write_atomically
from tests.support import stores
from tests.support.command import parse_json_lines
from tests.support.patches import write_named_bundle

VERSION_0_2_PREFIX = b"Berryscope model offer\n"


class Fleet:
    """An office and any number of rigs, each with its own host name and home directory."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.monkeypatch, self.url = directory, monkeypatch, str(directory / "drive")
        self.key_path = directory / "key"
        self.public_key_path = generate_key_pair(self.key_path)

    def switch_host(self, host):
        self.monkeypatch.setattr(socket, "gethostname", lambda: host)
        self.monkeypatch.setenv("BERRYSCOPE_HOME", str(self.directory / "homes" / host))

    def run_command(self, host, *arguments):
        self.switch_host(host)
        result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def publish_model(self, name, *options, url=None):
        if not (bundle := self.directory / name).exists():
            bundle = name if name == "blbe-n" else write_named_bundle(name, self.directory).directory
        return self.run_command("office", "model", "publish", bundle, url or self.url, "--key", self.key_path, *options)

    def withdraw_model(self, name):
        return self.run_command("office", "model", "withdraw", name, self.url, "--key", self.key_path)

    def sync_rig(self, host, url=None):
        """Sync `host`, and return the name of its active model."""
        if not (self.directory / "homes" / host / "trusted-keys").exists():
            self.run_command(host, "model", "trust", self.public_key_path)
        self.run_command(host, "sync", url or self.url)
        return Bundle.open_for_task().manifest.name

    def roll_back_rig(self, host):
        self.run_command(host, "model", "rollback")
        return Bundle.open_for_task().manifest.name

    def get_status(self):
        """Return (model name, state) by rig, in the order of the rigs' names."""
        rows = parse_json_lines(self.run_command("office", "model", "status", self.url, "--json").stdout)
        return [(row["model"] and row["model"].partition("@")[0], row["state"]) for row in rows]

    def read_as_version_0_2(self):
        """Return the offer that a rig with 0.2 accepts, verified as bundles.md specified it then."""
        envelope = json.loads((self.directory / "drive/models/detect.json").read_bytes())
        assert envelope["format_version"] == 1
        public_key = read_private_key(self.key_path).public_key()
        public_key.verify(bytes.fromhex(envelope["signature"]), VERSION_0_2_PREFIX + envelope["offer"].encode())
        return json.loads(envelope["offer"])

    def publish_as_version_0_2(self, name, serial):
        bundle, key = write_named_bundle(name, self.directory), read_private_key(self.key_path)
        for file_name, digest in {**bundle.manifest.files, "manifest.json": bundle.digest}.items():
            content = (bundle.directory / file_name).read_bytes()
            write_atomically(self.directory / "drive/models/by-hash" / digest, content)
        offer = json.dumps({"task": "detect", "label": bundle.label, "digest": bundle.digest, "serial": serial})
        signature = key.sign(VERSION_0_2_PREFIX + offer.encode()).hex()
        envelope = {
            "format_version": 1,
            "offer": offer,
            "key": compute_key_id(key.public_key()),
            "signature": signature,
        }
        write_atomically(self.directory / "drive/models/detect.json", json.dumps(envelope, indent=2).encode())


@pytest.fixture
def fleet_with_parity_check(tmp_path, monkeypatch):
    return Fleet(tmp_path, monkeypatch)


@pytest.fixture
def fleet(fleet_with_parity_check, monkeypatch):
    monkeypatch.setattr(device_module, "prepare_bundle", lambda *arguments, **options: [])
    return fleet_with_parity_check


@pytest.mark.skipif(not stores.has_s3_server(), reason="SeaweedFS is not installed")
def test_release_reaches_one_rig_then_all_and_is_withdrawn_over_s3(fleet_with_parity_check, tmp_path, monkeypatch):
    fleet, rigs = fleet_with_parity_check, ("rig-a", "rig-b")
    (tmp_path / "server").mkdir()
    with stores.run_s3_server(tmp_path / "server") as endpoint:
        for name, value in stores.build_s3_environment(endpoint).items():
            monkeypatch.setenv(name, value)
        fleet.url = f"s3://{stores.BUCKET}/rollout"
        fleet.publish_model("old")
        assert [fleet.sync_rig(rig) for rig in rigs] == ["old", "old"]

        fleet.publish_model("new", "--rig", "rig-a")
        assert fleet.get_status() == [("old", "differs"), ("old", "up to date")]
        assert [fleet.sync_rig(rig) for rig in rigs] == ["new", "old"]
        assert fleet.get_status() == [("new", "up to date"), ("old", "up to date")]

        fleet.publish_model("new")
        assert [fleet.sync_rig(rig) for rig in rigs] == ["new", "new"]

        fleet.withdraw_model("new")
        assert fleet.get_status() == [("new", "withdrawn")] * 2
        assert [fleet.sync_rig(rig) for rig in (*rigs, "rig-c")] == ["old"] * 3
        assert fleet.get_status() == [("old", "up to date")] * 3
        assert fleet.roll_back_rig("rig-a") == "blbe-n"

        for name, value in stores.build_s3_environment(endpoint, stores.READER).items():
            monkeypatch.setenv(name, value)
        assert fleet.sync_rig("read-only-rig") == "old"


def test_version_0_2_rig_is_offered_only_releases_for_all_rigs(fleet, tmp_path):
    fleet.publish_model("a")
    first = fleet.read_as_version_0_2()
    fleet.publish_model("b", "--rig", "rig")
    assert fleet.read_as_version_0_2() == first
    staged = json.loads((tmp_path / "drive/models/detect.history.jsonl").read_text().splitlines()[-1])
    with pytest.raises(InvalidSignature):
        public_key = read_private_key(fleet.key_path).public_key()
        public_key.verify(bytes.fromhex(staged["signature"]), VERSION_0_2_PREFIX + staged["offer"].encode())

    fleet.publish_model("b")
    second = fleet.read_as_version_0_2()
    fleet.withdraw_model("b")
    fallback = fleet.read_as_version_0_2()
    assert fallback["label"] == first["label"] and fallback["serial"] > second["serial"]
    fleet.withdraw_model("a")
    assert fleet.read_as_version_0_2()["label"] == Bundle.open("blbe-n").label


def test_version_0_2_release_is_installed_withdrawn_and_rolled_back(fleet):
    for serial, name in enumerate("aba", 1):
        fleet.publish_as_version_0_2(name, serial)
        assert fleet.sync_rig("rig") == name
    assert fleet.roll_back_rig("rig") == "blbe-n"
    fleet.publish_as_version_0_2("c", 4)
    assert fleet.sync_rig("rig") == "c"
    fleet.publish_model("d")
    fleet.withdraw_model("d")
    assert fleet.sync_rig("new-rig") == "c"
    fleet.withdraw_model("c")
    assert fleet.sync_rig("rig") == "blbe-n"


@pytest.mark.parametrize("has_earlier_model", [True, False])
def test_rollback_after_fleet_rollback_skips_replaced_model(fleet, has_earlier_model):
    fleet.publish_model("a")
    assert not has_earlier_model or fleet.sync_rig("rig") == "a"
    for name in "ba":
        fleet.publish_model(name)
        assert fleet.sync_rig("rig") == name
    assert fleet.roll_back_rig("rig") == "blbe-n"


def test_rollback_after_publishing_shipped_model_skips_replaced_model(fleet):
    for name in ("a", "blbe-n"):
        fleet.publish_model(name)
        assert fleet.sync_rig("rig") == name
    assert fleet.roll_back_rig("rig") == "blbe-n"


def test_withdrawn_model_returns_only_when_published_again(fleet, tmp_path):
    fleet.publish_model("a")
    shutil.copytree(tmp_path / "drive", tmp_path / "old-drive")
    assert fleet.sync_rig("rig") == fleet.sync_rig("other") == "a"
    fleet.withdraw_model(tmp_path / "a")
    assert fleet.sync_rig("rig") == fleet.sync_rig("rig", tmp_path / "old-drive") == "blbe-n"
    with pytest.raises(BerryscopeError, match="was withdrawn"):
        fleet.run_command("rig", "model", "install", tmp_path / "a")
    fleet.publish_model("a", "--rig", "rig")
    assert [fleet.sync_rig("rig"), fleet.sync_rig("other")] == ["a", "blbe-n"]


def test_withdrawal_cancels_fetched_model_and_triggers_model_unit(fleet, tmp_path):
    fleet.publish_model("a")
    fleet.sync_rig("rig")
    fleet.publish_model("b")
    fleet.switch_host("rig")
    fetch_models(fleet.url)
    fleet.withdraw_model("b"), fleet.withdraw_model("a")
    fleet.switch_host("rig")
    incoming = tmp_path / "homes/rig/models/incoming"
    assert fetch_models(fleet.url) == [] and list(incoming.glob("*.json"))
    assert install_fetched_models() == [] and not list(incoming.glob("*.json"))
    assert Bundle.open_for_task().manifest.name == "blbe-n"


def test_withdrawal_keeps_another_rigs_stage(fleet):
    fleet.publish_model("a"), fleet.publish_model("b"), fleet.publish_model("c", "--rig", "rig")
    fleet.withdraw_model("b")
    assert [fleet.sync_rig("rig"), fleet.sync_rig("other")] == ["c", "a"]


def test_rig_names_are_normalized_and_checked(fleet, tmp_path):
    assert "no rig named north-1" in fleet.publish_model("a", "--rig", "North_1.local, south").stderr
    assert [fleet.sync_rig(rig) for rig in ("North_1", "south", "north")] == ["a", "a", "blbe-n"]
    for rig in ("pi-000001", "pi-000002"):
        (tmp_path / "drive/batches" / rig).mkdir(parents=True)
    assert fleet.get_status().count((None, "unknown")) == 2
    for name, cause in [("pi", "pi-000001, pi-000002"), ("", "does not identify"), ("a," * 101, "over the limit")]:
        with pytest.raises(BerryscopeError, match=cause):
            fleet.publish_model("b", "--rig", name)
    with pytest.raises(BerryscopeError, match="pass one of: a@"):
        fleet.withdraw_model("b")


def test_history_survives_key_change_and_corruption(fleet, tmp_path):
    fleet.publish_model("a")
    fleet.key_path = tmp_path / "new-key"
    fleet.public_key_path = generate_key_pair(fleet.key_path)
    with (tmp_path / "drive/models/detect.history.jsonl").open("ab") as file:
        file.write(b'{"offer": "trunc')
    fleet.publish_model("b", "--rig", "rig")
    assert fleet.sync_rig("rig") == "b"
    fleet.withdraw_model("a")
    assert fleet.sync_rig("other") == "blbe-n"


def test_unreadable_configuration_blocks_deletion_but_not_installs(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("BERRYSCOPE_CONFIG", str(tmp_path / "missing.toml"))
    for name in "abcd":
        fleet.publish_model(name)
        assert fleet.sync_rig("rig") == name
    assert len(list_installed_directories()) == 4


def test_superseded_bundles_and_engines_are_deleted_unless_pinned(fleet, tmp_path, monkeypatch):
    home, engines = tmp_path / "homes/rig", {}
    for name in "abcdef":
        fleet.publish_model(name)
        fleet.sync_rig("rig")
        active = Bundle.open_for_task()
        engines[name] = home / "cache/engines" / active.digest[:16]
        write_atomically(engines[name] / "precision", b"")
        if name == "a":
            (tmp_path / "config.toml").write_text(f"[model]\nbundle = '{active.directory}'\n")
            monkeypatch.setenv("BERRYSCOPE_CONFIG", str(tmp_path / "config.toml"))
    assert [path.name[0] for path in list_installed_directories()] == list("adef")
    assert [name for name, path in engines.items() if path.exists()] == list("adef")
    assert fleet.get_status() == [("a", "differs")]

    rows = parse_json_lines(fleet.run_command("rig", "model", "list", "--json").stdout)
    [row] = [row for row in rows if row["model"] == active.label]
    assert row["min_score"] == active.manifest.score_threshold and row["installed"]
    assert not any(row["problem"] for row in rows)
    assert get_device_name() in fleet.run_command("rig", "model", "list").stdout
    assert [fleet.roll_back_rig("rig") for _ in range(4)] == ["e", "d", "a", "blbe-n"]
