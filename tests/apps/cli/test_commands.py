import csv
import os
import shutil

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from berryscope.bundles.bundle import Bundle
from berryscope.pictures import read_picture, write_picture
from berryscope.simulator import backdrop, still
from tests.support.command import parse_json_lines, run_berryscope

SCENE = still(480, 320, berries=10)


@pytest.fixture
def image_directory(tmp_path):
    write_picture(tmp_path / "photos" / "clean.jpg", SCENE.picture)
    return tmp_path / "photos"


def test_detect_matches_across_image_formats_and_reports_invalid_files(image_directory):
    bgr = read_picture(image_directory / "clean.jpg")
    image, exif = Image.fromarray(bgr[..., ::-1].copy()), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(image_directory / "turned.png", exif=exif)
    image.convert("RGBA").save(image_directory / "alpha.png")
    image.convert("CMYK").save(image_directory / "inks.tif")
    cv2.imwrite(str(image_directory / "deep.png"), bgr.astype(np.uint16) * 257)
    shutil.copy(image_directory / "clean.jpg", image_directory / "LOUD.JPG")
    image.convert("L").save(image_directory / "grey.jpg")
    (image_directory / "cut.jpg").write_bytes((image_directory / "clean.jpg").read_bytes()[:5000])

    result = run_berryscope("detect", image_directory, image_directory / "gone.jpg", "--json", check=False)
    lines = parse_json_lines(result.stdout)
    assert result.returncode == 1 and len(lines) == 6
    assert sum(lines[0]["counts"].values()) == len(lines[0]["berries"]) == pytest.approx(10, abs=2)
    for line in lines:
        assert (line["width"], line["height"], line["counts"]) == (480, 320, lines[0]["counts"])
        assert np.allclose(
            *(sorted(berry["box"] for berry in record["berries"]) for record in (line, lines[0])), atol=0.2
        )
    expected = [("cut.jpg", "truncated"), ("grey.jpg", "greyscale"), ("gone.jpg", "No such file")]
    for error_line, (name, cause) in zip(result.stderr.splitlines(), expected, strict=True):
        assert name in error_line and cause in error_line


def test_detect_table_csv_and_overlays_agree_and_rerun_is_idempotent(image_directory):
    write_picture(image_directory / "clean.png", SCENE.picture)
    write_picture(image_directory / "=row [2]" / "clean.jpg", backdrop(320, 320, seed=0))
    for _ in range(2):
        result = run_berryscope(
            "detect", ".", "--csv", "out/counts.csv", "--overlay", "out", "--min-score", 0.4, cwd=image_directory
        )
    with (image_directory / "out" / "counts.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["source"] for row in rows] == ["'=row [2]/clean.jpg", "clean.jpg", "clean.png"]
    assert (rows[0]["berries"], rows[0]["ripe_share"]) == ("0", "")
    total = next(line.split() for line in result.stdout.splitlines() if "total" in line)
    assert int(total[4]) == sum(int(row["berries"]) for row in rows) > 0 and "=row [2]" in result.stdout
    overlays = sorted(
        str(path.relative_to(image_directory / "out")) for path in (image_directory / "out").rglob("*.jpg")
    )
    assert overlays == ["=row [2]/clean.overlay.jpg", "clean.overlay.jpg", "clean.png.overlay.jpg"]


def test_detect_reports_too_small_flag_in_table_csv_and_stderr(image_directory):
    write_picture(image_directory / "far.png", still(320, 320, berries=40, berry_pixels=12).picture)
    (image_directory / "walk.mp4").write_bytes(b"")
    result = run_berryscope("detect", image_directory, "--csv", image_directory / "counts.csv")
    with (image_directory / "counts.csv").open(newline="") as file:
        assert [row["too_small"].lower() for row in csv.DictReader(file)] == ["false", "true"]
    assert [line.split()[0][-7:] for line in result.stdout.splitlines() if "or more" in line] == ["far.png", "total"]
    skipped, too_small = result.stderr.splitlines()
    assert "walk.mp4" in skipped and "far.png" in too_small and "move closer" in too_small


def test_detect_rejects_covered_lens_and_flags_blur(image_directory):
    write_picture(image_directory / "finger.png", np.full((320, 480, 3), (40, 50, 160), np.uint8))
    write_picture(image_directory / "shaken.png", cv2.blur(SCENE.picture, (31, 31)))
    result = run_berryscope("detect", image_directory, "--json", check=False)
    assert [line["flaws"] for line in parse_json_lines(result.stdout)] == [[], ["blurred"]]
    assert (
        result.returncode == 1 and "finger.png: the lens is covered" in result.stderr and "shaken.png" in result.stderr
    )


def test_detect_accepts_non_utf8_file_name(image_directory):
    (image_directory / "clean.jpg").rename(image_directory / os.fsdecode(b"mustikk\xe4.jpg"))
    assert "mustikk" in run_berryscope("detect", image_directory, "--csv", image_directory / "counts.csv").stdout


def test_detect_rejects_image_as_csv_path(image_directory):
    result = run_berryscope("detect", "--csv", image_directory / "clean.jpg", image_directory, check=False)
    assert result.returncode == 1 and read_picture(image_directory / "clean.jpg").shape == SCENE.picture.shape


def test_detect_fails_on_directory_without_images(tmp_path):
    result = run_berryscope("detect", tmp_path, check=False)
    assert result.returncode == 1 and "no images" in result.stderr


@pytest.mark.parametrize("corrupt_file", ["manifest.json", "detector.fp32.onnx"])
def test_corrupt_bundle_prints_single_error_line(image_directory, tmp_path, corrupt_file):
    model = shutil.copytree(Bundle.open_for_task().directory, tmp_path / "model")
    (model / corrupt_file).write_bytes((model / corrupt_file).read_bytes()[:200])
    result = run_berryscope("detect", image_directory, "--model", model, "--precision", "fp32", "--json", check=False)
    [error_line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "") and corrupt_file in error_line


@pytest.mark.parametrize("command", [["licence"], ["detect", "--licence"], ["bench", "--licence"]])
def test_license_option_prints_model_license(command):
    assert Bundle.open_for_task().manifest.licence in run_berryscope(*command).stdout


def test_bench_reports_per_stage_and_end_to_end_latency(image_directory):
    lines = parse_json_lines(run_berryscope("bench", image_directory, "--size", "700x90", "--runs", 3, "--json").stdout)
    assert [(line["width"], line["height"]) for line in lines] == [(480, 320), (700, 90)]
    for stages in (line["stages"] for line in lines):
        assert {"preprocess", "network", "decode", "end_to_end"} <= stages.keys()
        assert all(0 < times["p50_ms"] <= times["p95_ms"] for times in stages.values())
    assert "p95" in run_berryscope("bench", "--size", 64, "--runs", 1).stdout
