"""Opening media containers with PyAV 17 (JetPack 6), 18 (Python 3.11) or 19. It is imported late: it loads slowly."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from av.container import InputContainer


def open_container(url: str, options: dict[str, str] | None = None) -> InputContainer:
    """Open `url` for reading with FFmpeg's `options`, even if its tags are not valid UTF-8."""
    import av

    # Before version 19, such tags raise UnicodeDecodeError by default. Version 19 removed the argument.
    legacy: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    return av.open(url, "r", options=options, **legacy)


def normalize_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Lowercase the keys, and replace PyAV 19's surrogates with U+FFFD, so that values can be stored and printed."""
    return {key.lower(): value.encode(errors="surrogateescape").decode(errors="replace") for key, value in tags.items()}


def to_fraction(rational: Any) -> Fraction:
    """Convert a PyAV rational. An unset one (None, or since version 19 an AVRational such as 0/0) becomes 0."""
    return Fraction(rational.numerator, rational.denominator) if rational else Fraction(0)
