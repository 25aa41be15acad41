"""Renders and parses a bundle's MODEL_CARD.md."""

from collections.abc import Mapping, Sequence

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import ModelSpec
from berryscope.deploy.parity import ParityResult

CARD_FILE = "MODEL_CARD.md"
_MODEL_HEADING = "## Model\n"
_CALIBRATION_PREFIX = "- INT8 ranges: from "


def read_card_notes(bundle: Bundle) -> str:
    """Return the author's text, such as photo credits, between the card's opening lines and its generated sections."""
    return "\n\n".join(_read_card(bundle).rpartition(_MODEL_HEADING)[0].split("\n\n")[2:])


def read_calibration_description(bundle: Bundle) -> str | None:
    """Return the card's description of the INT8 calibration images, if any."""
    return _read_card(bundle).partition(_CALIBRATION_PREFIX)[2].partition("\n")[0] or None


def _read_card(bundle: Bundle) -> str:
    return bundle.read(CARD_FILE).decode() if CARD_FILE in bundle.manifest.files else ""


def render_model_card(
    spec: ModelSpec, notes: str, calibration: str | None, results: Mapping[str, Sequence[ParityResult]]
) -> bytes:
    """Return the card as UTF-8 Markdown. `results` is keyed by a description of the parity samples."""
    masks = ", with a mask for each" if spec.task == "segment" else ""
    lines = [
        f"# {spec.name}\n",
        f"Finds blueberries and grades their maturity{masks}. Licence of the weights: **{spec.licence}**\n",
        *([notes.strip() + "\n"] if notes.strip() else []),
        _MODEL_HEADING,
        f"- Architecture: {spec.architecture}",
        f"- Classes: {', '.join(spec.classes)}",
        f"- Input: {spec.input_size} px, {'after' if spec.enhance else 'without'} I-MSRCR; larger images are tiled",
        f"- Berries in training: {spec.berry_pixels[0]:g} to {spec.berry_pixels[1]:g} px",
        f"- Score threshold: {spec.score_threshold:g}",
        *([_CALIBRATION_PREFIX + calibration] if calibration else []),
        "\n## Accuracy of the checkpoint\n",
        *([f"- {name}: {value}" for name, value in spec.accuracy.items()] or ["Not measured."]),
        "\n## Parity with the FP32 source",
    ]
    for samples, group in results.items():
        lines.append(f"\nOn {samples}:\n")
        lines += [f"- {'' if result.passed else 'Failed, and left out: '}{result.summary}" for result in group]
    return ("\n".join(lines) + "\n").encode()
