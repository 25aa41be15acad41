"""`phenotype` in-process, with a fake model that returns one disc per 10 pixels of image width above 400."""

import csv
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import cv2
import pytest
from typer.testing import CliRunner

from berryscope.analysis.trait_statistics import compute_cluster_means
from berryscope.apps.cli.phenotype import app
from berryscope.phenotype import Phenotype
from tests.support.cards import POSITION, write_photo
from tests.support.daemon import read_records_of_kind
from tests.support.discs import make_disc_segmentation
from tests.support.fake_stream import read_plot_days, simulate_scenes


def write_cluster(path, berries, taken=None):
    write_photo(path, cv2.resize(simulate_scenes(1)[0].picture, (400 + 10 * berries, 320)), taken)


@pytest.fixture
def run_phenotype(tmp_path, monkeypatch):
    def open_model(model, backend, precision, min_score, single_cluster, profile):
        def measure(bgr, cultivar):
            row = [(30 + 40 * index, 100, 20) for index in range((bgr.shape[1] - 400) // 10)]
            return Phenotype.from_segmentation(make_disc_segmentation([*row, (50, 250, 20)]), single_cluster)

        return nullcontext(SimpleNamespace(measure=measure, provenance={"model": "discs"}))

    def run_phenotype(*arguments):
        command_line = [tmp_path / "photos", "--log", tmp_path / "log", "--csv", tmp_path / "out.csv", *arguments]
        result = CliRunner().invoke(app, list(map(str, command_line)), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return list(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()))

    monkeypatch.setattr("berryscope.phenotype.Phenotyper", open_model)
    return run_phenotype


def test_dated_photos_have_one_row_per_date_and_are_logged_once(run_phenotype, tmp_path):
    write_cluster(tmp_path / "photos/june.jpg", 3, taken="2026:06:14 10:00:00")
    write_cluster(tmp_path / "photos/july.jpg", 5, taken="2026:07:14 10:00:00")
    rows = run_phenotype("--plot", "A1")
    shutil.copy(tmp_path / "photos/july.jpg", tmp_path / "photos/july_copy.jpg")

    assert run_phenotype("--plot", "A1") == rows
    assert [(row["date"], row["count"]) for row in rows] == [("2026-07-14", "5"), ("2026-06-14", "3")]
    assert len(read_records_of_kind(tmp_path / "log", "still")) == 2
    days = [
        (str(total.day), total.still_count, compute_cluster_means(total)["count"], total.position)
        for total in read_plot_days(tmp_path / "log")
    ]
    assert days == [("2026-06-14", 1, 3, pytest.approx(POSITION)), ("2026-07-14", 1, 5, pytest.approx(POSITION))]

    run_phenotype("--single-cluster")
    assert [
        (total.plot, total.still_count, compute_cluster_means(total)["count"])
        for total in read_plot_days(tmp_path / "log")
    ] == [*(("A1", 1, 4), ("A1", 1, 6))]


def test_named_cluster_has_one_row_per_date_with_extra_columns(run_phenotype, tmp_path):
    spreadsheet_text = "photo,plot,cluster,date,rep,view,count\n"
    for berries, (day, view) in enumerate([(14, "front"), (14, "back"), (21, "front"), (28, "front")], 2):
        write_cluster(tmp_path / f"photos/{berries}.jpg", berries)
        spreadsheet_text += f"{berries}.jpg,A1,T7,{day}/06/2026,2,{view},9\n"
    (tmp_path / "sheet.csv").write_text(spreadsheet_text)

    rows = run_phenotype("--sheet", tmp_path / "sheet.csv")

    assert [
        tuple(map(row.get, ("cluster", "date", "views", "count", "rep", "view", "sheet_count"))) for row in rows
    ] == [
        ("T7", "2026-06-14", "2", "3", "2", "front; back", "9"),
        ("T7", "2026-06-21", "1", "4", "2", "front", "9"),
        ("T7", "2026-06-28", "1", "5", "2", "front", "9"),
    ]
    assert [(total.day.day, total.still_count) for total in read_plot_days(tmp_path / "log")] == [
        (14, 1),
        (21, 1),
        (28, 1),
    ]
