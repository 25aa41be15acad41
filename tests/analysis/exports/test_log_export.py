import csv
import io
import json
import shutil

import pytest
from typer.testing import CliRunner

from berryscope.apps.cli.log import app
from berryscope.errors import BerryscopeError
from tests.support.command import parse_json_lines, run_berryscope
from tests.support.field_logs import (
    DAY_SECONDS,
    JULY_TIMESTAMP,
    FakeClock,
    dump_records,
    log_pass,
    make_counts,
    open_log,
)

FORMULA = '=HYPERLINK("x","Å, 1")'


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    log_directory = tmp_path_factory.mktemp("log")
    with open_log(log_directory, "robot") as log:
        log.position = {"lat": 42.5, "lon": -86.25}
        log_pass(log, "0101", "left", make_counts(30, 0, 10))
        log_pass(log, "0101", "right", make_counts(10, 0, 0))
    with open_log(log_directory, "handheld", FakeClock(JULY_TIMESTAMP + 7 * DAY_SECONDS)) as log:
        log_pass(log, "0101", "left", make_counts(10, 0, 30))
        blurred = log.append_still({"counts": make_counts(999)}, FORMULA)
        log.append_still(
            {"counts": make_counts(1, 0, 3), "clusters": [{"count": 4, "compactness": 0.5}]},
            FORMULA,
            supersedes=blurred,
        )
    return log_directory


def run_export(log_directory, file_format, *options):
    arguments = ["export", "--log", log_directory, "--format", file_format, "--timezone", "UTC", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_csv_and_jsonl_have_same_records_without_superseded(log_directory):
    records = parse_json_lines(run_berryscope("log", "export", "--log", log_directory, "--format", "jsonl").stdout)
    rows = parse_csv(run_export(log_directory, "csv"))
    assert [row["id"] for row in rows] == [record["id"] for record in records]
    assert len({row["id"] for row in rows}) == len(rows) == 15
    (still,) = (row for row in rows if row["kind"] == "still")
    assert (still["plot"], still["total"], still["ripe_share"], still["compactness"]) == (
        f"'{FORMULA}",
        "4",
        "0.75",
        "0.5",
    )
    assert {row["lon"] for row in rows} == {"", "-86.25"}
    assert len(parse_json_lines(run_export(log_directory, "jsonl", "--superseded"))) == 16


@pytest.mark.parametrize(
    ("options", "mature"),
    [
        (["--since", "2027-07-02"], [30]),
        (["--until", "2027-07-01"], [10, 0]),
        (["--until", "2027-07-01T13:59+02:00"], []),
        (["--since", "2027-07-08 12:00Z", "--until", "2027-07-08"], [30]),
        (["--device", "Robot"], [10, 0]),
        (["--plot", "101", "--until", "1 July 2027"], [10, 0]),
        (["--plot", FORMULA], []),
        (["--plot", "0101", "--plot", FORMULA, "--device", "handheld"], [30]),
    ],
)
def test_filters_apply_to_records_and_totals(log_directory, options, mature):
    frames = parse_json_lines(run_export(log_directory, "jsonl", "--kind", "frame", *options))
    assert [frame["counts"]["mature"] for frame in frames] == mature
    assert sum(
        int(row["berries_mature"] or 0) for row in parse_csv(run_export(log_directory, "totals", *options))
    ) == sum(mature)


def test_fieldbook_wide_keeps_plot_list_columns_and_order(log_directory, tmp_path):
    (tmp_path / "plots.csv").write_text("unique_id;row;seed_name\n0102;2;Draper\n0101;1;Duke\n")
    rows = parse_csv(run_export(log_directory, "fieldbook-wide", "--plot-list", tmp_path / "plots.csv"))
    assert [(row["unique_id"], row["seed_name"], row["berries_visible"], row["ripe_share"]) for row in rows] == [
        ("0102", "Draper", "", ""),
        ("0101", "Duke", "40", "0.75"),
        (f"'{FORMULA}", "", "", "0.75"),
    ]
    assert (rows[2]["per_still_visible"], rows[2]["cluster_compactness"]) == ("4", "0.5")


def test_plot_list_matches_normalized_names_and_warns_about_unlisted(tmp_path):
    with open_log(tmp_path / "log") as log:
        for plot in ("a1", "101", "Z9"):
            log_pass(log, plot, None, make_counts(5), partial=["gap"] * (plot == "Z9"))
    (tmp_path / "plots.csv").write_text("plot_id,germplasm\nA1,Duke\n0101,Draper\n")
    arguments = ["export", "--log", tmp_path / "log", "--plot-list", tmp_path / "plots.csv", "--format"]
    result = CliRunner().invoke(app, [*map(str, arguments), "fieldbook-wide"], catch_exceptions=False)
    assert [(row["plot_id"], row["berries_visible"]) for row in parse_csv(result.stdout)] == [
        ("A1", "5"),
        ("0101", "5"),
        ("Z9", "5"),
    ]
    assert "not in the plot list: 'Z9'" in result.stderr
    rows = parse_csv(run_export(tmp_path / "log", "totals", "--plot-list", tmp_path / "plots.csv"))
    assert [(row["plot"], row["cultivar"], row["partial"]) for row in rows] == [
        ("0101", "Draper", ""),
        ("A1", "Duke", ""),
        ("Z9", "", "gap"),
    ]


def test_fieldbook_long_has_one_row_per_value(log_directory):
    rows = parse_csv(run_export(log_directory, "fieldbook-long", "--plot", "0101"))
    assert [(row["value"], row["number"], row["timestamp"][:10]) for row in rows if row["trait"] == "ripe_share"] == [
        ("0.2", "1", "2027-07-01"),
        ("0.75", "2", "2027-07-08"),
    ]
    assert len({row["berryscope_id"] for row in rows}) == len(rows) == 10


def test_brapi_values_are_strings_with_record_references(log_directory):
    observations = json.loads(run_export(log_directory, "brapi"))
    passes = parse_json_lines(run_export(log_directory, "jsonl", "--kind", "pass_start", "--device", "robot"))
    assert all(isinstance(observation["value"], str) for observation in observations)
    first = observations[0]
    assert (first["observationUnitDbId"], first["observationVariableName"], first["value"]) == (
        "0101",
        "ripe_share",
        "0.2",
    )
    assert [reference["referenceId"] for reference in first["externalReferences"]] == [item["id"] for item in passes]
    assert observations[-1]["observationUnitName"] == FORMULA


def test_geojson_has_longitude_first(log_directory):
    features = json.loads(run_export(log_directory, "geojson"))["features"]
    assert [(item["geometry"]["coordinates"], item["properties"]["total"]) for item in features] == [
        ([-86.25, 42.5], 40),
        ([-86.25, 42.5], 10),
    ]
    assert json.loads(run_export(log_directory, "geojson", "--device", "handheld"))["features"] == []


def test_parquet_is_typed(log_directory, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    run_export(log_directory, "parquet", "-o", tmp_path / "log.parquet")
    rows = parquet.read_table(tmp_path / "log.parquet").to_pylist()
    assert [row["id"] for row in rows] == [
        record["id"] for record in parse_json_lines(run_export(log_directory, "jsonl"))
    ]
    assert [(row["plot"], row["mature"], row["time"].timestamp()) for row in rows if row["kind"] == "still"] == [
        (FORMULA, 3, JULY_TIMESTAMP + 7 * DAY_SECONDS)
    ]


def test_csv_file_has_utf8_bom(log_directory, tmp_path):
    run_export(log_directory, "totals", "-o", tmp_path / "totals.csv")
    assert (tmp_path / "totals.csv").read_bytes().startswith(b"\xef\xbb\xbfid,plot")


def test_sqlite_backup_includes_write_ahead_log(log_directory, tmp_path):
    shutil.copytree(log_directory, tmp_path / "live")
    with open_log(tmp_path / "live") as log:
        log.append_frame(make_counts(), 0)
        assert log.flush(60)
        run_export(tmp_path / "live", "sqlite", "-o", tmp_path / "copy" / "log.sqlite")
    assert dump_records(tmp_path / "copy") == dump_records(tmp_path / "live")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["csv", "--since", "01/07/2027"], "7 January 2027 or 1 July 2027"),
        (["csv", "--since", "2027-07-09", "--until", "2027-07-01"], "swap them"),
        (["csv", "--plot", "0102"], "nearest plots there: 0101"),
        (["csv", "--kind", "frames"], "unknown record kind"),
        (["csv", "--timezone", "Mars"], "unknown time zone"),
        (["parquet"], "--output"),
        (["totals", "--kind", "still"], "exports totals"),
    ],
)
def test_invalid_options_are_rejected(log_directory, options, message):
    with pytest.raises(BerryscopeError, match=message):
        run_export(log_directory, *options)


