"""A plot's status in the current survey round, as JSON for the page."""

from collections.abc import Sequence
from typing import Any

from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.totals import PlotTotal
from berryscope.apps.handheld.quality_flags import describe_quality_flags
from berryscope.detections import compute_mature_fraction


def build_status_json(totals: Sequence[PlotTotal], one_side: bool) -> dict[str, Any]:
    """`totals` are one plot's, oldest first. Before any pass, `one_side` selects one empty row instead of two."""
    status, rows = get_plot_status(*totals), []
    default_sides: Sequence[str | None] = [None] if one_side else ["left", "right"]
    for name in sorted({*status.sides, *status.missing_sides} or default_sides, key=lambda name: name or ""):
        row: dict[str, Any] = {"side": name, "is_missing": name in status.missing_sides, "berries": None, "doubts": []}
        if side := status.sides.get(name):
            row["berries"] = int(sum(side.counts.values()) + 0.5)  # half up, as in the report
            row |= {"ripe_share": side.mature_fraction, "doubts": describe_quality_flags(side.incomplete_reasons)}
        rows.append(row)
    stills = status.still_total and {
        "count": status.still_total.still_count,
        "ripe_share": compute_mature_fraction(status.still_total.pooled_still_counts or {}),
        "doubts": describe_quality_flags(status.still_reasons),
    }
    return {
        "status": status.progress,
        "sides": rows,
        "stills": stills,
        "doubts": describe_quality_flags(status.unfinished_reasons),
    }
