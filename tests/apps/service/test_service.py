import json
import os
import re
import shutil
import stat
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from berryscope import BerryscopeError
from berryscope.apps.daemon.config import Config
from berryscope.apps.doctor import checks
from berryscope.apps.service import install, layout, packages
from berryscope.bundles.bundle import Bundle
from berryscope.deploy.keys import TrustedKeys, generate_key_pair, read_private_key, read_public_key
from berryscope.deploy.publishing import publish_bundle
from berryscope.inference.runners import onnxruntime_checks
from berryscope.storage.log.recovery import quarantine_log
from berryscope.storage.sync import send_log
from berryscope.storage.sync.directory import prepare_directory
from berryscope.system.files import write_atomically
from tests.support.command import parse_json_lines, run_berryscope
from tests.support.daemon import find_free_port, write_config
from tests.support.field_logs import log_frames
from tests.support.patches import write_named_bundle

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="installing needs root, even into a temporary directory")


def verify_units(directory):
    """Run `systemd-analyze verify`, with this interpreter in place of the service's, which does not exist here."""
    for file in (*directory.glob("*.service"), *directory.glob("*.d/*.conf")):
        file.write_text(file.read_text().replace(f"{layout.VENV}/bin/python", sys.executable))
    names = [directory / unit.name.replace("@", "@sda1") for unit in directory.iterdir() if unit.is_file()]
    result = subprocess.run(["systemd-analyze", "verify", *names], capture_output=True, text=True)
    assert (result.returncode, [line for line in result.stderr.splitlines() if "berryscope" in line]) == (0, [])


def write_wheel(directory, name, version, *metadata):
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        dist_info = f"{name}-{version}.dist-info"
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
        wheel.writestr(f"{dist_info}/METADATA", "\n".join(fields))
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{dist_info}/RECORD", "")


def make_fake_pi_python(directory):
    """Return an interpreter that reports the packages of Raspberry Pi OS Bookworm."""
    system = directory / "dist-packages"
    for module in ("picamera2", "numpy", "numpy-1.24.2.dist-info"):
        (system / module).mkdir(parents=True)
    (system / "numpy-1.24.2.dist-info/METADATA").write_text("Name: numpy\nVersion: 1.24.2\n")
    (python := directory / "python3").write_text(
        f'#!/bin/sh\nPYTHONPATH="{system}" exec "{sys._base_executable}" "$@"\n'
    )
    python.chmod(0o755)
    return python


@needs_systemd
def test_units_verify_and_are_hardened(tmp_path):
    for target, name in layout.TEMPLATES_BY_PATH.items():
        if target.is_relative_to(layout.UNITS):
            write_atomically(
                tmp_path / target.relative_to(layout.UNITS), (layout.TEMPLATE_DIRECTORY / name).read_bytes()
            )
    for unit in tmp_path.glob("*.service"):
        text = unit.read_text()
        assert {"NoNewPrivileges=yes", "ProtectSystem=strict"} <= set(text.splitlines())
        if "python" in text:
            assert "\nUser=berryscope\n" in text and f"BERRYSCOPE_HOME={layout.HOME}" in text
    assert re.search("Type=notify.*WatchdogSec=", (tmp_path / layout.DAEMON).read_text(), re.DOTALL)
    verify_units(tmp_path)


