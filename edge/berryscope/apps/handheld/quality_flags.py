"""Quality flags as JSON for the page, with titles short enough for a phone."""

from collections.abc import Iterable

from berryscope.reasons import REASONS, Reason, sort_reasons


def describe_quality_flags(codes: Iterable[str]) -> list[dict[str, str]]:
    return [_describe_flag(code) for code in sort_reasons(codes)]


def _describe_flag(code: str) -> dict[str, str]:
    title = code.replace("_", " ").capitalize()
    reason = REASONS.get(code, Reason(title, title, "take it again"))
    return {"code": code, "title": reason.title, "words": reason.description, "remedy": reason.remedy}
