import os
import signal
import subprocess
import sys

import pytest

from berryscope.pictures import write_picture
from berryscope.simulator import still
from tests.support.command import COMMAND, parse_json_lines, run_berryscope

IMAGE = still(320, 320, berries=5).picture
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def photo(tmp_path):
    write_picture(tmp_path / "photos" / "a.jpg", IMAGE)
    return tmp_path / "photos" / "a.jpg"


def test_help_is_grouped_and_loads_no_heavy_library():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "berryscope", "--help"], check=True, **PIPES)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not {"numpy", "cv2", "pydantic", "torch", "onnx"} & imported
    assert result.stdout.index("Photos") < result.stdout.index("detect") < result.stdout.index("Field logs")


def test_mistyped_command_suggests_closest_match():
    result = run_berryscope("license", check=False)
    assert result.returncode == 2 and "'licence'" in result.stderr


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("command", ["detect", "enhance"])
def test_file_names_print_in_any_encoding(photo, command, encoding):
    photo.rename(photo.with_name("藍莓" + os.fsdecode(b"\xe4.jpg")))
    result = run_berryscope(command, ".", cwd=photo.parent, env={**os.environ, "PYTHONIOENCODING": encoding})
    assert "藍莓".encode(encoding, "backslashreplace").decode() in result.stdout


def test_control_characters_in_file_names_are_escaped(photo):
    photo.rename(photo.with_name("\x1b[2Jgood.jpg"))
    photo.with_name("\x1b[2Jempty.jpg").touch()
    result = run_berryscope("detect", photo.parent, check=False)
    assert r"\x1b[2Jgood" in result.stdout and r"\x1b[2Jempty" in result.stderr


def test_overlay_is_written_for_maximum_length_name(photo, tmp_path):
    stem = "a" * (255 - len(".overlay.jpg"))
    run_berryscope("detect", photo.rename(photo.with_stem(stem)), "--overlay", tmp_path / "marked")
    assert [path.name for path in (tmp_path / "marked").iterdir()] == [f"{stem}.overlay.jpg"]


def test_detect_succeeds_with_unwritable_home(photo):
    result = run_berryscope("detect", photo, "--json", env={**os.environ, "BERRYSCOPE_HOME": str(photo / "home")})
    assert parse_json_lines(result.stdout)[0]["berries"]


def test_full_disk_prints_one_line_error(photo):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = subprocess.run([*COMMAND, "detect", photo, "--json"], **{**PIPES, "stdout": full})
    assert (
        result.returncode != 0 and result.stderr.startswith("error: No space left") and "Traceback" not in result.stderr
    )


@pytest.mark.parametrize(
    ("end", "status"),
    [(lambda process: process.stdout.close(), 1), (lambda process: process.send_signal(signal.SIGINT), 130)],
    ids=["closed pipe", "Ctrl-C"],
)
def test_interrupt_exits_silently_and_keeps_written_rows(photo, tmp_path, end, status):
    for number in range(2000):
        os.link(photo, photo.with_stem(str(number)))
    command = [*COMMAND, "detect", photo.parent, "--json", "--csv", tmp_path / "counts.csv"]
    # A test run in the background would pass on its ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **PIPES) as process:
        assert process.stdout.readline()
        end(process)
        assert (process.wait(120), process.stderr.read()) == (status, "")
    assert 1 < len((tmp_path / "counts.csv").read_text().splitlines()) < 2000
