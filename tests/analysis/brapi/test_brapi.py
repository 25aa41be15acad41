"""Tests against a fake loopback server that validates BrAPI's schema, and rejects and drops fields like Breedbase."""

import csv
import io
import json
import re
import threading
from datetime import datetime, timedelta, timezone
from pathlib import Path

import jsonschema
import pytest
from flask import Flask, redirect, request
from typer.testing import CliRunner
from werkzeug.serving import make_server

from berryscope import BerryscopeError
from berryscope.analysis.brapi.client import BrapiClient
from berryscope.analysis.exports import plot_totals
from berryscope.analysis.totals import read_plot_totals
from berryscope.apps.cli.brapi import app
from berryscope.storage.log import Origin
from berryscope.storage.log.plot_list import read_plot_list
from berryscope.storage.log.store import open_store
from tests.support.farms import log_survey, make_position, open_log_on_day
from tests.support.field_logs import make_counts

SCHEMA = jsonschema.Draft202012Validator(json.loads(Path(__file__).with_name("observation.schema.json").read_text()))
TOKEN = "s3cret"
UNITS = [
    {
        "observationUnitDbId": str(103 - number),
        "observationUnitName": f"T27-{number}",
        "germplasmName": "Duke",
        "observationUnitPosition": {"observationLevel": {"levelName": "plot", "levelCode": 100 + number}},
    }
    for number in (1, 2, 3)
]
VARIABLES = [
    {"observationVariableDbId": "71", "observationVariableName": "Ripe share|BB:0000071", "synonyms": None},
    {"observationVariableDbId": "72", "observationVariableName": "Fruit", "synonyms": ["berries_mature"]},
    {"observationVariableDbId": "73", "observationVariableName": "Blue fruit %"},
]


def make_response(data=None, page_count=1, error=None):
    status = [{"messageType": "ERROR", "message": error}] if error else []
    return {
        "metadata": {"status": status, "pagination": {"totalPages": page_count}},
        "result": data and {"data": data},
    } | ({"result": {"data": []}} if data == [] else {})


def get_rejection_reason(observation):
    SCHEMA.validate(observation)
    for field, known in (("observationUnitDbId", UNITS), ("observationVariableDbId", VARIABLES)):
        if observation.get(field) not in [item[field] for item in known]:
            return f"{field} does not exist"
    return "missing value" if observation["value"] == "0" or re.search(r"[^\w,./-]", observation["value"]) else None


