"""Field logs with known contents."""

import json
from datetime import datetime, timezone

from berryscope.analysis.totals import read_plot_totals
from berryscope.storage.log import FieldLog, LogSettings, read_records
from berryscope.storage.log.device import Clock
from berryscope.storage.log.store import open_store

JULY_TIMESTAMP = datetime(2027, 7, 1, 12, tzinfo=timezone.utc).timestamp()
DAY_SECONDS = 86400


class FakeClock(Clock):
    """Advances only when a test changes `seconds` (elapsed time) or `offset` (a clock step)."""

    def __init__(self, wall_time=JULY_TIMESTAMP, is_trusted=True):
        self.offset, self.seconds, self.is_trusted = wall_time, 0.0, is_trusted

    def get_wall_time(self):
        return self.offset + self.seconds

    def get_monotonic_time(self):
        return self.seconds

    def is_synchronized(self):
        return self.is_trusted


def make_counts(immature=0, semi_mature=0, mature=0):
    return {"immature": immature, "semi_mature": semi_mature, "mature": mature}


def open_log(directory, device="rig", clock=None, **settings):
    return FieldLog(
        directory, LogSettings(device=device, **{"keep_free_mb": 0, **settings}), clock=clock or FakeClock()
    )


def log_pass(log, plot, side, *increments, distance_m=None, partial=(), **options):
    """Log a complete pass with one frame per increment, and return its id. `options` go to `start_pass`."""
    started = log.start_pass(plot, side, **options)
    if distance_m is not None:
        log.set_distance(distance_m)
    for index, increment in enumerate(increments):
        log.append_frame(increment, index)
        log.append_berries(increment)
    log.end_pass(partial=partial)
    return started.id


def read_log_totals(directory, zone=timezone.utc):
    with open_store(directory) as store:
        return read_plot_totals(store, zone=zone)


def log_frames(directory, frame_count, device="rig", images=()):
    with open_log(directory, device) as log:
        for index in range(frame_count):
            log.append_frame(make_counts(index % 7, index % 3, index % 11), index)
        for jpeg in images:
            log.append_overlay(jpeg)
    return log


def read_records_of_kind(directory, kind):
    return [record for record in read_records(directory) if record["kind"] == kind]


def dump_records(*directories):
    """Return all records of the logs as sorted JSON strings, keeping duplicates."""
    return sorted(
        json.dumps(record, sort_keys=True)
        for directory in directories
        for record in read_records(directory, superseded=True)
    )
