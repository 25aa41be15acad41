import gzip
import os
import re
import shutil
import socket
import threading
from pathlib import Path
from urllib.parse import quote

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from berryscope.errors import BerryscopeError
from berryscope.storage.log import Origin, count_backlog
from berryscope.storage.sync import collect_batches, send_log
from berryscope.storage.sync.network import FsspecTarget
from tests.support import stores
from tests.support.certificates import create_self_signed_certificate
from tests.support.checkout import CHECKOUT
from tests.support.command import run_berryscope
from tests.support.field_logs import dump_records, log_frames, log_pass, make_counts, open_log

GUIDE = CHECKOUT / "docs" / "guides" / "office.md"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    if not stores.has_s3_server():
        pytest.skip("SeaweedFS (`weed`) is not installed")
    with stores.run_s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture(autouse=True)
def isolate_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("AWS_", "SSH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def set_credentials(endpoint, monkeypatch):
    def set_credentials(keys):
        for name, value in stores.build_s3_environment(endpoint, keys).items():
            monkeypatch.setenv(name, value)

    set_credentials(stores.WRITER)
    return set_credentials


@pytest.fixture
def bucket(set_credentials, tmp_path):
    return f"s3://{stores.BUCKET}/{tmp_path.name}"


def test_s3_sync_replicates_and_read_only_key_collects(
    bucket, set_credentials, device_log, collector_log, small_batches
):
    log_frames(device_log, 25, images=[b"jpeg"])
    assert (send_log(bucket, device_log).records, count_backlog(device_log), send_log(bucket, device_log).records) == (
        27,
        0,
        0,
    )
    set_credentials(stores.READER)
    result = collect_batches(bucket, collector_log)
    assert (result.records, result.pictures, result.skipped, result.warnings) == (27, 1, [], [])
    assert dump_records(collector_log) == dump_records(device_log)


@pytest.mark.parametrize(
    "keys", [stores.READER, (stores.WRITER[0], "wr0ng-Secret")], ids=["may not write", "wrong key"]
)
def test_http_403_marks_nothing_as_sent(bucket, set_credentials, device_log, keys):
    log_frames(device_log, 5)
    set_credentials(keys)
    with pytest.raises(BerryscopeError, match=r"(?i)denied|signature") as error:
        send_log(bucket, device_log)
    assert keys[1] not in str(error.value)
    assert count_backlog(device_log) == 6
    set_credentials(stores.WRITER)
    assert send_log(bucket, device_log).records == 6


def test_collect_raises_on_access_denied(bucket, set_credentials, collector_log):
    set_credentials((stores.READER[0], "wr0ng-Secret"))
    with pytest.raises(BerryscopeError, match=r"(?i)denied|signature"):
        collect_batches(bucket, collector_log)


def test_s3_url_with_keys_is_rejected_and_redacted(bucket, device_log):
    with pytest.raises(BerryscopeError, match="AWS_ACCESS_KEY_ID") as error:
        send_log(bucket.replace("://", "://key:se/cret@"), log_frames(device_log, 1).directory)
    assert "cret" not in str(error.value)


def test_documented_duckdb_query_reads_batches(bucket, tmp_path):
    duckdb, s3fs = pytest.importorskip("duckdb"), pytest.importorskip("s3fs")
    with open_log(tmp_path / "a", "a") as log:
        log_pass(log, "0101", "left", make_counts(10, 0, 10), make_counts(0, 0, 20))
        log_pass(log, "0101", "right", make_counts(10))
        assert log.flush(60)
        shutil.copytree(tmp_path / "a", tmp_path / "clone")
        log.append_still({"counts": make_counts(999), "berries": [{"box": [0, 0, 1, 1]}]}, "0101")
    with open_log(tmp_path / "b", "b") as log:
        log_pass(log, "0101", "Left", make_counts(20, 0, 40))
        log_pass(log, "0101", "left", make_counts(5), partial=["gap"])
        log.append_correction(log_pass(log, "0101", "right", make_counts(500)), void=True)
        log_pass(log, "0101", "right", make_counts(500), origin=Origin(["1" * 64]))
        assert log.flush(60)
        log.append_correction(
            log_pass(log, "slip", "right", make_counts(10), origin=Origin(["1" * 64]), distance_m=9), plot="0101"
        )
        log_pass(log, "0101", "right", make_counts(1), distance_m=1)
    for name in ("a", "clone", "b"):
        send_log(bucket, tmp_path / name)
    query = re.search(r"```sql\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1].replace("s3://farm/berries", bucket)
    with duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}) as db:
        db.register_filesystem(s3fs.S3FileSystem(skip_instance_cache=True))
        ((plot, day, _, berries, mature_fraction),) = db.sql(query).fetchall()
    assert (plot, str(day), berries, mature_fraction) == ("0101", "2027-07-01", 60, pytest.approx(35 / 60))


@pytest.fixture
def server_faults():
    """Fault names for `stores.run_sftp_server`, which a test may add to while it runs."""
    return set()


@pytest.fixture
def sftp(tmp_path, server_faults):
    pytest.importorskip("asyncssh")
    (tmp_path / "server").mkdir()
    (tmp_path / ".ssh").mkdir()
    with stores.run_sftp_server(tmp_path / "server", server_faults) as (port, known_host):
        (tmp_path / ".ssh" / "known_hosts").write_text(known_host)
        yield f"sftp://{stores.SFTP_USER}:{stores.SFTP_PASSWORD}@127.0.0.1:{port}/farm/berries"


