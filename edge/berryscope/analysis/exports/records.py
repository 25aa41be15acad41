"""Log records as CSV, JSON Lines, GeoJSON, Parquet or SQLite. All are streamed, so memory use is constant."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

from pydantic_core import from_json, to_json

from berryscope.analysis.trait_statistics import get_trait_values
from berryscope.detections import MATURITIES, compute_mature_fraction
from berryscope.storage.log.records import PROVENANCE, Record
from berryscope.storage.log.store import Store
from berryscope.tables.spreadsheets import write_csv

COLUMNS = {
    **dict.fromkeys(("id", "kind"), "string"),
    "time": "timestamp",
    "time_trusted": "bool",
    **dict.fromkeys(("device", "boot"), "string"),
    "seq": "int64",
    **dict.fromkeys(("plot", "side", "pass_id"), "string"),
    **dict.fromkeys(("frame", *MATURITIES, "total"), "int64"),
    **dict.fromkeys(("ripe_share", "diameter_mm"), "double"),
    "clusters": "int64",
    **dict.fromkeys(("compactness", "lat", "lon"), "double"),
    **dict.fromkeys(("source", "cultivar", "supersedes", "flaws"), "string"),
    "dropped": "int64",
    "capped": "bool",
    "reason": "string",
    "seconds": "double",
    **dict.fromkeys(("of", "sha256", *PROVENANCE), "string"),
    **dict.fromkeys(("camera", "captured", "partial"), "string"),
    "metres": "double",
    "change": "string",
}
"""The columns of a flattened record, with their Parquet types."""

GEOJSON_KINDS = ("berries", "still", "gap")
_ROWS_PER_GROUP = 50_000


def flatten_record(record: Record) -> list[Any]:
    """Return the values of `record` in the order of `COLUMNS`. Modifies `record`."""
    if counts := record.get("counts"):
        record.update(counts, total=sum(counts.values()), ripe_share=_round_optional(compute_mature_fraction(counts)))
    if position := record.get("position"):
        record.update(position)
    for name in ("flaws", "partial"):
        if name in record:
            record[name] = " ".join(record[name]) or None
    if record["kind"] == "correction":
        record["change"] = to_json(record["change"]).decode()
    if (clusters := record.get("clusters")) is not None:
        values = get_trait_values(clusters, "compactness")
        record.update(clusters=len(clusters), compactness=_round_optional(fmean(values)) if values else None)
    return list(map(record.get, COLUMNS))


def _round_optional(value: float | None) -> float | None:
    return value and round(value, 4)


def _parse_rows(lines: Iterable[bytes]) -> Iterator[list[Any]]:
    return map(flatten_record, map(from_json, lines))


def write_jsonl(stream: TextIO, lines: Iterable[bytes]) -> None:
    stream.writelines(f"{line.decode()}\n" for line in lines)


def write_records_csv(stream: TextIO, lines: Iterable[bytes]) -> None:
    write_csv(stream, list(COLUMNS), _parse_rows(lines))


def write_geojson(stream: TextIO, lines: Iterable[bytes]) -> None:
    """Write one point feature per record that has a position."""
    stream.write('{"type":"FeatureCollection","features":[')
    located = (record for record in map(from_json, lines) if "position" in record)
    for index, record in enumerate(located):
        properties = {
            name: cell for name, cell in zip(COLUMNS, flatten_record(record), strict=True) if cell is not None
        }
        point = {"type": "Point", "coordinates": [properties.pop("lon"), properties.pop("lat")]}
        feature = {"type": "Feature", "id": record["id"], "geometry": point, "properties": properties}
        stream.write(("," if index else "") + "\n" + to_json(feature).decode())
    stream.write("\n]}\n")


def write_parquet(path: Path, lines: Iterable[bytes]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    input_schema = pa.schema({name: kind.replace("timestamp", "string") for name, kind in COLUMNS.items()})
    schema = input_schema.set(input_schema.get_field_index("time"), pa.field("time", pa.timestamp("ms", "UTC")))
    rows = _parse_rows(lines)
    with ParquetWriter(path, schema, compression="zstd") as writer:
        while group := list(islice(rows, _ROWS_PER_GROUP)):
            writer.write_table(pa.table(list(zip(*group, strict=True)), schema=input_schema).cast(schema))


def write_sqlite_backup(path: Path, store: Store) -> None:
    """Write the whole database as one file. A plain file copy would omit the write-ahead log."""
    with closing(sqlite3.connect(path)) as copy:
        store.db.backup(copy)
        # Mount points contain the user's name.
        copy.executescript("PRAGMA secure_delete = ON; DELETE FROM state WHERE name GLOB 'mount_point_of:*'")
