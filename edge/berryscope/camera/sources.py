"""Parsing of source strings: opening the camera and finding its calibration."""

import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from berryscope.camera.bag_splits import is_bag_directory, list_bag_splits
from berryscope.camera.directory import DirectoryWatcher, read_still
from berryscope.camera.drivers import gstreamer
from berryscope.camera.drivers.argus import ArgusCamera
from berryscope.camera.drivers.grabber import grab_frames
from berryscope.camera.frames import CameraSettings, ShotGenerator
from berryscope.camera.stream import Camera
from berryscope.errors import BerryscopeError, format_user_error
from berryscope.pictures import VIDEO_SUFFIXES, classify_file, read_tags, read_upright_size
from berryscope.pictures.bags import is_bag_file
from berryscope.profile import Profile
from berryscope.system.passwords import redact_source

Source = str | int | Path | Sequence[Path]
"""A list of paths is the chapters of one video, or the files of one split bag."""

_USAGE = (
    "a video, a directory, a ROS bag, /dev/videoN, picamera2, csi, realsense, rtsp://..., gst:PIPELINE or simulator"
)
_DEVICE_PATTERNS = {
    "simulator": r"simulator(?::(live|[1-9]\d{0,8}))?",
    "network": r"((?:rtsps?|https?)://.*)",
    "v4l2": r"(\d{1,3}|/dev/(?!shm/).+)",
    "picamera2": r"picamera2?(?::(\d))?",
    "csi": r"csi(?::(\d))?",
    "realsense": r"realsense(?::(\w+))?",
    "gst": r"gst:\s*(\S.*)",
}


class _ParsedSource(NamedTuple):
    kind: str
    """A key of `_DEVICE_PATTERNS`, or "directory", "bag", "file" or "unknown"."""
    address: str = ""
    paths: Sequence[Path] = ()


def open_camera(source: Source, settings: CameraSettings | None = None, skip: Iterable[str] = ()) -> Camera:
    """Open `source`, or raise BerryscopeError if it can never work. An absent live camera yields a gap and retries.

    `skip` lists the fingerprints of a watched directory's images that an earlier run has processed.
    """
    settings = settings or CameraSettings()
    kind, address, paths = _parse_source(source)
    name = str(paths[0]) if kind == "file" or paths[1:] else redact_source(str(source).strip())
    if kind == "unknown":
        raise BerryscopeError(f"{name or 'An empty source'}: no such file or camera; expected {_USAGE}")
    if kind == "directory":
        watcher = DirectoryWatcher(paths[0], settings.timeout_s, skip)
        return Camera(name, watcher.iter_shots, live=True, stills=True, settings=settings)
    if kind == "file" and _is_photo(paths[0]):
        return _open_photo(paths[0], settings)
    open_file = partial(Camera, name, live=False, settings=settings)
    if kind == "bag":
        from berryscope.camera.bag import BagReader

        for module in ("rosbags", "mcap", "zstandard"):
            _require_module(module, name)
        bag = BagReader(paths if paths[1:] else list_bag_splits(paths[0]), address)
        return open_file(bag.iter_shots, frame_count=bag.frame_count, fps=bag.fps, files=bag.files, channel=bag.channel)
    if kind == "file":
        from berryscope.camera.video import VideoReader

        video = VideoReader(paths)
        return open_file(video.iter_shots, frame_count=video.frame_count, fps=video.fps, files=paths)
    if kind == "simulator" and address.lower() != "live":
        from berryscope.camera import simulated

        frames = int(address) if address else None
        driver, frame_count = partial(simulated.iter_shots, settings, frames), frames or len(simulated.DEMO_POSITIONS)
        return open_file(driver, frame_count=frame_count, fps=settings.fps)
    return _open_live(kind, address, name, settings)


def is_watched_directory(source: Source) -> bool:
    """Return whether `source` is a directory other than that of a ROS bag."""
    return _parse_source(source).kind == "directory"