def test_sftp_round_trip_never_exposes_password(sftp, device_log, collector_log, tmp_path):
    log_frames(device_log, 25, images=[os.urandom(300_000)])
    process = run_berryscope("sync", "--log", device_log, env={**os.environ, "BERRYSCOPE_SYNC_URL": sftp})
    assert count_backlog(device_log) == 0
    assert (
        collect_batches(
            sftp.replace(stores.SFTP_PASSWORD, quote(stores.SFTP_PASSWORD, safe="")), collector_log
        ).pictures
        == 1
    )
    assert dump_records(collector_log) == dump_records(device_log)
    written = [process.stdout.encode(), process.stderr.encode()]
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        written.append(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    assert not any(b"Secret" in content for content in written)


def test_sftp_rejects_wrong_password_and_unknown_host(sftp, device_log, tmp_path):
    log_frames(device_log, 5)
    with pytest.raises(BerryscopeError, match="Authentication failed") as error:
        send_log(sftp.replace("w0rd", "wrong"), device_log)
    assert "Secret" not in str(error.value)
    (tmp_path / ".ssh" / "known_hosts").unlink()
    with pytest.raises(BerryscopeError, match="key isn't known"):
        send_log(sftp, device_log)
    assert count_backlog(device_log) == 6


def test_sftp_parses_known_hosts_like_openssh(sftp, device_log, tmp_path):
    from asyncssh import generate_private_key
    from paramiko import HostKeys

    known_hosts = tmp_path / ".ssh" / "known_hosts"
    host, key = known_hosts.read_text().strip().split(" ", 1)
    retired = generate_private_key("ssh-ed25519").export_public_key().decode().strip()
    other_lines = f"# ours\n@cert-authority *.farm.example {retired}\n{host} {retired}\n"
    log_frames(device_log, 1)
    for text in (other_lines, f"{host} {key}\n@revoked * {key}\n"):
        known_hosts.write_text(text)
        with pytest.raises(BerryscopeError, match="is revoked, or isn't the one"):
            send_log(sftp, device_log)
    known_hosts.write_text(f"{other_lines}{HostKeys.hash_host(host)} {key}\n")
    assert send_log(sftp, device_log).records == 2


def test_sftp_works_without_posix_rename_or_parent_access(sftp, server_faults, device_log, collector_log, tmp_path):
    (tmp_path / "server" / "farm" / "berries").mkdir(parents=True)
    server_faults |= {"no posix rename", "closed parents"}
    log_frames(device_log, 5)
    assert (send_log(sftp, device_log).records, send_log(sftp, device_log, again=True).records) == (6, 6)
    assert collect_batches(sftp, collector_log).records == 6


def test_full_sftp_server_is_reported_and_leaves_no_partial_file(sftp, server_faults, device_log, tmp_path):
    server_faults.add("full")
    with pytest.raises(BerryscopeError, match="free some space on the server"):
        send_log(sftp, log_frames(device_log, 5).directory)
    assert count_backlog(device_log) == 6 and not any(path.is_file() for path in (tmp_path / "server").rglob("*"))


def test_non_ssh_port_prints_one_line_error(device_log):
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=lambda: server.accept()[0].close(), daemon=True).start()
        url = f"sftp://rig@127.0.0.1:{server.getsockname()[1]}/farm"
        process = run_berryscope("sync", url, "--log", log_frames(device_log, 1).directory, check=False)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)


@pytest.mark.parametrize("url", ["sftp://rig:Secret@{address}/farm", "s3://farm"])
def test_unreachable_server_prints_one_line_error(device_log, url):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        environment = {**os.environ, **stores.build_s3_environment(f"http://{address}")}
        log_frames(device_log, 5)
        process = run_berryscope("sync", url.format(address=address), "--log", device_log, check=False, env=environment)
    assert (process.returncode, len(process.stderr.splitlines()), count_backlog(device_log)) == (1, 1, 6)
    assert "Secret" not in process.stderr


def test_local_fsspec_protocol_is_rejected(device_log):
    with pytest.raises(BerryscopeError, match="not a network store"):
        send_log("memory://farm", log_frames(device_log, 1).directory)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_s3_upload_is_not_chunked(tmp_path, monkeypatch):
    """botocore uses `aws-chunked` only over TLS, which the SeaweedFS tests lack."""
    certificate, key = create_self_signed_certificate(tmp_path, "store", "IP:127.0.0.1")
    uploads = []

    @Request.application
    def store_object(request):
        uploads.append((request.content_encoding, request.content_length, request.get_data()))
        return Response(headers={"ETag": '"0"'})

    server = make_server("127.0.0.1", 0, store_object, threaded=True, ssl_context=(certificate, key))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    environment = stores.build_s3_environment(f"https://127.0.0.1:{server.port}", stores.WRITER)
    for name, value in {**environment, "AWS_CA_BUNDLE": str(certificate), "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    try:
        FsspecTarget("s3://farm").put_file("batch", b"records")
    finally:
        server.shutdown()
    assert uploads == [(None, 7, b"records")]
