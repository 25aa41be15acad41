"""Record schemas. Writing and collecting validate against the same types, so every record can be collected."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import NotRequired, TypedDict

from berryscope.detections import MATURITIES

Record = dict[str, Any]

DEVICE_PATTERN = r"[a-z0-9][a-z0-9_-]{0,62}"
BOOT_PATTERN = r"[0-9a-f]{16}"
DIGEST_PATTERN = r"[0-9a-f]{64}"
MAX_SEQ = 10**12 - 1
MAX_STILL_BYTES = 8 << 20
MAX_IMAGE_BYTES = 64 << 20
MAX_FILES = 1000
"""The limit on a video's chapters, or a cluster's views."""
_MAX_SIGNATURE_LENGTH = 1 << 16
_MAX_STORED_TEXT = 1000
"""Larger than `names.MAX_NAME_LENGTH`, because version 1 accepted names this long."""


def format_time(timestamp: datetime) -> str:
    """Format as ISO 8601 UTC with milliseconds, which sorts lexicographically."""
    return timestamp.astimezone(timezone.utc).isoformat(timespec="milliseconds")[:-6] + "Z"


def to_epoch_ms(timestamp: datetime) -> int:
    return max(round(timestamp.timestamp() * 1000), 0)


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text[:-1] + "+00:00")


def _validate_time(text: str) -> str:
    parse_time(text)
    return text


def _validate_local_time(text: str) -> str:
    datetime.fromisoformat(text)
    return text


def format_record_id(device: str, boot: str, seq: int) -> str:
    return f"{device}:{boot}:{seq}"


def add_counts(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total = dict.fromkeys(MATURITIES, 0)
    for part in parts:
        for maturity in MATURITIES:
            total[maturity] += part[maturity]
    return total


_Name = Annotated[str, Field(max_length=_MAX_STORED_TEXT)]
_NonNegativeInt = Annotated[int, Field(ge=0, le=MAX_SEQ)]
_NonNegativeFloat = Annotated[float, Field(ge=0, le=1e10)]
_Time = Annotated[str, Field(pattern=r"^[12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$"), AfterValidator(_validate_time)]
_LocalTime = Annotated[
    str,
    Field(pattern=r"^[12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}([+-]\d\d:\d\d)?$"),
    AfterValidator(_validate_local_time),
]
_Digest = Annotated[str, Field(pattern=f"^{DIGEST_PATTERN}$")]
_LogicalTimestamp = Annotated[int, Field(ge=0, le=1 << 53)]
_Reasons = Annotated[list[_Name], Field(max_length=100)]
Role = Literal["overlay", "original", "clean", "clip"]
Suffix = Literal[".jpg", ".mkv", ".mp4"]
DatedBy = Literal["tags", "name", "given", "modified"]
_ALLOW_EXTRA = ConfigDict(extra="allow", allow_inf_nan=False)


class MaturityCounts(TypedDict):
    immature: _NonNegativeInt
    semi_mature: _NonNegativeInt
    mature: _NonNegativeInt


class Position(TypedDict):
    """WGS 84 degrees, and altitude above sea level in meters."""

    lat: Annotated[float, Field(ge=-90, le=90)]
    lon: Annotated[float, Field(ge=-180, le=180)]
    alt: NotRequired[float | None]


@with_config(_ALLOW_EXTRA)
class ClusterFields(TypedDict, total=False):
    count: _NonNegativeInt | _NonNegativeFloat
    corrected_count: _NonNegativeFloat | None
    maturity: _NonNegativeFloat | None
    compactness: _NonNegativeFloat | None
    diameter_mm: _NonNegativeFloat | None


@with_config(_ALLOW_EXTRA)
class _CommonFields(TypedDict):
    id: str
    device: Annotated[str, Field(pattern=f"^{DEVICE_PATTERN}$")]
    boot: Annotated[str, Field(pattern=f"^{BOOT_PATTERN}$")]
    seq: Annotated[int, Field(ge=1, le=MAX_SEQ)]
    time: _Time
    elapsed: _NonNegativeFloat
    time_trusted: bool
    plot: _Name | None
    side: _Name | None
    pass_id: _Name | None
    model: _Name | None
    backend: _Name | None
    precision: _Name | None
    calibration: _Name | None
    position: NotRequired[Position]
    camera: NotRequired[_Name]


class _OriginFields(_CommonFields):
    """The fields of a pass or still that describe its source files."""

    captured: NotRequired[_LocalTime]
    dated_by: NotRequired[DatedBy]
    digests: NotRequired[Annotated[list[_Digest], Field(max_length=MAX_FILES)]]
    reading: NotRequired[_Name]
    """The import run id. Results that share one do not replace each other."""
    rank: NotRequired[_LogicalTimestamp]
    """A logical timestamp, above that of any earlier result of these files in the log."""
    log_id: NotRequired[_Name]
    """The log that it was first written to. Results in other logs did not know of it. Absent before version 3."""
    cultivar: NotRequired[_Name | None]


class PreviousBoot(TypedDict):
    device: Annotated[str, Field(pattern=f"^{DEVICE_PATTERN}$")]
    boot: Annotated[str, Field(pattern=f"^{BOOT_PATTERN}$")]
    last_seq: _NonNegativeInt


class BootRecord(_CommonFields):
    kind: Literal["boot"]
    earlier: Annotated[list[PreviousBoot], Field(max_length=1000)]
    """The last seq of previous boots, from which `collect` detects missing tails."""


class ClockRecord(_CommonFields):
    kind: Literal["clock"]


class FrameRecord(_CommonFields):
    kind: Literal["frame"]
    frame: _NonNegativeInt
    counts: MaturityCounts
    flaws: NotRequired[list[_Name]]
    dropped: NotRequired[_NonNegativeInt]
    capped: NotRequired[bool]


class BerriesRecord(_CommonFields):
    kind: Literal["berries"]
    counts: MaturityCounts
    pass_counts: MaturityCounts
    """The cumulative counts of the pass."""
    diameter_mm: NotRequired[_NonNegativeFloat]
    step: NotRequired[_NonNegativeInt]
    """Numbers a pass's `berries` and `pass_end` records across restarts. Absent in version 1."""
    metres: NotRequired[_NonNegativeFloat]
    partial: NotRequired[_Reasons]


