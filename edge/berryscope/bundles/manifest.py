"""The schema of a bundle's manifest.json, documented in docs/reference/bundles.md."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from berryscope.errors import BerryscopeError
from berryscope.preprocess.settings import EnhanceSettings

FORMAT_VERSION = 1
OPTIONAL_QDQ_SUFFIX = "/optional_qdq"
"""Ends the name of an INT8 graph's tensor that only onnxruntime needs quantized. The rest names its float source."""
_NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._-]{0,63}"

Task = Literal["detect", "segment"]
Precision = Literal["fp32", "fp16", "int8"]
Maturity = Literal["immature", "semi_mature", "mature"]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class NmsConfig(_FrozenModel):
    """Alpha-EIoU NMS: a box is dropped if `IoU - penalty ** alpha` with a higher-scoring box exceeds `threshold`."""

    alpha: float = Field(3.0, gt=0)
    threshold: float = Field(0.5, gt=0, le=1)
    vote: bool = False
    """Box voting: a detector's kept box becomes the score-weighted mean of all boxes that overlap it by that much."""


class ModelSpec(_FrozenModel):
    """The settings that the runtime needs to run a network as it was trained. Checkpoints store it too."""

    name: str = Field(pattern=f"^{_NAME_PATTERN}$")
    task: Task
    architecture: str
    classes: tuple[Maturity, ...] = Field(min_length=1)
    """In the order of the network's outputs."""
    input_size: int = Field(640, gt=0, le=4096, multiple_of=32)
    colour_order: Literal["bgr"] = "bgr"
    enhance: EnhanceSettings | None = EnhanceSettings()
    strides: tuple[PositiveInt, ...] = (8, 16, 32)
    berry_pixels: tuple[float, float] = (10, 256)
    """The minimum and maximum berry size in training, in network input pixels."""
    score_threshold: float = Field(0.25, gt=0, lt=1)
    size_shifts: tuple[tuple[PositiveFloat, Annotated[float, Field(ge=-5, le=5)]], ...] = ()
    """(berry size in pixels, logit offset for an image with berries of that size), in ascending size order."""
    suppression: NmsConfig = NmsConfig()
    accuracy: dict[str, float | str] = {}
    licence: str = "not stated"
    trained_on: tuple[str, ...] = ()
    """The first 12 hex digits of the SHA-256 of each training image file."""


class Manifest(ModelSpec):
    format_version: int = FORMAT_VERSION
    graphs: dict[str, dict[Precision, str]]
    """Role -> precision -> ONNX file. A detector has the one role `detector`."""
    tensorrt_graphs: dict[str, dict[Precision, str]] = {}
    """Overrides of `graphs` where TensorRT needs a different graph."""
    files: dict[str, str]
    """Every other file of the bundle -> its SHA-256."""


def validate_model_name(name: str) -> str:
    if not re.fullmatch(_NAME_PATTERN, name):
        raise BerryscopeError(f"--name {name}: use up to 64 letters, digits, dots, dashes and underscores")
    return name


def derive_model_name(directory: Path, default: str) -> str:
    """Return the name of `directory`, reduced to the characters that a model name allows."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", directory.resolve().name).strip("._-")[:64] or default
