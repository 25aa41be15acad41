from dataclasses import replace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from berryscope import BerryscopeError
from berryscope.analysis.yield_model import YIELD_MODEL_FILE_NAME, Weighing, YieldModel
from berryscope_calibration.cli import calibrate_kilograms
from tests.support.farms import FIRST_DAY, log_survey, make_plot_total, open_log_on_day, write_report

WEIGHINGS_CSV = "plot,date,kg\nA1,2027-07-02,7.0\nA2,2027-07-02,6.6\nA3,2027-07-02,4.4\n"


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    log_directory = tmp_path_factory.mktemp("log")
    with open_log_on_day(log_directory, 0) as log:
        for plot, percent in (("A1", 70), ("A2", 60), ("A3", 50)):
            log_survey(log, plot, percent)
        log_survey(log, "half", 70, sides=["left"])
        log_survey(log, "gap", 70, partial=["gap"])
    with open_log_on_day(log_directory, 1) as log:
        log_survey(log, "A1", 5, 400)  # after the harvest
    return log_directory


def run_calibration(log_directory, tmp_path, text):
    (tmp_path / "weighed.csv").write_text(text)
    app = typer.Typer()
    app.command()(calibrate_kilograms)
    arguments = [
        tmp_path / "weighed.csv",
        "--log",
        log_directory,
        "--out",
        tmp_path / YIELD_MODEL_FILE_NAME,
        "--timezone",
        "UTC",
    ]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return YieldModel.load(tmp_path / YIELD_MODEL_FILE_NAME), result.stderr


@pytest.mark.parametrize(
    "text",
    [
        WEIGHINGS_CSV,
        "Harvest\n\nPlot;Date picked;Weight (g)\n"
        + "".join(f"{plot};2027/7/2;{g}\n" for plot, g in (("a1", 3000), ("a 1", 4000), ("A2", 6600), ("A3", 4400))),
        "Block,Harvest date,lbs\nA1,2 Jul 2027,15.43\nA2,2 Jul 2027,14.55\nA3,2 Jul 2027,9.70\nTotal,,39.68\n",
    ],
)
def test_weighings_pair_with_preceding_survey(log_directory, tmp_path, text):
    model, stderr = run_calibration(log_directory, tmp_path, text)
    assert [(weighing.plot, weighing.ripe) for weighing in model.weighings] == [("A1", 700), ("A2", 600), ("A3", 500)]
    assert model.kilograms_per_berry == pytest.approx(0.01, rel=1e-3) and not stderr
    assert model.leave_one_out_predictions == pytest.approx([7, 5.7, 5.23], abs=0.01)


def test_skipped_weighings_are_reported(log_directory, tmp_path):
    extra_rows = (
        "half,2027-07-02,7\ngap,2027-07-02,7\nZ,2027-07-02,7\nA2,2027-07-20,7\nA2,2027-07-03,1\nA3,2027-07-09,\n"
    )
    model, stderr = run_calibration(log_directory, tmp_path, WEIGHINGS_CSV + extra_rows)
    assert len(model.weighings) == 3
    for cause in ("1 of its sides", "no pictures", "no such plot", "3 days before", "walked again", "no weight"):
        assert cause in stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WEIGHINGS_CSV.replace("kg", "weight"), "names a unit"),
        (WEIGHINGS_CSV.replace("4.4", "-4"), "line 4"),
        (WEIGHINGS_CSV.replace("A3", "Z"), "at least 3.*Z on 2027-07-02 is left out"),
        (WEIGHINGS_CSV.replace("A3,2027-07-02", "A3,"), "has no date"),
        ("plot,kg\nA1,7\nA2,6\nA3,5\n", "walked on 2 days"),
    ],
)
def test_invalid_spreadsheet_error_names_the_cause(log_directory, tmp_path, text, cause):
    with pytest.raises(BerryscopeError, match=cause):
        run_calibration(log_directory, tmp_path, text)
    assert not (tmp_path / YIELD_MODEL_FILE_NAME).exists()


def test_report_flags_plots_harvested_for_weighing(log_directory, tmp_path):
    run_calibration(log_directory, tmp_path, WEIGHINGS_CSV)
    write_report(
        log_directory,
        "--kilograms",
        tmp_path / YIELD_MODEL_FILE_NAME,
        "--until",
        "2027-07-02",
        name=tmp_path / "page.html",
    )
    _, picked_plots = (tmp_path / "page.html").read_text("utf-8").split("<h3>Picked and weighed since</h3>")
    assert "<b>A2</b>: 60% ripe on 2027-07-01" in picked_plots
    (tmp_path / YIELD_MODEL_FILE_NAME).write_text("{}")
    with pytest.raises(BerryscopeError, match="is corrupt"):
        write_report(log_directory, "--kilograms", tmp_path / YIELD_MODEL_FILE_NAME)


def test_extrapolation_warning_ignores_cultivar_spelling():
    weighing = Weighing(plot="A", day=FIRST_DAY, kilograms=5, ripe=500, cultivar="Duke")
    model, day = YieldModel(sides=1, weighings=[weighing] * 3), make_plot_total("B", 0, 70)
    assert [bool(model.get_extrapolation_warning(replace(day, cultivar=name))) for name in ("DUKE", "Draper")] == [
        False,
        True,
    ]


@pytest.mark.parametrize("plots", [1, 30])
def test_prediction_interval_has_90_percent_coverage(plots):
    random, is_covered = np.random.default_rng(plots), []
    for _ in range(500):
        ripe = random.uniform(200, 900, 5 + plots)
        true = ripe * 0.005 * random.lognormal(0, 0.2, len(ripe))
        weighings = [Weighing(plot="", day=FIRST_DAY, kilograms=true[n], ripe=ripe[n]) for n in range(5)]
        weight = YieldModel(sides=2, weighings=weighings).estimate_yield(ripe[5:].tolist())
        is_covered.append(weight.low <= true[5:].sum() <= weight.high)
    assert 0.86 < np.mean(is_covered) < 0.95
