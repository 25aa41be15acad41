"""Records queued for the writer thread.

Building and validating a record between two inferences is ten times slower than in a loop, because CPU caches are cold.
So a frame is queued as a plain `PendingRecord`, and the writer converts many at once.
"""

from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple

from pydantic import ValidationError

from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.storage.log.passes import OpenPass
from berryscope.storage.log.records import PROVENANCE, RECORD_ADAPTER, Position, Record, format_record_id, format_time


class PendingRecord(NamedTuple):
    device: str
    boot: str
    seq: int
    kind: str
    fields: Record
    wall_time: float
    elapsed: float
    time_trusted: bool
    open_pass: OpenPass | None
    provenance: Mapping[str, Any]
    position: Position | None

    def to_record(self) -> Record:
        open_pass = self.open_pass
        record = {
            **{name: self.provenance.get(name) for name in PROVENANCE},
            "plot": open_pass and open_pass.plot,
            "side": open_pass and open_pass.side,
            "pass_id": open_pass and open_pass.id,
            **self.fields,
            "id": format_record_id(self.device, self.boot, self.seq),
            "device": self.device,
            "boot": self.boot,
            "seq": self.seq,
            "kind": self.kind,
            "time": format_time(datetime.fromtimestamp(self.wall_time, timezone.utc)),
            "elapsed": round(max(self.elapsed, 0), 3),
            "time_trusted": self.time_trusted,
        }
        if self.position:
            record["position"] = self.position
        try:
            return RECORD_ADAPTER.validate_python(record)
        except ValidationError as error:
            if self.position:  # An invalid GPS position must not lose the record.
                return self._replace(position=None).to_record()
            raise BerryscopeError(f"{format_validation_error(error)}; the record cannot be logged") from error
