import io
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from berryscope.count import PassCounter, matches_snapshot
from berryscope.count.snapshot import ARCHIVE_KEYS
from berryscope.errors import BerryscopeError
from berryscope.simulator import film, true_counts
from tests.support.passes import THRESHOLD, count_berries, feed_frames, make_row, run_counter, sum_counts


def make_snapshot_with_version(version):
    buffer = io.BytesIO()
    np.savez(buffer, version=version, positions=np.array([0.5 + 0.2j]), total=1)
    return buffer.getvalue()


@pytest.mark.parametrize(("stale_frames", "resume_frame"), [(0, 60), (0, 20), (12, 60), (12, 75), (12, 20)])
def test_resume_preserves_count_without_duplicates(simulated_pass, stale_frames, resume_frame):
    frames, _ = simulated_pass
    crashed, reference = PassCounter(THRESHOLD), run_counter(frames)
    logged = feed_frames(crashed, frames[: 60 - stale_frames])
    snapshot = crashed.snapshot()
    logged += feed_frames(crashed, frames[60 - stale_frames : 60])
    resumed = PassCounter(THRESHOLD, resume=snapshot, logged=logged)
    logged += feed_frames(resumed, (frame[:2] for frame in frames[resume_frame:])) + len(resumed.finish())
    assert logged == pytest.approx(sum_counts(reference.counts), rel=0.05)
    assert resumed.metres == pytest.approx(reference.metres, rel=0.08)
    assert not resumed.lost_tracking


def test_adjacent_plot_counts_sum_to_row_count(simulated_pass):
    frames, _ = simulated_pass
    first, reference = run_counter(frames[:60]), run_counter(frames)
    second = PassCounter(THRESHOLD, resume=first.snapshot(), same_pass=False)
    second_count = feed_frames(second, frames[60:]) + len(second.finish())
    assert sum_counts(first.counts) + second_count == pytest.approx(sum_counts(reference.counts), rel=0.03)
    assert first.metres + second.metres == pytest.approx(reference.metres, rel=0.05)
    assert second.update(*frames[-1]).track_ids.max() < 1000


def test_lost_tracking_is_restored_only_for_same_pass(simulated_pass):
    frames, _ = simulated_pass
    snapshot = run_counter(frame[:2] for frame in frames[:5] + frames[90:]).snapshot()
    assert PassCounter(THRESHOLD, resume=snapshot, same_pass=True).lost_tracking
    assert not PassCounter(THRESHOLD, resume=snapshot, same_pass=False).lost_tracking


def test_matches_snapshot_accepts_only_mapped_frames(simulated_pass):
    frames, unmapped_scene = simulated_pass[0], make_row().view(20_000)
    snapshot = run_counter(frames[:60]).snapshot()
    assert matches_snapshot(snapshot, *frames[70][:2])
    assert matches_snapshot(snapshot, *frames[10][:2])
    assert not matches_snapshot(snapshot, unmapped_scene.picture, unmapped_scene.berries)


def test_version_1_snapshot_loads_as_empty_map(simulated_pass):
    frames, snapshot = simulated_pass[0][:10], make_snapshot_with_version(1)
    resumed = PassCounter(THRESHOLD, resume=snapshot, logged=40)
    assert feed_frames(resumed, frames) + len(resumed.finish()) == count_berries(frames)
    assert not matches_snapshot(snapshot, *frames[0][:2])


def test_corrupt_or_newer_snapshot_raises(simulated_pass):
    snapshot = run_counter(simulated_pass[0][:5]).snapshot()
    for corrupt in (snapshot[:-50], snapshot[:2000] + b"x" * 500 + snapshot[2500:], b"invalid"):
        with pytest.raises(BerryscopeError, match="corrupt"):
            PassCounter(THRESHOLD, resume=corrupt)
    with pytest.raises(BerryscopeError, match="newer"):
        PassCounter(THRESHOLD, resume=make_snapshot_with_version(3))


def test_released_snapshot_resumes_without_recounting():
    """The file is from commit 57f7ed4, which tracked positions 0 to 380 of this row and reported 17 berries."""
    snapshot = Path(__file__).with_name("snapshot-version-2.npz").read_bytes()
    counter = PassCounter(THRESHOLD, resume=snapshot, logged=17)
    scenes = list(film(make_row(seed=7), range(0, 800, 20)))
    assert 17 + sum_counts(counter.counts) == pytest.approx(sum_counts(true_counts(scenes[:20])), abs=3)
    for scene in scenes[20:]:
        counter.update(scene.picture, scene.berries)
    assert 17 + sum_counts(counter.counts) == pytest.approx(sum_counts(true_counts(scenes)), abs=3)
    assert counter.metres == pytest.approx(0.8224, rel=0.01)
    assert not counter.lost_tracking

    with np.load(io.BytesIO(snapshot)) as released, np.load(io.BytesIO(counter.snapshot())) as current:
        assert all(released[key].dtype == current[key].dtype for key in released)


def test_every_state_field_has_archive_key():
    for part_class, keys in ARCHIVE_KEYS.items():
        assert {field.name for field in fields(part_class)} - {"berry_map", "odometer", "tracks", "pose"} == set(keys)
