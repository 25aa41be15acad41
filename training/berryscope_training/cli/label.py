"""`berryscope label`."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from berryscope.apps.cli.console import create_app, create_progress_bar, print_error, print_note, show_steps
from berryscope.apps.cli.licence import print_license_and_exit
from berryscope.apps.cli.options import BackendOption, LicenseOption, MinScoreOption
from berryscope.bundles.shipped import format_shipped_names
from berryscope.errors import BerryscopeError

if TYPE_CHECKING:
    import numpy as np

    from berryscope.bundles.manifest import Task
    from berryscope_training.data.labeling.drafts import DraftWriter

DEFAULT_LIMIT = 50

app = create_app()


@app.callback(no_args_is_help=True)
def label() -> None:
    """Model-assisted labelling: masks for your boxes, or drafts to correct."""


@app.command()
def masks(
    data: Annotated[Path, typer.Argument(help="Photos labelled with boxes: YOLO, COCO, Pascal VOC or LabelMe.")],
    out: Annotated[Path, Option(file_okay=False, help="A directory for the COCO files, one for each split.")],
    class_map: Annotated[list[str] | None, Option("--class", help="NAME=MATURITY, or NAME=ignore.")] = None,
    sam: Annotated[str, Option(help="A SAM 2 model: its name on Hugging Face, or its directory.")] = (
        "facebook/sam2.1-hiera-small"
    ),
    device: Annotated[str | None, Option(help="Where SAM runs: cpu, or a GPU index. Default: GPU 0, else cpu.")] = None,
) -> None:
    """Make model-labelled masks for boxes with SAM. Berries that already have a polygon keep it."""
    from berryscope.pictures import read_picture
    from berryscope_training.data.labeling.writers import mask_to_polygons, write_coco
    from berryscope_training.datasets import load_samples, parse_class_map
    from berryscope_training.datasets.formats import read_annotations

    splits = {annotation.image_path: annotation.split for annotation in read_annotations(data)[0]}
    files = defaultdict(list)
    for sample in load_samples(data, parse_class_map(class_map), "all"):
        files[out / (f"masks_{splits[sample.path]}.json" if splits[sample.path] else "masks.json")].append(sample)
    if existing := [path for path in files if path.exists()]:
        raise BerryscopeError(f"{existing[0]}: exists already; delete it, or choose another --out")
    out.mkdir(parents=True, exist_ok=True)

    from berryscope_training.data.labeling.sam import SamMaskPredictor
    from berryscope_training.engine.initialization import select_devices

    predict_masks = SamMaskPredictor(sam, select_devices(device)[0])
    for path, samples in files.items():
        has_mask = []
        with create_progress_bar() as progress:
            for index, sample in enumerate(progress.track(samples, description=path.name)):
                parts = list(sample.polygons or [[] for _ in sample.boxes])
                if rows := [row for row, polygons in enumerate(parts) if not polygons]:
                    predicted = predict_masks(read_picture(sample.path), sample.boxes[rows])
                    for row, mask in zip(rows, predicted, strict=True):
                        parts[row] = mask_to_polygons(mask, tolerance=0.005)
                        has_mask.append(bool(parts[row]))
                samples[index] = replace(sample, polygons=parts)
        write_coco(path, samples, f"Boxes and classes as given. {sum(has_mask)} masks are model-labelled by {sam}.")
        print(f"Wrote {path}: {sum(has_mask)} model-labelled masks; {has_mask.count(False)} boxes got none")
    print(f"Next: berryscope train {out} --model hppem-edge")


@app.command()
def draft(
    paths: Annotated[list[Path] | None, typer.Argument(help="Images, videos, directories or field logs.")] = None,
    out: Annotated[Path | None, Option(file_okay=False, help="Default, for images only: beside each one.")] = None,
    limit: Annotated[
        int | None,
        Option(min=1, max=5000, help=f"Draft only the most useful. Default: {DEFAULT_LIMIT} of videos and logs."),
    ] = None,
    boxes: Annotated[bool, Option("--boxes", help="Draft boxes with the detector, rather than polygons.")] = False,
    min_score: MinScoreOption = None,
    model: Annotated[
        str | None,
        Option(
            help=f"The drafting model: a bundle directory or {format_shipped_names()}. "
            "Default: the segmenter in use; with --boxes, which needs a detector, the detector."
        ),
    ] = None,
    backend: BackendOption = None,
    licence: LicenseOption = False,
) -> None:
    """Write the model's detections as LabelMe files to correct. Existing files are never replaced."""
    if licence:
        print_license_and_exit(model, "detect" if boxes else "segment")
    if not paths:
        raise typer.BadParameter("expected at least one image, video, directory or log", param_hint="PATHS")

    from berryscope.bundles.bundle import Bundle
    from berryscope.inference.detector import Detector
    from berryscope.segment import Segmenter
    from berryscope_training.data.labeling.drafts import DraftWriter

    photos, footage = ([], paths) if limit else _split_photos_and_footage(paths, out)
    if footage and not out:
        raise BerryscopeError("the selected frames need their own directory; pass one as --out")
    task: Task = "detect" if boxes else "segment"
    bundle = Bundle.open(model) if model and not boxes else Bundle.open_for_task(model, task)
    model_class = Detector if bundle.manifest.task == "detect" else Segmenter
    with model_class(bundle, backend, None, min_score) as loaded_model:
        writer = DraftWriter(loaded_model)
        failed = _draft_photos(writer, photos, out)
        if footage and out:
            failed |= _draft_informative_frames(writer, footage, out, limit or DEFAULT_LIMIT)
    print(f"Wrote {writer.draft_count} model-labelled drafts. Correct them in LabelMe before training on them.")
    if writer.draft_count and writer.license:
        print(f"Weights trained on them take on the licence of {bundle.manifest.name}: {writer.license}")
    raise typer.Exit(failed)


