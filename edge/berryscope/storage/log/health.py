"""The status of a log that is open for writing. Field names are JSON keys."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class LogHealth:
    problems: tuple[str, ...]
    writable: bool
    """False while commits are failing or stalled."""
    pending: int
    """The number of uncommitted records in memory."""
    lost: int
    """The number of records and images that fitted neither on the disk nor in memory."""
    saving_pictures: bool
    free_bytes: int | None
    used_bytes: int | None
    stranded: int = 0
    """The number of records recovered from a corrupt log and not yet synced."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}
