"""Opens a command's model argument for evaluation."""

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.checkpoint_paths import resolve_checkpoint_path
from berryscope.bundles.manifest import Precision
from berryscope.errors import BerryscopeError
from berryscope.inference.model import Model
from berryscope.segment.factory import open_uncalibrated_model


def open_model(model: str | None, backend: str | None, precision: Precision | None, min_score: float) -> Model:
    """Open a checkpoint, bundle or shipped model; by default the detector in use. Only a checkpoint needs torch."""
    if model is None or not (checkpoint := resolve_checkpoint_path(model)):
        bundle = Bundle.open_for_task() if model is None else Bundle.open(model)
        return open_uncalibrated_model(bundle, backend, precision, min_score)
    if backend or precision:
        raise BerryscopeError(f"{model}: a checkpoint runs in torch; export it to choose a back end or a precision")
    from berryscope_training.checkpoint import Checkpoint
    from berryscope_training.models.torch_runner import open_checkpoint

    return open_checkpoint(Checkpoint.load(checkpoint), min_score)
