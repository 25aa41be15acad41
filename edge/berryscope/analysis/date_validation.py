"""Detection of totals with an implausible date, which must stay out of a plot's history."""

from collections.abc import Sequence
from datetime import date, timedelta

from berryscope.analysis.totals import PlotTotal

_MIN_DATE = date(2005, 1, 1)
"""Clocks that were never set start in 1970, 1980 or 2000."""
_MAX_CLOCK_LAG = timedelta(60)
"""A device without a clock battery resumes from its last shutdown, or from the date of its system image."""
_MAX_CLOCK_LEAD = timedelta(2)
"""A device in another time zone may be a day ahead."""


def partition_misdated(totals: Sequence[PlotTotal], as_of: date = date.min) -> tuple[list[PlotTotal], list[PlotTotal]]:
    """Return (plausible, misdated) totals.

    Misdated ones are before 2005, long before the first trusted date, or after both today and `as_of`.
    """
    candidates = [total for total in totals if total.day >= _MIN_DATE]
    first_trusted = min((total.day for total in candidates if total.time_trusted), default=_MIN_DATE)
    earliest, latest = max(first_trusted - _MAX_CLOCK_LAG, _MIN_DATE), max(date.today(), as_of) + _MAX_CLOCK_LEAD
    if sum(total.day > latest for total in candidates) > len(candidates) / 2:  # this machine's clock is behind
        latest = date.max
    plausible = [total for total in totals if earliest <= total.day <= latest]
    return plausible, [total for total in totals if not earliest <= total.day <= latest]
