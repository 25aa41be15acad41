"""Classification of files as image, video, unsupported or irrelevant, with the reason. All commands use it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from berryscope.pictures.bags import is_bag_copy, is_bag_file
from berryscope.pictures.tags import Tags, read_tags
from berryscope.tables.names import format_truncated_list

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp"),
    *(".heic", ".heif", ".hif", ".avif"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".mod", ".mxf"),
    *(".3gp", ".wmv", ".flv", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"),
)
RAW_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2", ".rwl"),
    *(".pef", ".srw", ".gpr", ".x3f", ".3fr", ".iiq", ".erf", ".mrw", ".raw", ".ori", ".fff", ".mos", ".mef"),
    *(".kdc", ".dcr"),
)
RAW_FILE_REASON = "is a raw file, whose colours are undeveloped; export it as JPEG, or set the camera to save JPEG too"
DERIVED_MARKER = "Drawn by Berryscope"
"""Written to the tags of each overlay, so that it is recognized after renaming."""
DERIVED_STEM_SUFFIXES = (".overlay", ".enhanced")

_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_UNSUPPORTED_SUFFIXES = (".jxl", ".jp2", ".psd", ".gif", ".insp", ".insv", ".360")
_PREVIEW_SUFFIXES = (".thm", ".lrv", ".lrf")
_SYSTEM_DIRECTORIES = ("__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found")
_THUMBNAIL_DIRECTORIES = ("thmbnl", "thm", "thumb", "thumbs", "thumbnail", "thumbnails", "@__thumb")
_THUMBNAIL_NAME = re.compile(r"[._-]thumb(nail)?$", re.IGNORECASE)
_DRONE_NAME = re.compile(r"DJI_(?:(\d{8})\d{6}_)?(\d{4})_[A-Z]")
_ZOOM_NAME = re.compile(r"DJI_[\d_]+_Z(?![a-zA-Z])")
_NON_VISIBLE_NAME = re.compile(r"DJI_[\d_]+_(T|S|F|MS|THRM)(?![a-zA-Z])|IRX_\d{4}")
_PHONE_NAME = re.compile(r"(IMG_E?|MVIMG_|PXL_|(?=\d{8}_))\d{4}", re.IGNORECASE)
_CLIP_SUFFIXES, _MAX_CLIP_S = (".mov", ".mp4"), 5
_HEADER_BYTES = 1024
_MAX_NAMES_PER_WARNING = 5

FileKind = Literal["picture", "video", "refused", "other"]


class FileInfo(NamedTuple):
    """A "refused" file may show berries but cannot be counted, which is an error. An "other" file is skipped."""

    path: Path
    kind: FileKind
    reason: str = ""
    """Why it is refused or skipped, as a phrase that follows its path."""


def classify_file(path: Path | str) -> FileInfo:
    """Classify `path` by its name and header. Corruption is detected only when the file is decoded."""
    path = Path(path)
    info = _classify_by_extension(path)
    if path.name.startswith("."):
        return FileInfo(path, "other", "is hidden")
    if info.kind == "video" and is_bag_copy(path):
        return FileInfo(path, "other", "is a copy of a ROS bag that is counted")
    if info.kind == "picture" and _THUMBNAIL_NAME.search(path.stem):
        return FileInfo(path, "other", "is a thumbnail")
    if info.kind in ("picture", "video") and (path.stem.endswith(DERIVED_STEM_SUFFIXES) or _has_derived_marker(info)):
        return FileInfo(path, "other", "was drawn by Berryscope")
    return info


def list_files(paths: Iterable[Path | str], classify: Callable[[Path], FileInfo] = classify_file) -> list[FileInfo]:
    """Classify the files in `paths`, and those under its directories in name order, each once.

    An explicitly listed file is accepted even if it is hidden or an overlay. `classify` may cache `classify_file`.
    """
    files: dict[str, FileInfo] = {}
    for path in map(Path, paths):
        if path.is_dir():
            for real_path, info in sorted(_walk_directory(path, classify), key=lambda pair: pair[1].path):
                if real_path not in files or files[real_path].kind == "other":
                    files[real_path] = info
        else:
            info = _classify_by_extension(path)
            files[os.path.realpath(path)] = info._replace(kind="refused") if info.kind == "other" else info
    return _classify_companions(files.values())


def find_pictures(paths: Iterable[Path | str]) -> list[Path]:
    """Return the files in `paths` and the images under its directories, even those that `read_picture` rejects."""
    paths = list(map(Path, paths))
    explicit = set(paths)
    return [info.path for info in list_files(paths) if info.kind in ("picture", "refused") or info.path in explicit]


def format_skip_warnings(files: Iterable[FileInfo]) -> list[str]:
    """Return one warning per skip reason in `files`, with the first few paths."""
    by_reason = defaultdict(list)
    for info in files:
        by_reason[info.reason or "is a video; count it with `berryscope run` or `import`"].append(str(info.path))
    return [
        f"Left out {format_truncated_list(names, _MAX_NAMES_PER_WARNING)}: {'each' if names[1:] else 'it'} {reason}"
        for reason, names in by_reason.items()
    ]


def _classify_by_extension(path: Path) -> FileInfo:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return FileInfo(path, "picture")
    if suffix in VIDEO_SUFFIXES or is_bag_file(path):
        return FileInfo(path, "video")
    if suffix in RAW_SUFFIXES:
        return FileInfo(path, "refused", RAW_FILE_REASON)
    if suffix in _UNSUPPORTED_SUFFIXES:
        return FileInfo(path, "refused", "is in an unsupported format; export it as a JPEG or an MP4")
    if suffix in _PREVIEW_SUFFIXES:
        return FileInfo(path, "other", "is a camera's low-resolution preview of a video")
    return FileInfo(path, "other", "has no image or video extension")


def _has_derived_marker(info: FileInfo) -> bool:
    """Search for `DERIVED_MARKER` at the start of the file, and at the end of a video, whose tags may come last."""
    with suppress(OSError), info.path.open("rb", buffering=0) as file:
        header = file.read(_HEADER_BYTES)
        if info.kind == "video":
            file.seek(-min(_HEADER_BYTES, len(header)), os.SEEK_END)
            header += file.read(_HEADER_BYTES)
        return DERIVED_MARKER.encode() in header
    return False


def _walk_directory(
    directory: Path, classify: Callable[[Path], FileInfo], ancestors: frozenset[str] = frozenset()
) -> Iterator[tuple[str, FileInfo]]:
    """Yield (real path, info) for each file under `directory`. The real path identifies links to the same file."""
    if (real_directory := os.path.realpath(directory)) in ancestors:
        return
    try:
        with os.scandir(directory) as scan:
            children = list(scan)
    except OSError as error:
        reason = f"can't be listed ({error.strerror}); check its permissions"
        yield real_directory, FileInfo(directory, "refused", reason)
        return
    for child in children:
        path, name = directory / child.name, child.name.lower()
        real_path = os.path.realpath(path) if child.is_symlink() else f"{real_directory}{os.sep}{child.name}"
        if not os.path.isdir(child):  # noqa: PTH112 - Path.is_dir raises in a directory without search permission
            is_special = not os.path.isfile(child) and os.path.exists(child)  # noqa: PTH110, PTH113
            yield real_path, FileInfo(path, "other", "is a device or a pipe") if is_special else classify(path)
        elif name.startswith(".") or name in _SYSTEM_DIRECTORIES:
            yield real_path, FileInfo(path, "other", "is a hidden or system directory")
        elif name in _THUMBNAIL_DIRECTORIES:
            yield real_path, FileInfo(path, "other", "is a thumbnail directory")
        else:
            yield from _walk_directory(path, classify, ancestors | {real_directory})


def _is_heif(path: Path) -> bool:
    return path.suffix.lower() in _HEIF_SUFFIXES


def _get_shot_key(path: Path) -> tuple[Path, str]:
    """Return a key that the files of one shutter press share. A drone's names may differ in their time."""
    return path.parent, f"DJI {match[1]} {match[2]}" if (match := _DRONE_NAME.match(path.stem)) else path.stem


