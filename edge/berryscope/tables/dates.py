"""Parsing of dates in the formats that people and spreadsheets write."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import lru_cache

from berryscope.errors import BerryscopeError

_FORMAT_HINT = "write it as year-month-day, such as 2026-06-14"
_UNAMBIGUOUS_FORMATS = (
    *("%Y %m %d", "%d %b %Y", "%d %B %Y", "%d %b %y", "%d %B %y"),
    *("%b %d %Y", "%B %d %Y", "%Y %b %d", "%Y %B %d"),
)
_FORMATS_BY_ORDER = {"day first": ("%d %m %Y", "%d %m %y"), "month first": ("%m %d %Y", "%m %d %y")}
DATE_ORDERS = (*_FORMATS_BY_ORDER, "year first")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_TIME_OF_DAY = re.compile(r"(t|,?\s+)\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\s*([ap]m)?\s*(z|utc|[+-]\d\d(:?\d\d)?)?$")
_IGNORED_TOKENS = ("st", "nd", "rd", "th", "of")
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_VALID_YEARS = range(1990, 2100)
_DATE_IN_NAME = re.compile(
    r"(?<!\d)(?=(?P<date>20\d\d(?P<separator>[-_.]?)\d\d(?P=separator)\d\d|\d\d?[-_. ](?:\d\d?|[a-z]{3,9})[-_. ]20\d\d)"
    r"(?:(?:[-_ t]| at )?(?P<hour>[01]\d|2[0-3])[-_.:h]?(?P<minute>[0-5]\d)[-_.:m]?(?P<second>[0-5]\d)|(?![a-z\d])))"
)


@lru_cache(maxsize=1024)  # a table repeats a few dates many times
def parse_date_candidates(text: str) -> dict[str, date]:
    """Return the date that `text` denotes under each matching order of `DATE_ORDERS`, ignoring any time of day."""
    text = _WEEKDAY.sub("", _TIME_OF_DAY.sub("", text.strip().casefold()))
    if re.fullmatch(r"\d{5}(\.\d+)?", text):  # a spreadsheet's serial date number
        candidates = dict.fromkeys(DATE_ORDERS, _SPREADSHEET_EPOCH + timedelta(int(float(text))))
    else:
        normalized = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", text)
        tokens = re.findall(r"\d+|[^\W\d_]+", normalized)
        normalized = " ".join(token for token in tokens if token not in _IGNORED_TOKENS).replace("sept ", "sep ")
        formats = {order: (*_UNAMBIGUOUS_FORMATS, *_FORMATS_BY_ORDER.get(order, ())) for order in DATE_ORDERS}
        if "-" in text:  # 26-06-14 is also written year first; 26/06/14 rarely is
            formats["year first"] += ("%y %m %d",)
        candidates = {order: day for order in DATE_ORDERS if (day := _parse_with_formats(normalized, formats[order]))}
    return {order: day for order, day in candidates.items() if day.year in _VALID_YEARS}


def parse_date(text: str, option: str = "--date") -> date:
    """Parse `text`. Raise an error that names `option` if it is invalid or ambiguous, such as 06/07/2026."""
    candidates = set(parse_date_candidates(text).values())
    if len(candidates) != 1:
        raise BerryscopeError(f"{option}: {text!r} {describe_date_error(candidates)}")
    return candidates.pop()


def find_date_in_name(name: str) -> datetime | None:
    """Return the naive time in a file `name` such as IMG-20260614-WA0001 (noon if it has none), unless ambiguous."""
    # Year first takes precedence: A1_05_2026-06-14 also contains 1_05_2026.
    for match in sorted(_DATE_IN_NAME.finditer(name.casefold()), key=lambda match: match["separator"] is None):
        if len(days := set(parse_date_candidates(match["date"]).values())) == 1:
            hour, minute, second = map(int, match.group("hour", "minute", "second") if match["hour"] else (12, 0, 0))
            return datetime.combine(days.pop(), time(hour, minute, second))
    return None


def describe_date_error(candidates: set[date]) -> str:
    alternatives = " or ".join(f"{day.day} {day:%B %Y}" for day in sorted(candidates))
    cause = f"could be {alternatives}" if candidates else "is not a date"
    return f"{cause}; {_FORMAT_HINT}"


def _parse_with_formats(text: str, formats: tuple[str, ...]) -> date | None:
    for pattern in formats:
        with suppress(ValueError):
            return datetime.strptime(text, pattern).date()
    return None
