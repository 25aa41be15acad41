"""Publishing signed bundles, and updating a device's model from them."""

import json
import shutil
import stat

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from berryscope import BerryscopeError
from berryscope.apps.cli.model_updates import fetch_models, install_fetched_models, update_models
from berryscope.apps.cli.sync import app as sync_command
from berryscope.bundles.bundle import Bundle
from berryscope.deploy import releases
from berryscope.deploy.installed import InstalledModels
from berryscope.deploy.keys import TrustedKeys, generate_key_pair, read_private_key, read_public_key
from berryscope.deploy.publishing import publish_bundle
from berryscope.deploy.updater import MAX_INSTALL_ATTEMPTS, ModelUpdater
from berryscope.storage.sync.directory import DirectoryTarget
from berryscope.system.files import write_atomically
from tests.support import stores
from tests.support.patches import make_patch_graph, write_named_bundle


def get_active_name():
    return Bundle.open_for_task().manifest.name


@pytest.fixture
def key(tmp_path):
    TrustedKeys().add(read_public_key(generate_key_pair(tmp_path / "key")))
    return read_private_key(tmp_path / "key")


@pytest.fixture
def publish_named(tmp_path, key):
    def publish_named(name, drive="drive", graph=None):
        publish_bundle(write_named_bundle(name, tmp_path, graph), str(tmp_path / drive), key)
        return str(tmp_path / drive)

    return publish_named


def test_signed_bundle_is_installed_once_and_incoming_is_emptied(publish_named, capsys, berryscope_home):
    drive = publish_named("a")
    assert update_models(drive) == [] and get_active_name() == "a"
    assert "passed the parity check" in capsys.readouterr().out
    assert update_models(drive) == [] and capsys.readouterr().out == ""
    assert [path.name for path in (berryscope_home / "models/incoming").iterdir() if path.suffix != ".lock"] == []


def test_sync_installs_model_without_field_log(publish_named, tmp_path):
    drive = publish_named("a")
    assert "holds no field log" in str(CliRunner().invoke(sync_command, [drive, "--log", f"{tmp_path}/x"]).exception)
    assert CliRunner().invoke(sync_command, [drive]).exit_code == 0 and get_active_name() == "a"


def test_nothing_is_installed_without_trusted_key(publish_named, capsys):
    drive = publish_named("a")
    TrustedKeys().remove_key(*TrustedKeys().list_ids())
    assert update_models(drive) == [] and get_active_name() == "blbe-n"
    assert "model trust" in capsys.readouterr().out


def test_untrusted_key_and_unsigned_bundle_are_rejected(tmp_path, key):
    generate_key_pair(tmp_path / "other")
    publish_bundle(write_named_bundle("a", tmp_path), str(tmp_path / "drive"), read_private_key(tmp_path / "other"))
    write_named_bundle("copied", tmp_path / "drive/models")
    untrusted, unsigned = update_models(str(tmp_path / "drive"))
    assert "does not trust the key" in untrusted and "copied: rejected because it is not signed" in unsigned
    assert get_active_name() == "blbe-n"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda fields: fields | {"offer": fields["offer"].replace('"a@', '"b@')}, "signature does not match"),
        (lambda fields: {"offer": fields["offer"]}, "not a signed release"),
        (lambda fields: fields | {"key": "../../key"}, "not a signed release"),
        (lambda fields: fields | {"format_version": 2}, "signature does not match"),
        (lambda fields: fields | {"format_version": 3}, "this version reads"),
        (lambda fields: [fields] * 100, "not a signed release"),
    ],
)
def test_modified_release_is_rejected(publish_named, tmp_path, change, cause):
    drive, file = publish_named("a"), tmp_path / "drive/models/detect.json"
    file.write_text(json.dumps(change(json.loads(file.read_text()))))
    [error] = update_models(drive)
    assert cause in error and get_active_name() == "blbe-n"


def test_corrupt_file_is_rejected_until_republished(publish_named, tmp_path, berryscope_home):
    drive = publish_named("a")
    for file in (tmp_path / "drive" / releases.BLOBS_DIRECTORY).iterdir():
        shutil.rmtree(berryscope_home / "models", ignore_errors=True)
        original = file.read_bytes()
        file.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
        [error] = update_models(drive)
        assert "is corrupt" in error and get_active_name() == "blbe-n"
        file.write_bytes(original)
    assert update_models(publish_named("a")) == [] and get_active_name() == "a"


