"""The field log: immutable records of a device's results. See docs/reference/formats.md.

Writing: `FieldLog` and each camera's `Recorder` append to a `LogSession`, whose `BackgroundWriter` commits them.
Reading: `ObservationIndex` builds `Observation`s from a `Store`, and `LogReader` queries a log that is being written.
"""

from berryscope.storage.log.current import read_records
from berryscope.storage.log.field_log import FieldLog
from berryscope.storage.log.observation import Observation
from berryscope.storage.log.origin import Origin, compute_file_digest
from berryscope.storage.log.passes import OpenPass
from berryscope.storage.log.reader import LogReader
from berryscope.storage.log.recorder import Recorder
from berryscope.storage.log.records import Position
from berryscope.storage.log.recovery import count_backlog, count_unsynced_quarantined
from berryscope.storage.log.saved_images import SavedImage, read_saved_images
from berryscope.storage.log.settings import LogSettings

__all__ = [
    "FieldLog",
    "LogReader",
    "LogSettings",
    "Observation",
    "OpenPass",
    "Origin",
    "Position",
    "Recorder",
    "SavedImage",
    "compute_file_digest",
    "count_backlog",
    "count_unsynced_quarantined",
    "read_records",
    "read_saved_images",
]