def test_export_does_not_create_or_overwrite_a_log(log_directory, tmp_path):
    with pytest.raises(BerryscopeError, match="holds no field log"):
        run_export(tmp_path / "typo", "csv")
    assert not (tmp_path / "typo").exists()
    with pytest.raises(BerryscopeError, match="the log itself"):
        run_export(log_directory, "csv", "-o", log_directory / "log.sqlite")


def test_export_is_a_valid_plot_list_with_any_id_column(log_directory, tmp_path):
    (listed := tmp_path / "plots.csv").write_text("Bush,row\n0101,1\n")
    options = ("--plot-list", listed, "--id-column", "bush", "--plot", "0101")
    listed.write_text(first := run_export(log_directory, "fieldbook-wide", *options))
    assert parse_csv(first)[0]["Bush"] == "0101"
    assert run_export(log_directory, "fieldbook-wide", *options) == first


def test_missing_side_is_flagged_only_if_another_row_has_it(log_directory):
    def export_flags(*options):
        result = CliRunner().invoke(
            app, ["export", "--log", str(log_directory), "--format", "totals", "--plot", "101", *options]
        )
        return [(row["partial"], row["missing_sides"]) for row in csv.DictReader(io.StringIO(result.stdout))]

    assert export_flags() == [("", ""), ("missing_side", "right")]
    assert export_flags("--device", "handheld") == [("", "right")]
