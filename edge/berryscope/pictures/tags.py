"""Capture time, GPS position and camera name from the metadata of a photo, a video or a ROS bag."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from PIL import ExifTags, Image

from berryscope.errors import BerryscopeError
from berryscope.pictures.bags import is_bag_file, read_bag_index
from berryscope.pictures.containers import normalize_tags, open_container
from berryscope.pictures.opening import get_exif_tag, open_image
from berryscope.tables.dates import find_date_in_name

_MIN_VALID_YEAR = 2001  # a camera whose clock was never set starts in 1904, 1970, 1980 or 2000
_TIME = re.compile(r"(\d{4})[-:/](\d\d)[-:/](\d\d)[T ](\d\d):(\d\d):(\d\d)(\.\d+)?\s*(.*)")
_ZONE = re.compile(r"([+-])([01]\d):?([0-5]\d)?")
_ISO_6709 = re.compile(r"([+-]\d{1,2}(?:\.\d*)?)([+-]\d{1,3}(?:\.\d*)?)(?![\d.])")
_APPLE = "com.apple.quicktime."
_MAX_NAME_LENGTH = 100
_DAYTIME_HOURS, _WORKING_HOURS = range(6, 18), range(5, 23)


class Tags(NamedTuple):
    taken: datetime | None = None
    """Timezone-aware: in the file's zone if it has one, else in the local zone."""
    position: tuple[float, float] | None = None
    """(latitude, longitude) in degrees."""
    camera: str | None = None
    """Make and model, and the serial number if there is one."""
    duration_s: float | None = None
    is_live_photo: bool = False
    is_zone_assumed: bool = False
    """Whether `taken` is a video's time that is stored as UTC, but may be the camera's local time."""


class CaptureInfo(NamedTuple):
    time: datetime
    source: Literal["tags", "name", "given", "modified"]
    position: tuple[float, float] | None


def read_tags(path: Path | str) -> Tags:
    """Read the metadata of `path`. Missing or corrupt fields are None."""
    if is_bag_file(Path(path)):
        return _read_bag_tags(Path(path))
    with suppress(BerryscopeError), open_image(path) as image:
        return _parse_exif(image)
    return _read_video_tags(Path(path))


def read_capture_info(path: Path | str, fallback: date | None = None) -> CaptureInfo:
    """Take the capture time from the tags, else the file name, else `fallback` (noon, for a date), else the mtime."""
    tags = read_tags(path)
    if tags.taken:
        return CaptureInfo(tags.taken, "tags", tags.position)
    if named := find_date_in_name(Path(path).stem):
        return CaptureInfo(named.astimezone(), "name", tags.position)
    if fallback:
        timestamp = fallback if isinstance(fallback, datetime) else datetime.combine(fallback, time(12))
        return CaptureInfo(timestamp if timestamp.tzinfo else timestamp.astimezone(), "given", tags.position)
    return CaptureInfo(datetime.fromtimestamp(Path(path).stat().st_mtime).astimezone(), "modified", tags.position)


def _parse_exif(image: Image.Image) -> Tags:
    get_tag, tag = partial(get_exif_tag, image, ifd=ExifTags.IFD.Exif), ExifTags.Base
    # The plain DateTime tag is ignored: editors set it to the time of the edit.
    taken = _parse_time(get_tag(tag.DateTimeOriginal), get_tag(tag.OffsetTimeOriginal)) or _parse_time(
        get_tag(tag.DateTimeDigitized), get_tag(tag.OffsetTimeDigitized)
    )
    make, model = get_exif_tag(image, tag.Make), get_exif_tag(image, tag.Model)
    camera = _format_camera_name(make, model, get_tag(tag.BodySerialNumber))
    return Tags(taken, _parse_gps_position(partial(get_exif_tag, image, ifd=ExifTags.IFD.GPSInfo)), camera)


def _parse_gps_position(get_tag: Callable[[int], Any]) -> tuple[float, float] | None:
    def read_degrees(value_tag: int, reference_tag: int, negative: str) -> float:
        magnitude = sum(float(part) / 60**index for index, part in enumerate(get_tag(value_tag)))
        return -magnitude if _clean_text(get_tag(reference_tag)).upper() == negative else magnitude

    tag = ExifTags.GPS
    if get_tag(tag.GPSStatus) == "V":  # void: the receiver had no fix
        return None
    with suppress(TypeError, ValueError, ZeroDivisionError):
        latitude = read_degrees(tag.GPSLatitude, tag.GPSLatitudeRef, "S")
        return _validate_position(latitude, read_degrees(tag.GPSLongitude, tag.GPSLongitudeRef, "W"))
    return None


