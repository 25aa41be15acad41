"""The licenses and image digests that weights inherit from their data and parent models."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from berryscope.bundles.manifest import ModelSpec
from berryscope_training.data.digests import compute_image_digest

_UNSTATED_LICENSE = ModelSpec.model_fields["licence"].default


def attach_lineage(
    spec: ModelSpec, models: Sequence[ModelSpec], image_paths: Iterable[Path], licenses: Iterable[str | None] = ()
) -> ModelSpec:
    """Return `spec` with the licenses and digests of its parent `models`, plus `licenses` and `image_paths`."""
    stated = [*licenses, *(model.licence for model in models)]
    parts = dict.fromkeys(part for licence in stated for part in (licence or "").split("; "))
    licence = "; ".join(part for part in parts if part and part != _UNSTATED_LICENSE) or _UNSTATED_LICENSE
    digests = set(map(compute_image_digest, image_paths)).union(*(model.trained_on for model in models))
    return spec.model_copy(update={"licence": licence, "trained_on": tuple(sorted(digests))})