@pytest.mark.parametrize(
    ("bus", "kind", "label", "expects_sync"),
    [
        ("usb", "vfat", "BERRYSCOPE", True),
        ("usb", "exfat", "BerryScope", True),
        ("usb", "vfat", "HOLIDAY", False),
        ("usb", "ntfs", "BERRYSCOPE", False),
        ("mmc", "vfat", "BERRYSCOPE", False),
    ],
)
def test_udev_starts_sync_only_for_labeled_usb_drive(tmp_path, bus, kind, label, expects_sync):
    """The real udev and the system's rules, in a mount namespace whose /sys, /dev and /run are fakes."""
    if not shutil.which("udevadm") or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs udev, and the right to make a mount namespace")
    for device, subsystem, properties in [
        ("port", f"bus/{bus}", ""),
        ("port/sda", "class/block", "MAJOR=8 MINOR=0 DEVNAME=sda DEVTYPE=disk"),
        ("port/sda/sda1", "class/block", f"MAJOR=8 MINOR=1 DEVNAME=sda1 ID_FS_TYPE={kind} ID_FS_LABEL={label}"),
    ]:
        write_atomically(tmp_path / "sys/devices" / device / "uevent", f"{properties} ".replace(" ", "\n").encode())
        (tmp_path / "sys/devices" / device / "subsystem").symlink_to(f"/sys/{subsystem}")
    rule = "90-berryscope-stick.rules"
    write_atomically(tmp_path / "run/udev/rules.d" / rule, (layout.TEMPLATE_DIRECTORY / rule).read_bytes())
    write_atomically(tmp_path / "dev/null", b"")
    script = "for top in sys dev run; do mount --bind $top /$top; done; udevadm test /sys/devices/port/sda/sda1"

    output_lines = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", script],
        cwd=tmp_path,
        env=os.environ | {"SYSTEMD_DEVICE_VERIFY_SYSFS": "0"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()

    assert f"ID_FS_LABEL={label}" in output_lines
    assert ({"SYSTEMD_WANTS=berryscope-stick@sda1.service", "UDISKS_AUTO=0"} <= set(output_lines)) == expects_sync


@needs_systemd
@needs_root
def test_offline_pi_install_keeps_numpy_1_and_enables_units(tmp_path):
    root, wheels, requirement = tmp_path / "root", tmp_path / "wheels", "Requires-Dist: opencv-python-headless"
    root.mkdir(), wheels.mkdir()
    write_wheel(wheels, "berryscope", "0.1.0", requirement, "Requires-Dist: onnxruntime>=1.17", "Provides-Extra: field")
    for numpy, opencv in (("1.26.4", "4.11.0"), ("2.2.0", "4.12.0")):
        write_wheel(wheels, "numpy", numpy)
        write_wheel(wheels, "opencv_python_headless", opencv, f"Requires-Dist: numpy>={numpy[0]}")
    write_wheel(wheels, "onnxruntime", "1.30.0")
    public_key = generate_key_pair(tmp_path / "key")
    config = write_config(tmp_path, camera={"source": "picamera2"}, log={"folder": "/mnt/my ssd/100%"})

    options = ["--root", root, "--wheels", wheels, "--config", config, "--trust", public_key]
    run_berryscope("service", "install", *options, "--python", make_fake_pi_python(tmp_path))

    listing = subprocess.check_output(
        [root / "opt/berryscope/bin/python", "-m", "pip", "list", "--format=json", "--no-index"]
    )
    versions = {package["name"].replace("_", "-"): package["version"] for package in json.loads(listing)}
    assert versions["numpy"].startswith("1.") and versions["opencv-python-headless"] == "4.11.0"
    user = next(line for line in (root / "etc/passwd").read_text().splitlines() if line.startswith("berryscope:"))
    user_id, group_id = map(int, user.split(":")[2:4])
    assert re.search("^video:.*berryscope", (root / "etc/group").read_text(), re.MULTILINE)
    installed = (root / "etc/berryscope/config.toml").stat()
    assert (stat.S_IMODE(installed.st_mode), installed.st_gid) == (0o640, group_id)
    assert (root / "mnt/my ssd/100%").stat().st_uid == (root / "var/lib/berryscope").stat().st_uid == user_id
    units = root / "etc/systemd/system"
    assert {link.name for link in units.glob("*.wants/*")} == {layout.DAEMON, layout.SYNC_TIMER, layout.ARGUS_WATCH}
    assert versions["onnxruntime"] == "1.30.0" and len(TrustedKeys(root / "var/lib/berryscope").list_ids()) == 1
    assert 'ReadWritePaths="-/mnt/my ssd/100%%"' in (units / "berryscope.service.d/folders.conf").read_text()
    verify_units(units)


@pytest.mark.parametrize(
    ("module", "numpy_version", "minor_version", "expected"),
    [
        pytest.param("tensorrt", "1.21.5", 10, True, id="JetPack 6"),
        pytest.param("tensorrt", "1.26.4", 12, False, id="JetPack 7"),
        pytest.param("picamera2", "1.24.2", 11, True, id="Bookworm"),
        pytest.param("picamera2", "2.2.4", 13, False, id="Trixie"),
        pytest.param("numpy", "1.21.5", 10, False, id="Ubuntu 22.04"),
    ],
)
def test_numpy_1_is_pinned_only_where_needed(module, numpy_version, minor_version, expected):
    assert packages.SystemPython(Path("python3"), [module], numpy_version, minor_version).needs_numpy_1 is expected


def test_install_keeps_onnxruntime_gpu_and_conflict_is_detected(tmp_path, monkeypatch):
    site = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path / "venv")}))
    venv.create(tmp_path / "venv", with_pip=True)
    write_atomically(site / "onnxruntime_gpu-1.23.0.dist-info/METADATA", b"Name: onnxruntime-gpu\nVersion: 1.23.0\n")
    packages._keep_onnxruntime_gpu(tmp_path / "venv")

    pip = [tmp_path / "venv/bin/python", "-m", "pip"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "onnxruntime>=1.17"], check=True)
    monkeypatch.syspath_prepend(site)
    assert onnxruntime_checks.get_installed_builds() == {"onnxruntime-gpu": "1.23.0"}
    (site / "onnxruntime-1.23.0.dist-info/INSTALLER").write_text("pip")
    with pytest.raises(BerryscopeError, match="both installed"):
        onnxruntime_checks.require_single_build()


