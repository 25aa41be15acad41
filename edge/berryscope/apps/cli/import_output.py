"""Terminal output of `berryscope import`: progress, each file's result, and the totals of the affected plots."""

from __future__ import annotations

import sys
from collections import Counter
from contextlib import suppress
from typing import Any

from berryscope.analysis.live_totals import get_live_totals
from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.totals import PlotTotal
from berryscope.apps.cli.console import create_progress_bar, print_error, print_json, print_note, print_table
from berryscope.importing.importer import ImportResult
from berryscope.importing.media import ImportPlan, MediaItem, SkippedFile
from berryscope.reasons import REASONS, describe_reasons, sort_reasons
from berryscope.storage.log import FieldLog
from berryscope.storage.log.corrections import LOGGED_NAME_FIELDS

_DATE_SOURCES = {"tags": "tags", "name": "file name", "given": "you", "modified": "last change"}


class ImportPrinter:
    def __init__(self, plan: ImportPlan, as_json: bool) -> None:
        self.has_errors = any(file.is_error for file in plan.skipped)
        self._as_json = as_json
        self._file_counts = Counter(_get_outcome(file) for file in plan.skipped)
        self._ids: set[str | None] = set()
        self._sizes, self._completed_bytes = {item.path: _get_size(item) for item in plan.items}, 0
        self._bar = create_progress_bar()
        self._task = self._bar.add_task("Counting", total=sum(self._sizes.values()))
        for file in plan.skipped if as_json else ():
            print_json(_serialize_skipped(file))

    def __enter__(self) -> ImportPrinter:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def update_progress(self, item: MediaItem, fraction: float) -> None:
        completed = self._completed_bytes + fraction * self._sizes[item.path]
        self._bar.update(self._task, completed=completed, description=f"Counting {item.path.name}")

    def print_result(self, result: ImportResult) -> None:
        item = result.item
        self.update_progress(item, 1)
        self._completed_bytes += self._sizes[item.path]
        self._file_counts[result.state] += len(item.files)
        self._ids.add(result.id)
        names = _format_paths(item)
        if result.error:
            self.has_errors = True
            print_error(f"{names}: {result.error}")
        if self._as_json:
            fields = {"id": result.id, "counts": result.counts, "partial": result.incomplete_reasons}
            print_json({**_serialize_item(item), "outcome": result.state, **fields, "reason": result.error})
        elif result.state == "counted" and result.counts and (item.is_video or result.incomplete_reasons):
            warning = f", but {describe_reasons(result.incomplete_reasons)}" if result.incomplete_reasons else ""
            print_note(f"{names}: {sum(result.counts.values())} berries{warning}")

    def print_summary(self, log: FieldLog) -> None:
        if not self._as_json:
            _print_totals(list(filter(self._is_affected, get_live_totals(log.reader))))
        counts = ", ".join(f"{count} {state}" for state, count in sorted(self._file_counts.items()) if count)
        print(f"Files: {counts}. The log is {log.directory}", file=sys.stderr)

    def _is_affected(self, total: PlotTotal) -> bool:
        return any(self._ids.intersection(observation.segment_ids) for observation in total.observations)


def print_plan(plan: ImportPlan, as_json: bool) -> None:
    if as_json:
        planned = [{**_serialize_item(item), "outcome": "planned"} for item in plan.items]
        for line in (*map(_serialize_skipped, plan.skipped), *planned):
            print_json(line)
        return
    rows = []
    for item in plan.items:
        names = map(item.metadata.names.get, LOGGED_NAME_FIELDS)
        rows.append([_format_paths(item), item.day, _DATE_SOURCES[item.origin.dated_by], *names])
    print_table(["files", "date", "dated by", *LOGGED_NAME_FIELDS], rows)


def _print_totals(totals: list[PlotTotal]) -> None:
    """Print a table without its empty columns, so that it fits a terminal."""
    reasons = [get_plot_status(total).reasons for total in totals]
    rows = [
        {
            "date": total.day,
            "plot": total.plot,
            "berries": round(sum(total.counts.values())) if total.counts else None,
            "stills": total.still_count or None,
            "per still": round(sum(total.mean_still_counts.values())) if total.mean_still_counts else None,
            "ripe": None if total.mature_fraction is None else f"{total.mature_fraction:.0%}",
            "partial": "\n".join(codes) or None,
        }
        for total, codes in zip(totals, reasons, strict=True)
    ]
    if columns := [name for name in next(iter(rows), ()) if any(row[name] is not None for row in rows)]:
        print_table(columns, ([row[name] for name in columns] for row in rows))
    for code in sort_reasons(code for codes in reasons for code in codes if code in REASONS):
        print_note(f"{code}: {REASONS[code].description}; {REASONS[code].remedy}")


def _serialize_item(item: MediaItem) -> dict[str, Any]:
    return {
        "files": list(map(str, item.files)),
        "kind": "pass" if item.is_video else "still",
        "date": item.day.isoformat(),
        "dated_by": item.origin.dated_by,
        "position": item.origin.position,
        **{name: item.metadata.names.get(name) for name in LOGGED_NAME_FIELDS},
    }


def _serialize_skipped(file: SkippedFile) -> dict[str, Any]:
    return {"files": [str(file.path)], "outcome": _get_outcome(file), "reason": file.reason}


def _get_outcome(file: SkippedFile) -> str:
    return "not counted" if file.is_error else "left out"


def _format_paths(item: MediaItem) -> str:
    return " + ".join([str(item.path), *(file.name for file in item.files[1:])])


def _get_size(item: MediaItem) -> int:
    """Return the size in bytes, for the progress bar, or 0 if the card was removed after it was listed."""
    with suppress(OSError):
        return sum(file.stat().st_size for file in item.files)
    return 0
