"""Segments and repeats, told apart by capture times and berry signatures."""

from datetime import datetime, timedelta, timezone
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from berryscope.analysis.totals import assign_usage_states, compute_plot_totals
from berryscope.count import FrameFeatures, PassCounter
from berryscope.count.signature import SignatureBuilder
from berryscope.storage.log import Observation
from tests.support.passes import THRESHOLD, make_pass

START, FPS, FRAME_COUNT = datetime(2027, 7, 1, 9, tzinfo=timezone.utc), 5, 60


@cache
def extract_features(seed=0, is_reversed=False, **options):
    positions = range(24 * FRAME_COUNT, 0, -24) if is_reversed else range(0, 24 * FRAME_COUNT, 24)
    frames, _ = make_pass(positions, seed=seed, **options)
    return [FrameFeatures.from_image(*frame, None, None).to_compact() for frame in frames]


@cache
def count_frames(start, stop, **options):
    counter, builder = PassCounter(THRESHOLD), SignatureBuilder()
    for features in extract_features(**options)[start:stop]:
        tracked = counter.track_frame(features)
        builder.add_frame(features.measurements, tracked.track_ids)
        builder.add_berries(tracked.counted)
    builder.add_berries(counter.finish())
    return {"counts": counter.counts, "metres": counter.metres, "signature": builder.to_text()}


def record_pass(start=0, stop=FRAME_COUNT, at_s=None, plot="A", fields=(), **options):
    """Return frames `start` to `stop` of a row as a pass that began at `at_s`, by default with frame `start`."""
    name, time = f"{start}-{stop}-{at_s}-{options}", START + timedelta(seconds=start / FPS if at_s is None else at_s)
    values = count_frames(start, stop, **options) | {"duration_s": (stop - start - 1) / FPS} | dict(fields)
    return Observation(name, "pass", "rig", plot, "left", time, time.date(), segment_ids=(name,), **values)


def summarize_passes(*passes):
    (total,) = compute_plot_totals(passes)
    return sum(total.counts.values()), total.pass_count, total.incomplete_reasons


def expect_whole_count(pass_count=1):
    return pytest.approx(record_pass().total, rel=0.05), pass_count, ()


@pytest.mark.parametrize("seed", range(8))
def test_splitting_at_any_frames_in_any_order_keeps_the_total(seed):
    rng = np.random.default_rng(seed)
    cuts = [[1], [FRAME_COUNT - 1]][seed] if seed < 2 else sorted(rng.choice(FRAME_COUNT - 1, 1 + seed % 2, False) + 1)
    segments = [record_pass(start, stop) for start, stop in pairwise([0, *map(int, cuts), FRAME_COUNT])]
    rng.shuffle(segments)
    assert summarize_passes(*segments) == expect_whole_count()
    assert compute_plot_totals(segments)[0].distance_m == pytest.approx(record_pass().metres, rel=0.15)
    assert {state for _, state in assign_usage_states(segments)} == {"used"}


@pytest.mark.parametrize(("first_at_s", "second_start", "second_at_s"), [(0, 30, 0), (900, 30, 0), (0, 22, 300)])
def test_shared_berries_join_segments_without_adjoining_times(first_at_s, second_start, second_at_s):
    segments = record_pass(0, 30, first_at_s), record_pass(second_start, at_s=second_at_s)
    assert summarize_passes(*segments) == expect_whole_count()


def test_adjoining_times_join_segments_with_few_berries():
    segments = record_pass(0, 30, density=0.15), record_pass(30, density=0.15)
    assert summarize_passes(*segments) == (pytest.approx(record_pass(density=0.15).total, abs=2), 1, ())


@pytest.mark.parametrize("at_s", [FRAME_COUNT / FPS, 600])
def test_return_pass_is_a_repeat_even_if_times_adjoin(at_s):
    assert summarize_passes(record_pass(), record_pass(at_s=at_s, is_reversed=True, shake=1)) == expect_whole_count(2)


def test_split_pass_is_one_repeat_beside_a_whole_one():
    assert summarize_passes(record_pass(0, 30), record_pass(30), record_pass(at_s=600)) == expect_whole_count(2)


def test_false_start_does_not_flag_the_pass_after_it():
    false_start = record_pass(0, 1, fields={"partial": ("cut_short",)})
    assert summarize_passes(false_start, record_pass(at_s=1)) == expect_whole_count()


def test_passes_of_different_berries_are_flagged_and_not_averaged():
    other_row = record_pass(at_s=600, seed=1)
    assert summarize_passes(record_pass(), other_row) == (other_row.total, 1, ("different_berries",))
    assert summarize_passes(record_pass(0, 5), record_pass(35, at_s=600))[1:] == (1, ("different_berries",))


def test_passes_without_a_plot_are_joined_only_if_times_adjoin():
    assert summarize_passes(record_pass(0, 30, plot=None), record_pass(30, plot=None)) == expect_whole_count()
    assert len(compute_plot_totals([record_pass(0, 30, plot=None), record_pass(30, at_s=600, plot=None)])) == 2


@pytest.mark.parametrize("signature", [None, "", "AAAA", "not Base64 \u00e9", "/" * 16 + "/" * 800])
def test_missing_or_malformed_signature_is_no_evidence(signature):
    assert summarize_passes(
        record_pass(), record_pass(at_s=600, fields={"signature": signature})
    ) == expect_whole_count(2)
