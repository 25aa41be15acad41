import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope import Detections, Detector
from berryscope.bundles.manifest import ModelSpec
from berryscope.recipe import InferenceConfig

SPEC = ModelSpec(name="test", task="detect", architecture="blbe-n", classes=("mature",), score_threshold=0.3)
SPEC_WITH_OFFSETS = SPEC.model_copy(update={"size_shifts": ((20.0, 1.0), (40.0, 0.0))})


class FakePipeline:
    """A pipeline that returns `berries`, a list of (size, score), for any image."""

    backend, precision = "fake", "fp32"

    def __init__(self, config, berries):
        self.config = config
        sizes, scores = np.array(sorted(berries, key=lambda berry: -berry[1]), np.float32).reshape(-1, 2).T
        boxes = sizes[:, None] * np.array([0, 0, 1, 1], np.float32)
        self._detections = Detections(boxes, scores, np.zeros(len(sizes), np.intp))[scores >= config.min_raw_score]

    def submit(self, bgr):
        return lambda: self._detections


def detect_berries(spec, berries, min_score=None):
    config = InferenceConfig(spec, spec.score_threshold if min_score is None else min_score)
    return Detector.from_pipeline(FakePipeline(config, berries), "fake").detect(np.zeros((640, 640, 3), np.uint8))


def test_offset_applies_only_when_typical_size_is_small():
    low_score = [(18, 0.2)] * 5
    assert len(detect_berries(SPEC, [(18, 0.6)] * 10 + low_score)) == 10
    assert len(detect_berries(SPEC_WITH_OFFSETS, [(18, 0.6)] * 10 + low_score)) == 15
    assert len(detect_berries(SPEC_WITH_OFFSETS, [(60, 0.6)] * 10 + low_score)) == 10


def test_single_low_score_box_gets_no_offset():
    assert len(detect_berries(SPEC_WITH_OFFSETS, [(18, 0.2)])) == 0


@given(st.lists(st.tuples(st.integers(6, 150), st.floats(0.01, 1)), max_size=30), st.floats(0.05, 0.9))
def test_higher_threshold_returns_prefix_of_detections(berries, min_score):
    unfiltered, filtered = (
        detect_berries(SPEC_WITH_OFFSETS, berries, 0.01),
        detect_berries(SPEC_WITH_OFFSETS, berries, min_score),
    )
    assert filtered.scores == pytest.approx(unfiltered.scores[: len(filtered)], abs=1e-6)
    assert (unfiltered.scores[len(filtered) :] < min_score + 1e-6).all()


@pytest.mark.parametrize(("sizes", "too_small"), [([12] * 9, True), ([12, 40, 40], False), ([12], False), ([], False)])
def test_too_small_flag(sizes, too_small):
    assert detect_berries(SPEC, [(size, 0.9) for size in sizes]).to_json()["too_small"] is too_small
