"""The models in this package. `--help` imports this module, so it imports nothing heavy."""

from pathlib import Path
from typing import Literal

SHIPPED_DIRECTORY = Path(__file__).parents[1] / "models"
DEFAULT_MODELS: dict[Literal["detect", "segment"], str] = {"detect": "blbe-n", "segment": "hppem-edge"}
TEACHER = "blbe-teacher"
SHIPPED_NAMES = (*DEFAULT_MODELS.values(), TEACHER)


def format_shipped_names(task: str | None = None) -> str:
    """Return the names of the shipped models for `task`, or of all, separated by commas."""
    segmenter = DEFAULT_MODELS["segment"]
    return ", ".join(name for name in SHIPPED_NAMES if task in (None, "segment" if name == segmenter else "detect"))
