import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope.errors import BerryscopeError
from berryscope.phenotype.correction import CountCorrection
from berryscope_calibration.counts import CountPair, fit_correction, read_count_pairs
from tests.support.command import run_berryscope

CLUSTERS_CSV = "cultivar,cluster,count,compactness,model\n" + "".join(
    f"{cultivar},{number:03},{number},0.5,m@1\n" for cultivar in ("Duke", "Elliott") for number in range(4, 10)
)
HAND_COUNTS = [("Duke", n, n + 2) for n in range(4, 10)] + [("Elliott", n, 2 * n) for n in range(4, 10)]


def write_tables(tmp_path, *texts):
    paths = [tmp_path / f"{number}.csv" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, encoding="utf-8")
    return paths


def format_hand_table(header="cultivar,cluster,hand_count\n", row="{},{:03},{}\n", footer=""):
    return header + "".join(row.format(*cells) for cells in HAND_COUNTS) + footer


@given(st.integers(0, 1000))
def test_fit_matches_least_squares(seed):
    rng = np.random.default_rng(seed)
    visible = rng.integers(3, 30, 40)
    hand = visible + rng.integers(0, 6, 40)
    regression = fit_correction(list(map(CountPair, hand, visible))).overall
    fitted = np.polyfit(visible, hand, 1)
    assert (regression.slope, regression.intercept) == pytest.approx(fitted)
    assert regression.r2 == pytest.approx(np.corrcoef(visible, hand)[0, 1] ** 2)
    assert regression.rmse == pytest.approx(np.std(hand - np.polyval(fitted, visible)))


@pytest.mark.parametrize(
    "text",
    [
        format_hand_table(),
        format_hand_table(
            "\ufeffCounts, June;;\r\n;;\r\nVariety;Cluster ID;Berries\r\n", "{} ;{};{},0\r\n", "Total;;129\r\n"
        ),
        format_hand_table("CULTIVAR\tPHOTO\tCOUNT\n", "{}\t{:03}.JPG\t{}\n\n").replace("Duke", "duke"),
    ],
)
def test_correction_is_independent_of_table_dialect(tmp_path, text):
    pairs, warnings = read_count_pairs(*write_tables(tmp_path, text, CLUSTERS_CSV))
    correction = fit_correction(pairs)
    assert (len(pairs), warnings, correction.model) == (12, [], "m@1")
    assert [correction.correct_count(10, name) for name in ("DUKE", "Elliott", "other")] == pytest.approx([12, 20, 16])


def test_date_disambiguates_repeated_cluster_name(tmp_path):
    clusters = "cluster,count,date\nT7,5,2026-06-14\nT7,6,2026-06-21\nT8,9,2026-06-14\n"
    pairs, _ = read_count_pairs(
        *write_tables(tmp_path, "cluster,hand count,date\nT7,8,21.6.2026\nT8,11,22.6.2026\n", clusters)
    )
    assert pairs == [CountPair(8, 6), CountPair(11, 9)]


def test_single_table_with_both_counts_is_accepted(tmp_path):
    pairs, _ = read_count_pairs(*write_tables(tmp_path, "cluster,count,hand count\na,3,4\nb,5,\nc,6,8\nTotal:,14,12\n"))
    assert pairs == [CountPair(4, 3), CountPair(8, 6)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cluster,hand count\n4,6\n", "line 2: '4' matches lines 2 and 8"),
        (format_hand_table(footer="Duke,4,7\n"), "line 14: counts '4' again after line 2"),
        (format_hand_table(footer="Duke,77,-3\n"), "line 14: -3 is not in 0 to"),
        (format_hand_table(footer="Duke,77,about 9\n"), "line 14: 'about 9'"),
        ("cultivar,cluster,hand count\nDuke,4,6\n", "a regression needs 3"),
        ("cultivar,cluster,hand count\nDuke,4,9\nDuke,5,8\nDuke,6,7\n", "do not increase"),
        (CLUSTERS_CSV, "pass the hand counts first"),
    ],
)
def test_invalid_or_ambiguous_counts_raise(tmp_path, text, cause):
    with pytest.raises(BerryscopeError, match=cause):
        fit_correction(read_count_pairs(*write_tables(tmp_path, text, CLUSTERS_CSV))[0])


def test_command_prints_and_saves_regressions(tmp_path):
    result = run_berryscope(
        "calibrate", "counts", *write_tables(tmp_path, format_hand_table(footer="Duke,99,5\n"), CLUSTERS_CSV)
    )
    assert all(word in result.stdout for word in ("R²", "RMSE", "Duke", "Elliott"))
    assert "line 14: skipped" in result.stderr
    assert CountCorrection.load().correct_count(10, "Duke") == pytest.approx(12)


def test_corrupt_correction_error_names_file(berryscope_home):
    (berryscope_home / "count-correction.json").write_text("{")
    with pytest.raises(BerryscopeError, match=r"count-correction\.json: is not a valid count correction"):
        CountCorrection.load()
