import csv
import io
from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from berryscope.errors import BerryscopeError
from berryscope.storage.log.plot_list import read_plot_list
from berryscope.tables import spreadsheets
from berryscope.tables.dates import parse_date
from berryscope.tables.names import normalize_name
from berryscope.tables.spreadsheets import format_csv, read_table


def read_weights(content):
    table = read_table(content, {"photo": ["image"], "berry weight": []}, {"cultivar": []}, name="sheet.csv")
    return [(row.get_text("photo"), row.parse_float("berry weight"), row.get_text("cultivar")) for row in table]


def make_row_with_cell(text):
    return read_table(format_csv(["id", "n"], [["a", text]]).encode(), {"n": []}, name="sheet.csv").rows[0]


@pytest.mark.parametrize(
    "text",
    [
        "photo,berry weight\n007,1.5\nÅ,2\n",
        "\ufeffPhoto;Berry_Weight\r\n007;1,5\r\nÅ;2\r\n;\r\nTotal:;3,5",
        "IMAGE\tberry-weight\tnotes\r007\t1.5\tsoft, wet; small\rÅ\t2",
        "Trial 4, July\n\nphoto | berry weight\n 007 | 1.5\n\nphoto | berry weight\nA\u030a | 2.0\n",
        'sep=,\n,"berry weight", "photo",,\n,"1,5",007,,\n,2,Å,,\n',
    ],
)
def test_csv_dialects_parse_identically(text):
    assert read_weights(text.encode()) == [("007", 1.5, ""), ("Å", 2, "")]


def test_table_is_found_on_any_worksheet():
    workbook, buffer = Workbook(), io.BytesIO()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Counts")
    for row in (["Trial 4"], [], ["Photo", "Berry weight"], [101, 1.234], ["007", None]):
        sheet.append(row)
    workbook.save(buffer)
    assert read_weights(buffer.getvalue()) == [("101", 1.234, ""), ("007", None, "")]
    with pytest.raises(BerryscopeError, match="can't be read as a workbook"):
        read_weights(buffer.getvalue()[:500])


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1,5", 1.5),
        ("0,125", 0.125),
        ("1 234,5", 1234.5),
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("-2", -2),
        ("NA", None),
    ],
)
def test_parse_float_accepts_locale_formats(text, number):
    assert make_row_with_cell(text).parse_float("n") == number


@pytest.mark.parametrize(("text", "count"), [("1,234", 1234), ("1.234", 1234), ("12.0", 12), ("12,00", 12), ("", None)])
def test_parse_int_accepts_thousands_separators(text, count):
    assert make_row_with_cell(text).parse_int("n") == count


@pytest.mark.parametrize(
    ("text", "method"), [("1,234", "parse_float"), ("inf", "parse_float"), ("2.000", "parse_int"), ("2.5", "parse_int")]
)
def test_ambiguous_number_error_names_line(text, method):
    with pytest.raises(BerryscopeError, match=f"sheet.csv, line 2: '{text}' under 'n'"):
        getattr(make_row_with_cell(text), method)("n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header row"),
        (b"photo,mass\na,1\n", "no header row with 'photo' and 'berry weight' .it begins with: photo, mass"),
        (b"photo,berry weight\na,1,5\n", "line 2: has more cells"),
        (b"photo,berry weight,Photo\na,1,b\n", "two columns named"),
        (b'photo,berry weight\n"a,1\nb,2\n', "quote"),
        ("photo,berry weight\nÅ,1\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_malformed_table_raises(content, message):
    with pytest.raises(BerryscopeError, match=message):
        read_weights(content)


def test_oversized_file_raises(monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_FILE_BYTES", 10)
    with pytest.raises(BerryscopeError, match="is over"):
        read_weights(b"photo,berry weight\n")


def test_plot_list_selects_unique_id_column():
    plots = read_plot_list(b"plot,plot_id,seed_name\n1,13RPN1,Duke\n1,13RPN2,Draper\n")
    assert (plots.id_column, [plot.id for plot in plots.plots]) == ("plot_id", ["13RPN1", "13RPN2"])
    assert plots.plots[1].details == {"plot": "1", "seed_name": "Draper"}
    assert read_plot_list(b",plot_id,level\n1,a,plot\n2,b,plot\n").id_column == "plot_id"
    assert read_plot_list(b"bush,row\nb1,1\n", id_column="Bush").plots[0].id == "b1"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"plot\na\nb\na\n", "line 4: repeats 'a' from line 2"),
        (b"plot\nA1\n101\na1\n", "line 4: repeats 'A1' from line 2"),
        (b"plot,row\n,1\n", "line 2: has nothing"),
        (b"plot\n", "no plots"),
    ],
)
def test_invalid_plot_list_raises(content, message):
    with pytest.raises(BerryscopeError, match=message):
        read_plot_list(content)


