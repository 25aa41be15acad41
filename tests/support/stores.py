"""A real S3 server and a real SFTP server, on loopback."""

import asyncio
import errno
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

WRITER, READER = ("rig", "wr1ter-Secret"), ("office", "re4der-Secret")
BUCKET = "farm"
SFTP_USER, SFTP_PASSWORD = "rig", "p@ss/w0rd#Secret"
_STARTUP_TIMEOUT_S = 180


def has_s3_server():
    return shutil.which("weed") is not None


def build_s3_environment(endpoint, keys=WRITER):
    """Return explicit AWS variables, so that no client searches for credentials or an endpoint."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": keys[0],
        "AWS_SECRET_ACCESS_KEY": keys[1],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _find_free_ports(count):
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def run_s3_server(directory):
    """SeaweedFS with one bucket, which `WRITER` may write to and `READER` only read. Yields its endpoint."""
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for (key, secret), actions in ((WRITER, ["Admin", "Read", "Write", "List"]), (READER, ["Read", "List"]))
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"-{part}.port{protocol}" for part in ("s3", "master", "volume", "filer") for protocol in ("", ".grpc")]
    ports = _find_free_ports(len(names))
    command = [
        *("weed", "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *(
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
        ),
        *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=100MiB"),
        *(f"{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    endpoint = f"http://127.0.0.1:{ports[0]}"
    client = Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=WRITER[0],
        aws_secret_access_key=WRITER[1],
        config=Config(retries={"max_attempts": 0}, proxies={}),
    )
    with (directory / "weed.log").open("w") as output:
        server = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _STARTUP_TIMEOUT_S
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 100_000)
                break
            except (BotoCoreError, ClientError):
                assert server.poll() is None and time.monotonic() < deadline, (directory / "weed.log").read_text()[
                    -3000:
                ]
                time.sleep(0.3)
        yield endpoint
    finally:
        server.kill()
        server.wait()


@contextmanager
def run_sftp_server(root, faults=()):
    """Serve `root` as `/` with AsyncSSH, simulating the named `faults`. Yield the port and a `known_hosts` line."""
    import asyncssh

    class FaultySftpServer(asyncssh.SFTPServer):
        def write(self, file, offset, data):
            if "full" in faults:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(file, offset, data)

        def posix_rename(self, old, new):
            if "no posix rename" in faults:
                raise asyncssh.SFTPOpUnsupported("unsupported")
            return super().posix_rename(old, new)

        def stat(self, path):
            if "closed parents" in faults and path.strip(b"/") == b"farm":
                raise asyncssh.SFTPPermissionDenied("denied")
            return super().stat(path)

    class PasswordLogin(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == (SFTP_USER, SFTP_PASSWORD)

    key = asyncssh.generate_private_key("ssh-ed25519")

    async def start_server():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=PasswordLogin,
            server_host_keys=[key],
            sftp_factory=lambda channel: FaultySftpServer(channel, chroot=bytes(root)),
            gss_host=None,
            config=None,
        )

    async def stop_server():
        server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(start_server())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        port = server.get_port()
        yield port, f"[127.0.0.1]:{port} {key.export_public_key().decode()}"
    finally:
        asyncio.run_coroutine_threadsafe(stop_server(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