def _split_photos_and_footage(paths: list[Path], output_directory: Path | None) -> tuple[list[Path], list[Path]]:
    """Return the photos, which are all drafted, and the videos and logs, of which only selected frames are."""
    from berryscope.pictures import format_skip_warnings, list_files
    from berryscope_training.data.footage import is_field_log
    from berryscope_training.data.labeling.drafts import list_drafted_frames

    logs = list(filter(is_field_log, paths))
    drafted = {file.resolve() for file in list_drafted_frames(output_directory).values()} if output_directory else ()
    files = list_files(path for path in paths if path not in logs)
    photos = [file.path for file in files if file.kind in ("picture", "refused") and file.path.resolve() not in drafted]
    videos = [file for file in files if file.kind == "video"]
    skipped = [file for file in files if file.kind == "other" and file.path.suffix.lower() not in (".json", ".txt")]
    if photos and not output_directory:
        skipped += [video._replace(reason="is a video, whose frames need --out") for video in videos]
        videos = []
    for note in format_skip_warnings(skipped):
        print_note(note)
    if not (photos or videos or logs):
        raise BerryscopeError(f"{', '.join(map(str, paths))}: no images or videos found; pass a directory with some")
    return photos, [*logs, *(video.path for video in videos)]


def _draft_photos(writer: DraftWriter, photos: list[Path], output_directory: Path | None) -> bool:
    """Write a draft for each photo that has none. Returns whether any file could not be read."""
    from berryscope.apps.cli.batch import open_image_batch

    files = {path: path.with_suffix(".json") for path in photos}
    if output_directory and photos:
        root = os.path.commonpath([path.parent.resolve() for path in photos])
        files = {path: output_directory / path.parent.resolve().relative_to(root) / files[path].name for path in files}
    if duplicates := [file for file, count in Counter(files.values()).items() if count > 1]:
        raise BerryscopeError(f"{duplicates[0]}: would be the label file of two images; rename one")
    for file in filter(Path.exists, files.values()):
        print_note(f"{file}: exists, and is left as it is")
    if not (pending := [path for path, file in files.items() if not file.exists()]):
        return False
    batch = open_image_batch(pending)
    for path, image in batch:
        writer.write(files[path], path, image)
    return batch.has_errors


def _draft_informative_frames(writer: DraftWriter, paths: list[Path], output_directory: Path, limit: int) -> bool:
    """Draft up to `limit` frames, and return whether anything failed.

    Frames are ranked by the uncertainty of the detector in use, since that is the model to be trained.
    """
    from berryscope.inference.detector import Detector
    from berryscope.inference.metrics.active_learning import compute_uncertainty
    from berryscope_training.data.footage import select_frames
    from berryscope_training.data.labeling.drafts import list_drafted_frames, save_ranked_frames

    errors: list[BerryscopeError] = []
    drafted = list_drafted_frames(output_directory)
    with Detector(profile=None) as detector, show_steps("Selecting frames"):

        def score_image(bgr: np.ndarray) -> float:
            return compute_uncertainty(detector.detect(bgr), detector.min_score)

        candidates = select_frames(paths, limit, score_image, drafted, errors.append)
    for error in errors:
        print_error(str(error))
    if not candidates:
        print_error(f"{', '.join(map(str, paths))}: has no frames to draft that are unlike those in {output_directory}")
        return True
    with create_progress_bar() as progress:
        for file, image in save_ranked_frames(progress.track(candidates, description="Drafting"), output_directory):
            writer.write(file.with_suffix(".json"), file, image)
    print(f"Chose {len(candidates)} frames. In {output_directory} they are numbered from the most useful.")
    return bool(errors)