def test_parity_failure_is_not_retried(publish_named, capsys):
    drive = publish_named("drifted", graph=make_patch_graph(logit_offsets=(1, 1, 1)))
    [error] = update_models(drive)
    assert "is rejected" in error and "fails the parity check" in error and get_active_name() == "blbe-n"
    assert update_models(drive) == [] and "Earlier, the delivered model drifted@" in capsys.readouterr().out
    assert update_models(publish_named("valid")) == [] and get_active_name() == "valid"


def test_transient_error_is_retried_up_to_max_attempts(publish_named):
    def raise_out_of_memory(bundle, report):
        raise BerryscopeError("out of memory")

    fetch_models(publish_named("a"))
    assert "will be tried again" in install_fetched_models(raise_out_of_memory)[0]
    assert install_fetched_models() == [] and get_active_name() == "a"
    fetch_models(publish_named("b"))
    errors = [error for _ in range(MAX_INSTALL_ATTEMPTS + 2) for error in install_fetched_models(raise_out_of_memory)]
    assert (
        len(errors) == MAX_INSTALL_ATTEMPTS
        and ModelUpdater("detect").status.state == "refused"
        and get_active_name() == "a"
    )


def test_key_removal_after_fetch_blocks_install(publish_named):
    fetch_models(publish_named("a"))
    TrustedKeys().remove_key(*TrustedKeys().list_ids())
    assert "does not trust" in install_fetched_models()[0] and get_active_name() == "blbe-n"


def test_rollback_persists_across_sync_and_republish(publish_named, tmp_path):
    models = InstalledModels("detect")
    update_models(drive := publish_named("a"))
    models.roll_back()
    assert update_models(drive) + update_models(publish_named("a", "store")) == [] and get_active_name() == "blbe-n"
    models.install_bundle(write_named_bundle("a", tmp_path))
    assert update_models(publish_named("b")) + update_models(publish_named("a")) == [] and get_active_name() == "a"


def test_fetch_downloads_only_missing_files_and_resumes(publish_named, monkeypatch):
    read, fetched = DirectoryTarget.read_file, []

    def read_and_record(target, name, limit):
        if releases.BLOBS_DIRECTORY in name:
            fetched.append(name)
            if len(fetched) == 3:
                raise BerryscopeError("was removed")
        return read(target, name, limit)

    first, renamed = publish_named("a"), publish_named("b", "other")
    monkeypatch.setattr(DirectoryTarget, "read_file", read_and_record)
    assert update_models(first) == ["was removed"] and update_models(first) == []
    assert fetched.count(fetched[1]) == 1
    fetched.clear()
    assert update_models(renamed) == [] and get_active_name() == "b" and len(fetched) == 1


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, 2), min_size=1, max_size=5))
def test_newest_release_is_active_in_any_sync_order(publish_named, tmp_path, berryscope_home, order):
    if not (tmp_path / "drive0").exists():
        for number in range(3):
            publish_named(f"m{number}", f"drive{number}")
    shutil.rmtree(berryscope_home / "models", ignore_errors=True)
    for number in order:
        assert fetch_models(str(tmp_path / f"drive{number}")) + install_fetched_models(lambda *_: None) == []
    assert get_active_name() == f"m{max(order)}"


def test_key_files_are_private_not_overwritten_and_type_checked(tmp_path):
    public = generate_key_pair(tmp_path / "key")
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    for function, argument, cause in [
        (generate_key_pair, tmp_path / "key", "exists"),
        (read_public_key, tmp_path / "key", "must stay in the office"),
        (read_private_key, public, "not the one that ends in .pub"),
    ]:
        with pytest.raises(BerryscopeError, match=cause):
            function(argument)
    (tmp_path / "mailed.pub").write_bytes(b"\xef\xbb\xbf\r\n" + public.read_bytes().replace(b"\n", b" \r\n"))
    assert read_public_key(tmp_path / "mailed.pub") == read_public_key(public)


def test_model_update_over_sftp(tmp_path, key, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / "server").mkdir()
    with stores.run_sftp_server(tmp_path / "server") as (port, known_host):
        write_atomically(tmp_path / ".ssh/known_hosts", known_host.encode())
        url = f"sftp://{stores.SFTP_USER}:{stores.SFTP_PASSWORD}@127.0.0.1:{port}/farm"
        assert update_models(url) == []
        for name in "ab":
            publish_bundle(write_named_bundle(name, tmp_path), url, key)
            assert update_models(url) == [] and get_active_name() == name
