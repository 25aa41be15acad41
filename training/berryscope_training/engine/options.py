"""The options of a training run, saved in its directory so that resuming continues the same run."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from berryscope.bundles.shipped import TEACHER
from berryscope.detections import MATURITIES
from berryscope.errors import BerryscopeError
from berryscope.system.files import write_atomically

OPTIONS_FILE = "options.json"
RESUME_FILE = "progress/state.pt"
_BLBE_ONLY = ("enhance", "composites", "teacher", "unlabeled", "box_loss", "compile")
_CHANGEABLE_ON_RESUME = ("out", "resume", "device", "workers", "compile")
_OPTION_NAMES = {"architecture": "--model", "class_map": "--class", "data": "data", "enhance": "--enhance/--no-enhance"}


@dataclass(frozen=True)
class TrainOptions:
    """The options of `berryscope train`, named as on the command line. None selects the family's default."""

    architecture: str = "blbe-n"
    out: Path = Path()
    data: tuple[Path, ...] = ()
    also: tuple[Path, ...] = ()
    berry_free: tuple[Path, ...] = ()
    unlabeled: tuple[Path, ...] = ()
    class_map: tuple[str, ...] = ()
    classes: int = 3
    hold_out: float | None = None
    licence: str | None = None
    start_from: Path | None = None
    backbone: Path | None = None
    epochs: int | None = None
    minutes: float | None = None
    batch: int | None = None
    learning_rate: float | None = None
    device: str | None = None
    workers: int = 8
    seed: int = 0
    resume: bool = False
    enhance: bool | None = None
    composites: bool = False
    teacher: Path | None = None
    box_loss: str = "alpha-eiou"
    compile: bool = False
    crop: int | None = None
    simulated: int = 0

    @property
    def family(self) -> str:
        return self.architecture.partition("-")[0]

    @property
    def class_names(self) -> tuple[str, ...]:
        return MATURITIES if self.classes == len(MATURITIES) else ("immature", "mature")

    def validate_options(self) -> None:
        """Reject options that conflict or would have no effect."""
        if self.family != "blbe" and (unused := [name for name in self._get_overridden_fields() if name in _BLBE_ONLY]):
            raise BerryscopeError(
                f"{_get_option_name(unused[0])} is for YOLO-BLBE; leave it out to train {self.architecture}"
            )
        if self.backbone and (self.start_from or (self.family == "blbe" and self.architecture != TEACHER)):
            raise BerryscopeError(f"--backbone is for HPPEM and {TEACHER} without --start-from; leave it out")
        if self.unlabeled and not self.teacher:
            raise BerryscopeError("--unlabeled images need a model to label them; add --teacher blbe-teacher")
        if self.epochs and self.minutes:
            raise BerryscopeError("--epochs and --minutes both set the training duration; pass only one")
        if self.crop and self.crop % 32:
            raise BerryscopeError(f"--crop is {self.crop}; expected a multiple of 32")

    def save(self) -> None:
        write_atomically(self.out / OPTIONS_FILE, TypeAdapter(TrainOptions).dump_json(self, indent=2))

    def load_for_resume(self) -> TrainOptions:
        """Return the options that the run in `out` started with. Only hardware options may differ."""
        try:
            original = TypeAdapter(TrainOptions).validate_json((self.out / OPTIONS_FILE).read_bytes())
        except (FileNotFoundError, ValidationError) as error:
            raise BerryscopeError(
                f"{self.out}: contains no run to resume; pass that run's directory as --out, or start a new one"
            ) from error
        for name in self._get_overridden_fields():
            if name not in _CHANGEABLE_ON_RESUME and getattr(self, name) != getattr(original, name):
                raise BerryscopeError(
                    f"{self.out}: was started with a different {_get_option_name(name)}, as its {OPTIONS_FILE} shows; "
                    "leave that out to resume, or start a new run from this one with --start-from"
                )
        return replace(original, **{name: getattr(self, name) for name in self._get_overridden_fields()})

    def _get_overridden_fields(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]


def _get_option_name(name: str) -> str:
    return _OPTION_NAMES.get(name, f"--{name.replace('_', '-')}")
