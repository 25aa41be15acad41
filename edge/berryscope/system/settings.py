"""Pydantic field types and the base model for sections of the configuration file."""

import re
from os.path import exists, expanduser
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
)


def resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the config file's directory, which is the validation context."""
    return (info.context or Path()) / expanduser(path)  # noqa: PTH111 - Path.expanduser raises on unknown users


def _resolve_if_existing(name: str, info: ValidationInfo) -> str:
    """Resolve `name` like a config path if that exists; otherwise it is a source's or model's name."""
    path = resolve_config_path(Path(name), info)
    return str(path) if exists(path) else name  # noqa: PTH110 - Path.exists raises on long names


def _validate_host(host: str) -> str:
    if not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}", host):
        raise ValueError("expected a host name or address without a scheme; the port has a separate key")
    return host


CASE_INSENSITIVE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
NonEmptyStr = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
ConfigPath = Annotated[Path, AfterValidator(resolve_config_path)]
NameOrPath = Annotated[NonEmptyStr, AfterValidator(_resolve_if_existing)]
Host = Annotated[NonEmptyStr, AfterValidator(_validate_host)]
Port = Annotated[int, Field(ge=1, le=65535)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_unexpected_bool(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("expected a value, not true or false")
        return value
