"""Choosing the frames to label, and drafting them."""

import json

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope import BerryscopeError, Detections
from berryscope.inference.metrics.active_learning import (
    compute_color_descriptor,
    compute_uncertainty,
    select_informative_frames,
)
from berryscope.pictures import encode_jpeg, read_picture, write_picture
from berryscope.storage.sync.directory import prepare_directory
from berryscope_training.data import footage
from berryscope_training.data.footage import select_frames
from berryscope_training.datasets import LICENSE_FILE, load_samples
from tests.support.command import run_berryscope
from tests.support.field_logs import open_log
from tests.support.patches import VERSION_1_BUNDLE, make_patch_image


def make_scene(seed):
    return make_patch_image(seed)[0] // 3 + 80


def write_video(path, seeds):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mpeg4", 10, width=128, height=128, bit_rate=4_000_000)
        for seed in seeds:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(make_scene(seed), "bgr24")))
        video.mux(stream.encode())
    return path


def identify_scene(image, seeds=range(6)):
    return min(seeds, key=lambda seed: np.abs(make_scene(seed).astype(int) - image).mean())


def test_uncertainty_rises_with_scores_near_threshold():
    def rate_scores(*scores):
        return compute_uncertainty(
            Detections(np.zeros((len(scores), 4)), np.array(scores), np.zeros(len(scores), int)), 0.3
        )

    assert 0 == rate_scores() < rate_scores(*[0.95] * 50) < rate_scores(0.35) < rate_scores(*[0.35] * 20) < 1


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0, 1)), min_size=1, max_size=20))
def test_selection_starts_with_most_uncertain_and_covers_all_scenes(frames):
    seeds, uncertainties = zip(*frames, strict=True)
    order = select_informative_frames([compute_color_descriptor(make_scene(seed)) for seed in seeds], 99, uncertainties)
    assert sorted(order) == list(range(len(frames))) and uncertainties[order[0]] == pytest.approx(max(uncertainties))
    assert {seeds[index] for index in order[: len(set(seeds))]} == set(seeds)


def test_distinct_frames_are_selected_and_corrupt_file_is_reported(tmp_path):
    write_video(tmp_path / "walk.mp4", [0] * 12 + [1, 2] + [3] * 12)
    write_picture(tmp_path / "photo.png", make_scene(4))
    (tmp_path / "cut.mp4").write_bytes(b"\0" * 100)
    errors = []
    candidates = select_frames([tmp_path], 5, on_error=errors.append)
    assert [
        identify_scene(candidate.image)
        for candidate in sorted(candidates, key=lambda candidate: candidate.sequence_index)
    ] == [4, 0, 1, 2, 3]
    assert len(errors) == 1 and "cut.mp4" in str(errors[0])


def test_long_video_is_subsampled_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "_MIN_CANDIDATES", 1)
    video, scored_images = write_video(tmp_path / "walk.mp4", np.arange(120) // 40), []
    candidates = select_frames([video], 3, lambda image: scored_images.append(image) or 0.5)
    assert len(scored_images) <= 13 and {identify_scene(candidate.image) for candidate in candidates} == {0, 1, 2}


def test_second_draft_run_adds_only_new_scenes(tmp_path):
    write_picture(tmp_path / "photo.png", make_scene(4))
    write_video(tmp_path / "walk.mp4", [0] * 5 + [1] * 5)
    command = ("label", "draft", tmp_path, "--model", VERSION_1_BUNDLE, "--out", tmp_path / "drafts")
    assert "Wrote 3 " in run_berryscope(*command).stdout
    write_video(tmp_path / "again.mp4", [1] * 5 + [2] * 5)
    assert "Wrote 1 " in run_berryscope(*command).stdout
    assert identify_scene(read_picture(next(tmp_path.glob("drafts/0003-again-*.jpg")))) == 2


def test_sync_drive_is_rejected_as_footage(tmp_path):
    prepare_directory(tmp_path)
    with pytest.raises(BerryscopeError, match="berryscope collect"):
        select_frames([tmp_path], 5)


def test_log_frames_are_drafted_once_by_uncertainty_with_license(tmp_path):
    with open_log(tmp_path / "log") as log:
        log.start_pass("A1", None, "test")
        log.append_overlay(encode_jpeg(make_scene(5)))
        for seed, uncertainty in enumerate([0.2, 0.9, 0.0, 0.5]):
            assert log.append_unannotated_frame(encode_jpeg(make_scene(seed)), uncertainty)

    for _ in range(2):
        run_berryscope(
            "label", "draft", "log", "--model", VERSION_1_BUNDLE, "--limit", 2, "--out", "drafts", cwd=tmp_path
        )

    samples = load_samples(tmp_path / "drafts")
    assert [sample.path.name[:5] for sample in samples] == ["0001-", "0002-", "0003-", "0004-"]
    assert [identify_scene(read_picture(sample.path)) for sample in samples] == [1, 3, 0, 2]
    assert json.loads(samples[0].path.with_suffix(".json").read_text())["licence"] == "CC0"
    assert (tmp_path / "drafts" / LICENSE_FILE).read_text() == "CC0\n" and samples[0].licenses == ("CC0",)
