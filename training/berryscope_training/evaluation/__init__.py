"""Evaluation of detections against labels, and score threshold fitting. Needs no torch."""

from berryscope.inference.metrics.accuracy import EVAL_SCORE_THRESHOLD
from berryscope_training.evaluation.metrics import EvaluationResult, evaluate_predictions
from berryscope_training.evaluation.threshold import fit_unbiased_threshold

__all__ = ["EVAL_SCORE_THRESHOLD", "EvaluationResult", "evaluate_predictions", "fit_unbiased_threshold"]