@given(
    st.lists(st.text('=+-@,;|\t"\n aÅ1', min_size=1).map(str.strip).filter(bool), min_size=1, unique_by=normalize_name)
)
def test_formula_escaping_round_trips(names):
    text = format_csv(["plot", "n"], [[name, -1] for name in names])
    assert not any(name.startswith(tuple("=+-@")) for name, _ in csv.reader(io.StringIO(text)))
    assert [(plot.id, plot.details["n"]) for plot in read_plot_list(text.encode()).plots] == [
        (name, "-1") for name in names
    ]


@pytest.mark.parametrize("last_row", ["Total,2", "TOTAL:,", ",Grand Total", "Total plots: 2,", "Total (2),"])
def test_total_row_is_skipped(last_row):
    plots = read_plot_list(f"plot,row\nTotal-1,1\nTotal 2,1\n{last_row}".encode()).plots
    assert [plot.id for plot in plots] == ["Total-1", "Total 2"]


@pytest.mark.parametrize("header", ["germplasm", "germplasmName", "accession_name", "Variety", "seed_name"])
def test_plot_list_accepts_cultivar_aliases(header):
    plots = read_plot_list(f"plot_id,row,column,replicate,{header}\nB01,1,1,1,Duke\nB02,1,2,1,Liberty\n".encode())
    assert [plot.cultivar for plot in plots.plots] == ["Duke", "Liberty"]


def test_code_fences_and_na_markers_are_ignored():
    plots = read_plot_list(b'```csv\n"plot","variety"\n"A1",NA\n"A2","Duke"\n```\n')
    assert plots.cultivars == {"A1": None, "A2": "Duke"}


def test_plot_lookup_uses_normalized_name():
    plots = read_plot_list(b"plot\nA1\n0101\n1.1\n1.10\n")
    assert [plots.find_plot(name).id for name in ("a1", "101", "1.10", "1.1")] == ["A1", "0101", "1.10", "1.1"]
    assert plots.find_plot("A10") is plots.find_plot(None) is None


def parse_date_column(*texts):
    table = read_table(format_csv(["id", "date"], enumerate(texts)).encode(), {"date": []}, name="sheet.csv")
    return [row.parse_date("date") for row in table]


@pytest.mark.parametrize(
    "text",
    [
        *("2026-06-14", "2026/6/14", "20260614", "14.06.2026", "6/14/26", "14-Jun-26", "46187"),
        *("Sunday, June 14th, 2026", "14JUN2026", "2026-06-14T23:30:00-04:00", "6/14/2026 9:05 PM"),
    ],
)
def test_parse_date_accepts_common_formats(text):
    assert parse_date_column(text, "") == [parse_date(text), None] == [date(2026, 6, 14), None]


def test_ambiguous_date_is_resolved_by_column_or_raises():
    assert parse_date_column("06/07/2026", "14/07/2026")[0] == date(2026, 7, 6)
    assert parse_date_column("06/07/2026", "07/14/2026")[0] == date(2026, 6, 7)
    for other_dates in ([], ["2026-07-14"], ["14/07/2026", "07/14/2026"]):
        with pytest.raises(BerryscopeError, match=r"line 2: '06/07/2026' .* could be 7 June 2026 or 6 July 2026"):
            parse_date_column("06/07/2026", *other_dates)
    with pytest.raises(BerryscopeError, match="'14 June' is not a date; write it as year-month-day"):
        parse_date("14 June")


def test_workbook_date_cells_are_parsed():
    workbook, buffer = Workbook(), io.BytesIO()
    for row in (["id", "Date"], [1, date(2026, 6, 7)], [2, datetime(2026, 7, 6, 9, 30)]):
        workbook.active.append(row)
    workbook.save(buffer)
    assert [row.parse_date("date") for row in read_table(buffer.getvalue(), {"date": []})] == [
        date(2026, 6, 7),
        date(2026, 7, 6),
    ]
