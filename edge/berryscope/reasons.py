"""The one table of reasons why a count is unreliable. Records and messages carry the codes; users see the text."""

from collections.abc import Iterable
from typing import NamedTuple


class Reason(NamedTuple):
    title: str
    """A label short enough for a phone."""
    description: str
    remedy: str
    live_description: str | None = None
    """For image quality flags: the description in the present tense, for a frame that is being shown."""


REASONS = {
    "gap": Reason(
        "Camera dropped out",
        "the camera gave no pictures for a while",
        "check its cable and power, and walk the plot again",
    ),
    "lost_tracking": Reason(
        "Lost tracking", "the frames could not be linked", "move more slowly, or raise the frame rate"
    ),
    "frozen": Reason(
        "Picture frozen", "the picture froze", "restart the camera, and walk the plot again", "the picture has frozen"
    ),
    "covered": Reason("Lens covered", "the lens was covered", "uncover and clean the lens", "the lens is covered"),
    "dark": Reason(
        "Too dark",
        "the pictures were too dark",
        "uncover the lens, add light or lengthen the exposure",
        "the picture is too dark",
    ),
    "blown_out": Reason(
        "Too bright",
        "the pictures were too bright",
        "shorten the exposure, or turn away from the sun",
        "the picture is overexposed",
    ),
    "flat": Reason(
        "Washed out",
        "the pictures were washed out, so maturity is unreliable",
        "record with a standard colour profile instead of a log profile, or grade the file; shade the lens",
        "the picture is washed out",
    ),
    "blurred": Reason(
        "Blurred",
        "the pictures were blurred",
        "clean the lens, check the focus or move more slowly",
        "the picture is blurred",
    ),
    "grey": Reason(
        "No colour",
        "the pictures had no colour",
        "use a colour camera, and switch its night mode off",
        "the picture has no colour, by which maturity is told",
    ),
    "too_small": Reason(
        "Berries too small", "the berries were too small to count well", "move closer, or raise the resolution"
    ),
    "capped": Reason(
        "Too many berries", "there were more berries than the model can list", "move closer, so that fewer are in view"
    ),
    "damaged_file": Reason("Damaged file", "part of the file could not be read", "copy it from the card again"),
    "cut_short": Reason("Cut short", "the pass was cut short", "walk the plot again"),
    "stationary": Reason(
        "Did not move", "the camera did not move along the row", "walk the plot from end to end, or take a still"
    ),
    "shorter": Reason(
        "Shorter than another", "the pass was shorter than another of that side", "walk the plot again from end to end"
    ),
    "longer": Reason(
        "Longer than the plot",
        "the pass was longer than others, and may have run on into the next plot",
        "discard it, and walk the plot again from end to end",
    ),
    "uneven_sides": Reason(
        "Sides differ in length", "one side's pass was shorter than the other's", "walk both again from end to end"
    ),
    "different_berries": Reason(
        "Different berries", "passes of one side showed different berries", "move or discard the one of another plot"
    ),
    "repeats_disagree": Reason("Passes disagree", "passes of one side disagreed", "discard the wrong one"),
    "unknown_side": Reason("Unknown side", "a side's name was misspelt or unusual", "move the pass to its side"),
    "missing_side": Reason("One side only", "only one side was walked", "walk the other side"),
}


def sort_reasons(codes: Iterable[str]) -> tuple[str, ...]:
    """Return the unique `codes` in `REASONS` order, followed by unknown ones from a later release."""
    unique = set(codes)
    return (*(code for code in REASONS if code in unique), *sorted(unique - REASONS.keys())) if unique else ()


def describe_reasons(codes: Iterable[str]) -> str:
    return "; ".join(REASONS[code].description if code in REASONS else code.replace("_", " ") for code in codes)
