"""Per-image berry counts, as a terminal table and a CSV file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from berryscope.apps.cli.console import print_note, print_table
from berryscope.detections import MATURITIES, Detections, compute_mature_fraction
from berryscope.errors import BerryscopeError
from berryscope.pictures import IMAGE_SUFFIXES
from berryscope.pictures.quality import FLAWS
from berryscope.system.files import write_atomically
from berryscope.tables.spreadsheets import format_csv


class _CountRow(NamedTuple):
    source: str
    counts: dict[str, int]
    mean_diameter_mm: float | None
    capped: bool
    too_small: bool
    quality_flags: Sequence[str]


def check_csv_path(csv_path: Path | None) -> None:
    """Raise if `csv_path` cannot be written, so that the error comes before the batch is processed."""
    if csv_path is None:
        return
    if csv_path.suffix.lower() in IMAGE_SUFFIXES:
        raise BerryscopeError(f"{csv_path}: has an image extension; pass --csv a new file name, such as counts.csv")
    csv_path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(csv_path.parent, os.W_OK):
        raise BerryscopeError(f"{csv_path}: its directory is read-only; choose another")


def warn_if_undercounted(source: str, detections: Detections) -> None:
    if detections.capped or detections.too_small:
        from berryscope.reasons import REASONS

        reason = REASONS["capped" if detections.capped else "too_small"]
        print_note(f"{source}: the count is too low, as {reason.description}; {reason.remedy}")


class CountTable:
    def __init__(self, csv_path: Path | None) -> None:
        check_csv_path(csv_path)
        self._csv_path, self._rows = csv_path, list[_CountRow]()

    def add_image(self, path: Path, detections: Detections, quality_flags: Sequence[str]) -> None:
        diameters = detections.diameters_mm
        mean_mm = round(float(diameters.mean()), 1) if diameters is not None and len(diameters) else None
        source = os.fsencode(path).decode(errors="replace")
        row = _CountRow(source, detections.counts, mean_mm, detections.capped, detections.too_small, quality_flags)
        self._rows.append(row)
        warn_if_undercounted(source, detections)
        for flag in quality_flags:
            print_note(f"{source}: {FLAWS[flag]}")

    def print_counts(self) -> None:
        rows = [(row.source, row.counts, row.capped or row.too_small) for row in self._rows]
        if len(rows) > 1:
            total = {name: sum(counts[name] for _, counts, _ in rows) for name in MATURITIES}
            rows.append(("total", total, any(is_lower_bound for _, _, is_lower_bound in rows)))
        cells = [
            [source, *counts.values(), f"{sum(counts.values())}{' or more' * is_lower_bound}", _format_ripe(counts)]
            for source, counts, is_lower_bound in rows
        ]
        if cells:
            print_table(["picture", *(name.replace("_", "-") for name in MATURITIES), "berries", "ripe"], cells)

    def write_csv(self, provenance: Mapping[str, str | None]) -> None:
        if self._csv_path is None or not self._rows:
            return
        rows = [
            {
                "source": row.source,
                **row.counts,
                "berries": sum(row.counts.values()),
                "ripe_share": _round_ripe_fraction(row.counts),
                "mean_diameter_mm": row.mean_diameter_mm,
                "capped": row.capped,
                **provenance,
                "too_small": row.too_small,
                "flaws": " ".join(row.quality_flags),
            }
            for row in self._rows
        ]
        write_atomically(self._csv_path, format_csv(list(rows[0]), [list(row.values()) for row in rows]).encode())


def _round_ripe_fraction(counts: dict[str, int]) -> float | None:
    return None if (fraction := compute_mature_fraction(counts)) is None else round(fraction, 4)


def _format_ripe(counts: dict[str, int]) -> str | None:
    return None if (fraction := compute_mature_fraction(counts)) is None else f"{fraction:.0%}"
