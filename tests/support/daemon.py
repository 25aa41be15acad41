"""The real daemon in a subprocess, with helpers to query it."""

import json
import signal
import socket
import subprocess
import urllib.request

from berryscope.apps.daemon.status import query_daemons
from berryscope.storage.log import read_records
from tests.support.cameras import TIMEOUT_S, wait_until
from tests.support.command import COMMAND

SMALL_CAMERA = {"source": "simulator:live", "width": 480, "height": 320, "fps": 8}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_config(directory, **sections):
    lines = []
    for section, values in {"camera": SMALL_CAMERA, "log": {"folder": "log"}, **sections}.items():
        lines += [f"[{section}]", *(f"{key} = {json.dumps(value)}" for key, value in values.items())]
    path = directory / "berryscope.toml"
    path.write_text("\n".join(lines))
    return path


def read_records_of_kind(log, kind):
    return [record for record in read_records(log) if record["kind"] == kind]


class DaemonProcess:
    """`berryscope run` with its configuration, log and output in `directory`."""

    def __init__(self, directory, *arguments, env=None, stdout=None, **sections):
        self.config, self.log = write_config(directory, **sections), directory / "log"
        self._stdout, self._stderr = directory / "stdout", directory / "stderr"
        with self._stdout.open("w") as output, self._stderr.open("w") as errors:
            command = [*COMMAND, "run", "--config", self.config, *arguments]
            self.process = subprocess.Popen(command, stdout=stdout or output, stderr=errors, env=env)

    def __enter__(self):
        try:
            self.wait_for_health(lambda health: True)
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        assert "Traceback" not in self.stderr, self.stderr

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    def wait_for_health(self, condition):
        """Return the first health report that satisfies `condition`."""

        def is_met():
            assert self.process.poll() is None, self.stderr
            self.health = next(iter(query_daemons(self.log)), None)
            return self.health and condition(self.health)

        wait_until(is_met)
        return self.health

    def wait_for_frames(self, frame_count):
        start = self.wait_for_health(lambda health: True)["frames"]
        return self.wait_for_health(lambda health: health["frames"] >= start + frame_count)

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(TIMEOUT_S)

    def request_api(self, path, body=None):
        """Return the JSON response of /api/`path`. With a `body`, the request is a POST."""
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.health['page'][0]}api/{path}", content, {"X-Berryscope": "1"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT_S) as response:
            return json.load(response)