@needs_systemd
@needs_root
def test_additional_camera_gets_own_unit_unless_it_conflicts(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "find_package", lambda *_: None)

    def install_camera(source, camera=None):
        install.install_service(install.InstallOptions(tmp_path, Path(sys.executable), source=source, camera=camera))

    for source, camera, cause in [("csi:1", "left", "first one"), ("csi:1", "../left", "letters")]:
        with pytest.raises(BerryscopeError, match=cause):
            install_camera(source, camera)
    install_camera("csi")
    with pytest.raises(BerryscopeError, match="same source"):
        install_camera("csi", "left")
    install_camera("csi:1", "left")

    assert (tmp_path / "etc/systemd/system/multi-user.target.wants/berryscope@left.service").is_symlink()
    config = tmp_path / "etc/berryscope/cameras/left.toml"
    assert stat.S_IMODE(config.stat().st_mode) == 0o640 and "csi:1" in config.read_text()


@needs_systemd
@needs_root
def test_self_upgrade_writes_units_of_new_release(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "install_packages", lambda *_: None)
    monkeypatch.setattr(
        install, "_render_system_files", lambda configs: {layout.UNITS / layout.DAEMON: "of the old release"}
    )
    (tmp_path / "opt").mkdir()
    (tmp_path / "opt/berryscope").symlink_to(sys.prefix)
    install.install_service(install.InstallOptions(tmp_path, Path(sys.executable), source="csi", package=str(tmp_path)))
    assert "WatchdogSec" in (tmp_path / "etc/systemd/system" / layout.DAEMON).read_text()


def test_daemon_is_not_started_if_engines_fail(tmp_path, monkeypatch):
    for program in ("systemctl", "udevadm"):
        (tmp_path / program).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n[ "$2" != {layout.ENGINES} ]\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BerryscopeError, match="no engine passed"):
        install.start_units([layout.DAEMON], print)
    assert layout.DAEMON not in (tmp_path / "calls").read_text()


