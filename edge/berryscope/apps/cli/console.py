"""Terminal output shared by all commands. Results go to stdout, everything else to stderr."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def create_app() -> typer.Typer:
    return typer.Typer(add_completion=False)


def print_error(message: str) -> None:
    print(f"error: {_escape_control_characters(message)}", file=sys.stderr)


def print_note(message: str) -> None:
    print(f"note: {_escape_control_characters(message)}", file=sys.stderr)


def print_json(record: dict[str, Any]) -> None:
    print(json.dumps(record, allow_nan=False), flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print `rows` with Rich markup disabled, so that brackets in names are preserved. None prints as "-"."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in columns), title=title, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*("-" if cell is None else _escape_control_characters(str(cell)) for cell in row))
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 240).print(table)


def create_progress_bar() -> Progress:
    """Return a transient progress bar on stderr, disabled unless stderr is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True, quiet=not sys.stderr.isatty()),  # otherwise Rich 13 prints an empty line
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )


@contextmanager
def show_steps(description: str) -> Iterator[Callable[[str], None]]:
    """Show an indeterminate progress bar, and yield a callback that sets its description."""
    with create_progress_bar() as progress:
        task = progress.add_task(description, total=None)
        yield lambda step: progress.update(task, description=step)


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar, and yield a callback that takes (completed, total)."""
    with create_progress_bar() as progress:
        task = progress.add_task(description, total=None)
        yield lambda completed, total: progress.update(task, completed=completed, total=total)


def _escape_control_characters(text: str) -> str:
    """Escape control characters, so that a file or plot name cannot inject terminal escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
