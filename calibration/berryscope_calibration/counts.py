"""Linear regression of hand counts on visible counts, which corrects for a cluster's occluded berries."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.importing.media.spreadsheet_metadata import get_file_key
from berryscope.phenotype.correction import CountCorrection, CountRegression
from berryscope.tables.names import NameCanonicalizer, normalize_name
from berryscope.tables.spreadsheets import DESIGN_HEADER_ALIASES, HEADER_ALIASES, TableRow, read_table

MIN_CLUSTERS = 3
MIN_CULTIVAR_CLUSTERS = 5
MAX_COUNT = 100_000
_HAND_NAMES = ("hand", "hand counts", "manual count", "manual", "true count", "actual count", "actual", "ground truth")
_COUNT_NAMES = ("count", "counts", "berry count", "berries", "number of berries", "fruit count", "number of fruits")
_VISIBLE_NAMES = ("detected count", "detected", "visible", "model count", "predicted count", "predicted", "count")
_CLUSTER_NAMES = (*HEADER_ALIASES["cluster"], "photo", *HEADER_ALIASES["photo"], "id", "name")
_KEY_COLUMNS = {name: HEADER_ALIASES[name] for name in ("cultivar", "plot")}
_FOOTER_LABELS = {"total", "totals", "sum", "mean", "average", "grand total"}


@dataclass(frozen=True)
class CountPair:
    hand: int
    visible: int
    cultivar: str = ""
    model: str = ""


def read_count_pairs(hand_path: Path, clusters_path: Path | None = None) -> tuple[list[CountPair], list[str]]:
    """Read one table with both counts, or join two by cluster. Returns the pairs, and a warning per skipped row."""
    if clusters_path is None:
        required = {"hand count": _HAND_NAMES, "visible count": _VISIBLE_NAMES}
        table = read_table(hand_path, required, {**_KEY_COLUMNS, "model": ()})
        matches: list[tuple[TableRow, TableRow | None]] = [(row, row) for row in table]
    else:
        matches = _join_tables(hand_path, clusters_path)
    pairs, warnings = [], []
    for counted, measured in matches:
        if _is_footer(counted) or (hand := _parse_count(counted, "hand count")) is None:
            continue
        if measured is None or (visible := _parse_count(measured, "visible count")) is None:
            warnings.append(f"{counted.location}: skipped: no matching visible count")
        else:
            cultivar = measured.get_text("cultivar") or counted.get_text("cultivar")
            pairs.append(CountPair(hand, visible, cultivar, measured.get_text("model")))
    return pairs, warnings


def fit_correction(pairs: Sequence[CountPair]) -> CountCorrection:
    """Fit an overall regression, and one for each cultivar with at least `MIN_CULTIVAR_CLUSTERS` clusters."""
    if len(pairs) < MIN_CLUSTERS:
        raise BerryscopeError(
            f"{len(pairs)} clusters have both a hand count and a visible count, and a regression needs {MIN_CLUSTERS}; "
            "count more, and check that both sheets use the same cluster names"
        )
    if (overall := _fit_regression(pairs)) is None:
        raise BerryscopeError(
            "the hand counts do not increase with the visible counts; "
            "count clusters of different sizes, and check that each row has its own cluster's numbers"
        )
    models = {pair.model for pair in pairs if pair.model}
    if len(models) > 1:
        raise BerryscopeError(f"the visible counts are from {' and '.join(sorted(models))}; measure all with one model")
    canonicalize, by_cultivar = NameCanonicalizer(), defaultdict(list)
    for pair in pairs:
        if pair.cultivar:
            by_cultivar[canonicalize(pair.cultivar)].append(pair)
    groups = {name: group for name, group in sorted(by_cultivar.items()) if len(group) >= MIN_CULTIVAR_CLUSTERS}
    cultivars = {name: regression for name, group in groups.items() if (regression := _fit_regression(group))}
    return CountCorrection(overall=overall, cultivars=cultivars, model=next(iter(models), None))


def _fit_regression(pairs: Sequence[CountPair]) -> CountRegression | None:
    hand, visible = np.array([(pair.hand, pair.visible) for pair in pairs], float).T
    covariance = np.mean((hand - hand.mean()) * (visible - visible.mean()))
    if covariance <= 1e-9:
        return None
    slope = covariance / visible.var()
    intercept = hand.mean() - slope * visible.mean()
    mse = np.mean((hand - slope * visible - intercept) ** 2)
    r2 = 1 - mse / hand.var()
    return CountRegression(slope=slope, intercept=intercept, clusters=len(pairs), r2=r2, rmse=mse**0.5)


def _join_tables(hand_path: Path, clusters_path: Path) -> list[tuple[TableRow, TableRow | None]]:
    optional = {**_KEY_COLUMNS, **DESIGN_HEADER_ALIASES, "date": HEADER_ALIASES["date"]}
    counted = read_table(hand_path, {"cluster": _CLUSTER_NAMES, "hand count": (*_HAND_NAMES, *_COUNT_NAMES)}, optional)
    if "compactness" in counted.headers and counted.columns["hand count"] == "count":
        raise BerryscopeError(f"{hand_path}: contains measured clusters; pass the hand counts first, then this file")
    required = {"cluster": _CLUSTER_NAMES, "visible count": _VISIBLE_NAMES}
    measured = read_table(clusters_path, required, {**optional, "model": ()})
    rows = [row for row in (*counted, *measured) if row.get_text("cluster") and not _is_footer(row)]
    # Every cultivar may have a cluster 1, so the key includes each column that all rows fill.
    key_columns = ["cluster", *(name for name in _KEY_COLUMNS if all(row.get_text(name) for row in rows))]
    by_key = defaultdict(list)
    for row in measured:
        by_key[_make_key(row, key_columns)].append(row)

    matches: list[tuple[TableRow, TableRow | None]] = []
    matched_by_line: dict[int, TableRow] = {}
    for row in counted:
        name, key = row.get_text("cluster"), _make_key(row, key_columns)
        candidates = [match for match in by_key[key] if _are_compatible(row, match, _KEY_COLUMNS)]
        if len(candidates) > 1:
            candidates = [match for match in candidates if _is_same_sample(row, match)] or candidates
        if len(candidates) > 1:
            raise BerryscopeError(
                f"{row.location}: {name!r} matches lines {candidates[0].line_number} and {candidates[1].line_number} "
                f"of {clusters_path}; add its cultivar, plot or date to both files, or use unique cluster names"
            )
        if candidates and (first := matched_by_line.setdefault(candidates[0].line_number, row)) is not row:
            raise BerryscopeError(f"{row.location}: counts {name!r} again after line {first.line_number}; keep one")
        matches.append((row, next(iter(candidates), None)))
    return matches


def _is_footer(row: TableRow) -> bool:
    return any(normalize_name(cell).rstrip(":") in _FOOTER_LABELS for cell in row.cells.values())


def _make_key(row: TableRow, columns: Collection[str]) -> tuple[str, ...]:
    return tuple(get_file_key(row.get_text(column)) for column in columns)


def _are_compatible(left: TableRow, right: TableRow, columns: Collection[str]) -> bool:
    """Return whether `left` and `right` are equal in those `columns` that both fill."""
    names = zip(_make_key(left, columns), _make_key(right, columns), strict=True)
    return all(first == second for first, second in names if first and second)


def _is_same_sample(left: TableRow, right: TableRow) -> bool:
    """Distinguishes a tagged cluster's dates, and replicates that reuse a cluster name."""
    dates = {left.parse_date("date"), right.parse_date("date")} - {None}
    return len(dates) < 2 and _are_compatible(left, right, DESIGN_HEADER_ALIASES)


def _parse_count(row: TableRow, column: str) -> int | None:
    count = row.parse_int(column)
    if count is not None and not 0 <= count <= MAX_COUNT:
        raise BerryscopeError(f"{row.location}: {count} is not in 0 to {MAX_COUNT}; correct it or leave the cell empty")
    return count
