"""A new user, outside the checkout: install from a wheel or a git URL -> count a directory of photos."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from berryscope.pictures import write_picture
from berryscope.simulator import still
from tests.support.checkout import CHECKOUT
from tests.support.command import parse_json_lines

PACKAGES = {
    "edge": "berryscope",
    "training": "berryscope_training",
    "calibration": "berryscope_calibration",
    "export": "berryscope_export",
}
BERRY_COUNT = 12
# These would disable a library's telemetry, which Berryscope must do itself, or expose the checkout.
EXCLUDED_VARIABLES = ("CI", "ORT_DISABLE_TELEMETRY", "BERRYSCOPE_HOME", "XDG_DATA_HOME", "PYTHONPATH")


def run_process(*command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


class UserEnvironment:
    def __init__(self, directory, package):
        self.directory, self.bin_directory = directory, directory / "venv" / "bin"
        run_process(sys.executable, "-m", "venv", directory / "venv")
        run_process(self.bin_directory / "pip", "install", "--no-compile", package, cwd=directory)
        for seed in range(3):
            write_picture(directory / "my photos" / f"{seed}.jpg", still(480, 320, BERRY_COUNT, seed=seed).picture)

    def run(self, program, *arguments, wrapper=(), check=True):
        environment = {name: value for name, value in os.environ.items() if name not in EXCLUDED_VARIABLES}
        environment["HOME"] = str(self.directory)
        return run_process(
            *wrapper, self.bin_directory / program, *arguments, cwd=self.directory, env=environment, check=check
        )

    def trace_network_calls(self, *command):
        """Return the IP socket calls of `command`, in all threads and child processes, including native code."""
        trace = self.directory / "trace.txt"
        self.run(*command, wrapper=("strace", "--follow-forks", "--seccomp-bpf", "--trace=network", "--output", trace))
        calls = trace.read_text().splitlines()
        return [call for call in calls if "AF_INET" in call]

    def count_photos(self):
        lines = parse_json_lines(self.run("berryscope", "detect", "my photos", "--json").stdout)
        return [sum(line["counts"].values()) for line in lines]


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """The sdist, and the wheel made from it."""
    directory = tmp_path_factory.mktemp("dist")
    run_process(sys.executable, "-m", "uv", "build", "--python", sys.executable, "--out-dir", directory, CHECKOUT)
    return next(directory.glob("*.tar.gz")), next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def user(tmp_path_factory, distributions):
    return UserEnvironment(tmp_path_factory.mktemp("user"), distributions[1])


def list_files(directory):
    paths = (Path(parent, name) for parent, _, names in os.walk(directory, followlinks=True) for name in names)
    return {str(path.relative_to(directory.parent)) for path in paths if "__pycache__" not in path.parts}


def test_wheel_contains_all_packages_and_data_files(distributions):
    with zipfile.ZipFile(distributions[1]) as wheel:
        members = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert members == {name for parent, package in PACKAGES.items() for name in list_files(CHECKOUT / parent / package)}
    assert {".cu", ".onnx", ".html", ".js", ".css", ".service", ".timer"} <= {Path(name).suffix for name in members}


def test_sdist_contains_docs_tests_and_benchmarks(distributions):
    with tarfile.open(distributions[0]) as sdist:
        members = {name.partition("/")[2] for name in sdist.getnames()}
    for directory in ("systemd", "docs", "tests", "benchmarks"):
        assert list_files(CHECKOUT / directory) <= members
    assert {"LICENSE", "README.md", "Makefile"} <= members


def test_wheel_install_detects_without_torch(user):
    assert user.count_photos() == pytest.approx([BERRY_COUNT] * 3, abs=3)
    installed = {package["name"] for package in parse_json_lines(user.run("pip", "list", "--format=json").stdout)[0]}
    assert "berryscope" in installed and not {"torch", "onnx", "flask"} & installed


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is not a git checkout")
def test_git_install_detects(tmp_path):
    assert UserEnvironment(tmp_path, f"git+{CHECKOUT.as_uri()}").count_photos() == pytest.approx(
        [BERRY_COUNT] * 3, abs=3
    )


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_default_commands_open_no_network_socket(user):
    assert user.trace_network_calls("python", "-c", "import socket; socket.socket()")
    for arguments in (
        ["detect", "my photos", "--csv", "counts.csv", "--overlay", "marked"],
        ["detect", "my photos", "--backend", "onnxruntime"],
        ["phenotype", "my photos"],
        ["demo"],
        ["run", "--source", "simulator"],
        ["report"],
        ["doctor"],
    ):
        assert user.trace_network_calls("berryscope", *arguments) == [], arguments


@pytest.mark.parametrize(
    ("package", "command"),
    [("berryscope", "detect"), ("berryscope_training", "train"), ("berryscope_calibration", "calibrate"),
     ("berryscope_export", "model")],
)  # fmt: skip
def test_package_help_works_without_extras(user, package, command):
    assert f" {command} " in user.run("python", "-m", package, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["train", "my photos"], "train"),
        (["adapt", "my photos", "--out", "ours"], "train"),
        (["calibrate", "int8", "my photos"], "export"),
        (["run", "--source", "simulator", "--page"], "field"),
        (["collect", "sftp://me@127.0.0.1/logs"], "field"),
    ],
)
def test_missing_extra_is_named_in_one_line(user, arguments, extra):
    result = user.run("berryscope", *arguments, check=False)
    [error_line] = result.stderr.splitlines()
    assert result.returncode == 1 and error_line.endswith(f'pip install ".[{extra}]"')