def _read_video_tags(path: Path) -> Tags:
    import av  # imported late: it loads slowly

    try:
        with open_container(str(path.absolute())) as container:
            streams = container.streams.video
            tags = normalize_tags({**(streams[0].metadata if streams else {}), **container.metadata})
            duration_s = container.duration / av.time_base if container.duration else None
    except (av.FFmpegError, OSError):
        return Tags()

    def get_first_tag(*names: str) -> str:
        return next((tags[name] for name in names if name in tags), "")

    location = _ISO_6709.match(get_first_tag(f"{_APPLE}location.iso6709", "location", "location-eng"))
    make, model = (
        get_first_tag(f"{_APPLE}make", "com.android.manufacturer", "make"),
        get_first_tag(f"{_APPLE}model", "com.android.model", "model"),
    )
    position = _validate_position(float(location[1]), float(location[2])) if location else None
    taken, is_zone_assumed = _parse_video_time(tags)
    return Tags(
        taken=localize_utc_time(taken, longitude=position and position[1]) if taken and is_zone_assumed else taken,
        position=position,
        camera=_format_camera_name(make, model),
        duration_s=duration_s,
        is_live_photo=f"{_APPLE}content.identifier" in tags,
        is_zone_assumed=is_zone_assumed,
    )


def localize_utc_time(timestamp: datetime, zone: tzinfo | None = None, longitude: float | None = None) -> datetime:
    """Convert a video's UTC `timestamp` to `zone` (default: local), unless that moves it to an implausible day.

    The camera may have stored its local time, and `zone` may be far from the field, unlike the time at `longitude`.
    """
    local = timestamp.astimezone(zone)
    if longitude is not None:
        solar = timestamp.astimezone(timezone(timedelta(hours=round(longitude / 15))))
        local = local if local.date() == solar.date() else solar
    is_plausible = local.hour in _WORKING_HOURS and (longitude is not None or timestamp.hour not in _DAYTIME_HOURS)
    return local if is_plausible or local.date() == timestamp.date() else timestamp


def _parse_video_time(tags: Mapping[str, str]) -> tuple[datetime | None, bool]:
    """Return `Tags.taken` before localization, and `Tags.is_zone_assumed`."""
    # Apple's tag has the zone, and survives trimming and sharing, which rewrite the standard one.
    if taken := _parse_time(tags.get(f"{_APPLE}creationdate")):
        return taken, False
    if not (taken := _parse_time(tags.get("creation_time")) or _parse_time(tags.get("date"))):
        return None, False
    if taken.utcoffset():
        return taken, False
    # The standard tag is meant to be UTC, but cameras without a time zone write local time. They are
    # detected by a timecode that shows the same time of day.
    clock = re.match(r"(\d\d):(\d\d):", tags.get("timecode", ""))
    if clock and clock[0] != "00:00:" and abs(60 * (int(clock[1]) - taken.hour) + int(clock[2]) - taken.minute) <= 1:
        return taken.replace(tzinfo=None).astimezone(), False
    zone = _parse_zone(tags.get("com.samsung.android.utc_offset"))
    return (taken.astimezone(zone), False) if zone else (taken, True)


def _read_bag_tags(path: Path) -> Tags:
    counts, start_ns, end_ns = read_bag_index(path)
    if not counts:
        return Tags()
    started = datetime.fromtimestamp(start_ns / 1e9).astimezone()
    return Tags(started if started.year >= _MIN_VALID_YEAR else None, duration_s=(end_ns - start_ns) / 1e9)


def _parse_time(value: object, zone: object = None) -> datetime | None:
    if not (parts := _TIME.match(_clean_text(value))) or int(parts[1]) < _MIN_VALID_YEAR:
        return None
    year, month, day, hour, minute, second = map(int, parts.groups()[:6])
    with suppress(ValueError, OverflowError):
        timestamp = datetime(year, month, day, hour, minute, second, tzinfo=_parse_zone(parts[8]) or _parse_zone(zone))
        timestamp += timedelta(seconds=float(parts[7] or 0))
        return timestamp if timestamp.tzinfo else timestamp.astimezone()
    return None


def _parse_zone(value: object) -> timezone | None:
    if _clean_text(value) == "Z":
        return timezone.utc
    if not (parts := _ZONE.fullmatch(_clean_text(value))):
        return None
    offset = timedelta(hours=int(parts[2]), minutes=int(parts[3] or 0))
    return timezone(-offset if parts[1] == "-" else offset)


def _validate_position(latitude: float, longitude: float) -> tuple[float, float] | None:
    """Return the position, or None if it is out of range or (0, 0), which cameras write without a GPS fix."""
    return (latitude, longitude) if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude) else None


def _format_camera_name(make: object, model: object, serial: object = None) -> str | None:
    make, model, serial = map(_clean_text, (make, model, serial))
    repeats_make = model.lower().startswith(make.lower().partition(" ")[0])  # as in "NIKON CORPORATION", "NIKON D850"
    return " ".join(filter(None, ("" if repeats_make else make, model, serial)))[:_MAX_NAME_LENGTH] or None


def _clean_text(value: object) -> str:
    return " ".join(value.replace("\0", " ").split()) if isinstance(value, str) else ""
