"""From video files to totals: the pipeline records the evidence that tells segments from repeats."""

import pytest

from berryscope import stream
from tests.support.cameras import encode_video
from tests.support.fake_stream import GroundTruthDetector, read_plot_days, simulate_scenes


def test_renamed_chapters_add_up_and_other_berries_are_flagged(tmp_path):
    scenes, other_scenes = simulate_scenes(45), simulate_scenes(45, seed=1)
    detector = GroundTruthDetector(scenes + other_scenes)
    recordings = [
        ("split", scenes[15:], "14:00:01"),
        ("split", scenes[:15], "14:00:00"),
        ("whole", scenes, "15:00:00"),
        ("mixed", scenes, "16:00:00"),
        ("mixed", other_scenes, "16:10:00"),
    ]
    for number, (plot, frames, clock) in enumerate(recordings):
        images, tags = (scene.picture for scene in frames), {"creation_time": f"2026-06-14T{clock}Z"}
        encode_video(path := tmp_path / f"{plot}_{number}.mp4", images, tags=tags)
        with stream(path, plot=plot, side="left", log=tmp_path / "log", detector=detector) as pipeline:
            list(pipeline)
    mixed, split, whole = read_plot_days(tmp_path / "log")
    assert sum(split.counts.values()) == pytest.approx(sum(whole.counts.values()), abs=3)
    assert (split.pass_count, split.incomplete_reasons, mixed.incomplete_reasons) == (1, (), ("different_berries",))
