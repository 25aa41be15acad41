"""The `[log]` configuration section."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from berryscope.storage.log.records import DEVICE_PATTERN


class LogSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    device: str | None = Field(default=None, pattern=f"(?i)^{DEVICE_PATTERN}$")
    """The name in every record. By default the host name and a digest of the hardware's serial number."""
    quota_mb: PositiveInt | None = None
    """The maximum total size of records and images."""
    keep_free_mb: NonNegativeInt = 200
    """Eviction starts below this much free disk space."""
