"""The linear regressions from visible counts to hand counts that `berryscope calibrate counts` fits."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.system import paths
from berryscope.system.files import write_atomically
from berryscope.tables.names import normalize_name


class CountRegression(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    slope: float
    intercept: float
    clusters: int
    r2: float
    rmse: float


class CountCorrection(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    overall: CountRegression
    cultivars: dict[str, CountRegression] = {}
    model: str | None = None
    """The model that produced the visible counts, if their table named it."""

    @classmethod
    def load(cls, path: Path | None = None) -> CountCorrection | None:
        """Load `path`, or by default the device's saved correction, which is None before calibration."""
        if path is None and not get_default_path().exists():
            return None
        path = path or get_default_path()
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise BerryscopeError(
                f"{path}: is not a valid count correction for this release ({format_validation_error(error)}); "
                "delete it, or run `berryscope calibrate counts` again"
            ) from error

    def save(self, path: Path | None = None) -> Path:
        path = path or get_default_path()
        write_atomically(path, self.model_dump_json(indent=2).encode() + b"\n")
        return path

    def correct_count(self, count: int, cultivar: str | None = None) -> float:
        """Apply the regression of `cultivar`, or else the overall one, to a visible `count`. Returns at least 1."""
        regressions = {normalize_name(name): regression for name, regression in self.cultivars.items()}
        regression = regressions.get(normalize_name(cultivar or ""), self.overall)
        return max(1.0, regression.slope * count + regression.intercept)


def get_default_path() -> Path:
    return paths.get_home_directory() / "count-correction.json"
