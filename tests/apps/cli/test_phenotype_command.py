"""The shipped model, through the command and the API, on simulated images."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from berryscope import BerryscopeError, Phenotyper
from berryscope.bundles.bundle import Bundle
from berryscope.phenotype.correction import CountCorrection, CountRegression
from berryscope.pictures import read_picture, write_picture
from berryscope.profile import Profile, Scale
from berryscope.simulator import backdrop, still
from berryscope.storage.log import read_records
from tests.support.command import parse_json_lines, run_berryscope

REGRESSION = CountRegression(slope=2, intercept=1, clusters=9, r2=1, rmse=0)


def make_scene(berries, seed=0):
    return still(480, 400, berries, 50, seed)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_shipped_bundle_is_at_most_20_mb():
    assert sum(file.stat().st_size for file in Bundle.open_for_task(task="segment").directory.rglob("*")) <= 20e6


def test_phenotyper_applies_saved_calibrations():
    Profile(scale=Scale(mm_per_pixel=0.3, picture_size=(480, 400))).save()
    CountCorrection(overall=REGRESSION, cultivars={"Duke": REGRESSION.model_copy(update={"slope": 3})}).save()
    with Phenotyper() as phenotyper:
        phenotype, duke = (phenotyper.measure(make_scene(20).picture, cultivar) for cultivar in (None, "duke"))
    assert (
        sum(cluster.count for cluster in phenotype.clusters) + phenotype.lone_berries
        == len(phenotype.masks)
        == pytest.approx(20, abs=4)
    )
    largest = phenotype.clusters[0]
    assert (largest.corrected_count, duke.clusters[0].corrected_count) == (2 * largest.count + 1, 3 * largest.count + 1)
    assert np.median(phenotype.berries.diameters_mm) == pytest.approx(15, rel=0.3)
    with pytest.raises(BerryscopeError, match="closed"):
        phenotyper.measure(make_scene(1).picture)


def test_count_correction_of_another_model_is_ignored(caplog):
    with Phenotyper(correction=CountCorrection(overall=REGRESSION, model="other@1")) as phenotyper:
        assert phenotyper.measure(make_scene(8).picture).clusters[0].corrected_count is None
    assert "calibrate counts" in caplog.text


def test_phenotyper_does_not_import_torch():
    code = "import sys, berryscope, numpy; berryscope.Phenotyper().measure(numpy.zeros((9, 9, 3), 'uint8')); "
    subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], check=True)


def test_directory_with_berry_free_and_corrupt_images(tmp_path):
    write_picture(tmp_path / "in/berries.png", make_scene(20).picture)
    write_picture(tmp_path / "in/leaves.png", backdrop(480, 400, 0))
    (tmp_path / "in/broken.jpg").write_bytes(b"\xff\xd8\xff")
    outputs = ("--csv", tmp_path / "clusters.csv", "--overlay", tmp_path / "overlays", "--log", tmp_path / "log")
    result = run_berryscope("phenotype", tmp_path / "in", "--json", "--plot", "=R1", *outputs, check=False)
    assert result.returncode == 1 and "broken.jpg" in result.stderr
    berries, leaves = parse_json_lines(result.stdout)
    assert (leaves["clusters"], leaves["ripe_share"]) == ([], None)
    counts = [cluster["count"] for cluster in berries["clusters"]]
    assert sum(counts) + berries["lone_berries"] == sum(berries["counts"].values()) == len(berries["berries"]) > 0
    assert [(row["plot"], int(row["count"])) for row in read_csv_rows(tmp_path / "clusters.csv")] == [
        ("'=R1", n) for n in counts
    ]
    stills = [record for record in read_records(tmp_path / "log") if record["kind"] == "still"]
    assert [(record["plot"], record["clusters"], record["model"]) for record in stills] == [
        ("=R1", line["clusters"], line["model"]) for line in (berries, leaves)
    ]
    assert [read_picture(path).shape for path in (tmp_path / "overlays").iterdir()] == [(400, 480, 3)] * 2


def test_cultivar_trial_from_views_to_corrected_counts(tmp_path):
    photos, csv_path = tmp_path / "photos", tmp_path / "clusters.csv"
    sizes = {"Duke/a": 6, "Duke/b": 12, "Elliott/a": 18}
    for name, size in sizes.items():
        for view in range(2):
            write_picture(photos / name / f"{view}.png", make_scene(size // (view + 1), view).picture)
    command = ("phenotype", photos, "--single-cluster", "--folders", "cultivar/cluster", "--csv", csv_path)
    lines = parse_json_lines(
        run_berryscope(*command, "--json", "--summary", tmp_path, "--log", tmp_path / "log").stdout
    )

    rows = read_csv_rows(csv_path)
    for row, *views in zip(rows, lines[::2], lines[1::2], strict=True):
        (first,), (second,) = (view["clusters"] for view in views)
        assert int(row["count"]) == max(first["count"], second["count"])
        assert float(row["maturity"]) == pytest.approx((first["maturity"] + second["maturity"]) / 2, abs=1e-3)
    logged = [record["clusters"] for record in read_records(tmp_path / "log") if record["kind"] == "still"]
    assert [cluster["count"] for (cluster,) in logged] == [int(row["count"]) for row in rows]
    means = json.loads((tmp_path / "summary.json").read_text())["means"]
    assert [(mean["name"], mean["clusters"]) for mean in means] == [("Duke", 2), ("Elliott", 1), ("all", 3)]
    assert "Elliott" in (tmp_path / "summary.html").read_text(encoding="utf-8")

    manual_counts = "".join(f"{row['cultivar']},{row['cluster']},{int(row['count']) + 4}\n" for row in rows)
    (tmp_path / "hand.csv").write_text(f"cultivar,cluster,hand count\n{manual_counts}")
    run_berryscope("calibrate", "counts", tmp_path / "hand.csv", csv_path)
    assert "corrected_count" in run_berryscope(*command).stdout
    assert [float(row["corrected_count"]) for row in read_csv_rows(csv_path)] == [int(row["count"]) + 4 for row in rows]


def test_corrupt_bundle_error_names_the_file(tmp_path):
    copy = shutil.copytree(Bundle.open_for_task(task="segment").directory, tmp_path / "model")
    (copy / "masks.fp32.onnx").write_bytes(b"")
    with pytest.raises(BerryscopeError, match=r"masks\.fp32\.onnx: is corrupt"):
        Phenotyper(copy)
