"""`berryscope evaluate`."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from berryscope.apps.cli.console import create_app, create_progress_bar, print_json, print_table
from berryscope.apps.cli.options import BackendOption, JsonOption, LicenseOption, MinScoreOption, PrecisionOption
from berryscope.errors import BerryscopeError
from berryscope_training.cli.comparison import print_comparison

if TYPE_CHECKING:
    from berryscope_training.evaluation import EvaluationResult
    from berryscope_training.evaluation.inference import Evaluated

app = create_app()


@app.command()
def evaluate(
    data: Annotated[list[Path] | None, typer.Argument(help="Labelled photos: YOLO, COCO, VOC or LabelMe.")] = None,
    model: Annotated[
        str | None,
        Option(help="A checkpoint, bundle, shipped model or COCO results file. Default: the active one."),
    ] = None,
    against: Annotated[
        str | None, Option(help="Compare with this model, each also at its best threshold, with intervals.")
    ] = None,
    split: Annotated[
        Literal["train", "val", "test", "all"] | None, Option(help="Default: val, else test, else all.")
    ] = None,
    class_map: Annotated[list[str] | None, Option("--class", help="NAME=MATURITY, or NAME=ignore.")] = None,
    min_score: MinScoreOption = None,
    backend: BackendOption = None,
    precision: PrecisionOption = None,
    as_json: JsonOption = False,
    licence: LicenseOption = False,
) -> None:
    """Measure a model against labels: precision, recall, AP, count error and ripe-share error. Or compare two."""
    from berryscope.apps.cli.licence import print_license_and_exit
    from berryscope_training.datasets import load_samples, parse_class_map
    from berryscope_training.evaluation import EVAL_SCORE_THRESHOLD
    from berryscope_training.evaluation.coco_results import read_coco_results
    from berryscope_training.evaluation.inference import evaluate_model, find_training_images
    from berryscope_training.evaluation.model_loading import open_model

    if licence:
        print_license_and_exit(model)
    if not data:
        raise BerryscopeError("no data to evaluate on; pass a data.yaml, a COCO file or a directory with labels")
    samples = load_samples(data, parse_class_map(class_map), split)
    detection_threshold = EVAL_SCORE_THRESHOLD if min_score is None else min(EVAL_SCORE_THRESHOLD, min_score)

    def open_evaluated(name: str | None) -> AbstractContextManager[Evaluated]:
        if name and name.lower().endswith(".json"):
            return nullcontext(read_coco_results(Path(name), data, samples, parse_class_map(class_map)))
        return open_model(name, backend, precision, detection_threshold)

    if against:
        if min_score is not None:
            raise BerryscopeError("--against uses each model's own threshold, and its best one; remove --min-score")
        with open_evaluated(model) as first, open_evaluated(against) as second:
            print_comparison((first, second), [model or first.spec.name, against], samples, as_json)
        return
    with open_evaluated(model) as loaded, create_progress_bar() as progress:
        threshold = loaded.spec.score_threshold if min_score is None else min_score
        result = evaluate_model(loaded, samples, threshold, lambda items: progress.track(items, description="Images"))
    training_count = len(find_training_images([loaded.spec], [sample.path for sample in samples]))
    if as_json:
        # The key `precision` is taken by the metric of that name.
        header = {key: loaded.provenance[key] for key in ("model", "backend")} | {"model_precision": loaded.precision}
        inputs = {"images": len(samples), "trained_on": training_count, "min_score": threshold}
        print_json({**header, **inputs, **result.to_metrics()})
    else:
        title = f"{loaded.provenance['model']} ({', '.join(filter(None, (loaded.backend, loaded.precision)))})"
        _print_evaluation(result, f"{title} on {len(samples)} images, counting from a score of {threshold:g}")
    if training_count:
        warning = f"warning: the model was trained on {training_count} of these {len(samples)} images"
        print(f"{warning}, so it looks better than it is; measure on new ones", file=sys.stderr)


def _print_evaluation(result: EvaluationResult, heading: str) -> None:
    from berryscope.detections import MATURITIES

    metrics = result.to_metrics()
    tables = {"": result.box_ap} | ({"mask ": result.mask_ap} if result.mask_ap else {})
    rows = []
    for name in (*result.box_ap, "all"):
        column, suffix = (slice(None), "") if name == "all" else (MATURITIES.index(name), f"_{name}")
        values: list[float | None] = [metrics[f"{metric}{suffix}"] for metric in ("precision", "recall", "f1")]
        for by_class in tables.values():
            aps = [ap for class_name, ap in by_class.items() if name in (class_name, "all")]
            values += [sum(ap[part].mean() for ap in aps) / len(aps) if aps else None for part in (0, ...)]
        counts = (table[:, column].sum() for table in (result.target_counts, result.predicted_counts))
        rows.append([name, *counts, *(None if value is None else f"{value:.3f}" for value in values)])
    ap_columns = [f"{kind}{ap}" for kind in tables for ap in ("AP50", "AP50-95")]
    print(heading)
    print_table(["class", "labelled", "found", "precision", "recall", "F1", *ap_columns], rows)
    print(f"Count error: {metrics['count_error']:.1%} per image, {metrics['count_bias']:+.1%} in total")
    print(f"Ripe-share error: {metrics['mature_share_rmse'] * 100:.1f} points (RMSE over images with berries)")
    print(f"AP50 for a berry of any class: {metrics['AP50_any_berry']:.3f}")
