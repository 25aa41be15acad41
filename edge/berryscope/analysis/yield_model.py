"""Yield in kilograms from counts of mature berries, fitted on plots that were harvested and weighed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from berryscope.analysis.harvest_status import PlotHistory, get_grading_models
from berryscope.analysis.totals import PlotTotal
from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.system.files import write_atomically
from berryscope.tables.names import normalize_name

YIELD_MODEL_FILE_NAME = "kilograms.json"
"""Stored in the log directory, because the model is valid only for that farm."""
MIN_WEIGHINGS = 3
_STUDENT_T = {2: 2.92, 3: 2.353, 4: 2.132, 5: 2.015, 6: 1.943, 8: 1.86, 10: 1.812, 15: 1.753, 30: 1.697, 120: 1.658}
"""Degrees of freedom -> the half-width of a 90% interval, in standard deviations."""

_Positive = Annotated[float, Field(ge=1e-6, le=1e9)]


class Weighing(BaseModel):
    plot: str
    day: date
    kilograms: _Positive
    ripe: _Positive
    """The count of mature berries in the last survey before the harvest."""
    counted: date | None = None
    """The date of that survey."""
    cultivar: str | None = None
    models: list[str] = []


class YieldEstimate(NamedTuple):
    """Kilograms, with a 90% prediction interval."""

    likely: float
    low: float
    high: float


class YieldModel(BaseModel):
    """A ratio estimator: yield is proportional to the count, and its error is proportional to the yield."""

    version: Literal[1] = 1
    sides: int
    """The number of sides counted in each weighed plot."""
    weighings: list[Weighing] = Field(min_length=MIN_WEIGHINGS)
    harvests: list[tuple[str, date]] = []
    """The plot and day of every dated weighing, also of those that the fit leaves out."""

    @classmethod
    def load(cls, path: Path) -> YieldModel:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise BerryscopeError(
                f"{path}: is corrupt ({format_validation_error(error)}); "
                "run `berryscope calibrate kilograms` again, or delete the file"
            ) from error

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1).encode())

    @cached_property
    def kilograms_per_berry(self) -> float:
        return sum(row.kilograms for row in self.weighings) / sum(row.ripe for row in self.weighings)

    @cached_property
    def leave_one_out_predictions(self) -> list[float]:
        """Each weighing's kilograms, predicted from the other weighings."""
        kilograms, counts = np.array([(row.kilograms, row.ripe) for row in self.weighings]).T
        return (counts * (kilograms.sum() - kilograms) / (counts.sum() - counts)).tolist()

    @cached_property
    def _plot_margin(self) -> float:
        """The half-width of one plot's interval, as a log ratio, if `kilograms_per_berry` were exact."""
        residuals = np.log(np.array([row.kilograms for row in self.weighings]) / self.leave_one_out_predictions)
        degrees_of_freedom = len(residuals) - 1
        # A leave-one-out residual includes the variance of the fit as well as that of the plot.
        plot_std = math.sqrt(np.mean(residuals**2) * degrees_of_freedom / len(residuals))
        return plot_std * float(np.interp(degrees_of_freedom, list(_STUDENT_T), list(_STUDENT_T.values())))

    @cached_property
    def _fit_variance(self) -> float:
        return _compute_relative_variance([row.ripe for row in self.weighings])

    def estimate_yield(self, mature_counts: Sequence[float]) -> YieldEstimate:
        """Estimate the total over plots, one count each. Their errors partly cancel, but the fit's error is shared."""
        if not (kilograms := self.kilograms_per_berry * sum(mature_counts)):
            return YieldEstimate(0, 0, 0)
        factor = math.exp(self._plot_margin * math.sqrt(_compute_relative_variance(mature_counts) + self._fit_variance))
        return YieldEstimate(kilograms, kilograms / factor, kilograms * factor)

    def get_rejection_reason(self, history: PlotHistory, total: PlotTotal) -> str | None:
        """Return why `total` cannot be converted to a yield, or None."""
        if reason := history.get_incomplete_count_reason(total):
            return reason
        if len(total.sides) != self.sides:
            return f"{'fewer' if len(total.sides) < self.sides else 'more'} sides were walked than of the weighed plots"
        return None

    def get_extrapolation_warning(self, total: PlotTotal) -> str | None:
        """Return why the yield of `total` may lie outside its interval, or None."""
        if not set(get_grading_models(total)) <= self._models:
            return "the weighed plots were counted by another model"
        if total.cultivar and self._cultivars and normalize_name(total.cultivar) not in self._cultivars:
            return "no plot of this cultivar was weighed"
        return None

    def get_last_harvest_days(self, until: date) -> dict[str, date]:
        """Return the day of each plot's last weighing up to `until`, by normalized name."""
        harvests = [*self.harvests, *((row.plot, row.day) for row in self.weighings)]
        return {normalize_name(plot): day for plot, day in sorted(harvests, key=lambda row: row[1]) if day <= until}

    @cached_property
    def _models(self) -> set[str]:
        return {model for row in self.weighings for model in row.models}

    @cached_property
    def _cultivars(self) -> set[str]:
        return {normalize_name(row.cultivar) for row in self.weighings if row.cultivar}


def _compute_relative_variance(terms: Sequence[float]) -> float:
    """Return the relative variance of the sum of independent `terms` that each have a relative variance of 1."""
    return sum(term**2 for term in terms) / sum(terms) ** 2