def create_fake_server(stored):
    flask_app = Flask(__name__)

    @flask_app.get("/brapi/v2/<kind>")
    def list_items(kind):
        items = {"observationunits": UNITS, "variables": VARIABLES, "observations": list(stored.values())}[kind]
        items, page = items if request.args.get("studyDbId", "9") == "9" else [], int(request.args["page"])
        return make_response(items[2 * page : 2 * page + 2], page_count=(len(items) + 1) // 2)

    @flask_app.route("/brapi/v2/observations", methods=["POST", "PUT"])
    def store_observations():
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return make_response(error="log in"), 401
        body = request.json
        if request.method == "POST":  # One value is kept for each plot and variable.
            last = {(item["observationUnitDbId"], item.get("observationVariableDbId")): item for item in body}
            body = {str(len(stored) + number): item for number, item in enumerate(last.values())}
        if error := next(
            filter(None, map(get_rejection_reason, body.values())), "locked" if "locked" in stored else None
        ):
            return make_response(error=error)
        for key, item in body.items():
            dropped_fields = {"additionalInfo": None, "externalReferences": None}
            stored[key] = (
                item
                | dropped_fields
                | {"observationDbId": key, "observationTimeStamp": item["observationTimeStamp"][:-1]}
            )
        return make_response([{}])

    @flask_app.route("/odd/<behavior>/brapi/v2/<kind>", methods=["GET", "POST"])
    def misbehave(behavior, kind):
        if request.method == "POST":
            return make_response([], error="not in this study" if behavior == "rejecting" else None)
        if behavior in ("rejecting", "dropping"):
            return list_items(kind)
        page = int(request.args["page"])
        page = {"ignoring": 0, "one-based": max(0, page - 1)}.get(behavior, page)
        if behavior == "strict" and page > 1:
            return "", 400
        pagination = {
            "no-totals": {},
            "rounded-down": {"totalCount": 3, "totalPages": 1},
            "growing": {"totalCount": 2 * page + 4, "totalPages": page + 2},
            "count-of-page": {"totalCount": 2},
        }.get(behavior, {"totalCount": 3})
        return {"metadata": {"pagination": pagination}, "result": {"data": UNITS[2 * page : 2 * page + 2]}}

    flask_app.add_url_rule("/old/<path:rest>", "moved", lambda rest: redirect("/" + rest))
    flask_app.add_url_rule("/login/<path:rest>", "login", lambda rest: "<html>")
    return flask_app


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("BRAPI_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The test dates may be in the future.
    monkeypatch.setattr("berryscope.analysis.date_validation._MAX_CLOCK_LEAD", timedelta(365))
    stored = {}
    http_server = make_server("127.0.0.1", 0, create_fake_server(stored))
    threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
    yield f"http://127.0.0.1:{http_server.port}", stored
    http_server.shutdown()


@pytest.fixture
def log_directory(tmp_path):
    for day, percent in ((0, 0), (7, 50)):
        with open_log_on_day(tmp_path, day) as log:
            log_survey(log, "t27-1", percent, ends=(make_position(0, 0), make_position(20, 0)), cultivar="Duke")
    return tmp_path


def run_send(url, log_directory, *options):
    arguments = ["send", url, "--study", "9", "--log", log_directory, "--timezone", "UTC", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def list_values(stored):
    return [(item["observationUnitDbId"], item["observationVariableDbId"], item["value"]) for item in stored.values()]


def test_send_is_idempotent_uses_server_ids_and_applies_corrections(server, log_directory):
    url, stored = server
    run_send(url, log_directory)
    assert list_values(stored) == [
        ("102", "71", "0.0"),
        ("102", "72", "0.0"),
        ("102", "71", "0.5"),
        ("102", "72", "500"),
    ]
    manual = stored["hand"] = stored["2"] | {"observationDbId": "hand", "collector": "a breeder", "value": "0.9"}
    assert "Sent 0 new observations and corrected 0; 4 were there" in run_send(f"{url}/brapi/v2/", log_directory).stdout
    with open_log_on_day(log_directory, 7) as log:
        log_survey(log, "T27-1", 56)
        for item in log.reader.list_observations()[:2]:
            log.append_correction(item.id, void=True)
    result = run_send(url, log_directory)
    assert list_values(stored)[2:4] == [("102", "71", "0.53"), ("102", "72", "530")] and stored["hand"] == manual
    assert "delete them on the server: T27-1 on 2027-07-01 (id 0)" in result.stderr


def test_evening_photo_from_another_timezone_is_sent_once(server, tmp_path):
    url, stored = server
    evening = datetime(2026, 7, 1, 19, tzinfo=timezone(timedelta(hours=-7)))
    with open_log_on_day(tmp_path, 0) as log:
        log.append_still({"counts": make_counts(50, 0, 50)}, "T27-1", origin=Origin(captured=evening, dated_by="tags"))
    run_send(url, tmp_path)
    again = run_send(url, tmp_path)
    assert list_values(stored) == [("102", "71", "0.5")] and not again.stderr


def test_unreliable_totals_are_skipped_and_reported(server, log_directory):
    url, stored = server
    with open_log_on_day(log_directory, 8) as log:
        log_survey(log, "T27-2", 40, sides=["left"])
        log_survey(log, "elsewhere", 40)
    with open_log_on_day(log_directory, -21000, trusted=False) as log:
        log_survey(log, "T27-3", 40)
    notes = run_send(url, log_directory, "--variable", "ripe_percent=blue fruit %").stderr
    assert list_values(stored) == [("102", "73", "0.0"), ("102", "73", "50.0")]
    assert "T27-2 on 2027-07-09 (only one side" in notes and "no such plot: elsewhere" in notes and "1970" in notes
    run_send(url, log_directory, "--variable", "ripe_percent=73", "--partial", "-o", log_directory / "body.json")
    (observation,) = json.loads((log_directory / "body.json").read_text())
    assert (observation["additionalInfo"]["partial"], len(stored)) == ("missing_side", 2)


def test_ambiguous_plot_number_and_id_requires_match_option(server, tmp_path):
    url, stored = server
    with open_log_on_day(tmp_path, 0) as log:
        log_survey(log, "101", 40)
    with pytest.raises(BerryscopeError, match="by number or by id"):
        run_send(url, tmp_path)
    run_send(url, tmp_path, "--match", "number")
    assert {item["observationUnitName"] for item in stored.values()} == {"T27-1"}


def test_plots_command_writes_plot_list(server, tmp_path):
    CliRunner().invoke(app, ["plots", server[0], "--study", "9", "-o", str(tmp_path / "plots.csv")])
    plots = read_plot_list(tmp_path / "plots.csv").plots
    assert [(plot.id, plot.cultivar) for plot in plots] == [(f"T27-{number}", "Duke") for number in (1, 2, 3)]


@pytest.mark.parametrize("behavior", ["no-totals", "rounded-down", "growing", "count-of-page", "strict", "one-based"])
def test_all_pages_are_fetched_despite_wrong_totals(server, behavior):
    assert [unit.id for unit in BrapiClient(f"{server[0]}/odd/{behavior}").fetch_units("9")] == ["102", "101", "100"]


def test_errors_name_their_cause(server, log_directory, monkeypatch):
    url, stored = server
    for base_url, options, cause in (
        (url, ["--study", "Trial"], "has no plots"),
        (url, ["--variable", "ripeness=71"], "TRAIT=VARIABLE"),
        (url, ["--variable", "ripe_share=colour"], "matches 0"),
        (url, ["--variable", "ripe_share=71", "--variable", "ripe_percent=71"], "one variable"),
        (f"{url}/odd/rejecting", [], "not in this study"),
        (f"{url}/odd/dropping", [], "4 of the 4 observations sent are missing"),
        (f"{url}/odd/ignoring", [], "repeats a page"),
        (f"{url}/old", [], "redirects to"),
        (f"{url}/login", [], "BrAPI JSON"),
        (f"{url}/nothing", [], "HTTP 404"),
    ):
        with pytest.raises(BerryscopeError, match=cause):
            run_send(base_url, log_directory, *options)
    stored["locked"] = {"observationDbId": "locked"}
    with pytest.raises(BerryscopeError, match=r"rejected the request \(locked\)"):
        run_send(url, log_directory)
    monkeypatch.setenv("BRAPI_TOKEN", "expired")
    with pytest.raises(BerryscopeError, match=r"401.*BRAPI_TOKEN"):
        run_send(url, log_directory)


@pytest.mark.parametrize("base_url", ["http://breeding.invalid", "https://me:pw@breeding.invalid", "breeding.invalid"])
def test_unsafe_url_is_rejected_before_any_request(monkeypatch, base_url):
    monkeypatch.setenv("BRAPI_TOKEN", TOKEN)
    with pytest.raises(BerryscopeError) as error:
        BrapiClient(base_url)
    assert "pw" not in str(error.value)


def test_exports_match_schema_and_include_incomplete_reasons(log_directory):
    with open_log_on_day(log_directory, 14) as log:
        log_survey(log, "T27-1", 40, sides=["left"], partial=["gap"])
    with open_store(log_directory) as store:
        days = read_plot_totals(store, zone=timezone.utc)

    def write_to_string(write, *arguments):
        write(stream := io.StringIO(), days, *arguments)
        return stream.getvalue()

    def get_last_row(write, *arguments):
        return list(csv.DictReader(io.StringIO(write_to_string(write, *arguments))))[-1]

    for observation in json.loads(write_to_string(plot_totals.write_brapi_json)):
        SCHEMA.validate(observation)
    totals = get_last_row(plot_totals.write_totals_csv)
    columns = ("partial", "missing_sides", "cultivar", "berries_per_metre", "models")
    assert [totals[column] for column in columns] == ["gap missing_side", "right", "Duke", "50", "blbe-n"]
    wide = get_last_row(plot_totals.write_fieldbook_wide, read_plot_list(b"plot_id\nT27-1\n"))
    assert (wide["plot_id"], wide["berryscope_partial"]) == ("T27-1", "gap missing_side")
    assert get_last_row(plot_totals.write_fieldbook_long, None)["berryscope_partial"] == "gap missing_side"
