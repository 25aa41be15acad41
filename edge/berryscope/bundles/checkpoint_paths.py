"""Resolving a command's argument to a checkpoint path. The runtime never loads a checkpoint."""

from pathlib import Path

from berryscope.bundles.bundle import MANIFEST_FILE, Bundle, is_yolo_file
from berryscope.bundles.shipped import SHIPPED_NAMES
from berryscope.errors import BerryscopeError

CHECKPOINT_FILE = "model.safetensors"
CHECKPOINT_DELTA_FILE = "checkpoint-delta.npz"
"""What a bundle's graphs lack of its checkpoint. `Checkpoint.load` accepts it in place of `CHECKPOINT_FILE`."""


def resolve_checkpoint_path(model: str | Path) -> Path | None:
    """Return the checkpoint path if `model` is a checkpoint file or a training run's directory, else None."""
    path = Path(model)
    if path.suffix == ".safetensors" or (path.is_file() and path.name != MANIFEST_FILE and not is_yolo_file(path)):
        return path
    return path / CHECKPOINT_FILE if (path / CHECKPOINT_FILE).exists() and not (path / MANIFEST_FILE).exists() else None


def find_checkpoint(model: str | Path) -> Path:
    """Return `resolve_checkpoint_path(model)`, or else the checkpoint inside a bundle or shipped model."""
    if checkpoint := resolve_checkpoint_path(model):
        return checkpoint
    if not Path(model).exists() and model not in SHIPPED_NAMES:
        raise BerryscopeError(f"{model}: does not exist; expected a run directory, a checkpoint, a bundle or blbe-n")
    bundle = Bundle.open(model)
    for name in (CHECKPOINT_FILE, CHECKPOINT_DELTA_FILE):
        if name in bundle.manifest.files:
            return bundle.directory / name
    if bundle.manifest.architecture.startswith("yolo"):
        raise BerryscopeError(f"{model}: Ultralytics models can't be trained here; use it as `adapt --teacher`")
    raise BerryscopeError(f"{model}: contains no checkpoint; pass its training run's directory, or export that again")