@needs_systemd
@needs_root
@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        ([], "needs a camera"),
        (["--config", "berryscope.toml"], "relative paths"),
        (["--source", "csi", "--wheels", "."], "wheel, found 0"),
    ],
)
def test_invalid_install_writes_nothing(tmp_path, arguments, expected_hint):
    write_config(tmp_path)

    result = run_berryscope("service", "install", "--root", tmp_path / "root", *arguments, cwd=tmp_path, check=False)

    assert result.returncode == 1 and expected_hint in result.stderr
    assert not (tmp_path / "root").exists()


def test_service_sync_uploads_all_logs_fetches_model_and_skips_unprepared_drive(tmp_path):
    store, drive = tmp_path / "store", tmp_path / "stick"
    drive.mkdir(), (tmp_path / "cameras").mkdir()
    config = write_config(tmp_path, sync={"url": "store"}, model={"backend": "onnxruntime"})
    write_config(tmp_path / "cameras")
    for log in ("log", "cameras/log"):
        log_frames(tmp_path / log, 2)
    TrustedKeys().add(read_public_key(generate_key_pair(tmp_path / "key")))
    publish_bundle(write_named_bundle("new", tmp_path), str(store), read_private_key(tmp_path / "key"))

    run_berryscope("service", "sync", "--config", config, "--stick", drive)
    assert not any(drive.iterdir())
    prepare_directory(drive)
    for arguments in (["--stick", drive], []):
        assert (
            len(re.findall("Sent [1-9]", run_berryscope("service", "sync", "--config", config, *arguments).stdout)) == 2
        )
    with pytest.raises(checks._CheckWarning, match="waits for the parity check"):
        checks._check_delivery(Config())
    run_berryscope("service", "take-models", "--config", config)
    assert Bundle.open_for_task().manifest.name == "new"


def test_doctor_reports_quarantined_records_until_synced(tmp_path):
    log, config = tmp_path / "log", Config().with_overrides("log", folder=tmp_path / "log")
    log_frames(log, 20)
    quarantined = quarantine_log(log)
    log_frames(log, 1)
    with pytest.raises(
        BerryscopeError, match=rf"{quarantined.name}: was quarantined as corrupt, and 21 of its records"
    ):
        checks._check_log(config)
    prepare_directory(tmp_path / "stick")
    send_log(str(tmp_path / "stick"), log)
    assert "MB free" in checks._check_log(config)


def test_doctor_reports_each_problem_with_remedy(tmp_path):
    (fake := tmp_path / "dist-packages/picamera2").mkdir(parents=True)
    (fake / "__init__.py").write_text("raise ValueError('numpy.dtype size changed')")
    config = write_config(
        tmp_path,
        camera={"source": "missing.mp4"},
        model={"bundle": "missing-model"},
        log={"folder": "log", "keep_free_mb": 10**9},
        page={"plots": "missing.csv"},
        mqtt={"host": "127.0.0.1", "port": find_free_port()},
    )

    result = run_berryscope(
        "doctor", "--config", config, "--json", check=False, env=os.environ | {"PYTHONPATH": str(fake.parent)}
    )

    problems = {
        finding["check"]: finding["message"]
        for finding in parse_json_lines(result.stdout)
        if finding["state"] == "problem"
    }
    assert result.returncode == 1
    assert {"libraries", "model", "log", "daemon or camera", "page", "broker"} <= problems.keys()
    assert all("; " in message for message in problems.values())
    assert "numpy" in problems["libraries"]


def test_doctor_passes_valid_setup(tmp_path):
    result = run_berryscope("doctor", "--config", write_config(tmp_path), "--json", check=False)

    states = {finding["check"]: finding["state"] for finding in parse_json_lines(result.stdout)}
    assert [states[check] for check in ("configuration", "model", "log", "daemon or camera")] == ["ok"] * 4
    assert not (tmp_path / "log").exists()
