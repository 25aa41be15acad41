"""The daemon's TOML configuration. docs/reference/config.md describes every key."""

from __future__ import annotations

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import tomli
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationError, ValidationInfo
from pydantic_core import ErrorDetails

from berryscope.apps.handheld.settings import PageSection
from berryscope.bundles.manifest import Precision
from berryscope.camera import CameraSettings
from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.pipeline.settings import PassSettings, PickingSettings
from berryscope.storage.log import LogSettings
from berryscope.system.settings import (
    CASE_INSENSITIVE,
    ConfigPath,
    ConfigSection,
    Host,
    NameOrPath,
    NonEmptyStr,
    Port,
    resolve_config_path,
)

_MAX_FILE_BYTES = 64 << 10


def _resolve_sync_target(target: str, info: ValidationInfo) -> str:
    return target if "://" in target else str(resolve_config_path(Path(target), info))


def _validate_topic(topic: str) -> str:
    if re.search(r"[#+\x00]|^\$", topic) or not topic.strip("/"):
        raise ValueError("a topic must not be empty, contain # or +, or start with $")
    return topic.rstrip("/")


class CameraSection(ConfigSection, CameraSettings):
    source: NameOrPath | None = None

    @property
    def settings(self) -> CameraSettings:
        return CameraSettings(**self.model_dump(exclude={"source"}))


class ModelSection(ConfigSection):
    bundle: NameOrPath | None = None
    backend: Annotated[NonEmptyStr | None, CASE_INSENSITIVE] = None
    precision: Annotated[Precision | None, CASE_INSENSITIVE] = None
    min_score: float | None = Field(default=None, ge=0, le=1)


class LogSection(ConfigSection, LogSettings):
    folder: ConfigPath | None = None


class ClipsSection(ConfigSection):
    seconds: float = Field(default=10, ge=1, le=300)


class MqttSection(ConfigSection):
    host: Host
    port: Port | None = None
    topic: Annotated[NonEmptyStr, Field(max_length=200), AfterValidator(_validate_topic)] | None = None
    username: NonEmptyStr | None = None
    password: SecretStr | None = None
    tls: bool = False
    ca_file: ConfigPath | None = None
    cert_file: ConfigPath | None = None
    key_file: ConfigPath | None = None


class GpsSection(ConfigSection):
    host: Host = "127.0.0.1"
    port: Port = 2947


class SyncSection(ConfigSection):
    url: Annotated[NonEmptyStr, AfterValidator(_resolve_sync_target), Field(repr=False)]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    camera: CameraSection = CameraSection()
    model: ModelSection = ModelSection()
    log: LogSection = LogSection.model_validate({})
    passes: PassSettings = PassSettings()
    picking: PickingSettings = PickingSettings()
    clips: ClipsSection | None = None
    page: PageSection | None = None
    mqtt: MqttSection | None = None
    gps: GpsSection | None = None
    sync: SyncSection | None = None

    def with_overrides(self, section: str, **values: Any) -> Config:
        """Return a copy with `values` set in `section`, without validation. None values are ignored."""
        overrides = {name: value for name, value in values.items() if value is not None}
        return self.model_copy(update={section: getattr(self, section).model_copy(update=overrides)})

    def with_options(
        self, source: str | None = None, camera: str | None = None, log: Path | None = None, **model: Any
    ) -> Config:
        """Return a copy with the command-line options that are not None. `model` has keys of [model]."""
        try:
            valid_name = CameraSettings(name=camera).name
        except ValidationError as error:
            raise BerryscopeError(f"--camera {format_validation_error(error)}") from None
        if self.picking.camera_translation_m and valid_name and self.camera.name not in (None, valid_name):
            raise BerryscopeError(
                f"--camera {valid_name}: the pose under [picking] is that of {self.camera.name}; "
                "use one configuration file for each camera"
            )
        config = self.with_overrides("camera", source=source, name=valid_name)
        return config.with_overrides("log", folder=log).with_overrides("model", **model)


KEYS_BY_SECTION = {
    section: list((get_args(kind) or [kind])[0].model_fields)
    for section, kind in get_type_hints(Config).items()
    if section in Config.model_fields
}


def load_config(path: Path | None, base_directory: Path | None = None) -> Config:
    """Load and validate the file at `path`; None returns the defaults.

    Relative paths resolve against `base_directory` (default: the file's). Errors omit values, which may be passwords.
    """
    if path is None:
        return Config()
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise BerryscopeError(f"{path}: is over {_MAX_FILE_BYTES >> 10} kB; expected a TOML configuration file")
    try:
        fields = tomli.loads(content.decode("utf-8-sig"))
        return Config.model_validate(fields, context=base_directory or path.absolute().parent)
    except UnicodeDecodeError as error:
        raise BerryscopeError(f"{path}: is not UTF-8 text; save it as UTF-8") from error
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise BerryscopeError(
            f"{path}: is not valid TOML ({error}); write key = value, with text in straight quotes "
            "and Windows paths in 'single quotes'"
        ) from error
    except ValidationError as error:
        errors = error.errors(include_input=False)
        unknown = [details for details in errors if details["type"] == "extra_forbidden"]
        raise BerryscopeError(f"{path}: {' Also: '.join(map(_describe_error, (unknown or errors)[:5]))}") from None


def _describe_error(details: ErrorDetails) -> str:
    section, *keys = map(str, details["loc"])
    location = f"[{section}] {keys[0]}" if keys else section
    if details["type"] == "extra_forbidden":
        return f"{location} is unknown; {_suggest_name(section, keys[0]) if keys else _suggest_name(None, section)}"
    if details["type"] == "model_type":
        return f"{section} is a section; write [{section}] on a line of its own, and its keys below."
    if details["type"] == "missing":
        return f"{location} is missing; add it, or remove the section."
    return f"{location}: {details['msg'].removeprefix('Value error, ').rstrip('.')}."


def _suggest_name(section: str | None, unknown_name: str) -> str:
    """Return a hint for `unknown_name`: a key in `section`, or a top-level name if `section` is None."""
    known = KEYS_BY_SECTION[section] if section else list(KEYS_BY_SECTION)
    unknown_name = unknown_name.lower().replace("-", "_")
    sections = [f"[{name}]" for name, keys in KEYS_BY_SECTION.items() if unknown_name in keys]
    if sections and unknown_name not in known:
        return f"did you mean {unknown_name} under {' or '.join(sections)}?"
    partial_matches = [name for name in known if name.startswith(unknown_name) or unknown_name.endswith(name)]
    if matches := get_close_matches(unknown_name, known, n=1) or partial_matches:
        return f"did you mean {matches[0]}?" if section else f"did you mean [{matches[0]}]?"
    for name, keys in KEYS_BY_SECTION.items():
        if matches := get_close_matches(unknown_name, keys, n=1, cutoff=0.75):
            return f"did you mean {matches[0]} under [{name}]?"
    return f"the choices are {', '.join(known)}."
