"""Appends one camera's passes, frames, stills, images and outages to the log."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic_core import to_json

from berryscope.errors import BerryscopeError
from berryscope.reasons import sort_reasons
from berryscope.storage.log import passes
from berryscope.storage.log.corrections import sort_corrections
from berryscope.storage.log.origin import Origin
from berryscope.storage.log.pass_records import get_still_reasons
from berryscope.storage.log.passes import OpenPass
from berryscope.storage.log.queries import iter_events
from berryscope.storage.log.records import MAX_IMAGE_BYTES, MAX_STILL_BYTES, Position, Record, Suffix
from berryscope.storage.log.session import LogSession
from berryscope.storage.log.store import Store, get_image_path
from berryscope.system.files import compute_sha256
from berryscope.tables.names import clean_name

FINGERPRINT_PREFIX, _REQUEST_PREFIX = "watched:", "request:"
_MAX_RESUME_AGE = timedelta(days=8)


class Recorder:
    """Thread-safe and non-blocking. Each stream has its own recorder, so that their plots never mix."""

    def __init__(self, session: LogSession, camera: str | None = None, resumable: bool = True) -> None:
        """Unless `resumable`, no pass checkpoint is written, so that a daemon's checkpoint is not overwritten."""
        self.directory, self.device, self.boot = session.directory, session.device, session.boot
        self.camera = clean_name(camera, "camera")
        self.provenance: Mapping[str, Any] = {}
        self.position: Position | None = None
        self.current_pass: OpenPass | None = None
        self._session, self._resumable = session, resumable
        self._outage: tuple[str, float] | None = None

    def close(self) -> object:
        """Leave the current pass unfinished, for a later stream to resume."""
        with self._session.lock:
            if not self._session.closed:
                self.end_outage()
            self.release_pass()
        return None

    def start_pass(
        self,
        plot: str | None = None,
        side: str | None = None,
        source: str | None = None,
        cultivar: str | None = None,
        origin: Origin | None = None,
    ) -> OpenPass:
        """End the current pass, if any, and start a new one."""
        session, location = self._session, (clean_name(plot), clean_name(side, "side"), _sanitize_text(source))
        metadata = origin.to_record_fields() if origin else {}
        if cultivar := clean_name(cultivar, "cultivar"):
            metadata["cultivar"] = cultivar
        with session.lock:
            self.end_pass()
            now = session.get_utc_time()
            started = OpenPass(session.next_id, session.machine, *location, now, now, session.time_trusted)
            started.camera, started.about = self.camera, metadata
            fields = {"source": started.source, **metadata}
            self._append_record("pass_start", fields, open_pass=started, position=origin.position if origin else None)
            self.continue_pass(started)
            return started

    def continue_pass(self, unfinished: OpenPass) -> None:
        """Make `unfinished` current, even if it has ended. The previous current pass stays unfinished."""
        with self._session.lock:
            self.release_pass()
            self.current_pass = self._session.open_passes[unfinished.id] = unfinished
            if self._resumable and unfinished.camera != self.camera:  # It was saved before its camera had a name.
                self._session.set_state(passes.build_tombstone_rows(unfinished))
            unfinished.camera = self.camera
            self._schedule_checkpoint(unfinished, with_snapshot=True)

    def release_pass(self) -> None:
        """Leave the current pass unfinished, and include it in the totals as `cut_short`."""
        with self._session.lock:
            if self.current_pass:
                self._session.open_passes.pop(self.current_pass.id, None)
            self.current_pass = None

    def set_distance(self, distance_m: float) -> None:
        """Set the total length of the current pass so far."""
        if (current := self.current_pass) and math.isfinite(distance_m):
            current.metres = round(max(float(distance_m), 0), 3)

    def add_incomplete_reasons(self, *reasons: str) -> None:
        """Permanently mark the current pass as partial, with keys of `reasons.REASONS`."""
        with self._session.lock:
            if (current := self.current_pass) and not set(reasons) <= set(current.reasons):
                current.reasons = sort_reasons([*current.reasons, *reasons])
                self._schedule_checkpoint(current)

    def end_pass(self, is_void: bool = False, partial: Iterable[str] = (), **fields: object) -> None:
        """End the current pass, with further `fields` in its record. If void or without a frame, it is in no total."""
        with self._session.lock:
            if ending := self.current_pass:
                self.add_incomplete_reasons(*partial)
                self._append_pass_end(ending, is_void, **fields)
                self.release_pass()
                if self._resumable:
                    self._session.passes_to_save.pop(ending.state_key, None)
                    self._session.set_state(passes.build_tombstone_rows(ending))

    def void_pass(self, ended: OpenPass) -> None:
        """Void a pass that has already ended."""
        with self._session.lock:
            self._append_pass_end(ended, is_void=True)

    def save_pass_state(self, snapshot: bytes) -> None:
        """Store the counter's `snapshot`, in the same transaction as the records queued so far."""
        with self._session.lock:
            if self.current_pass:
                self.current_pass.state = snapshot
                self._schedule_checkpoint(self.current_pass, with_snapshot=True)

    def find_unfinished_pass(self, source: str | None = None) -> OpenPass | None:
        """Return this camera's latest interrupted pass on this machine that no other stream has resumed."""
        session = self._session
        with suppress(BerryscopeError), session.open_for_reading(flush=True) as store, session.lock:
            current_id, candidates = self.current_pass and self.current_pass.id, []
            for candidate in passes.load_unfinished_passes(store.db):
                if candidate.id in session.open_passes and candidate.id != current_id:
                    continue
                if session.get_utc_time() - candidate.updated > _MAX_RESUME_AGE and self.is_age_known(candidate):
                    session.set_state(passes.build_tombstone_rows(candidate))
                elif candidate.machine == session.machine and self._matches_camera(candidate, source):
                    candidates.append(candidate)
            if candidates:
                latest = max(candidates, key=lambda candidate: candidate.updated)
                latest.state = passes.load_snapshot(store.db, latest)
                return None if _is_discarded(store, latest) else latest
        return None

    def _matches_camera(self, unfinished: OpenPass, source: str | None) -> bool:
        if unfinished.camera:
            return unfinished.camera == self.camera
        return unfinished.source == _sanitize_text(source) if source else not self.camera

    def is_age_known(self, unfinished: OpenPass) -> bool:
        """Whether the clock can measure the time since the pass was interrupted."""
        session = self._session
        return unfinished.power_on == session.kernel_boot_id or (unfinished.time_trusted and session.time_trusted)

    def append_frame(
        self,
        counts: Mapping[str, int],
        frame_number: int,
        flaws: Sequence[str] = (),
        dropped: int = 0,
        capped: bool = False,
        captured_at: float | None = None,
    ) -> str | None:
        """Log the `counts` visible in one frame. Return the record id, or None if the queue is full."""
        fields: Record = {"frame": frame_number, "counts": dict(counts)}
        if flaws or dropped or capped:
            extras = (("flaws", flaws), ("dropped", dropped), ("capped", capped))
            fields |= {name: value for name, value in extras if value}
        with self._session.lock:
            if current := self.current_pass:
                current.observed = True
                self._schedule_checkpoint(current)
            return self._append_record("frame", fields, current, event_time=captured_at)

    def append_berries(self, counts: Mapping[str, int], diameters_mm: Collection[float] | None = None) -> None:
        """Add the `counts` of distinct berries that have left the view to the current pass."""
        if not any(counts.values()):
            return
        fields: Record = {"counts": dict(counts)}
        if diameters_mm is not None and (measured_mm := [value for value in diameters_mm if value > 0]):  # not NaN
            fields["diameter_mm"] = round(fmean(measured_mm), 2)
        with self._session.lock:
            current = self.current_pass or self.start_pass()
            current.counts = {maturity: total + counts[maturity] for maturity, total in current.counts.items()}
            current.observed = True
            fields |= {"pass_counts": current.counts.copy()} | _advance_step(current)
            self._append_record("berries", fields, current)
            self._schedule_checkpoint(current)

    def append_still(
        self,
        result: Mapping[str, Any],
        plot: str | None = None,
        side: str | None = None,
        source: str | None = None,
        original: bytes | None = None,
        overlay: bytes | None = None,
        supersedes: str | None = None,
        provenance: Mapping[str, Any] | None = None,
        origin: Origin | None = None,
        request: str | None = None,
    ) -> str:
        """Append a record built by `stills.write_still`, with its JPEG images, and return its id.

        `supersedes` is the id of the still that a retake replaces. `request` is an idempotency key.
        """
        session, location = self._session, {"plot": clean_name(plot), "side": clean_name(side, "side")}
        fields = {**result, **(provenance or {}), **location, **(origin.to_record_fields() if origin else {})}
        fields |= {"source": _sanitize_text(source or result.get("source")), "supersedes": supersedes}
        fields |= {"partial": list(get_still_reasons(result)), **({"request": request} if request else {})}
        if len(to_json(fields)) > MAX_STILL_BYTES:
            raise BerryscopeError(f"{source}: its result is over {MAX_STILL_BYTES >> 20} MB; split the image")
        stored_id = request and self.find_still_by_request(request)
        with session.lock:
            if request and (existing_id := stored_id or session.still_ids_by_request.get(request)):
                return existing_id
            if not (still_id := self._append_record("still", fields, position=origin.position if origin else None)):
                raise BerryscopeError(
                    f"{self.directory}: has no space for another still; free some space and take it again"
                )
            # Both are stored outside the record, which may be evicted.
            if request:
                session.still_ids_by_request[request] = still_id
                session.set_state({_REQUEST_PREFIX + request: still_id})
            if fingerprint := result.get("fingerprint"):
                session.set_state({FINGERPRINT_PREFIX + fingerprint: True})
            for role, jpeg in (("original", original), ("overlay", overlay)):
                if jpeg:
                    self._append_image(jpeg, {"role": role, "of": still_id, "pass_id": None, **location})
        return still_id

    def find_still_by_request(self, request: str) -> str | None:
        """Return the id of the still already logged under the idempotency key `request`."""
        if still_id := self._session.still_ids_by_request.get(request):
            return still_id
        with suppress(BerryscopeError), self._session.open_for_reading() as store:
            return store.get_state(_REQUEST_PREFIX + request)
        return None

    def append_overlay(self, jpeg: bytes) -> None:
        """Store a sample overlay of the current pass, unless disk space is low."""
        self._append_image(jpeg, {"role": "overlay", "of": None})

    def append_unannotated_frame(self, jpeg: bytes, uncertainty: float, parent_id: str | None = None) -> bool:
        """Store a frame for labeling. Return False if there is no space."""
        fields = {"role": "clean", "of": parent_id, "doubt": round(float(uncertainty), 4)}
        return bool(self._append_image(jpeg, fields, is_optional=True))

    def append_clip(self, content: bytes, seconds: float, suffix: Suffix = ".mp4") -> Path | None:
        """Store a video. Return the path it will have after the next flush, or None if there is no space."""
        fields = {"role": "clip", "of": None, "suffix": suffix, "seconds": round(seconds, 3)}
        return self._append_image(content, fields, is_optional=True)

    def start_outage(self, reason: str, started_at: float | None = None) -> None:
        session, fields = self._session, {"reason": _sanitize_text(reason) or ""}
        with session.lock:
            if not self._outage and (
                outage_id := self._append_record("gap", fields, self.current_pass, event_time=started_at)
            ):
                self._outage = (outage_id, session.clock.get_monotonic_time() - session.compute_age_s(started_at))

    def end_outage(self) -> None:
        with self._session.lock:
            if self._outage:
                (outage_id, start_time), self._outage = self._outage, None
                seconds = round(self._session.clock.get_monotonic_time() - start_time, 3)
                self._append_record("gap_end", {"of": outage_id, "seconds": seconds}, self.current_pass)

    def _append_record(
        self,
        kind: str,
        fields: Record,
        open_pass: OpenPass | None = None,
        position: Position | None = None,
        event_time: float | None = None,
    ) -> str | None:
        if self.camera:
            fields["camera"] = self.camera
        position = position or self.position
        return self._session.append_record(kind, fields, open_pass, self.provenance, position, event_time)

    def _append_pass_end(self, ending: OpenPass, is_void: bool, **extra_fields: object) -> None:
        counts = ending.counts if ending.observed and not is_void else None
        fields = {"counts": counts, **ending.about, "partial": [], **_advance_step(ending), **extra_fields}
        self._append_record("pass_end", fields, ending)

    def _append_image(self, content: bytes, fields: Record, is_optional: bool = False) -> Path | None:
        digest, writer = compute_sha256(content), self._session.writer
        path = get_image_path(self.directory, digest, fields.get("suffix", ".jpg"))
        with self._session.lock:
            is_admitted = len(content) <= MAX_IMAGE_BYTES and writer.admit_image(len(content), is_optional)
            if is_admitted and self._append_record("picture", {"sha256": digest, **fields}, self.current_pass):
                writer.queued.images[path] = content
                return path
        return None

    def _schedule_checkpoint(self, current: OpenPass, with_snapshot: bool = False) -> None:
        if self._resumable:
            self._session.passes_to_save[current.state_key] = current
            if with_snapshot:
                self._session.set_state(passes.encode_snapshot_row(current))


def _is_discarded(store: Store, unfinished: OpenPass) -> bool:
    """Whether a correction has voided the pass. Resuming it would exclude all further berries from the totals."""
    corrections = sort_corrections(item for item in iter_events(store, "correction") if item["of"] == unfinished.id)
    return next((item["change"]["void"] for item in reversed(corrections) if "void" in item["change"]), False)


def _advance_step(current: OpenPass) -> Record:
    current.steps += 1
    fields: Record = {"step": current.steps}
    if current.metres is not None:
        fields["metres"] = current.metres
    if current.reasons:
        fields["partial"] = list(current.reasons)
    return fields


def _sanitize_text(text: object) -> str | None:
    """Convert to valid UTF-8 text, because JSON cannot carry the undecodable bytes of a file name."""
    return None if text is None else str(text).strip().encode(errors="replace").decode() or None
