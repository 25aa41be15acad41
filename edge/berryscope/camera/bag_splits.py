"""Grouping of the files into which a recorder splits one ROS bag."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from berryscope.errors import BerryscopeError
from berryscope.pictures import IMAGE_SUFFIXES, classify_file
from berryscope.pictures.bags import BAG_NAME, is_bag_file, read_bag_index
from berryscope.tables.names import natural_sort_key

_ROS1_START_TIME = r"\d{4}(-\d\d){5}"  # rosbag writes each split's own start time into its name
_MAX_SPLIT_GAP_NS = 2e9


def join_bag_splits(files: Iterable[Path]) -> list[list[Path]]:
    """Group bag `files` into recordings, each with its files in order."""
    by_series: dict[tuple[object, ...], list[list[Path]]] = {}
    for file in sorted(files, key=lambda file: natural_sort_key(str(file))):
        recordings = by_series.setdefault(_parse_name(file)[0], [])
        if recordings and _is_next_split(recordings[-1], file):
            recordings[-1].append(file)
        else:
            recordings.append([file])
    return [recording for recordings in by_series.values() for recording in recordings]


def list_bag_splits(path: Path) -> list[Path]:
    """Return the files of the recording that `path` belongs to, or of the only one under the directory `path`."""
    if not path.is_dir():
        series = (file for file in _select_bags(path.parent.iterdir()) if _parse_name(file)[0] == _parse_name(path)[0])
        return next(files for files in join_bag_splits({path, *series}) if path in files)
    if len(recordings := join_bag_splits(_select_bags(path.rglob("*")))) != 1:
        remedy = "pass one, or count all with `berryscope import`" if recordings else "copy its storage files again"
        raise BerryscopeError(f"{path}: contains {len(recordings)} ROS bags; {remedy}")
    return recordings[0]


def is_bag_directory(path: Path) -> bool:
    """Return whether `path` has rosbag2 metadata, or contains bags and no images."""
    if "rosbag2_bagfile_information" in _read_metadata(path):
        return True
    has_bag = False
    for file in path.rglob("*"):
        if file.suffix.lower() in IMAGE_SUFFIXES:
            return False
        has_bag |= is_bag_file(file)
    return has_bag


def find_missing_split(files: Sequence[Path]) -> str | None:
    """Return an error message if the numbers of `files` or their metadata.yaml show that a file is missing."""
    expected_count = _parse_name(files[-1])[1] + 1 if _is_numbered_by_recorder(files[0]) else 0
    listed = set(re.findall(r"[^\s/]+\.(?:mcap|db3)\b", _read_metadata(files[0].parent)))
    if len(files) < max(expected_count, len(listed)):
        return f"{files[0]}: a file of this split bag is missing; copy all of the recording's files"
    return None


def _select_bags(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if is_bag_file(path) and path.is_file() and classify_file(path).kind == "video"]


def _read_metadata(directory: Path) -> str:
    with suppress(OSError):
        return (directory / "metadata.yaml").read_text(errors="replace")
    return ""


def _parse_name(file: Path) -> tuple[tuple[Path, str, str], int]:
    """Return (a key that is equal for all splits of one bag, the split number or -1)."""
    match = BAG_NAME.fullmatch(file.name)
    assert match
    series = match["series"] if match["format"] != "bag" else re.sub(f"{_ROS1_START_TIME}$", "", match["series"])
    return (file.parent, series, match["format"]), int(match["number"] or -1)


def _is_in_own_directory(file: Path) -> bool:
    """Return whether `file` is where rosbag2 wrote it: listed in metadata.yaml, or named as its directory is."""
    _, series, file_format = _parse_name(file)[0]
    is_named_alike = series == file.absolute().parent.name and (file.parent / f"{series}_0.{file_format}").exists()
    return file_format != "bag" and (is_named_alike or file.name in _read_metadata(file.parent))


def _is_numbered_by_recorder(first: Path) -> bool:
    """A recorder numbers splits from 0. Users number separate bags, usually from 1."""
    has_start_time = re.search(rf"{_ROS1_START_TIME}_\d+\.bag", first.name) is not None
    return _parse_name(first)[1] == 0 or has_start_time or _is_in_own_directory(first)


def _is_next_split(recording: Sequence[Path], later: Path) -> bool:
    """Outside rosbag2's own directory, the times must adjoin: walk_0 and walk_1 may be two passes."""
    number, is_numbered = _parse_name(later)[1], _is_numbered_by_recorder(recording[0])
    if (step := number - _parse_name(recording[-1])[1]) < 1 or _is_in_own_directory(later):
        return step >= 1
    earlier = next((file for file in reversed(recording) if read_bag_index(file).message_counts), recording[-1])
    before, after = read_bag_index(earlier), read_bag_index(later)
    if not (before.message_counts and after.message_counts):  # as when the power failed just after a split
        return is_numbered and step == 1
    duration_ns, missing_count = before.end_ns - before.start_ns, number - _parse_name(earlier)[1] - 1
    max_gap_ns = _MAX_SPLIT_GAP_NS + (1.5 * missing_count * duration_ns if is_numbered else 0)
    return -min(_MAX_SPLIT_GAP_NS, duration_ns / 2) <= after.start_ns - before.end_ns <= max_gap_ns
