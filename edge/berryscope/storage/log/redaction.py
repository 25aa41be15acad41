"""Removes directories from the paths in records, because they contain user names. Digests identify the files."""

import re

from berryscope.storage.log.records import Record

# The directories of a path that starts at the root, a home or a parent directory. URLs and /dev are kept.
_DIRECTORIES = re.compile(r"""(?:(?<![^\s="'(])|(?<=file://))(?:~\w*|\.\.)?/(?!dev/| )(?:(?:(?![:;] | !|#/)[^/])*/)*""")


def strip_directories(text: str) -> str:
    """Reduce each such path in `text`, which may be a message or a GStreamer pipeline, to its last component."""
    return _DIRECTORIES.sub("", text)


def redact_paths(record: Record) -> Record:
    """Return `record`, or one of its clusters, with `strip_directories` applied to each field that can hold a path."""
    names = [name for name in ("source", "reason", "photos") if isinstance(record.get(name), str)]
    redacted = record | {name: strip_directories(record[name]) for name in names}
    if record.get("clusters"):
        redacted["clusters"] = list(map(redact_paths, record["clusters"]))
    return redacted
