"""A real RTSP camera on loopback: mediamtx, fed by ffmpeg, behind a password."""

import json
import shutil
import signal
import socket
import subprocess
import time

import pytest

BLUE = "color=c=0x2040d0:size=320x240:rate=15"


class RtspServer:
    """Streams `video` in a loop, or solid blue. Unless `stream_copy` is set, it is re-encoded with a GOP of 5."""

    def __init__(self, directory, video=None, password="s3cr3t-Berry", stream_copy=False):
        for program in ("mediamtx", "ffmpeg"):
            if not shutil.which(program):
                pytest.skip(f"{program} is not installed")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.password = password
        self.url = f"rtsp://viewer:{password}@127.0.0.1:{self.port}/row"
        self._input = ["-stream_loop", "-1", "-i", str(video)] if video else ["-f", "lavfi", "-i", BLUE]
        self._encoding = (
            "-c copy" if stream_copy else "-c:v libx264 -preset ultrafast -tune zerolatency -pix_fmt yuv420p -g 5"
        )
        self._processes = []
        self._config = directory / "mediamtx.yml"
        settings = {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            **dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False),
            "authInternalUsers": [
                {"user": "feeder", "pass": "feeder", "permissions": [{"action": "publish"}]},
                {"user": "viewer", "pass": password, "permissions": [{"action": "read"}]},
            ],
            "paths": {"row": {}},
        }
        self._config.write_text(json.dumps(settings))

    def start(self):
        self._spawn_process("mediamtx", self._config)
        deadline = time.monotonic() + 60
        while not self._is_listening():
            assert self._processes[0].poll() is None and time.monotonic() < deadline, "mediamtx did not start"
            time.sleep(0.05)
        encoding = f"{self._encoding} -f rtsp -rtsp_transport tcp"
        self._spawn_process(
            "ffmpeg", "-re", *self._input, *encoding.split(), f"rtsp://feeder:feeder@127.0.0.1:{self.port}/row"
        )

    def stop(self):
        """Kill the server, as in a power cut. `start` restarts it at the same address."""
        while self._processes:
            with self._processes.pop() as process:
                process.kill()

    def freeze(self):
        """Suspend the server: connections stay open, but no data arrives."""
        self._processes[0].send_signal(signal.SIGSTOP)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def _spawn_process(self, *command):
        devnull_streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        self._processes.append(subprocess.Popen(command, cwd=self._config.parent, **devnull_streams))

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0
