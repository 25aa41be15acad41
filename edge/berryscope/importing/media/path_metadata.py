"""Metadata from file and directory names."""

import re
from collections.abc import Sequence
from pathlib import Path

from berryscope.errors import BerryscopeError
from berryscope.importing.media.items import METADATA_FIELDS, PlotMetadata
from berryscope.storage.log.plot_list import PlotList

_FIELD_REGEXES = {"side": r"[^\W\d_]+", "date": r"\d{4}[-_.]?\d\d[-_.]?\d\d|\d\d?[-_.]\w+[-_.]\d{4}"}
_SEPARATOR = r"[\s_.-]"
_WORD = re.compile(r"[^\W_]+")
_SIDES = ("left", "right", "l", "r", "north", "south", "east", "west")
_DCF_DIRECTORY = re.compile(r"\d{3}\w{5}")  # such as 100CANON, which is followed by 101CANON when it is full
_CAMERA_DIRECTORY = re.compile(
    r"(.*/)?(DCIM(/(\d{3}\w{5}|\d{6}_\w|DJI_\w+|Camera\d*))?|AVCHD|BDMV(/STREAM)?|M4ROOT(/CLIP)?"
    r"|\d{3}(APPLE|ANDRO|CANON|CLOUD|GOPRO|MEDIA|MSDCF|NIKON|OLYMP|PENTX|RICOH|_FUJI|_PANA))",
    re.IGNORECASE,
)
_MAX_PATTERN_PARTS = 6
"""The limit on fields and wildcards in a pattern, because matching slows with their number."""


class DirectoryPattern:
    def __init__(self, pattern: str) -> None:
        self._levels = [level.strip("{} ") for level in pattern.casefold().replace("\\", "/").strip("/").split("/")]
        if not _are_valid_fields([level for level in self._levels if level != "*"]):
            raise BerryscopeError(
                f"--folders is {pattern!r}; list each file's parent directories, outermost first, "
                f"using {', '.join(METADATA_FIELDS)} or *, such as cultivar/plot"
            )

    def parse_path(self, path: Path) -> PlotMetadata:
        directories = list(path.absolute().parents)
        is_camera = [bool(_CAMERA_DIRECTORY.fullmatch(directory.as_posix())) for directory in directories]
        for index, level in enumerate(self._levels[::-1][: len(directories)]):
            if level != "*" and is_camera[index]:
                pattern = "/".join(self._levels).rstrip("/*") + "/*" * is_camera.index(False, index)
                raise BerryscopeError(
                    f"{path}: {directories[index].name} is a camera's directory, not a {level}; omit --folders, "
                    f"or skip the camera's directories with --folders {pattern!r}"
                )
        names = (directory.name for directory in directories)
        return PlotMetadata.from_strings(dict(zip(self._levels[::-1], names, strict=False)), path)


class NamePattern:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        body = re.sub(rf"{_SEPARATOR}\*$", "", pattern.casefold())
        parts = re.split(r"(\{\w*\}|\*)", body)
        fields = [part[1:-1] for part in parts[1::2] if part != "*"]
        if not _are_valid_fields(fields) or len(parts[1::2]) > _MAX_PATTERN_PARTS:
            raise BerryscopeError(
                f"--names is {pattern!r}; write a file name without its extension, "
                f"with {', '.join(METADATA_FIELDS)} in braces and * for any other part, such as '{{plot}}_{{side}}_*'"
            )
        # The first file of a plot often lacks the numeric suffix of the later ones.
        suffix = f"(?:{re.escape(pattern[-2])}.*)?" if body != pattern.casefold() else ""
        expression = "".join(_to_regex(part) if index % 2 else re.escape(part) for index, part in enumerate(parts))
        self._expression = re.compile(expression + suffix, re.IGNORECASE)

    def parse_path(self, path: Path) -> PlotMetadata:
        if not (match := self._expression.fullmatch(path.stem)):
            raise BerryscopeError(f"{path}: its name does not match --names {self._pattern!r}; rename it")
        return PlotMetadata.from_strings(match.groupdict(), path)


def find_listed_plot(path: Path, plots: PlotList) -> PlotMetadata:
    """Return the plot in `plots` whose id starts the file name or, failing that, one of the two parent directories.

    A side may follow it, as in `A1_left.mp4` or `A1/left/GX010001.MP4`. An id of digits alone is never matched, because
    cameras number their own files and directories.
    """
    inner_names: list[str] = []
    for name in (path.stem, *path.absolute().parent.parts[:-3:-1]):
        for word in reversed(list(_WORD.finditer(name))):
            if (plot := plots.find_plot(name[: word.end()])) and any(map(str.isalpha, plot.id)):
                words = _WORD.findall(" ".join([name[word.end() :], *inner_names]).casefold())
                side = next((text for text in words if text in _SIDES), None)
                return PlotMetadata.from_strings({"plot": plot.id, "side": side})
        inner_names.append(name)
    return PlotMetadata()


def get_card_directory(path: Path) -> Path:
    """Return the directory of the file `path`, or its parent if it is one of a camera's numbered directories."""
    directory = path.absolute().parent
    return directory.parent if _DCF_DIRECTORY.fullmatch(directory.name) else directory


def _are_valid_fields(names: Sequence[str]) -> bool:
    return bool(names) and set(names) <= set(METADATA_FIELDS) and len(set(names)) == len(names)


def _to_regex(part: str) -> str:
    return ".*?" if part == "*" else f"(?P<{part[1:-1]}>{_FIELD_REGEXES.get(part[1:-1], '.+?')})"
