"""`berryscope train`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from berryscope.apps.cli.console import create_app, print_table
from berryscope.errors import BerryscopeError

app = create_app()
_BLBE = "YOLO-BLBE only"
_SUMMARY_METRICS = ("mAP50", "mAP50_95", "precision", "recall", "count_error")


@app.command()
def train(
    data: Annotated[
        list[Path] | None, typer.Argument(help="Labelled photos: YOLO, COCO, Pascal VOC or LabelMe.")
    ] = None,
    model: Annotated[
        Literal["blbe-n", "blbe-s", "blbe-teacher", "hppem-edge", "hppem"],
        Option(help="The architecture to train, not a bundle: --start-from sets the initial weights."),
    ] = "blbe-n",
    out: Annotated[Path | None, Option(help="The run's directory. Default: runs/MODEL.")] = None,
    class_map: Annotated[list[str] | None, Option("--class", help="NAME=MATURITY, or NAME=ignore.")] = None,
    classes: Annotated[int, Option(min=2, max=3, help="With 2, semi-mature counts as immature.")] = 3,
    also: Annotated[list[Path] | None, Option(help="More photos to train on, but never to measure on.")] = None,
    berry_free: Annotated[
        list[Path] | None, Option(help="Images without any berry, such as soil, crates, nets and tools. No labels.")
    ] = None,
    hold_out: Annotated[
        float | None,
        Option(min=0.01, max=0.5, help="Fit the threshold on this fraction of the train split, not on val."),
    ] = None,
    start_from: Annotated[
        str | None, Option(help="Initial weights: a shipped model, bundle, run or checkpoint.")
    ] = None,
    epochs: Annotated[int | None, Option(min=1, help="Default: fitted to the photos.")] = None,
    minutes: Annotated[float | None, Option(min=0.01, help="Train for this long instead.")] = None,
    batch: Annotated[int | None, Option(min=2, help="Crops per step, over all GPUs.")] = None,
    learning_rate: Annotated[float | None, Option(min=0, help="Default: the architecture's.")] = None,
    device: Annotated[
        str | None, Option(help="Where to train: cpu, or GPU indices such as 0,1. Default: GPU 0, else cpu.")
    ] = None,
    workers: Annotated[int, Option(min=0, help="Loader processes for each GPU.")] = 8,
    seed: Annotated[int, Option(help="Also selects the held-out photos.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Continue the interrupted run in --out.")] = False,
    backbone: Annotated[Path | None, Option(help="A pretrained backbone's file, in place of its download.")] = None,
    licence: Annotated[str | None, Option(help="The licence of the photos, which the bundle will state.")] = None,
    enhance: Annotated[
        bool | None, Option(help="Apply I-MSRCR. Default: as --start-from, else yes.", rich_help_panel=_BLBE)
    ] = None,
    composites: Annotated[
        bool, Option("--composites", help="Paste enhanced fruit on plain backgrounds.", rich_help_panel=_BLBE)
    ] = False,
    teacher: Annotated[str | None, Option(help="A model to distill from.", rich_help_panel=_BLBE)] = None,
    unlabeled: Annotated[
        list[Path] | None, Option(help="Images without labels, which the teacher labels.", rich_help_panel=_BLBE)
    ] = None,
    box_loss: Annotated[Literal["alpha-eiou", "ciou"], Option(help="For boxes.", rich_help_panel=_BLBE)] = "alpha-eiou",
    compile: Annotated[
        bool, Option("--compile", help="Use torch.compile: a slow start, then faster.", rich_help_panel=_BLBE)
    ] = False,
    crop: Annotated[
        int | None, Option(min=64, max=2048, help="Size of the training crops in pixels. Default: smaller on a CPU.")
    ] = None,
    simulated: Annotated[int, Option(min=0, help="Number of simulated images to add.")] = 0,
) -> None:
    """Train a model on labelled photos."""
    from berryscope.bundles.checkpoint_paths import CHECKPOINT_FILE, find_checkpoint
    from berryscope_training.engine.options import TrainOptions

    options = TrainOptions(
        architecture=model,
        out=out or Path("runs", model),
        data=tuple(path.resolve() for path in data or ()),
        also=tuple(path.resolve() for path in also or ()),
        berry_free=tuple(path.resolve() for path in berry_free or ()),
        unlabeled=tuple(path.resolve() for path in unlabeled or ()),
        class_map=tuple(class_map or ()),
        classes=classes,
        hold_out=hold_out,
        licence=licence,
        start_from=find_checkpoint(start_from).resolve() if start_from else None,
        backbone=backbone and backbone.resolve(),
        epochs=epochs,
        minutes=minutes,
        batch=batch,
        learning_rate=learning_rate,
        device=device,
        workers=workers,
        seed=seed,
        resume=resume,
        enhance=enhance,
        composites=composites,
        teacher=find_checkpoint(teacher).resolve() if teacher else None,
        box_loss=box_loss,
        compile=compile,
        crop=crop,
        simulated=simulated,
    )
    if resume:
        options = options.load_for_resume()
    elif not data:
        raise typer.BadParameter("pass labelled photos to train on", param_hint="DATA")
    elif (options.out / CHECKPOINT_FILE).exists():
        raise BerryscopeError(f"{options.out}: contains a run; add --resume to continue it, or choose another --out")
    options.validate_options()

    from berryscope_training.checkpoint import read_spec
    from berryscope_training.engine.data_selection import select_training_data
    from berryscope_training.engine.score_calibration import FALSE_POSITIVES_METRIC
    from berryscope_training.engine.train import train as run

    dataset = select_training_data(options)
    if not resume:
        options.save()
    path = run(dataset, options)

    spec = read_spec(path)
    metrics = [spec.score_threshold, *(spec.accuracy.get(name) for name in _SUMMARY_METRICS)]
    print_table(("threshold", *_SUMMARY_METRICS), [metrics], title=f"On {len(dataset.val)} held-out images")
    if FALSE_POSITIVES_METRIC in spec.accuracy:
        print(f"False berries in a held-out berry-free image: {spec.accuracy[FALSE_POSITIVES_METRIC]}")
    print(f"Wrote {path}. Licence of the weights: {spec.licence}")
    print(f"Next: berryscope evaluate OTHER-PHOTOS --model {options.out}, then berryscope export {options.out}")
