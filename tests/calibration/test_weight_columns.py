from datetime import date

import pytest

from berryscope.errors import BerryscopeError
from berryscope_calibration.weighings import read_harvest_weights


def read_weights(tmp_path, text):
    (tmp_path / "weighed.csv").write_text(text.replace("|", "\n"))
    return read_harvest_weights(tmp_path / "weighed.csv")[0]


@pytest.mark.parametrize(
    "text",
    [
        "plot,Weight (kg),Tare (kg),Net weight (kg)|B1,2.7,1,1.7",
        "plot,Gross kg,Tare (g)|B1,2.7,1000",
        "plot,Net kg,Weight (g)|B1,1.7,210",
        "plot,Sample weight (kg),Yield (g/plot),kg/ha|B1,0.2,1700,5000",
        "plot,weightkg,Berry weight (g)|B1,1.7,2.1",
        "plot,lb,oz|B1,3,12",
        "plot,Net lb,Net oz,Gross lb|B1,3,,4|B1,,12,2",
        "plot,ounces|B1,60",
        "plot,lb,oz,kg|B1,3.75,60,1.7",
        "plot,tray,NetWeightKg|B1,1,1|B1,2,0.7",
    ],
)
def test_net_weight_is_read(tmp_path, text):
    assert read_weights(tmp_path, text) == [("B1", None, pytest.approx(1.7, rel=1e-3))]


@pytest.mark.parametrize("header", ["Date of harvest", "Picked", "Datum", "harvest_date"])
def test_harvests_on_two_dates_are_not_summed(tmp_path, header):
    weights = read_weights(tmp_path, f"plot,{header},kg|B1,2026-07-15,1.7|B1,2026-07-29,1.6")
    assert weights == [("B1", date(2026, 7, 15), 1.7), ("B1", date(2026, 7, 29), 1.6)]


def test_harvest_date_is_preferred_to_other_dates(tmp_path):
    (weight,) = read_weights(tmp_path, "plot,Date,Date picked,kg|B1,2026-07-13,2026-07-15,1.7")
    assert weight.day == date(2026, 7, 15)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plot,Weight (kg),Tare (kg)|B1,2.7,1", r"'Weight \(kg\)', 'Tare \(kg\)'"),
        ("plot,kg,Tare per tray (g)|B1,2.7,500", "'Tare per tray"),
        ("plot,Gross kg|B1,2.7", "'Gross kg'"),
        ("plot,Trays,Gross kg,Tare kg|B1,2,2.7,0.5", "'Gross kg', 'Tare kg'"),
        ("plot,Gross kg,Tare kg|B1,2.7,", "has no Tare kg"),
        ("plot,Weight (kg),Tare,Net|B1,2.7,1,1.7", "'Net'"),
        ("plot,kg,Weight (g)|B1,1.7,210", r"'kg', 'Weight \(g\)'"),
        ("plot,Pick 1 kg,Pick 2 kg|B1,1.7,1.6", "'Pick 1 kg', 'Pick 2 kg'"),
        ("plot,lb,oz|B1,3.5,12", "'lb', 'oz'"),
        ("plot,Fruit kg,Fruit kg|B1,1,2", "two columns named"),
        ("plot,Planted,Weighed,kg|B1,2020-04-01,2026-07-15,1.7", "'Planted', 'Weighed'"),
        ("plot,Round,kg|B1,1,1.7|B1,2,1.6", "another 'Round'"),
        ("block,row,date,kg|N,1,2026-07-15,1.7|S,1,2026-07-15,1.6", "another 'block'"),
    ],
)
def test_ambiguous_columns_are_named(tmp_path, text, message):
    with pytest.raises(BerryscopeError, match=message):
        read_weights(tmp_path, text)
