"""Plots, their totals and groups of plots as JSON for the report's scripts."""

from collections.abc import Sequence
from typing import Any

from berryscope.analysis import harvest_status
from berryscope.analysis.harvest_status import HarvestStatus, PlotHistory
from berryscope.analysis.plot_status import get_plot_status
from berryscope.analysis.totals import PlotTotal
from berryscope.analysis.trait_statistics import compute_cluster_means
from berryscope.analysis.yield_model import YieldModel
from berryscope.detections import MATURITIES
from berryscope.reasons import describe_reasons

Json = dict[str, Any]


def serialize_total(total: PlotTotal, history: PlotHistory | None = None) -> Json:
    """Return one day's values, omitting empty ones. `history` is None for a total without a plot."""
    counts, graded_counts = total.counts or total.mean_still_counts or {}, total.graded_counts
    fraction = None if harvest_status.is_grayscale(total) else total.mature_fraction
    per_meter = total.berries_per_meter
    fields: Json = {
        "day": total.day,
        "percent": None if fraction is None else harvest_status.to_percent(fraction),
        "graded": [round(graded_counts[maturity], 4) for maturity in MATURITIES],
        "counts": [round(counts[maturity], 4) for maturity in MATURITIES],
        "passes": total.pass_count,
        "stills": total.still_count,
        "sides": [[name, round(sum(side.counts.values()), 4)] for name, side in total.sides.items() if name],
        "metres": total.distance_m and round(total.distance_m, 1),
        "perMetre": per_meter and round(per_meter, 1),
        "reasons": get_plot_status(total).reasons,
        "clusters": total.still_count and {name: round(mean, 2) for name, mean in compute_cluster_means(total).items()},
        "unsureDate": not total.time_trusted or total.dated_by == "modified",
    }
    if history:
        fields["doubt"] = history.exclusion_reasons.get(total.day)
        fields["short"] = history.is_short(total)
        fields["picked"] = total.day in history.post_harvest_days
        fields["newModels"] = history.model_changes.get(total.day)
    else:
        fields["source"] = total.used_observations[0].source if total.pass_count else total.cultivar
    return {name: value for name, value in fields.items() if value or (name == "percent" and value == 0)}


def serialize_plot(status: HarvestStatus, model: YieldModel | None) -> Json:
    history, current = status.history, status.history.current
    fields: Json = {
        "name": history.plot,
        "cultivar": current.cultivar,
        "status": status.category,
        "due": status.is_due,
        "pickedOn": status.harvest_day,
        "expected": status.ready_dates,
        "marks": _list_warnings(history),
        "days": [serialize_total(total, history) for total in history.totals],
        "current": next(index for index, total in enumerate(history.totals) if total is current),
    }
    if status.is_current:
        fields["ripe"] = round(100 * status.mature_fraction, 4)
        if current.berries_per_meter and not history.get_incomplete_count_reason(current):
            fields["density"] = {"value": round(current.berries_per_meter, 4), "sides": len(current.sides)}
    if model and (reason := _get_no_yield_reason(status, model)):
        fields["noWeight"] = reason
    elif model:
        fields["weight"] = model.estimate_yield([current.graded_counts["mature"]])
        fields["weightDoubt"] = model.get_extrapolation_warning(current)
    return fields


def _list_warnings(history: PlotHistory) -> list[str]:
    """Return the warnings that accompany the plot's values wherever they are displayed."""
    current, latest = history.current, history.totals[-1]
    warnings = [describe_reasons([code]) for code in get_plot_status(current).reasons]
    if history.is_short(current):
        warnings.append(harvest_status.SHORT_PASS_MESSAGE)
    if (berry_count := round(history.berry_counts[current.day])) < harvest_status.SMALL_SAMPLE_SIZE:
        warnings.append(f"from only {berry_count} {'berry' if berry_count == 1 else 'berries'}")
    if not current.time_trusted:
        warnings.append("the device's clock was not set")
    elif current.dated_by == "modified":
        warnings.append("dated only by when its file was saved")
    if latest is not current:
        warnings.append(f"its newest result is not used: {history.exclusion_reasons[latest.day]}")
    return warnings


def _get_no_yield_reason(status: HarvestStatus, model: YieldModel) -> str | None:
    if status.category == "stale":
        return "it was not seen lately"
    if status.category == "picked":
        return "it was picked since its last survey"
    return model.get_rejection_reason(status.history, status.history.current)


def serialize_group(statuses: Sequence[HarvestStatus], model: YieldModel | None) -> Json:
    """Return the yield of the farm or of one cultivar. The scripts compute the means, which follow the filters."""
    ready = [status for status in statuses if status.category == "ready"]
    return {"weight": _summarize_yield(statuses, model), "readyWeight": _summarize_yield(ready, model)} if model else {}


def _summarize_yield(statuses: Sequence[HarvestStatus], model: YieldModel) -> Json:
    totals = [status.history.current for status in statuses if not _get_no_yield_reason(status, model)]
    return {
        "kilograms": model.estimate_yield([total.graded_counts["mature"] for total in totals]) if totals else None,
        "plots": len(totals),
        "picked": sum(status.category == "picked" for status in statuses),
        "doubtful": sum(bool(model.get_extrapolation_warning(total)) for total in totals),
    }
