"""Post-training calibration on validation images: class balance, score threshold and size offsets."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import Detections
from berryscope.pictures import read_picture
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.datasets import Dataset, Sample
from berryscope_training.evaluation import EVAL_SCORE_THRESHOLD, evaluate_predictions, fit_unbiased_threshold
from berryscope_training.evaluation.size_offsets import fit_threshold_and_size_offsets
from berryscope_training.models.blbe.class_balance import balance_classes
from berryscope_training.models.torch_runner import open_checkpoint

FALSE_POSITIVES_METRIC = "false_berries_per_picture"


def validate_checkpoint(checkpoint: Checkpoint, device: str, val_samples: Sequence[Sample]) -> ModelSpec:
    """Return the spec with the unbiased score threshold for `val_samples`, and the metrics at that threshold."""
    samples = [sample.remap_classes(checkpoint.spec.classes) for sample in val_samples]
    with open_checkpoint(checkpoint, EVAL_SCORE_THRESHOLD, device) as model:
        predictions = [model.detect(read_picture(sample.path)) for sample in samples]
    spec = checkpoint.spec.model_copy(update={"score_threshold": fit_unbiased_threshold(samples, predictions)})
    return _attach_metrics(spec, samples, predictions)


def calibrate_checkpoint(
    checkpoint: Checkpoint, dataset: Dataset, device: str, backgrounds: Sequence[Sample] = ()
) -> Checkpoint:
    """Return `checkpoint` calibrated on `dataset.val`. False positives are counted on the berry-free `backgrounds`."""
    # A small validation set cannot show which class is underpredicted.
    if checkpoint.spec.task == "detect" and not dataset.calibration_samples:
        checkpoint = balance_classes(replace(checkpoint, spec=validate_checkpoint(checkpoint, device, dataset.val)))
    samples = [sample.remap_classes(checkpoint.spec.classes) for sample in (*dataset.val, *dataset.calibration_samples)]
    with open_checkpoint(checkpoint, EVAL_SCORE_THRESHOLD, device) as model:
        spec, predictions = fit_threshold_and_size_offsets(checkpoint.spec, samples, model.detect)
    val_count = len(dataset.val)
    checkpoint = replace(checkpoint, spec=_attach_metrics(spec, samples[:val_count], predictions[:val_count]))
    if backgrounds:
        with open_checkpoint(checkpoint, device=device) as model:
            false_positives = fmean(len(model.detect(read_picture(sample.path))) for sample in backgrounds)
        checkpoint.spec.accuracy[FALSE_POSITIVES_METRIC] = round(false_positives, 4)
    return checkpoint


def _attach_metrics(spec: ModelSpec, samples: Sequence[Sample], predictions: Sequence[Detections]) -> ModelSpec:
    metrics = evaluate_predictions(samples, predictions, spec.score_threshold).to_metrics()
    return spec.model_copy(update={"accuracy": {"measured_on": "photos held out of training", **metrics}})
