"""Corrects the timestamps of records written before the device's clock was synchronized."""

from datetime import datetime, timedelta

from berryscope.storage.log.records import Record, parse_time


class Timeline:
    """A clock synchronization at any point in a boot dates all of its records, through their `elapsed` seconds."""

    def __init__(self) -> None:
        self._references: dict[str, Record] = {}

    def add_record(self, record: Record) -> None:
        """Add a `boot` or `clock` record. The last trusted one of each boot is the reference."""
        reference = self._references.get(record["boot"])
        if record["time_trusted"] and (not reference or reference["seq"] < record["seq"]):
            self._references[record["boot"]] = record

    def resolve_time(self, record: Record) -> tuple[datetime, bool]:
        """Return the record's best known time, and whether it is trusted."""
        if not record["time_trusted"] and (reference := self._references.get(record["boot"])):
            return parse_time(reference["time"]) + timedelta(seconds=record["elapsed"] - reference["elapsed"]), True
        return parse_time(record["time"]), record["time_trusted"]