class PassStartRecord(_OriginFields):
    kind: Literal["pass_start"]
    source: str | None


class PassEndRecord(_OriginFields):
    kind: Literal["pass_end"]
    counts: MaturityCounts | None
    """The total counts, or None if the pass is void or had no frame."""
    duration: NotRequired[_NonNegativeFloat]
    signature: NotRequired[Annotated[str, Field(max_length=_MAX_SIGNATURE_LENGTH)]]
    step: NotRequired[_NonNegativeInt]
    metres: NotRequired[_NonNegativeFloat]
    partial: NotRequired[_Reasons]


class StillRecord(_OriginFields):
    kind: Literal["still"]
    counts: MaturityCounts
    source: str | None
    supersedes: _Name | None
    clusters: NotRequired[list[ClusterFields]]
    partial: NotRequired[_Reasons]
    """Absent in version 1."""
    request: NotRequired[_Name]


@with_config(_ALLOW_EXTRA)
class CorrectedFields(TypedDict, total=False):
    void: bool
    plot: _Name | None
    side: _Name | None
    cultivar: _Name | None
    captured: _LocalTime


class CorrectionRecord(_CommonFields):
    kind: Literal["correction"]
    of: _Name
    change: CorrectedFields
    rank: _LogicalTimestamp
    """A logical timestamp, above that of any earlier correction in the log."""


class ImageRecord(_CommonFields):
    kind: Literal["picture"]
    sha256: _Digest
    role: Role
    of: _Name | None
    suffix: NotRequired[Suffix]
    doubt: NotRequired[float]
    seconds: NotRequired[_NonNegativeFloat]


class OutageStartRecord(_CommonFields):
    kind: Literal["gap"]
    reason: str


class OutageEndRecord(_CommonFields):
    kind: Literal["gap_end"]
    of: _Name
    seconds: _NonNegativeFloat


KINDS = (
    *("boot", "clock", "frame", "berries", "pass_start", "pass_end"),
    *("still", "correction", "picture", "gap", "gap_end"),
)
PROVENANCE = ("model", "backend", "precision", "calibration")
CONTEXT = ("time_trusted", "plot", "side", "pass_id", *PROVENANCE)
"""The fields that long runs of records share."""

RECORD_ADAPTER: TypeAdapter[Record] = TypeAdapter(
    Annotated[  # type: ignore[arg-type]
        BootRecord
        | ClockRecord
        | FrameRecord
        | BerriesRecord
        | PassStartRecord
        | PassEndRecord
        | StillRecord
        | CorrectionRecord
        | ImageRecord
        | OutageStartRecord
        | OutageEndRecord,
        Field(discriminator="kind"),
    ]
)
