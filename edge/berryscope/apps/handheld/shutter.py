"""Captures and logs a still, once per request from the page."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from berryscope.apps.handheld.viewfinder import Viewfinder
from berryscope.errors import BerryscopeError
from berryscope.pipeline import Stream
from berryscope.storage.log import FieldLog, Origin
from berryscope.storage.log.stills import encode_overlay, write_still

if TYPE_CHECKING:
    from berryscope.phenotype import Phenotyper

_FLUSH_TIMEOUT_S = 10.0


class Shutter:
    def __init__(self, viewfinder: Viewfinder, stream: Stream, log: FieldLog, phenotyper: Phenotyper | None) -> None:
        self.phenotyper = phenotyper
        self.last_overlay: dict[str, bytes] = {}
        """The last JPEG overlay by still id, shown even when the disk is too full to store images."""
        self.pending_requests: set[str] = set()

        self._viewfinder, self._stream, self._log = viewfinder, stream, log

    def get_request_status(self, request: str) -> dict[str, Any]:
        """Return the status of `request`, for a client that may have missed the response."""
        is_pending = request in self.pending_requests
        still_id = None if is_pending or not self._log.health.writable else self._log.find_still_by_request(request)
        return {"request": request, "is_under_way": is_pending, "still": still_id}

    def capture_still(self, plot: str, cultivar: str | None, replaces: str | None, request: str | None) -> str:
        """Capture and log a still, and return its id. `replaces` is the id of the still being retaken."""
        capture, phenotyper = self._viewfinder.capture_frame(), self.phenotyper
        image = capture.frame.picture
        result = phenotyper.measure(image, cultivar) if phenotyper else capture.detections
        jpeg = encode_overlay(image, result, with_text=False)  # The page renders the text, at a readable size.
        still_id = write_still(
            self._log,
            result.to_json(),
            capture.frame.flaws,
            jpeg,
            plot=plot,
            cultivar=cultivar,
            source=self._stream.camera.name,
            original=image,
            supersedes=replaces,
            provenance=(phenotyper or self._stream.detector).provenance,
            origin=Origin(position=capture.position),
            request=request,
        )
        self.last_overlay = {still_id: jpeg}
        return still_id


def flush_or_raise(log: FieldLog, result_name: str) -> None:
    """Wait for the log to commit, or raise an error for the page that names `result_name`."""
    if not log.flush(_FLUSH_TIMEOUT_S):
        raise BerryscopeError(f"The {result_name} is not on the disk yet. Keep the rig on, and free some space.")
