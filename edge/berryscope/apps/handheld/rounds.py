"""Survey rounds. A round is one survey of the trial, possibly over several days; progress is per round."""

from collections.abc import Iterable
from datetime import date

from berryscope.analysis.rounds import MAX_ROUND_DAYS
from berryscope.apps.handheld.plots import PageChoices

_MAX_START_OPTIONS = 4


def find_round_start(days_worked: Iterable[date], today: date, choices: PageChoices) -> date:
    """Return the first work day after the last long break. A start in `choices` applies until the next break."""
    start = today
    for day in sorted({*days_worked, choices.round_chosen_on or today}, reverse=True):
        if 0 < (start - day).days <= MAX_ROUND_DAYS:
            start = day
    if choices.round_start and choices.round_chosen_on and choices.round_chosen_on >= start:
        return min(choices.round_start, today)
    return start


def list_start_options(days_worked: Iterable[date], today: date) -> list[date]:
    """Return the round start dates that the page offers: `today`, then the latest earlier work days."""
    return [today, *sorted({day for day in days_worked if day < today}, reverse=True)[:_MAX_START_OPTIONS]]
