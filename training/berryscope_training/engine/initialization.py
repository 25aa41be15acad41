"""The start of a training run: devices, the initial spec and the initial weights."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from berryscope.bundles.checkpoint_paths import CHECKPOINT_FILE
from berryscope.bundles.manifest import ModelSpec, derive_model_name
from berryscope.errors import BerryscopeError
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.engine.options import RESUME_FILE, TrainOptions


def select_devices(choice: str | None) -> list[str]:
    """Return torch device names for `choice`: "cpu" or GPU indices, comma-separated. None selects the first GPU."""
    if choice is None:
        return ["cuda:0" if torch.cuda.is_available() else "cpu"]
    names = [name.strip() for name in choice.split(",")]
    for name in names:
        if name != "cpu" and not (name.isdigit() and int(name) < torch.cuda.device_count()):
            raise BerryscopeError(
                f"there is no device {name!r}; torch sees {torch.cuda.device_count()} GPUs: pass their indices, or cpu"
            )
    return [name if name == "cpu" else f"cuda:{name}" for name in names]


def check_run_is_resumable(run_directory: Path) -> None:
    if not (run_directory / CHECKPOINT_FILE).exists():
        raise BerryscopeError(
            f"cannot resume {run_directory}: no checkpoint (the first is saved after 60 s); run again without --resume"
        )
    if not (run_directory / RESUME_FILE).exists():
        raise BerryscopeError(
            f"{run_directory}: this run is finished; to train further, start a new one with --start-from"
        )


def build_initial_spec(options: TrainOptions, **family_fields: Any) -> ModelSpec:
    name = derive_model_name(options.out, options.architecture)
    return ModelSpec(name=name, architecture=options.architecture, classes=options.class_names, **family_fields)


def load_start_checkpoint(options: TrainOptions) -> Checkpoint | None:
    start = Checkpoint.load(options.start_from) if options.start_from else None
    if start and start.spec.architecture != options.architecture:
        raise BerryscopeError(
            f"{options.start_from}: is a {start.spec.architecture} checkpoint, not one of {options.architecture}; "
            f"pass --model {start.spec.architecture}, or start from another"
        )
    return start


def copy_matching_weights(network: nn.Module, start: Checkpoint) -> None:
    """Copy the tensors of `start` whose shapes match. With another class count, the last layers keep theirs."""
    state = network.state_dict()
    matching = {name: value for name, value in start.network.state_dict().items() if value.shape == state[name].shape}
    network.load_state_dict(matching, strict=False)