def get_calibration_name(source: Source) -> str | None:
    """Return the default calibration key of `source`: the source itself, or the camera in a file's tags."""
    kind, address, paths = _parse_source(source)
    if kind == "file":
        return read_tags(paths[0]).camera
    if kind == "directory":  # it may still be empty, so no tags can identify the camera
        return str(paths[0].resolve())
    if kind in ("v4l2", "network"):
        return redact_source(address)
    if kind in _DEVICE_PATTERNS:
        return kind if address in ("", "0") or kind == "simulator" else redact_source(f"{kind}:{address}")
    return None


def load_camera_profile(source: Source | Camera, settings: CameraSettings | None = None) -> Profile:
    """Load the calibration saved under `settings.name`, or else under the default name of `source`."""
    settings = source.settings if isinstance(source, Camera) else settings
    if settings and settings.name:
        return Profile.load(settings.name)
    if not isinstance(source, Camera):
        return Profile.load(get_calibration_name(source), is_given=False)
    name = get_calibration_name(source.files) if source.files else get_calibration_name(source.name) or source.name
    return Profile.load(name, is_given=False)


def _parse_source(source: Source) -> _ParsedSource:
    if not isinstance(source, str | int | Path):
        paths = list(map(Path, source))
        kind = "bag" if all(map(is_bag_file, paths)) else "file"
        return _parse_source(source[0]) if len(source) == 1 else _ParsedSource(kind, paths=paths)
    text = str(source).strip()
    for kind, pattern in _DEVICE_PATTERNS.items():
        if match := re.fullmatch(pattern, text, re.IGNORECASE | re.DOTALL):
            address = match[1] or ""
            return _ParsedSource(kind, f"/dev/video{address}" if kind == "v4l2" and address.isdecimal() else address)
    bag, _, topics = text.rpartition("#")
    for name, address in ((text, ""), (bag, topics)):
        with suppress(OSError, RuntimeError):  # an invalid path, whose error would quote it with any password
            path = Path(name).expanduser()
            if name and (is_bag_directory(path) if path.is_dir() else is_bag_file(path) and path.is_file()):
                return _ParsedSource("bag", address, [path])
            if name and not address and (path.is_dir() or path.is_file()):
                return _ParsedSource("directory" if path.is_dir() else "file", paths=[path])
    return _ParsedSource("unknown")


def _is_photo(path: Path) -> bool:
    """Try a file with an unknown extension as a photo first, since FFmpeg would decode only one tile of a HEIC."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return False
    with suppress(BerryscopeError):
        return classify_file(path).kind in ("picture", "refused") or bool(read_upright_size(path))
    return False


def _open_photo(path: Path, settings: CameraSettings) -> Camera:
    shot = read_still(path, seconds=0.0)

    def yield_shot(stop: threading.Event) -> ShotGenerator:
        yield shot

    return Camera(str(path), yield_shot, live=False, stills=True, frame_count=1, settings=settings, files=[path])


def _open_live(kind: str, address: str, name: str, settings: CameraSettings) -> Camera:
    open_live = partial(Camera, name, live=True, fps=settings.fps, settings=settings)
    if kind == "simulator":
        from berryscope.camera.simulated import iter_live_shots

        return open_live(partial(iter_live_shots, settings))
    if kind == "csi":
        argus = ArgusCamera(int(address or 0), settings, name)
        return open_live(argus, close_timeout_s=gstreamer.ARGUS_CLOSE_TIMEOUT_S)
    if kind == "gst":
        gstreamer.build_launch_command(address, name)  # an invalid pipeline raises now, instead of causing a gap
        driver = partial(gstreamer.iter_shots, address, settings.timeout_s)
        return open_live(driver, close_timeout_s=gstreamer.get_close_timeout(address))
    if kind == "picamera2" and not find_spec("picamera2"):
        raise BerryscopeError(
            f"{name}: picamera2 is missing; run `sudo apt install python3-picamera2`, "
            "and use a virtual environment made with --system-site-packages"
        )
    if kind == "realsense":
        _require_module("pyrealsense2", name)
    if kind == "network":
        scheme, rest = address.split(":", 1)
        address = f"{scheme.lower()}:{rest}"
    return open_live(partial(grab_frames, kind, address, settings))


def _require_module(module: str, name: str) -> None:
    if not find_spec(module):
        raise BerryscopeError(f"{name}: {format_user_error(ModuleNotFoundError(name=module))}")
