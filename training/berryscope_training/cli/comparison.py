"""`berryscope evaluate --against`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from berryscope.apps.cli.console import create_progress_bar, print_json, print_table

if TYPE_CHECKING:
    from berryscope_training.datasets import Sample
    from berryscope_training.evaluation.comparison import MetricDifference
    from berryscope_training.evaluation.inference import Evaluated

_METRIC_FORMATS = {
    "count_error": ("Count error at its own threshold", ".1%"),
    "count_error_at_best": ("Count error at its best threshold", ".1%"),
    "mature_share_rmse_at_best": ("Ripe-share error at its best threshold", ".1%"),
    "mAP50": ("mAP50", ".3f"),
    "AP50_any_berry": ("AP50 for any berry", ".3f"),
}


def print_comparison(
    models: tuple[Evaluated, Evaluated], names: list[str], samples: list[Sample], as_json: bool
) -> None:
    """Evaluate both models on `samples` and print their differences. `names` are the user's model arguments."""
    from berryscope.inference.metrics.accuracy import require_ground_truth
    from berryscope_training.evaluation.comparison import ModelPredictions, compare_models
    from berryscope_training.evaluation.inference import detect_images, find_training_images

    training_paths = find_training_images([model.spec for model in models], [sample.path for sample in samples])
    new_samples = [sample for sample in samples if sample.path not in training_paths]
    is_fair = any(len(sample.boxes) for sample in new_samples) or not training_paths
    if trained_on := len(training_paths):
        outcome = "and are left out" if is_fair else "so this proves nothing; compare on new ones"
        print(f"warning: {trained_on} of the {len(samples)} images were trained on, {outcome}", file=sys.stderr)
    samples = new_samples if is_fair else samples
    require_ground_truth(samples)

    results = []
    with create_progress_bar() as progress:
        for model in models:
            paths = progress.track([sample.path for sample in samples], description=model.spec.name)
            labels = [sample.remap_classes(model.spec.classes) for sample in samples]
            spec = model.spec
            model.disable_size_logit_offsets()
            results.append(ModelPredictions(labels, detect_images(model, paths), spec))
    differences, best_thresholds = compare_models(*results)
    if set(models[0].spec.classes) != set(models[1].spec.classes):
        del differences["mAP50"]  # a mean over other classes is a different metric

    own_thresholds = [result.spec.score_threshold for result in results]
    winners = {metric: difference.winner if is_fair else None for metric, difference in differences.items()}
    if as_json:
        metrics = {metric: _to_json(difference, winners[metric]) for metric, difference in differences.items()}
        thresholds = {"min_scores": own_thresholds, "best_min_scores": best_thresholds}
        model_labels = [model.provenance["model"] for model in models]
        print_json({"models": model_labels, "images": len(samples), "trained_on": trained_on, **thresholds, **metrics})
        return
    photo_count = len({sample.source_photo for sample in samples})
    print(f"{len(samples)} images from {photo_count} photos. The best threshold counts them without bias.")
    print_table(
        ["", *names, "difference", "95% interval", "better"],
        [
            ["Own threshold", *(f"{threshold:g}" for threshold in own_thresholds), "", "", ""],
            ["Best threshold", *(f"{threshold:g}" for threshold in best_thresholds), "", "", ""],
            *(_to_table_row(metric, difference, winners[metric], names) for metric, difference in differences.items()),
        ],
    )
    if is_fair:
        print(_format_conclusion(winners, names))


def _to_json(difference: MetricDifference, winner: int | None) -> dict[str, Any]:
    first, second, margin = difference.first, difference.second, difference.margin
    interval = None if margin is None else [round(first - second - margin, 4), round(first - second + margin, 4)]
    return {"values": [round(first, 4), round(second, 4)], "interval": interval, "better": winner}


def _to_table_row(metric: str, difference: MetricDifference, winner: int | None, names: list[str]) -> list[str]:
    title, spec = _METRIC_FORMATS[metric]
    change, margin = difference.first - difference.second, difference.margin
    interval = "too few photos" if margin is None else f"{change - margin:+{spec}} to {change + margin:+{spec}}"
    better = "unproven" if winner is None else names[winner]
    return [title, f"{difference.first:{spec}}", f"{difference.second:{spec}}", f"{change:+{spec}}", interval, better]


def _format_conclusion(winners: dict[str, int | None], names: list[str]) -> str:
    count_winner = winners["count_error"]
    other_winners = {winner for metric, winner in winners.items() if metric != "count_error" and winner is not None}
    if len(other_winners) == 2:
        return "Each model is better by some metric. Choose by the one that matters to you."
    if other_winners:
        better = other_winners.pop()
        is_miscalibrated = count_winner == 1 - better
        remark = ", but its threshold is off: run `berryscope calibrate threshold`" if is_miscalibrated else ""
        return f"{names[better]} is better by the metrics named above, and not through its threshold alone{remark}."
    if count_winner is not None:
        return (
            "No gain is shown: neither network is better, and the threshold may be all the difference. "
            f"That of {names[1 - count_winner]} fits these images less well: try `berryscope calibrate threshold`."
        )
    return "Neither model is shown to be better. More labelled photos narrow the intervals."
