"""The technician's workflow from the guide: label, train, evaluate, publish and roll back."""

import json
import shutil

import av
import numpy as np
import pytest
from typer.testing import CliRunner

from berryscope.apps.cli import build_app
from berryscope.bundles.bundle import Bundle
from berryscope.deploy.installed import InstalledModels
from berryscope.pictures import read_picture
from berryscope.simulator import still
from berryscope.storage.log import read_records
from tests.support.labels import write_labeled_photos

SCENES = [still(320, 320, 30, 30, seed) for seed in range(6)]


@pytest.fixture
def run_on(tmp_path, monkeypatch):
    """Runs a command with `machine`'s own home directory, in process so that torch loads once."""
    monkeypatch.chdir(tmp_path)

    def run_on(machine, command, exit_code=0):
        monkeypatch.setenv("BERRYSCOPE_HOME", str(tmp_path / machine))
        result = CliRunner().invoke(build_app(), command.split(), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_on


def write_scene_video(path):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("ffv1", 1, width=320, height=320, pix_fmt="bgr0")
        for scene in SCENES:
            for image in (scene.picture, scene.picture ^ 1):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        video.mux(stream.encode())


def correct_draft(draft):
    """Replace the shapes in `draft` with the simulator's ground truth, and check that its image is unannotated."""
    frame = read_picture(draft.with_suffix(".jpg")).astype(int)
    difference, scene = min(
        ((np.abs(frame - candidate.picture).mean(), candidate) for candidate in SCENES), key=lambda pair: pair[0]
    )
    assert difference < 4
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": box.reshape(2, 2).tolist()}
        for box, name in zip(scene.berries.boxes, scene.berries.maturity, strict=True)
    ]
    draft.write_text(json.dumps(json.loads(draft.read_text()) | {"shapes": shapes}))


def test_retrained_model_is_deployed_to_two_rigs_and_rolled_back(tmp_path, run_on):
    def detect_on(rig):
        [result] = map(json.loads, run_on(rig, "detect later/photo10.jpg --json").stdout.splitlines())
        return result["model"].partition("@")[0], len(result["berries"])

    write_scene_video(tmp_path / "walk.mkv")
    write_labeled_photos(tmp_path / "later", range(10, 20), berries=30, berry_pixels=30)
    (tmp_path / "rig.toml").write_text("[passes]\nsample_seconds = 1\n")
    (tmp_path / "stick").mkdir()
    shipped = Bundle.open("blbe-n")
    high_threshold_manifest = shipped.manifest.model_copy(
        update={"name": "old", "score_threshold": 0.95, "licence": "Drafter's"}
    )
    old = Bundle.write(
        tmp_path / "old", high_threshold_manifest, {"detector": {"fp32": shipped.read_graph("detector", "fp32")}}
    )

    # The rigs miscount, and log unannotated frames.
    run_on("office", "model keygen farm")
    for rig in ("left", "right"):
        run_on(rig, "model trust farm.pub")
        InstalledModels("detect").install_bundle(old)
        run_on(rig, "run --source walk.mkv --config rig.toml --plot A1")
        run_on(rig, "sync stick")
        assert detect_on(rig)[1] < 15
    run_on("office", "collect stick --log farm-log")

    # The office labels them, trains, and shows that the new model is better.
    run_on("office", "label draft farm-log --model old --out photos")
    drafts = list((tmp_path / "photos").glob("*.json"))
    assert len(drafts) == len(SCENES)
    for draft in drafts:
        correct_draft(draft)
    run_on(
        "office",
        "train photos --out runs/new --start-from blbe-n --epochs 1 --batch 2 --crop 256 --workers 0 --device cpu",
    )
    compared = json.loads(run_on("office", "evaluate later photos --model runs/new --against old --json").stdout)
    assert compared["count_error"]["better"] == 0 and compared["trained_on"] + compared["images"] == 16
    assert compared["trained_on"] >= 4
    run_on("office", "export runs/new --labels later --precision fp32 --out new")
    assert "Drafter's" in Bundle.open("new").manifest.licence

    # A bundle that is unsigned, or corrupted in transit, changes nothing.
    shutil.copytree("new", "stick/models/new")
    assert "not signed" in run_on("left", "sync stick", exit_code=1).stderr
    shutil.rmtree("stick/models/new")
    run_on("office", "model publish new stick --key farm")
    (tmp_path / "stick/models/by-hash" / Bundle.open("new").manifest.files["detector.fp32.onnx"]).write_bytes(b"rot")
    assert "detector.fp32.onnx is corrupt" in run_on("left", "sync stick", exit_code=1).stderr
    assert detect_on("left")[0] == "old"

    # A valid bundle reaches both rigs. One rolls back, and a later sync does not undo that.
    run_on("office", "model publish new stick --key farm")
    for rig in ("left", "right"):
        assert "passed the parity check" in run_on(rig, "sync stick").stdout
        name, berry_count = detect_on(rig)
        assert name == "new" and abs(berry_count - 30) <= 6
    run_on("right", "model rollback")
    assert "rolled back here" in run_on("right", "sync stick").stdout
    assert [detect_on(rig)[0] for rig in ("left", "right")] == ["new", "old"]

    run_on("left", "run --source later/photo10.jpg --plot A1")
    run_on("left", "sync stick")
    run_on("office", "collect stick --log farm-log")
    models = {record.get("model") for record in read_records(tmp_path / "farm-log")}
    assert {old.label, Bundle.open("new").label} <= models
