"""Camera calibration (white balance, scale and lens), which `berryscope calibrate` writes and the runtime applies."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, StringConstraints, ValidationError

from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.lens import Distortion
from berryscope.pictures import read_tags, read_upright_size
from berryscope.system import paths
from berryscope.system.files import compute_sha256, write_atomically

MAX_GAIN = 2.0
_ASPECT_RATIO_TOLERANCE = 0.01

Gain = Annotated[float, Field(ge=1 / MAX_GAIN, le=MAX_GAIN)]
CameraName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class SensorMode(BaseModel):
    """The readout mode of a Raspberry Pi or Jetson sensor. A cropped mode narrows the field of view."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: tuple[PositiveInt, PositiveInt]
    """Width and height of the output images."""
    area: tuple[PositiveInt, PositiveInt]
    """Width and height of the sensor region that is read, in sensor pixels."""


class Scale(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mm_per_pixel: PositiveFloat
    picture_size: tuple[PositiveInt, PositiveInt]
    """Width and height of the calibration image."""
    sensor_mode: SensorMode | None = None


class Lens(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    intrinsics: tuple[PositiveFloat, PositiveFloat, float, float]
    """fx, fy, cx and cy, in pixels of an image of `image_size` (width, height)."""
    image_size: tuple[PositiveInt, PositiveInt]
    distortion: Distortion

    def scale_intrinsics(self, width: int, height: int) -> list[float] | None:
        """Return the intrinsics at this resolution, or None at another aspect ratio."""
        scale = width / self.image_size[0]
        if abs(scale * self.image_size[1] / height - 1) <= _ASPECT_RATIO_TOLERANCE:
            return [scale * value for value in self.intrinsics]
        sizes = "{} x {}, and {} x {}".format(*self.image_size, width, height)
        _warn_once(
            f"No lens correction: it was calibrated at {sizes} has another aspect ratio. Calibrate at that size."
        )
        return None


class Profile(BaseModel):
    """One camera's calibration. `Profile()` applies none."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format_version: Literal[1, 2] = 2
    """Version 1 was one profile per device, and records neither camera nor sensor mode."""
    gains: tuple[Gain, Gain, Gain] | None = None
    """White-balance multipliers of the 8-bit values, in BGR order."""
    scale: Scale | None = None
    lens: Lens | None = None
    camera: str | None = None

    @classmethod
    def load(cls, camera: str | None = None, is_given: bool = True) -> Profile:
        """Return the saved profile of `camera`, or else an empty one, with a warning if other cameras have one."""
        if profile := cls.find_saved(camera, is_given):
            return profile
        if camera is not None and (saved_names := [profile.camera or "no name" for profile in cls.list_saved()]):
            _warn_once(
                f"The camera {camera} is not calibrated, so there are no diameters. Calibrations are saved under: "
                f"{', '.join(saved_names)}. If one is of this camera, pass that as the camera's name."
            )
        return cls(camera=camera)

    @classmethod
    def find_saved(cls, camera: str | None, is_given: bool = True) -> Profile | None:
        """Return the profile saved for `camera`, which is None for arrays and for files with no camera tag.

        `is_given` is false for a name derived from a source or from file tags. The version 1 profile may belong to any
        such camera, so it is their fallback.
        """
        if (path := get_profile_path(camera)).exists():
            return cls.read(path)
        unnamed = None if is_given or camera is None else cls.find_saved(None)
        return unnamed if unnamed and unnamed.format_version == 1 else None

    @classmethod
    def for_files(cls, files: Iterable[Path], camera: str | None = None) -> Profile:
        """Return the profile of `camera`, or else of the camera in the tags of `files`."""
        if camera is not None or not cls.list_saved():
            return cls.load(camera)
        profiles = {name: cls.load(name, is_given=False) for name in dict.fromkeys(_iter_camera_tags(files))}
        if len({profile.id for profile in profiles.values()}) > 1:
            names = ", ".join(name or "no name" for name in profiles)
            raise BerryscopeError(
                f"the files are from cameras that are calibrated differently ({names}); "
                "pass each camera's files separately, or select one calibration with --camera"
            )
        return next(iter(profiles.values()), cls())

    @classmethod
    def list_saved(cls) -> list[Profile]:
        """Return every non-empty profile on this device."""
        return [profile for profile in map(cls.read, list_profile_paths()) if profile.id]

    @classmethod
    def read(cls, path: Path) -> Profile:
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig", errors="replace"))
        except ValidationError as error:
            cause = format_validation_error(error)
            raise BerryscopeError(
                f"{path}: is not a calibration profile that this release reads ({cause}); delete it and calibrate again"
            ) from error

    def save(self) -> Path:
        """Write the profile under its camera's name, and return the path."""
        path = get_profile_path(self.camera)
        write_atomically(path, self.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")
        return path

    def copy_with(self, **fields: Any) -> Profile:
        return Profile(**{**dict(self), **fields})

    @property
    def id(self) -> str | None:
        """The hash of the gains, scale and lens that records store, or None for an empty profile."""
        measurements = self.model_dump_json(exclude={"camera": True, "scale": {"sensor_mode"}, "lens": True})
        measurements += self.lens.model_dump_json() if self.lens else ""
        return compute_sha256(measurements.encode())[:12] if self.gains or self.scale or self.lens else None

    def is_scale_valid(self, mode: SensorMode | None) -> bool:
        """Return whether `mode` has the field of view that the scale was calibrated with, and warn once if not."""
        if self.scale is None or mode is None:
            return True
        scale_mode = self.scale.sensor_mode
        # When version 1 was written, sensors selected their own mode, usually a cropped one.
        if (scale_mode.area == mode.area) if scale_mode else self.format_version > 1:
            return True
        _warn_once("No diameters: scale was calibrated with another field of view. Run `berryscope calibrate scale`.")
        return False

    def get_mm_per_pixel(self, width: int, height: int) -> float | None:
        """Return the scale at this resolution, in either orientation. None without one, or at another aspect ratio."""
        if self.scale is None:
            return None
        (short, long), (known_short, known_long) = sorted((width, height)), sorted(self.scale.picture_size)
        if abs(short / long * known_long / known_short - 1) > _ASPECT_RATIO_TOLERANCE:
            calibrated = "{} x {}".format(*self.scale.picture_size)
            _warn_once(
                f"No diameters: scale was calibrated at {calibrated}, and {width} x {height} has another aspect ratio. "
                "Calibrate it at that size."
            )
            return None
        return self.scale.mm_per_pixel * known_long / long


def get_profile_path(camera: str | None) -> Path:
    """Return the profile file of `camera`, ignoring case and spacing. A hash keeps long names and URLs distinct."""
    if camera is None:
        return paths.get_home_directory() / "profile.json"
    key = " ".join(unicodedata.normalize("NFKC", camera).casefold().split())
    readable = re.sub("[^a-z0-9]+", "-", key).strip("-")[:40]
    digest = compute_sha256(key.encode(errors="replace"))[:8]
    return paths.get_home_directory() / "profiles" / f"{readable}_{digest}.json"


def list_profile_paths() -> list[Path]:
    home = paths.get_home_directory()
    return [*home.glob("profile.json"), *sorted(home.glob("profiles/*.json"))]


def _iter_camera_tags(files: Iterable[Path]) -> Iterator[str | None]:
    """Yield the camera tag of each file. Unreadable files are skipped, as they are rejected later."""
    for file in files:
        with suppress(BerryscopeError):
            tags = read_tags(file)
            if tags.camera or tags.duration_s or read_upright_size(file):
                yield tags.camera


@lru_cache(maxsize=64)
def _warn_once(warning: str) -> None:
    logging.getLogger(__name__).warning(warning)