def _classify_companions(files: Collection[FileInfo]) -> list[FileInfo]:
    """Reclassify as "other" each file that only accompanies another of `files`, so that one shot counts once."""
    primaries = {
        (info.kind, _get_shot_key(info.path)): info.path
        for info in sorted(files, key=lambda info: (not _ZOOM_NAME.match(info.path.stem), not _is_heif(info.path)))
        if not _NON_VISIBLE_NAME.match(info.path.stem)
    }
    return [
        FileInfo(info.path, "other", reason) if (reason := _find_companion_reason(info, primaries)) else info
        for info in files
    ]


def _find_companion_reason(info: FileInfo, primaries: Mapping[tuple[FileKind, tuple[Path, str]], Path]) -> str | None:
    path, key = info.path, _get_shot_key(info.path)
    photo = primaries.get(("picture", key))
    if info.kind == "other" or photo == path:
        return None
    if _NON_VISIBLE_NAME.match(path.stem):
        return "is from a drone's thermal or multispectral camera, or its screen"
    if _ZOOM_NAME.match(path.stem) and not _ZOOM_NAME.match(primaries[info.kind, key].stem):
        return "is the zoomed view of a drone's shot that is counted"
    if photo and _is_heif(path) and (taken := _lookup_tags(photo).taken) and taken == _lookup_tags(path).taken:
        return "is the HEIC original of a photo that is counted"
    if photo and info.reason == RAW_FILE_REASON:
        return "is the raw file of a photo that is counted"
    if path.suffix.lower() in _CLIP_SUFFIXES:
        tags = _lookup_tags(path)
        # Exporting may rename the clip or strip its tag. A camera never gives a photo and a video the same number.
        is_short = 0 < (tags.duration_s or 0) <= _MAX_CLIP_S
        if (photo and tags.is_live_photo) or (
            is_short and (tags.is_live_photo or (photo and _PHONE_NAME.match(path.stem)))
        ):
            return "is the clip of a Live Photo, not a pass"
    return None


def _lookup_tags(path: Path) -> Tags:
    """Read tags through a cache, since a watched directory is listed several times a second and videos open slowly."""
    try:
        stat = path.stat()
    except OSError:
        return Tags()
    return _read_tags_for_version(path.absolute(), (stat.st_size, stat.st_mtime_ns))


@lru_cache(maxsize=20_000)
def _read_tags_for_version(path: Path, _version: tuple[int, int]) -> Tags:
    return read_tags(path)
