import os

import numpy as np
import pytest

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.shipped import SHIPPED_NAMES
from berryscope.deploy.samples import ParitySamples
from berryscope.pictures import write_picture
from berryscope_export.sampling import generate_simulated_images
from berryscope_export.source import ExportSource
from tests.support.command import run_berryscope
from tests.support.patches import VERSION_1_BUNDLE, make_patch_image


def test_export_writes_bundle_beside_checkpoint(untrained_checkpoint, tmp_path):
    (tmp_path / "notes.md").write_text("Trained on nothing.")
    options = ("--precision", "FP32", "--name", "mine", "--with-checkpoint", "--notes", tmp_path / "notes.md")
    assert "fp32 on onnxruntime" in run_berryscope("export", untrained_checkpoint.parent, *options).stdout

    bundle = Bundle.open(untrained_checkpoint.with_suffix(".bundle"))
    assert (bundle.manifest.name, bundle.manifest.licence) == ("mine", "CC BY 4.0")
    assert list(bundle.manifest.graphs["detector"]) == ["fp32"]
    assert bundle.read("model.safetensors") == untrained_checkpoint.read_bytes()
    assert b"Trained on nothing." in bundle.read("MODEL_CARD.md")
    assert ParitySamples.from_bundle(bundle).references.origin == "simulated"
    assert ExportSource.from_bundle(bundle).notes.strip() == "Trained on nothing."


def test_calibrate_int8_accepts_checkpoint(untrained_checkpoint, tmp_path):
    write_picture(tmp_path / "a.png", make_patch_image(0)[0])
    result = run_berryscope("calibrate", "int8", tmp_path, "--model", untrained_checkpoint, cwd=tmp_path)
    assert "on 1 images" in result.stdout and (tmp_path / "int8-ranges.json").exists()


def test_int8_parity_depends_on_calibration_images(tmp_path):
    for number, (image, _) in zip(range(8), generate_simulated_images(640), strict=False):
        write_picture(tmp_path / f"field/{number}.jpg", image)
        write_picture(tmp_path / f"black/{number}.jpg", np.zeros_like(image))

    def run_export(calibration, precisions):
        options = ("--calibration", calibration, "--precision", precisions, "--out", "new")
        return run_berryscope("export", "blbe-n", *options, cwd=tmp_path, check=False)

    run_berryscope("calibrate", "int8", "black", "--out", "black.json", cwd=tmp_path)
    failed = run_export("black.json", "fp32,int8")
    assert (
        failed.returncode == 1 and "fails the parity check" in failed.stderr and "written without it" in failed.stderr
    )
    assert list(Bundle.open(tmp_path / "new").manifest.graphs["detector"]) == ["fp32"]

    run_berryscope("calibrate", "int8", "field", "--out", "field.json", cwd=tmp_path)
    passed = run_export("field.json", "int8")
    assert passed.returncode == 0, passed.stderr
    assert b"from 8 field images" in Bundle.open(tmp_path / "new").read("MODEL_CARD.md")


def test_user_samples_are_stored_in_bundle(tmp_path):
    write_picture(tmp_path / "field/a.png", make_patch_image(0)[0])
    run_berryscope("export", VERSION_1_BUNDLE, "--samples", tmp_path / "field", "--out", tmp_path / "new")
    assert ParitySamples.from_bundle(Bundle.open(tmp_path / "new")).references.origin == "own"
    assert Bundle.open(tmp_path / "new").manifest.name == "new"
    output = run_berryscope("export", tmp_path / "new", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "Passed the parity check" in output and "No engine was built" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nothing"], "not a model bundle"),
        (["blbe-n", "--precision", "int4"], "not a precision"),
        (["blbe-n", "--samples", "."], "--out"),
        (["blbe-n", "--out", "new", "--name", "a/b"], "--name"),
        (["blbe-n", "--out", "new", "--calibration", "."], "no images"),
        (["hppem-edge", "--out", "new", "--precision", "int8"], "no int8"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(tmp_path, arguments, cause):
    result = run_berryscope("export", *arguments, cwd=tmp_path, check=False)
    assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_licence_command_lists_every_shipped_model():
    lines = run_berryscope("licence").stdout.splitlines()
    for bundle in map(Bundle.open, SHIPPED_NAMES):
        assert f"Model {bundle.label}: {bundle.manifest.licence}" in lines
