import os
import shutil
import subprocess
import threading
import tty
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from functools import reduce
from operator import xor

import pytest

from berryscope.pipeline import stream
from berryscope.pipeline.gps import GpsReceiver
from tests.support.cameras import wait_until
from tests.support.daemon import find_free_port, read_records_of_kind
from tests.support.fake_stream import GroundTruthDetector, make_video_camera, simulate_scenes


def build_nmea_sentences(has_fix):
    time, day = datetime.now(timezone.utc).strftime("%H%M%S.%f %d%m%y").split()
    position = "4230.000,N,08615.000,W" if has_fix else ",,,"
    bodies = [
        f"GPGGA,{time[:9]},{position},{has_fix:d},08,0.9,200.0,M,-34.0,M,,",
        f"GPRMC,{time[:9]},{'A' if has_fix else 'V'},{position},0.5,90.0,{day},,",
    ]
    return "".join(f"${body}*{reduce(xor, body.encode()):02X}\r\n" for body in bodies).encode()


@contextmanager
def run_gpsd(port):
    """Run gpsd on NMEA from a pseudo-terminal. Yields the event that sets whether the receiver has a fix."""
    program = shutil.which("gpsd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("gpsd is not installed")
    receiver, device = os.openpty()
    tty.setraw(device)
    os.fchmod(device, 0o666)  # gpsd drops its privileges
    has_fix, done = threading.Event(), threading.Event()

    def write_sentences():
        while not done.wait(0.2):
            os.write(receiver, build_nmea_sentences(has_fix.is_set()))

    transmitter = threading.Thread(target=write_sentences, daemon=True)
    transmitter.start()
    with subprocess.Popen([program, "-N", "-n", "-b", "-S", str(port), os.ttyname(device)]) as gpsd:
        try:
            yield has_fix
        finally:
            done.set()
            transmitter.join(1)
            gpsd.terminate()
    os.close(receiver)
    os.close(device)


def test_records_have_position_only_while_fix_is_fresh(tmp_path):
    port, scenes = find_free_port(), simulate_scenes(3)
    with closing(GpsReceiver("127.0.0.1", port)) as gps:
        wait_until(lambda: "doesn't answer" in gps.problem)
        with run_gpsd(port) as has_fix:
            wait_until(lambda: "no fix" in gps.problem)
            has_fix.set()
            wait_until(lambda: gps.position)
            first, *_ = stream(
                make_video_camera(scenes),
                detector=GroundTruthDetector(scenes),
                log=tmp_path,
                locate=lambda: gps.position,
            )
            has_fix.clear()
            wait_until(lambda: gps.position is None)

    position = pytest.approx({"lat": 42.5, "lon": -86.25})
    assert first.to_json()["position"] == position
    assert (
        read_records_of_kind(tmp_path, "frame")[0]["position"]
        == read_records_of_kind(tmp_path, "pass_end")[0]["position"]
        == position
    )
