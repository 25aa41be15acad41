"""Media items, their metadata, and the options that supply it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from berryscope.errors import format_user_error
from berryscope.storage.log import Origin
from berryscope.storage.log.plot_list import PlotList
from berryscope.tables.dates import parse_date
from berryscope.tables.names import clean_name, normalize_name

NAME_FIELDS = ("cultivar", "plot", "side", "cluster")
METADATA_FIELDS = (*NAME_FIELDS, "date")
_CANONICAL_SIDES = {"l": "left", "left": "left", "r": "right", "right": "right"}

ProgressTracker = Callable[[Sequence[Any], str], Iterable[Any]]
"""Takes items and a title, and yields the items while it displays progress."""


@dataclass(frozen=True)
class PlotMetadata:
    cultivar: str | None = None
    plot: str | None = None
    side: str | None = None
    cluster: str | None = None
    day: date | None = None
    """Set only by a spreadsheet row or a path pattern."""
    extra_columns: Mapping[str, str] = field(default_factory=dict)
    """The remaining columns of the spreadsheet and the plot list."""

    @classmethod
    def from_strings(cls, texts: Mapping[str, str | None], location: object = "") -> PlotMetadata:
        """Parse `texts`, keyed by `METADATA_FIELDS`. `location` is for error messages."""
        cultivar, plot, side, cluster = (clean_name(texts.get(name), name) for name in NAME_FIELDS)
        side = side and _CANONICAL_SIDES.get(normalize_name(side), side.casefold())
        return cls(
            cultivar, plot, side, cluster, parse_date(day, str(location)) if (day := texts.get("date")) else None
        )

    @property
    def names(self) -> dict[str, str]:
        """The `NAME_FIELDS` that have a value."""
        return {name: text for name in NAME_FIELDS if (text := getattr(self, name))}

    @property
    def fields(self) -> frozenset[str]:
        """The attributes of `names`, and `day`, that have a value."""
        return frozenset(name for name in (*NAME_FIELDS, "day") if getattr(self, name))

    def with_defaults(self, defaults: PlotMetadata) -> PlotMetadata:
        columns = {**defaults.extra_columns, **self.extra_columns}
        return PlotMetadata(**(defaults.names | self.names), day=self.day or defaults.day, extra_columns=columns)


@dataclass(frozen=True)
class MetadataOptions:
    """Metadata sources. The precedence is `spreadsheet`, `name_pattern`, `directory_pattern`, `defaults`."""

    defaults: PlotMetadata = field(default_factory=PlotMetadata)
    spreadsheet: Path | None = None
    name_pattern: str | None = None
    directory_pattern: str | None = None
    plot_list: PlotList | None = None
    label_mode: Literal["own", "following", "off"] = "own"
    """Whether a QR label or barcode applies to the file that shows it, or also to those captured after it."""
    default_day: date | None = None
    """The date of files without a date tag."""


@dataclass(frozen=True, eq=False)
class MediaItem:
    """One photo, or one video with all its chapters."""

    files: tuple[Path, ...]
    is_video: bool
    metadata: PlotMetadata
    origin: Origin
    tagged_time: datetime | None = None
    """The time in the file's tags, which a spreadsheet or a path pattern may override."""
    metadata_before_label: PlotMetadata | None = None
    """Set if the plot comes from a label."""
    explicit_fields: frozenset[str] = frozenset()
    """The fields of `metadata` that were set for this very file, by its spreadsheet row or its name."""
    default_fields: frozenset[str] = frozenset()
    """The fields that come from options for all files, such as --side."""

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def day(self) -> date:
        captured = self.origin.captured
        assert captured
        return captured.date() if isinstance(captured, datetime) else captured

    def with_label(self, plot: str | None) -> MediaItem:
        labeled = self.with_defaults(PlotMetadata(plot=plot))
        return replace(labeled, metadata_before_label=self.metadata) if plot else self

    def with_defaults(self, defaults: PlotMetadata) -> MediaItem:
        return replace(self, metadata=self.metadata.with_defaults(defaults))


class SkippedFile(NamedTuple):
    path: Path
    reason: str
    is_error: bool = True
    """Whether it may show berries that are not counted. False for a thumbnail or a duplicate."""

    @classmethod
    def from_error(cls, files: Iterable[Path], error: Exception) -> list[SkippedFile]:
        return [cls(path, (format_user_error(error) or str(error)).removeprefix(f"{path}: ")) for path in files]


@dataclass
class ImportPlan:
    """Every input file is in `items` or in `skipped`."""

    items: list[MediaItem] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
